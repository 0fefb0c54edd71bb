"""`jaxlogreg compare`."""

import argparse
from collections.abc import Callable

import jaxlogreg as jlr
from jaxlogreg.cli.merge import load_races, report_races
from jaxlogreg.cli.output import create_figure, require_writable
from jaxlogreg.cli.readers.base import FileTable
from jaxlogreg.cli.training import load_training_data


def run_command(
    args: argparse.Namespace, wait_for_table: Callable[[], FileTable] | None = None
) -> int:
    if args.save:
        require_writable("--save", args.save, args.file)
    figure, saved_races = create_figure(args.plot), load_races(args.merge)
    data = load_training_data(args, wait_for_table)
    names = "solvers", "seeds", "max_passes", "max_seconds", "precondition"
    options = {name: getattr(args, name) for name in names}
    race = jlr.compare(**data.get_fit_arguments("model"), **options)  # type: ignore[arg-type]
    report_races([*saved_races, race], args, figure)
    return 0
