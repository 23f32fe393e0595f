"""Usage: WHEEL SHA256 PATH. Takes uv out of its wheel, with only the standard library."""

import hashlib
import html
import io
import os
import re
import sys
import tempfile
import zipfile
from urllib.parse import urljoin
from urllib.request import urlopen

wheel, expected, path = sys.argv[1:]
index = os.getenv("UV_DEFAULT_INDEX") or os.getenv("UV_INDEX_URL") or "https://pypi.org/simple"
try:
    page = urlopen(index.rstrip("/") + "/uv/", timeout=15)
    link = re.findall('href="([^"]*' + re.escape(wheel) + ")", page.read().decode())[0]
    data = urlopen(urljoin(page.geturl(), html.unescape(link)), timeout=60).read()
except Exception as error:
    # The text of the error could hold the index's password.
    sys.exit("This node cannot download uv (" + type(error).__name__ + ").")
if hashlib.sha256(data).hexdigest() != expected:
    sys.exit("The uv that the index gave is not the expected one.")
archive = zipfile.ZipFile(io.BytesIO(data))
with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as file:
    file.write(archive.read(next(name for name in archive.namelist() if name.endswith("/uv"))))
os.chmod(file.name, 0o755)
os.rename(file.name, path)
