"""Formatting results as text, HTML and data frames."""

import html
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxlogreg.imports import import_optional

if TYPE_CHECKING:
    import pandas


class Grid(NamedTuple):
    """A table of text. The first `n_left` columns are left-aligned, and the rest right-aligned."""

    rows: Sequence[Sequence[str]]
    n_left: int = 1
    has_header: bool = True

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]

        def format_row(row: Sequence[str]) -> str:
            cells = (
                cell.ljust(width) if index < self.n_left else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            return "  ".join(cells).rstrip()

        return "\n".join(map(format_row, self.rows))


class Report:
    """Prints as text at a prompt and as tables in a notebook, and converts to a data frame."""

    def _sections(self) -> Sequence[str | Grid]:
        """Return the paragraphs and tables. Empty paragraphs are omitted."""
        raise NotImplementedError

    def to_columns(self) -> Mapping[str, Collection[object]]:
        """Return the columns of `to_frame`, without pandas."""
        raise NotImplementedError

    def to_frame(self) -> "pandas.DataFrame":
        return as_frame(self.to_columns())

    def __str__(self) -> str:
        return "\n\n".join(str(section) for section in self._sections() if section)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        body = "".join(_format_html(section) for section in self._sections() if section)
        # Without these classes a notebook would typeset the text between two dollar signs as LaTeX.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def as_frame(columns: Mapping[str, object], index: object = None) -> "pandas.DataFrame":
    return import_optional("pandas", "tables", "to_frame").DataFrame(columns, index)


def _format_html(section: str | Grid) -> str:
    if isinstance(section, str):
        return f"<p>{'<br>'.join(map(html.escape, section.splitlines()))}</p>"

    def format_row(row: Sequence[str], tag: str = "td") -> str:
        alignments = ("left" if index < section.n_left else "right" for index in range(len(row)))
        cells = (
            f'<{tag} style="text-align: {alignment}">{html.escape(cell)}</{tag}>'
            for alignment, cell in zip(alignments, row, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    head = f"<thead>{format_row(section.rows[0], 'th')}</thead>" if section.has_header else ""
    body = "".join(map(format_row, section.rows[section.has_header :]))
    return f"<table>{head}<tbody>{body}</tbody></table>"


def format_number(value: float, format_spec: str, missing: str = "-") -> str:
    return missing if math.isnan(value) else format(value, format_spec)


def format_count(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) else f"{value:,.6g}"


def format_p_value(p_value: float) -> str:
    return "<1e-16" if p_value < 1e-16 else format_number(p_value, ".3g")


def format_seconds(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "-"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
