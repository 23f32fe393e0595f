"""Runs a notebook, and prints what its cells show. Usage: NOTEBOOK"""

import sys

import nbclient
import nbformat

notebook = nbformat.read(sys.argv[1], as_version=4)
nbformat.validate(notebook)
nbclient.NotebookClient(notebook, timeout=300).execute()
for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
    print(output.get("text") or output["data"].get("text/html") or output["data"]["text/plain"])
