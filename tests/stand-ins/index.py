"""A package index on port 8000: the wheels of the named directories, and tiny made-up ones.

Writing `NAME VERSION [REQUIREMENT]` lines to `made-up` in the working directory publishes more.
"""

import io
import re
import sys
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def made_up(name, version, *requirements):
    info, data = f"{name}-{version}.dist-info", io.BytesIO()
    needs = "".join(f"Requires-Dist: {each}\n" for each in requirements)
    files = {
        f"{name}.py": f"def main():\n    print('{name} {version}')\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        f"Provides-Extra: default\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(data, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(zipfile.ZipInfo(path), text)
    return f"{name}-{version}-py3-none-any.whl", data.getvalue


def wheels():
    real = {path.name: path.read_bytes for at in sys.argv[1:] for path in Path(at).glob("*.whl")}
    return real | dict(made_up(*line.split()) for line in Path("made-up").read_text().splitlines())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        kind, name = self.path.strip("/").split("/")
        # Hosts that are listed in `no-uv-for` cannot download it.
        refused = Path("no-uv-for").read_text().split()
        if name == "uv" and self.client_address[0] in refused:
            return self.send_error(403)
        if kind == "files":
            body = wheels()[name]()
        else:
            own = [f for f in wheels() if re.sub("[_.]", "-", f.split("-")[0].lower()) == name]
            body = "".join(f'<a href="/files/{file}">{file}</a>' for file in own).encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "text/html" if kind == "simple" else "application/zip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


ThreadingHTTPServer(("", 8000), Handler).serve_forever()
