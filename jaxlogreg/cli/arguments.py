"""The commands and their arguments."""

import argparse
from collections.abc import Sequence

from jaxlogreg.cli.options import OPTIONS, UNSEEN, Scope, format_flag, parse_names
from jaxlogreg.cli.readers.base import (
    COMPRESSION_MODULES,
    FORMAT_SUFFIXES,
    FileOptions,
    infer_format,
)

_EXAMPLES = {
    "fit": """\
  jaxlogreg fit CHDAGE.txt --target CHD --features AGE
  jaxlogreg fit titanic.csv --target Survived --features Pclass,Sex,Age \\
      --categorical Pclass --drop-missing --test 0.2 --save model.json
  jaxlogreg fit titanic.csv --formula "Survived ~ Sex * C(Pclass) + Age" --drop-missing
  jaxlogreg fit a9a.libsvm --l2 1e-4""",
    "predict": "  jaxlogreg predict model.json passengers.csv > predictions.csv",
    "compare": "  jaxlogreg compare CHDAGE.txt --target CHD --features AGE --save race.json",
    "merge": "  jaxlogreg merge race.json other.json --plot race.png",
    "demo": "  jaxlogreg demo --plot demo.png",
}
_TABLE_FORMATS = FORMAT_SUFFIXES.keys() - {"libsvm"}
# The arguments that apply to some file formats only.
_FORMATS_BY_ARGUMENT = {
    **dict.fromkeys(("target", "features", "formula", "categorical"), _TABLE_FORMATS),
    **dict.fromkeys(
        ("no_header", "decimal", "skip", "skip_first", "skip_last"), frozenset({"text", "excel"})
    ),
    **dict.fromkeys(("separator", "quote"), frozenset({"text"})),
    "encoding": {"text", "arff"},
    "sheet": {"excel"},
    "zero_based": {"libsvm"},
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxlogreg",
        description="Fast logistic regression in JAX.",
        epilog="\n".join(["examples:", *_EXAMPLES.values()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, description: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name,
            help=description,
            description=description,
            epilog=f"examples:\n{_EXAMPLES[name]}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    fit = add_command("fit", "fit a table, and print the summary and the quality report")
    _add_model_arguments(fit, "model", "fit", "summary", "evaluate")
    fit.add_argument(
        "--test", type=float, default=0, metavar="FRACTION", help="hold out rows for the report"
    )
    fit.add_argument("--save", metavar="MODEL", help="write the model as JSON")
    _add_file_arguments(fit)

    predict = add_command("predict", "write a CSV with a prediction for each row of a table")
    predict.add_argument("model", metavar="MODEL", help="a file from `fit --save`")
    predict.add_argument(
        "--keep-missing", action="store_true", help="give a row with missing values empty fields"
    )
    predict.add_argument("--offset", metavar="COL", help="for a model that has one; 0 for none")
    UNSEEN.add_to(predict)
    _add_file_arguments(predict)

    compare = add_command("compare", "compare the solvers on a table")
    _add_model_arguments(compare, "model")
    _add_list_argument(compare, "--solvers", "by default, all that support the model")
    compare.add_argument(
        "--seeds", type=int, default=1, metavar="N", help="runs of each stochastic solver"
    )
    compare.add_argument(
        "--max-seconds", type=float, default=10, metavar="S", help="for each solver (default: 10)"
    )
    compare.add_argument("--max-passes", type=float, metavar="N", help="for each solver")
    compare.add_argument(
        "--merge", action="append", default=[], metavar="RACE", help="add a saved race's solvers"
    )
    compare.add_argument("--save", metavar="RACE", help="write the race as JSON")
    compare.add_argument("--precondition", action="store_true", help="centre and scale the columns")
    _add_file_arguments(compare)

    merge = add_command("merge", "print one or more saved races as one")
    merge.add_argument("races", nargs="+", metavar="RACE", help="a file from `compare --save`")
    merge.add_argument("--save", metavar="RACE", help="write the merged race as JSON")
    merge.add_argument("--json", action="store_true", help="print JSON instead of text")
    _add_plot_argument(merge)

    _add_plot_argument(add_command("demo", "fit and evaluate generated data, and compare solvers"))
    return parser


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def _parse_separator(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it must not be empty")
    return text.replace(r"\t", "\t")


def _add_list_argument(parser: argparse.ArgumentParser, flag: str, description: str) -> None:
    parser.add_argument(flag, type=parse_names, action="extend", metavar="A,B", help=description)


def _add_plot_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", metavar="FILE", help="save a figure (.png, .pdf, .svg)")


def _add_model_arguments(parser: argparse.ArgumentParser, *scopes: Scope) -> None:
    add = parser.add_argument
    add("--target", metavar="COL", help="the column to predict; A,B,C for a matrix of labels")
    _add_list_argument(parser, "--features", "by default, all other columns")
    add("--formula", metavar="TEXT", help='instead of those two, such as "y ~ a * C(b)"')
    _add_list_argument(parser, "--categorical", "columns whose numbers are categories")
    add("--drop-missing", action="store_true", help="omit rows with missing values")
    for option in OPTIONS:
        if option.scope in scopes:
            option.add_to(parser)
    add("--json", action="store_true", help="print JSON instead of text")
    _add_plot_argument(parser)


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help=f"may be compressed: {', '.join(COMPRESSION_MODULES)}")
    add("--format", choices=FORMAT_SUFFIXES, help="by default, from the file's suffix")
    add("--sheet", metavar="NAME", help="for an Excel file with several worksheets")
    add("--zero-based", action="store_true", help="a LIBSVM file's indices start at 0, not 1")
    add = parser.add_argument_group("for text files that need it").add_argument
    add("--no-header", action="store_true", help="the columns are then named 1, 2, ...")
    add("--separator", type=_parse_separator, metavar="CHAR", help="by default, from the header")
    add("--quote", choices=['"', "'", ""], metavar="CHAR", help="\" (the default), ' or empty")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','; the other groups digits")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: utf-8)")
    add("--skip", type=_parse_count, metavar="N", help="lines above the header")
    add("--skip-first", type=_parse_count, metavar="N", help="rows of units under the header")
    add("--skip-last", type=_parse_count, metavar="N", help="rows of totals or notes; 0 keeps all")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _build_parser()
    args = parser.parse_args(argv)
    if "file" in args:
        args.format = args.format or infer_format(args.file)
        if getattr(args, "target", None) is not None:
            # Without such a family, a comma is part of the column's name.
            is_list = args.family in ("multilabel", "multinomial")
            args.target = parse_names(args.target) if is_list else [args.target]
        if conflict := _find_conflict(args):
            parser.exit(2, f"jaxlogreg {args.command}: error: {conflict}\n")
    return args


def _get_given_arguments(args: argparse.Namespace) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(args).items()
        if value is not None and value is not False
    }


def _find_conflict(args: argparse.Namespace) -> str | None:
    """Return a message if arguments conflict with each other or with the file's format."""
    given = _get_given_arguments(args)
    for name, formats in _FORMATS_BY_ARGUMENT.items():
        if name in given and args.format not in formats:
            return f"{format_flag(name)} does not apply to the format {args.format}"
    needs_response = args.command != "predict" and args.format != "libsvm"
    if needs_response and ("target" in given) == ("formula" in given):
        return "pass either --target or --formula"
    if "formula" in given and "features" in given:
        return "a formula names the features, so pass no --features beside it"
    if given.get("family") == "multilabel" and len(args.target or ()) < 2:
        return "--family multilabel needs a column for each label, as in --target A,B,C"
    return None


def get_file_options(args: argparse.Namespace) -> FileOptions:
    given = _get_given_arguments(args)
    fields = {name: getattr(args, name) for name in FileOptions._fields if name in given}
    return FileOptions(**fields, keeps_empty_rows=args.command == "predict")
