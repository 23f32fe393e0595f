"""Tables, as text and for a notebook."""

from __future__ import annotations

from collections.abc import Sequence


def _text(value: object) -> str:
    return "" if value is None else str(value)


def _html(value: object) -> str:
    # A notebook would take what is between two dollar signs for a formula.
    for character in "&<>\"'":
        value = _text(value).replace(character, f"&#{ord(character)};")
    return _text(value).replace("$", "<span>$</span>")


class Grid:
    """A column with nothing in it is left out. `facts` go above the rows."""

    def __init__(
        self,
        heading: Sequence[str],
        rows: Sequence[Sequence[object]],
        facts: Sequence[tuple[str, object]] = (),
    ) -> None:
        used = [at for at in range(len(heading)) if any(_text(row[at]) for row in rows)]
        self._rows = [[_text(row[at]) for at in used] for row in [heading, *rows] if used]
        self._facts = [[label, _text(value)] for label, value in facts if _text(value)]

    def __repr__(self) -> str:
        def aligned(rows: list[list[str]]) -> str:
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

        return "\n\n".join(aligned(rows) for rows in (self._facts, self._rows) if rows)

    def _repr_html_(self) -> str:
        def cell(tag: str, value: str) -> str:
            return f'<{tag} style="text-align: left">{_html(value)}</{tag}>'

        facts = [cell("th", label) + cell("td", value) for label, value in self._facts]
        rows = [
            "".join(cell("td" if index else "th", value) for value in row)
            for index, row in enumerate(self._rows)
        ]
        tables = ("".join(f"<tr>{row}</tr>" for row in table) for table in (facts, rows) if table)
        return "".join(f"<table>{table}</table>" for table in tables)


class Shown:
    """A result that prints as a table."""

    def _grid(self) -> Grid:
        raise NotImplementedError

    def __str__(self) -> str:
        return repr(self._grid()) or "(none)"

    def _repr_html_(self) -> str:
        return self._grid()._repr_html_() or "(none)"
