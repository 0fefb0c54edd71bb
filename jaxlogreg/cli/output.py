"""What the commands write: figures and JSON."""

__lazy_modules__ = ["jaxlogreg.plot.style"]

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxlogreg.cli.messages import print_message
from jaxlogreg.plot.style import import_pyplot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require_writable(flag: str, name: str, input_path: str | None = None) -> None:
    """Raise before any work is done if `name` cannot be written, or is `input_path`."""
    path = Path(name)
    if not path.parent.is_dir():
        raise ValueError(f"{flag} {path}: directory {path.parent} does not exist")
    if path.is_dir():
        raise ValueError(f"{flag} {path}: it is a directory")
    if input_path and path.exists() and Path(input_path).exists() and path.samefile(input_path):
        raise ValueError(f"{flag} {path}: it would overwrite the input file")


def create_figure(name: str | None) -> "Figure | None":
    if name is None:
        return None
    figure: Figure = import_pyplot().Figure(figsize=(11, 4.5), dpi=120, layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if Path(name).suffix[1:].lower() not in formats:
        raise ValueError(f"--plot {name}: the name must end in one of .{', .'.join(formats)}")
    require_writable("--plot", name)
    return figure


def save_figure(figure: "Figure", name: str) -> None:
    figure.savefig(name)
    print_message(f"saved {name}")


def print_json(value: object) -> None:
    print(json.dumps(_to_json_value(value), indent=1, allow_nan=False))


def _to_json_value(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
