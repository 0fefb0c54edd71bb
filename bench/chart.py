"""The README's chart, from the first table of docs/speed.md, which is as a suite printed it."""

import re
from pathlib import Path

import numpy as np

from jaxlogreg.plot.style import BLUE, GREY, get_axes

_DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
_RATIO_PATTERN = r"[^|]*?([\d.]+)× \|"
_ROW_PATTERN = rf"^\| ([^|]+) \|{_RATIO_PATTERN}{_RATIO_PATTERN}{_RATIO_PATTERN}"


def main(arguments: list[str]) -> None:
    if arguments:
        raise SystemExit("chart takes no arguments")
    paragraphs = (_DOCS_DIRECTORY / "speed.md").read_text(encoding="utf-8").split("\n\n")
    rows = next(
        filter(None, (re.findall(_ROW_PATTERN, text, re.MULTILINE) for text in paragraphs))
    )[::-1]
    ax, positions = get_axes(None), np.arange(len(rows))
    for label, column, shift, color in (
        ("A whole new process", 1, 0.2, GREY),
        ("A later call", 3, -0.2, BLUE),
    ):
        ratios = [float(row[column]) for row in rows]
        bars = ax.barh(positions + shift, ratios, 0.4, color=color, label=label)
        ax.bar_label(bars, fmt="%.1f×", padding=3)
    ax.axvline(1, color=GREY, linestyle=":")
    ax.set_yticks(positions, [row[0] for row in rows])
    ax.set(xlabel="Times as fast as the fastest peer", xmargin=0.1)
    ax.legend()
    ax.figure.set_size_inches(8, 1 + 0.5 * len(rows))
    ax.figure.savefig(_DOCS_DIRECTORY / "figures" / "speed.png")
