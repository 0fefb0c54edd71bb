"""The command line. It imports JAX only when a command runs."""

__lazy_modules__ = ["jaxlogreg.api.model_file", "jaxlogreg.cli.messages"]

import argparse
import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence

from jaxlogreg.api.model_file import MODEL_FORMAT, read_document, report_damage
from jaxlogreg.cli.arguments import get_file_options, parse_arguments
from jaxlogreg.cli.messages import format_error, print_message, print_warning
from jaxlogreg.cli.readers import open_table
from jaxlogreg.imports import import_module

# A name in backticks, or an identifier that is not called as a function.
_COLUMN_NAME = re.compile(r"`([^`]*)`|\b([^\W\d][\w.]*)(?![\w.(])")


def _get_response_name(args: argparse.Namespace) -> str:
    """Return a column by which to find the header. The formula parser would need that header."""
    if args.formula is None:
        return str(args.target[0])
    left_side, tilde, _ = args.formula.partition("~")
    if not (tilde and (match := _COLUMN_NAME.search(left_side))):
        raise ValueError(f'--formula must have the form "y ~ a + b", not {args.formula!r}')
    return match[1] or match[2] or ""


def _read_model(args: argparse.Namespace) -> str:
    """Set `args.document`, and return the model's first column. Loading it would need JAX."""
    file_format, model = args.document = read_document(args.model)
    if file_format.kind != MODEL_FORMAT.kind:
        raise ValueError(f"{args.model} is a saved race, not a model")
    with report_damage(args.model):
        if formula := model.get("formula"):
            names = [name for variable in formula["variables"] for name in variable["columns"]]
        else:
            names = [column["name"] for column in model["columns"] or ()]
    return str(names[0]) if names else "x0"


def _run_command(args: argparse.Namespace, owns_process: bool) -> int:
    def run_module(*arguments: object) -> int:
        command = import_module(f"jaxlogreg.cli.{args.command}")
        if owns_process:
            # Objects that imports create live until exit, so garbage collection need not scan them.
            gc.freeze()
        return int(command.run_command(args, *arguments))

    first_column = _read_model(args) if args.command == "predict" else None
    if "file" not in args or args.format == "libsvm":
        return run_module()
    # The file is parsed while the command imports JAX.
    header_name = _get_response_name(args) if first_column is None else first_column
    with open_table(get_file_options(args), header_name) as wait_for_table:
        return run_module(wait_for_table)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parse_arguments(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = print_warning
            exit_code = _run_command(args, owns_process=argv is None)
            sys.stdout.flush()
            return exit_code
    except BrokenPipeError:
        # The reader closed the pipe. Python would flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, MemoryError, OSError, TypeError, ValueError) as error:
        print_message(format_error(error))
        return 1
    except KeyboardInterrupt:
        return 130
