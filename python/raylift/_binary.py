"""Finding the binary, and the environment in which it runs."""

import importlib.util
import os
import sys

from raylift._errors import LocalError


def find_binary() -> str:
    """The `raylift` that RAYLIFT_BINARY names, or else the one that came with this package."""
    if named := os.environ.get("RAYLIFT_BINARY"):
        return named
    # In every layout of pip's, `bin` is beside one of the package's nearest ancestors.
    ancestors = [os.path.dirname(os.path.abspath(__file__))]
    for _ in range(4):
        ancestors.append(os.path.dirname(ancestors[-1]))
    for directory in [os.path.join(path, "bin") for path in ancestors] + os.get_exec_path():
        path = os.path.join(directory, "raylift")
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise LocalError(
        "cannot find the `raylift` binary", "install the wheel again, or set RAYLIFT_BINARY"
    )


def environment() -> dict[str, str]:
    """With it, `localhost` runs this interpreter, if that has Ray."""
    ray = getattr(sys.modules.get("ray"), "__file__", None)
    if "ray" not in sys.modules:
        # A directory named `ray` in the working directory is found too, but has no origin.
        ray = getattr(importlib.util.find_spec("ray"), "origin", None)
    own = {"RAYLIFT_PYTHON": sys.executable} if ray else {}
    return own | dict(os.environ)
