"""The library's keyword options that have a command-line flag. A new one is a line of OPTIONS."""

import argparse
from collections.abc import Callable
from typing import Literal, NamedTuple

# Where an option is passed. "model": to `fit` and `compare`. Others: to that function.
type Scope = Literal["model", "fit", "summary", "evaluate"]


class Option(NamedTuple):
    """An option that is not given is not passed, so that the library's default applies."""

    # The library's keyword; `--weights-are` for `weights_are`.
    name: str
    help: str
    # The function that parses the value, its choices, or None for a switch.
    parser: Callable[[str], object] | tuple[str, ...] | None = str
    metavar: str | None = None
    scope: Scope = "model"
    # What the text refers to: a class (or a dict's keys do), or columns of numbers or of labels.
    refers_to: Literal["class", "numeric_column", "label_column"] | None = None

    @property
    def flag(self) -> str:
        return format_flag(self.name)

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        if self.parser is None:
            parser.add_argument(self.flag, action="store_true", default=None, help=self.help)
        elif isinstance(self.parser, tuple):
            parser.add_argument(self.flag, choices=self.parser, help=self.help)
        else:
            parser.add_argument(self.flag, type=self.parser, metavar=self.metavar, help=self.help)


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_pairs[T](text: str, parse_value: Callable[[str], T], example: str) -> dict[str, T]:
    try:
        pairs = (part.rsplit("=", 1) for part in text.split(","))
        return {name.strip(): parse_value(value) for name, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not {example}") from None


def parse_assignments(text: str) -> dict[str, float]:
    return _parse_pairs(text, float, "like age=0,dose=2")


def parse_class_weight(text: str) -> str | dict[str, float]:
    return text if text == "balanced" else parse_assignments(text)


def parse_bounds(text: str) -> float | dict[str, float]:
    try:
        return float(text)
    except ValueError:
        return parse_assignments(text)


def parse_groups(text: str) -> str | dict[str, str]:
    if text in ("terms", "classes"):
        return text
    return _parse_pairs(text, str.strip, "terms, classes, or like height=size,weight=size")


_FAMILIES = "binomial", "multinomial", "multilabel", "ordinal", "conditional"
UNSEEN = Option(
    "unseen", "for a new level at prediction", ("error", "baseline", "nan"), scope="fit"
)
OPTIONS = [
    Option("family", "by default by the target", _FAMILIES),
    Option("groups", "the matched sets of a conditional fit", str, "COL", refers_to="label_column"),
    Option("positive", "the class to model; by default the last", str, "LABEL", refers_to="class"),
    Option("baseline", "the reference among 3 or more classes", str, "LABEL", refers_to="class"),
    Option("weights", "counts, trials or sampling weights", str, "COL", refers_to="numeric_column"),
    Option("weights_are", "standard errors need it for integer weights", ("counts", "sampling")),
    Option("offset", "a column to add to the log-odds", str, "COL", refers_to="numeric_column"),
    Option("l2", "the ridge penalty", float),
    Option("l1", "the lasso penalty", float),
    Option("standardize", "penalise columns as if of unit variance", None),
    Option("penalty_factors", "0 leaves a column unpenalised", parse_assignments, "A=0,B=2"),
    Option(
        "class_weight", "balanced, or factors", parse_class_weight, "A=1,B=5", refers_to="class"
    ),
    Option("label_smoothing", "the fraction spread over all classes", float, "EPS", "fit"),
    Option("l1_groups", "group lasso: terms, classes or A=G,B=G", parse_groups, "GROUPS"),
    Option("lower_bounds", "on all coefficients, or A=0,B=-1", parse_bounds, "BOUNDS"),
    Option("upper_bounds", "on all coefficients, or A=0,B=1", parse_bounds, "BOUNDS"),
    Option("firth", "Firth's correction, finite on separated data", None),
    Option("device", "where to compute", ("cpu", "gpu")),
    Option("solver", "auto (the default), newton, lbfgs, ...", str, "NAME", "fit"),
    UNSEEN,
    Option("cov", "model, HC0, HC1, HC3 or sampling", str, "TYPE", "summary"),
    Option("clusters", "one or two cluster columns", parse_names, "A,B", "summary", "label_column"),
    Option("strata", "a survey's stratum column", str, "COL", "summary", "label_column"),
    Option("top_k", "also report the top-K accuracy", int, "K", "evaluate"),
]


def get_given_options(args: argparse.Namespace, *scopes: Scope) -> dict[Option, object]:
    """Return the value of each option in `scopes` that the command line has."""
    values = {option: getattr(args, option.name, None) for option in OPTIONS}
    return {
        option: value
        for option, value in values.items()
        if option.scope in scopes and value is not None
    }
