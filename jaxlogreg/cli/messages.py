"""Messages on standard error, with the library's keyword options rewritten as flags."""

import re
import sys

from jaxlogreg.cli.options import OPTIONS, format_flag
from jaxlogreg.errors import COUNTS_ADVICE, LevelsError, SeparationError, StreamError

_COUNTS_ADVICE = 'If it counts k successes in n trials, pass --formula "I(k/n) ~ ..." --weights n.'


def print_message(message: object) -> None:
    print(f"jaxlogreg: {message}", file=sys.stderr)


def print_warning(message: Warning | str, *_: object, **__: object) -> None:
    """A replacement for `warnings.showwarning`."""
    print_message(_replace_keywords(str(message)))


def _replace_keywords(message: str) -> str:
    """Rewrite `weights_are="counts"` as `--weights-are counts`, and `firth=True` as `--firth`."""
    names = "|".join(option.name for option in OPTIONS)
    return re.sub(
        rf"""(?<![\w'"])({names})=(?:True\b|"(\w+)"|(?![\w'"]))""",
        lambda match: " ".join(filter(None, (format_flag(match[1]), match[2]))),
        message,
    )


def format_error(error: Exception) -> str:
    if isinstance(error, StreamError):
        return format_error(error.cause)
    if isinstance(error, LevelsError):
        return (
            f"column {error.column} {error.description}. Correct its values, or omit it with "
            "--features; or if these are categories, name it in --categorical."
        )
    if isinstance(error, SeparationError):
        flags = "--l2 or --firth" if error.is_binary else "--l2"
        counts_advice = f" {_COUNTS_ADVICE}" * (COUNTS_ADVICE in str(error))
        return (
            f"{error.description} Pass {flags}, or omit the cause with --features.{counts_advice}"
        )
    message = str(error).replace(COUNTS_ADVICE, _COUNTS_ADVICE)
    return _replace_keywords(message) or type(error).__name__
