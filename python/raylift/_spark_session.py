"""A Spark session, lent to the `spark` plugin for the life of one cluster."""

from __future__ import annotations

import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from raylift._binary import environment, find_binary
from raylift._errors import LocalError
from raylift._source import to_yaml

# Its input closes when this process ends, however that ends.
_WATCH = 'read -r done || "$0" down "$1/cluster.yaml" --yes; rm -rf "$1"'


class Session:
    def __init__(
        self,
        context: Any,
        file: dict[str, Any],
        variables: Mapping[str, str],
        on_job: Callable[[str], object] | None,
    ) -> None:
        """It writes into `file` where the plugin is to meet it. The last two go to the bridge."""
        self.ended = threading.Event()
        self.error: Exception | None = None
        self._bridge: Any = None
        binary, directory = find_binary(), Path(tempfile.mkdtemp(prefix="raylift-spark-"))
        file["provider"]["session"] = str(directory)
        try:
            self._watcher = subprocess.Popen(
                ["sh", "-c", _WATCH, binary, directory],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environment(),
                start_new_session=True,
            )
        except OSError as error:
            directory.rmdir()
            raise LocalError(f"cannot run `sh`: {error}") from None
        (directory / "cluster.yaml").write_text(to_yaml(file), encoding="utf-8")
        for name in ("request", "alive"):
            os.mkfifo(directory / name)
        # Open at both ends, so that neither side waits for the other.
        self._request, self._alive = (
            open(directory / name, "r+b", 0) for name in ("request", "alive")
        )
        os.register_at_fork(after_in_child=self._let_go)
        self._thread = threading.Thread(target=self._serve, args=(context, variables, on_job))
        self._thread.daemon = True
        self._thread.start()

    def _let_go(self) -> None:
        for stream in filter(None, [self._alive, self._watcher.stdin]):
            stream.close()

    def _serve(self, context: Any, *for_bridge: Any) -> None:
        try:
            if home := os.fsdecode(self._request.readline()).removesuffix("\n"):
                # The plugin's own copy, so the two always agree.
                path, module = os.path.join(home, "bridge.py"), dict[str, Any](__name__="<bridge>")
                exec(compile(Path(path).read_bytes(), path, "exec"), module)
                self._bridge = module["Bridge"](context, home, *for_bridge)
                self._bridge.serve()
        except Exception as error:
            self.error = error
        finally:
            self.ended.set()
            self._let_go()

    def close(self, *, is_removed: bool) -> None:
        """Unless the cluster `is_removed`, the watcher tries that once more."""
        self.ended.set()
        with suppress(OSError, ValueError):
            if is_removed and self._watcher.stdin:
                self._watcher.stdin.write(b"done\n")
        self._request.write(b"\n")
        while self._thread.is_alive():
            if self._bridge:
                self._bridge.close()
            self._thread.join(0.05)
        self._request.close()
        self._watcher.wait()
