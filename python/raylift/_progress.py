"""Progress: the binary's own view in a terminal, a table in a notebook, and lines elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Any

from raylift._errors import UsageError
from raylift._results import Change, Plan
from raylift._tables import Grid

_settings: dict[str, Any] = {"progress": True, "style": "auto", "color": "auto", "verbosity": 0}
_REDRAW_SECONDS = 0.2


def configure(
    *,
    progress: bool | None = None,
    style: str | None = None,
    color: str | None = None,
    verbosity: int | None = None,
) -> None:
    """How later calls show progress. The last three are `--log-style`, `--log-color` and `-v`."""
    choices = [(style, ("auto", "record", "pretty")), (color, ("auto", "true", "false"))]
    for value, allowed in choices:
        if value is not None and str(value).lower() not in allowed:
            raise UsageError(f"`{value}` is not one of {', '.join(allowed)}")
    given = {"progress": progress, "style": style, "color": color, "verbosity": verbosity}
    _settings.update({name: value for name, value in given.items() if value is not None})


def options() -> list[str]:
    verbose = ["-v"] * min(_settings["verbosity"], 2)
    return [f"--log-style={_settings['style']}", f"--log-color={_settings['color']}", *verbose]


class View:
    """Shows nothing but what an interrupted command leaves running."""

    lends_terminal = False

    def event(self, event: Mapping[str, Any]) -> None:
        pass

    def message(self, line: str) -> None:
        pass

    def last_words(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def finish(self) -> None:
        pass


class Terminal(View):
    lends_terminal = True


class Lines(View):
    def message(self, line: str) -> None:
        print(line, end="", file=sys.stderr, flush=True)


class Notebook(View):
    def __init__(self) -> None:
        self._display: Any = sys.modules["IPython.display"].display
        self._handle: Any = None
        self._rows: dict[str, str] = {}
        self._drawn = 0.0

    def event(self, event: Mapping[str, Any]) -> None:
        match event["event"]:
            case "note" | "warning":
                hint = f"\nhint: {event['hint']}" if event.get("hint") else ""
                self.last_words(f"{event['event']}: {event['message']}{hint}")
            case "plan" if event["plan"]:
                self._display(Plan(map(Change.from_json, event["plan"])))
            case "waiting":
                self._rows[""] = event["message"]
                self._draw()
            case "node":
                self._rows.pop("", None)
                self._rows[event["node"]] = event["detail"]
                # A large cluster would flood the browser.
                if len(self._rows) < 20 or time.monotonic() > self._drawn + _REDRAW_SECONDS:
                    self._draw()

    def _draw(self) -> None:
        grid, self._drawn = Grid(["Node", "Progress"], list(self._rows.items())), time.monotonic()
        if self._handle:
            self._handle.update(grid)
        else:
            self._handle = self._display(grid, display_id=True)

    def finish(self) -> None:
        if self._handle:
            self._rows.pop("", None)
            self._draw()


def is_shown() -> bool:
    return bool(_settings["progress"]) and sys.stderr is not None


def view() -> View:
    if not is_shown():
        return View()
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if hasattr(shell, "kernel") and _settings["style"] != "record" and not _settings["verbosity"]:
        return Notebook()
    return Terminal() if sys.stderr.isatty() and sys.stderr is sys.__stderr__ else Lines()
