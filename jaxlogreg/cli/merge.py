"""`jaxlogreg merge`, and the output that it shares with `jaxlogreg compare`."""

import argparse
import functools
from typing import TYPE_CHECKING

import jaxlogreg as jlr
from jaxlogreg.cli.messages import print_message
from jaxlogreg.cli.output import create_figure, print_json, require_writable, save_figure
from jaxlogreg.comparison import Comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def run_command(args: argparse.Namespace) -> int:
    if args.save:
        require_writable("--save", args.save)
    report_races(load_races(args.races), args, create_figure(args.plot))
    return 0


def load_races(paths: list[str]) -> list[Comparison]:
    races = []
    for path in paths:
        if not isinstance(race := jlr.load(path), Comparison):
            raise ValueError(f"{path} is a saved model, not a race")
        races.append(race)
    return races


def report_races(
    races: list[Comparison], args: argparse.Namespace, figure: "Figure | None"
) -> None:
    """Merge `races`; then print, save and plot the result as `args` ask."""
    race = functools.reduce(Comparison.merge, races)
    if args.json:
        print_json({"optimum": race.optimum, "solvers": race.rows(), "notes": race.notes})
    else:
        print(race)
    if args.save:
        race.save(args.save)
        print_message(f"saved {args.save}")
    if figure is not None:
        for ax, x_axis in zip(figure.subplots(1, 2), ("time", "passes"), strict=True):
            jlr.plot.convergence(race, x_axis, ax=ax)
        save_figure(figure, args.plot)
