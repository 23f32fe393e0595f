"""Usage: install_ray.py DIRECTORY VERSION

Installs Ray into a virtual environment, unless it is there. Any number may run at once.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path


def install(directory: Path, version: str) -> int:
    python = directory / "bin" / "python"
    # Written last, so that an interrupted installation is done again.
    complete = directory / "complete"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{directory}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("waiting for the installation that is under way", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                print("the installation that this waited for has failed")
                return 1
        if complete.exists() and python.exists():
            return 0

        print(f"making a virtual environment in {directory}", flush=True)
        pip = ["-m", "pip", "install", "--progress-bar=off", "--disable-pip-version-check"]
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        for command in (
            [sys.executable, "-m", "venv", "--clear", str(directory)],
            [str(python), *pip, f"ray[default]=={version}"],
        ):
            if status := subprocess.call(command, env=environment):
                return status
        complete.touch()
        return 0


if __name__ == "__main__":
    sys.exit(install(Path(sys.argv[1]), sys.argv[2]))
