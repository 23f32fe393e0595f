"""One run of the binary: its JSON document, its events and its end."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from raylift import _errors, _progress
from raylift._binary import environment, find_binary
from raylift._source import Source

Event = dict[str, Any]
Listener = Callable[[Event], object]


class Run:
    def __init__(
        self,
        command: str,
        source: Source | None,
        rest: Sequence[str],
        listener: Listener | None = None,
        descriptors: Sequence[int] = (),
        has_paths: bool = False,
        on_interrupt: str | None = None,
    ) -> None:
        """`has_paths` says that `rest` has paths that start from the present directory.

        `on_interrupt` replaces what it says after Ctrl-C, for a caller that then cleans up.
        """
        self._on_interrupt = on_interrupt
        self._listener, self._view, self._output = listener, _progress.view(), bytearray()
        self._text = source.text if source else None
        directory = source.directory if source and not has_paths else ""
        words = [*command.split(), *(source.words() if source else []), *rest]
        if any("\0" in word for word in words):
            raise _errors.UsageError("an argument has a NUL character")
        # A script that a shell starts with `&` ignores SIGINT, and so would the binary.
        is_deaf = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
        self._stop = signal.SIGTERM if is_deaf else signal.SIGINT
        reader, writer = os.pipe()
        self._events = open(reader, "rb", buffering=0)
        own = ["--json", "--quiet-failure", f"--events-fd={writer}", *_progress.options()]
        # It ends with this process, however that ends. Only a removal is better finished.
        held, holder = os.pipe()
        self.leash = open(holder, "wb")
        own += [] if command == "down" else [f"--while-fd={held}"]
        try:
            with tempfile.TemporaryFile() as config:
                config.write(self._text or b"")
                config.seek(0)
                # In a session of its own, so that Ctrl-C reaches it once, and only through here.
                self.process = subprocess.Popen(
                    [find_binary(), *own, *words],
                    stdin=config,
                    stdout=subprocess.PIPE,
                    stderr=None if self._view.lends_terminal else subprocess.PIPE,
                    pass_fds=(writer, held, *descriptors),
                    cwd=directory if os.path.isdir(directory) else None,
                    env=environment() | dict(source.variables if source else ()),
                    start_new_session=True,
                )
        except OSError as error:
            self._events.close()
            self.leash.close()
            raise _errors.LocalError(f"cannot run raylift: {error}") from None
        finally:
            os.close(writer)
            os.close(held)
        self._pipes = selectors.DefaultSelector()
        self._errors: list[str] = []
        streams = [
            (self.process.stdout, self._output.extend),
            (self.process.stderr, self._on_message),
            (self._events, self._on_event),
        ]
        for stream, handle in streams:
            if stream:
                self._pipes.register(stream, selectors.EVENT_READ, (handle, bytearray()))

    def _on_event(self, line: bytes) -> None:
        # A process that is killed may leave half a line.
        if line.endswith(b"\n"):
            event = json.loads(line)
            self._view.event(event)
            if self._listener:
                self._listener(event)

    def _on_message(self, line: bytes) -> None:
        self._errors = [*self._errors[-9:], line.decode(errors="replace")]
        self._view.message(self._errors[-1])

    def _pump(self, done: Callable[[], bool], deadline: float | None = None) -> None:
        """Hands on each whole line, until all pipes are closed or `done` says so."""
        while self._pipes.get_map() and not done():
            left = None if deadline is None else min(deadline - time.monotonic(), 3600)
            if left is not None and left <= 0:
                raise _errors.TimedOutError("the time has run out")
            for key, _ in self._pipes.select(left):
                handle, pending = key.data
                chunk = os.read(key.fd, 1 << 16)
                pending += chunk
                if not chunk:
                    self._pipes.unregister(key.fileobj)
                if not chunk or b"\n" in chunk:
                    end = pending.rfind(b"\n") + 1 if chunk else len(pending)
                    lines = bytes(pending[:end]).splitlines(keepends=True)
                    del pending[:end]
                    for line in lines:
                        handle(line)

    def _signal(self, number: int) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def _interrupt(self) -> None:
        """Lets it say what is left running. A second Ctrl-C does not wait for that."""
        self._listener = None
        try:
            self._signal(self._stop)
            self._pump(lambda: False)
            self.process.wait()
            if self._on_interrupt:
                return self._view.last_words(self._on_interrupt)
            with contextlib.suppress(ValueError, KeyError, TypeError):
                self._view.last_words(str(_errors.from_json(json.loads(self._output)["error"])))
        finally:
            self._signal(signal.SIGKILL)
            self.process.wait()

    def result(self, *, goes_on: bool = False, timeout: float | None = None) -> Any:
        """The document. With `goes_on`, a command that has not failed is left running."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self._pump(lambda: goes_on and self._output.endswith(b"\n}\n"), deadline)
            if not goes_on:
                self.process.wait()
        except BaseException:
            self._interrupt()
            raise
        finally:
            self._pipes.close()
            for stream in filter(None, [self.process.stdout, self.process.stderr, self._events]):
                stream.close()
            if self.process.poll() is not None:
                self.leash.close()
            self._view.finish()
        try:
            document = json.loads(self._output)
        except ValueError:
            said = "".join(self._errors).rstrip()
            message = f"raylift ended with status {self.process.wait()}, and gave no result"
            raise _errors.Error(f"{message}\n{said}".rstrip()) from None
        if isinstance(document, dict) and "error" in document:
            self.process.wait()
            self.leash.close()
            raise _errors.from_json(document["error"], has_lines=self._text is None)
        return document


def call(command: str, source: Source | None, *rest: str, listener: Listener | None = None) -> Any:
    return Run(command, source, rest, listener).result()


def show_text(event: Event, *, with_node: bool = False) -> None:
    """Prints what a command or job wrote, as it comes."""
    if event["event"] == "text":
        stream = sys.stdout if event["stream"] == "stdout" else sys.stderr
        marked = (f"{event['node']} | {line}\n" for line in event["text"].splitlines())
        stream.write("".join(marked) if with_node else event["text"])
        stream.flush()
