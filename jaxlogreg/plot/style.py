"""The colours, axes and text handling that the figures share."""

import textwrap
from types import ModuleType
from typing import TYPE_CHECKING, cast

from jaxlogreg.imports import import_optional

if TYPE_CHECKING:
    import matplotlib.axes

type Axes = "matplotlib.axes.Axes"

# Okabe and Ito's colours, which suit colour-blind readers. Markers and dashes differ too.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "#666666"
COLOURS = (BLUE, VERMILION, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")
MARKERS = "osD^vP"


def import_pyplot() -> ModuleType:
    return cast("ModuleType", import_optional("matplotlib.pyplot", "plot", "A plot"))


def get_axes(ax: "Axes | None", figsize: tuple[float, float] | None = None) -> Axes:
    """Return `ax`, or if it is None the axes of a new figure."""
    return import_pyplot().subplots(layout="constrained", figsize=figsize)[1] if ax is None else ax


def add_outside_legend(ax: Axes, title: str | None) -> None:
    """Inside the axes, a legend could cover a band or an interval."""
    ax.legend(
        title=title,
        title_fontsize="small",
        fontsize="small",
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )


def escape_text(text: object) -> str:
    """Escape a user's text, so that matplotlib neither typesets it nor omits it from a legend."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def wrap_label(text: str, width: int = 32) -> str:
    """Escape a user's text, and break it into lines of at most `width` characters."""
    return escape_text(textwrap.fill(text, width))
