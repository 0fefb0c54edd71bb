"""A table of models as text, LaTeX, HTML, Markdown or a frame. Labels stay text in each."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxlogreg.formatting import Grid, Report
from jaxlogreg.stats.summaries import Summary

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's \\, LaTeX would read these as an option.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]|~$#]")
_FORMULA_PREFIXES = "=", "+", "-", "@"


class TableRow(NamedTuple):
    """`path` has the headings that the row is under, and then its own label."""

    path: tuple[str, ...]
    cells: list[str]


class _Line(NamedTuple):
    depth: int
    label: str
    cells: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class ModelTable(Report):
    """The cells are formatted text. `summaries` has each model's numbers, by heading."""

    _header: list[str]
    _body: list[TableRow]
    _footer: list[TableRow]
    notes: list[str]
    summaries: dict[str, Summary | list[Summary]]

    def _iter_lines(self, rows: list[TableRow]) -> Iterator[_Line]:
        """Yield the rows, with a line for each heading where it changes."""
        previous: tuple[str, ...] = ()
        for path, cells in rows:
            for depth, heading in enumerate(path[:-1]):
                if path[: depth + 1] != previous[: depth + 1]:
                    yield _Line(depth, _join_lines(heading), [""] * len(cells))
            yield _Line(len(path) - 1, _join_lines(path[-1]), cells)
            previous = path

    def _sections(self) -> list[str | Grid]:
        def format_rows(rows: list[TableRow]) -> list[list[str]]:
            return [
                ["  " * depth + label, *cells] for depth, label, cells in self._iter_lines(rows)
            ]

        header = ["", *map(_join_lines, self._header)]
        rows = [header, *format_rows(self._body), [""] * len(header), *format_rows(self._footer)]
        return [Grid(rows), "\n".join(self.notes)]

    def to_columns(self) -> dict[str, list[str]]:
        """A label that a spreadsheet would run as a formula gets a leading apostrophe."""
        rows = self._body + self._footer
        columns = {"term": [_protect_formula(": ".join(row.path)) for row in rows]}
        for index, heading in enumerate(map(_protect_formula, self._header)):
            while heading in columns:
                heading += "_"
            columns[heading] = [row.cells[index] for row in rows]
        return columns

    def to_latex(self) -> str:
        """Return a `tabular` and a paragraph of notes. They need no LaTeX package."""

        def escape(text: str) -> str:
            return _join_lines(text).translate(_LATEX_ESCAPES)

        def format_line(depth: int, label: str, cells: list[str]) -> str:
            return r"\quad " * depth + " & ".join(map(escape, [label, *cells])) + r" \\"

        lines = [rf"\begin{{tabular}}{{l{'r' * len(self._header)}}}", r"\hline"]
        lines += [format_line(0, "", self._header), r"\hline"]
        for rows in (self._body, self._footer):
            lines += [*(format_line(*line) for line in self._iter_lines(rows)), r"\hline"]
        notes = rf"{{\footnotesize {escape(' '.join(self.notes))}}}"
        return "\n".join([*lines, r"\end{tabular}", "", notes, ""])

    def to_html(self) -> str:
        def format_line(depth: int, label: str, cells: list[str], tag: str = "td") -> str:
            first = (
                f'<th style="text-align: left; padding-left: {depth}em">{html.escape(label)}</th>'
            )
            rest = (f'<{tag} style="text-align: right">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{first}{''.join(rest)}</tr>"

        lines = ['<table class="tex2jax_ignore mathjax_ignore">']
        notes = html.escape(" ".join(self.notes))
        lines.append(f'<caption style="caption-side: bottom; text-align: left">{notes}</caption>')
        lines.append(f"<thead>{format_line(0, '', self._header, 'th')}</thead>")
        for rows in (self._body, self._footer):
            lines += [
                "<tbody>",
                *(format_line(*line) for line in self._iter_lines(rows)),
                "</tbody>",
            ]
        return "\n".join([*lines, "</table>", ""])

    def _repr_html_(self) -> str:
        return self.to_html()

    def to_markdown(self) -> str:
        def escape(text: str) -> str:
            return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", html.escape(_join_lines(text), quote=False))

        def format_line(depth: int, label: str, cells: list[str]) -> str:
            return f"| {'&emsp;' * depth}{' | '.join(map(escape, [label, *cells]))} |"

        lines = [format_line(0, "", self._header), "|:---|" + "---:|" * len(self._header)]
        lines += [format_line(*line) for line in self._iter_lines(self._body + self._footer)]
        return "\n".join([*lines, "", escape(" ".join(self.notes)), ""])


def _join_lines(text: str) -> str:
    return " ".join(text.splitlines())


def _protect_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
