"""Time jaxlogreg beside its peers. Run it with nothing else on the machine."""

import argparse
import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

# scikit-learn's array API needs the first; the second leaves GPU memory for the peers.
_GPU_ENVIRONMENT = {"SCIPY_ARRAY_API": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

# By suite name: its description, and the module and attribute that hold its rows.
_TABLE_SUITES = {
    "headline": ("the default fit on tall and on tiny data", "targets.HEADLINE"),
    "first": ("whole scripts, the command line, and first calls", "targets.FIRST"),
    "small": ("small fits, loops and bootstraps of them, and a separation", "small.ROWS"),
    "data": ("categories, many classes, wide and sparse data", "targets.DATA"),
    "probes": ("a sweep of penalties, many labels and many classes on embeddings", "probes.ROWS"),
    "lasso": ("lasso paths, beside glmnet and adelie", "lasso.ROWS"),
    "penalties": ("paths with bounds and with groups, beside their peers", "penalties.ROWS"),
    "families": ("ordinal and conditional fits, beside statsmodels and R", "families.ROWS"),
    "solvers": ("each solver beside the same method elsewhere", "targets.SOLVERS"),
    "statistics": ("a formula with its summary and effects", "targets.STATISTICS"),
    "diagnosis": ("naming a separation or a collinear column", "targets.DIAGNOSIS"),
    "memory": ("memory that a large fit, or many small ones, allocate", "targets.MEMORY"),
    "everything": ("each feature and interface, on other sizes", "everything.ROWS"),
}
# Modules whose `main` takes the remaining arguments.
_PROGRAM_SUITES = {
    "streaming": "files of 1, 10 and 100 million rows",
    "pure": "`solve` under jit and vmap",
    "cores": "four kinds of fit on 1, 2, 4, ... cores",
    "gpu": "an accelerator's answers and speed",
    "chart": "redraw the README's chart from docs/speed.md",
}


def _parse_checkout(text: str) -> Path:
    if not Path(text, "jaxlogreg", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} does not contain jaxlogreg/__init__.py")
    return Path(text).resolve()


def _build_parser() -> argparse.ArgumentParser:
    suites = {
        name: description for name, (description, _) in _TABLE_SUITES.items()
    } | _PROGRAM_SUITES
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:12}{text}" for name, text in suites.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", default="headline", choices=suites, metavar="suite")
    add("--only", default="", help="a regular expression for the names of the rows to run")
    add("--peers", default="", help="the same for the peers; `none` times only jaxlogreg")
    add("--list", action="store_true", help="print the names of the rows")
    add("--scale", type=float, default=1.0, help="multiply the number of rows in the data")
    add("--neighbours", action="store_true", help="use a second generator, and nearby shapes")
    add("--keep", type=Path, help="a directory that caches data and peers' times between runs")
    add("--baseline", type=_parse_checkout, metavar="DIR", help="another checkout to time too")
    add("--processes", type=int, metavar="N", help="for each competitor; the fastest counts")
    return parser


def main() -> None:
    if (name := "".join(sys.argv[1:2])) in _PROGRAM_SUITES:
        os.environ.update(_GPU_ENVIRONMENT if name == "gpu" else {})
        importlib.import_module(f"bench.{name}").main(sys.argv[2:])
        return
    args = _build_parser().parse_args()
    module, attribute = _TABLE_SUITES[args.suite][1].split(".")
    rows = getattr(importlib.import_module(f"bench.{module}"), attribute)
    if args.list:
        print(*(row.name for row in rows), sep="\n")
        return

    from bench import harness, worker

    worker.suppress_warnings()
    print(harness.describe_machine())
    with contextlib.nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory() as name:
        (directory := Path(name).resolve()).mkdir(parents=True, exist_ok=True)
        options = harness.Options(
            directory,
            args.only,
            args.peers,
            args.scale,
            args.neighbours,
            args.baseline,
            args.processes,
        )
        if not harness.run_rows(rows, options):
            sys.exit("A row failed, or its answer is wrong.")


if __name__ == "__main__":
    main()
