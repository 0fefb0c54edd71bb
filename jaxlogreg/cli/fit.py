"""`jaxlogreg fit`."""

import argparse
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

import jaxlogreg as jlr
from jaxlogreg.cli.messages import format_error, print_message
from jaxlogreg.cli.options import get_given_options
from jaxlogreg.cli.output import create_figure, print_json, require_writable, save_figure
from jaxlogreg.cli.readers.base import FileTable
from jaxlogreg.cli.training import Dataset, TrainingData, load_training_data
from jaxlogreg.formatting import Grid
from jaxlogreg.inputs.frames import Columns
from jaxlogreg.solvers.registry import resolve_solver
from jaxlogreg.stats.summaries import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def run_command(
    args: argparse.Namespace, wait_for_table: Callable[[], FileTable] | None = None
) -> int:
    # These checks do not wait for the file.
    figure = create_figure(args.plot)
    resolve_solver(args.solver or "auto")
    if args.save:
        require_writable("--save", args.save, args.file)
    if not 0 <= args.test < 1:
        raise ValueError(f"--test must be a fraction below 1, such as 0.2, not {args.test:g}")
    if args.groups and (args.test or args.plot):
        raise ValueError(
            "--test and --plot need each row's probability, which a conditional fit does not have"
        )
    if args.family == "multilabel" and (args.plot or get_given_options(args, "summary")):
        raise ValueError(
            "--plot, --cov, --clusters and --strata are for one label. Pass its column alone."
        )

    data = load_training_data(args, wait_for_table, args.test, can_stream=True)
    fit = jlr.fit(**data.get_fit_arguments("model", "fit"))  # type: ignore[arg-type]
    if args.save:
        replace(fit, schema=fit.schema._replace(zero_based=args.zero_based)).save(args.save)
    summary = None if fit.label_results else _compute_summary(fit, data)
    if args.test and fit.is_penalised and args.unseen is None:
        # The penalised optimum of a level with no training row is 0.
        fit = replace(fit, schema=fit.schema.allow_unseen())
    report, split_name = None, "test" if args.test else "training"
    if (options := data.get_options("evaluate")) or not fit.family.has_groups:
        report = jlr.evaluate(fit, *data.test, **options)  # type: ignore[arg-type]
    if args.json:
        evaluation = {"judged_on": split_name, "report": asdict(report)} if report else {}
        print_json(_describe_fit(fit, summary) | evaluation)
    else:
        print(summary or _format_coefficients(fit))
        if report:
            print(f"\nOn the {split_name} rows:\n{report}")
    if figure is not None:
        _plot_fit(figure, fit, data.test)
        save_figure(figure, args.plot)
    return 0 if fit.converged else 1


def _compute_summary(fit: jlr.Fit, data: TrainingData) -> Summary | None:
    """Return None if standard errors are unavailable and no option asked for them."""
    options = data.get_options("summary")
    try:
        return jlr.summary(fit, *data.train, **options) if fit.converged else None  # type: ignore[arg-type]
    except ValueError as error:
        if options:
            raise
        print_message(format_error(error))
        return None


def _format_coefficients(fit: jlr.Fit) -> str:
    headers = ["coef"] if fit.params.ndim == 1 else map(str, fit.classes.tolist())
    named_params = zip(fit.names, np.atleast_2d(fit.params).T.tolist(), strict=True)
    rows = [[name, *(f"{value:.6g}" for value in values)] for name, values in named_params]
    response = f"{len(fit.classes)} {'labels' if fit.label_results else 'classes'}"
    response = f"the log-odds of {fit.positive}" if fit.is_binary else response
    return f"Logistic regression for {response} ({fit.status})\n\n{Grid([['', *headers], *rows])}"


def _describe_fit(fit: jlr.Fit, summary: Summary | None) -> dict[str, object]:
    fit_keys = "names", "params", "classes", "positive", "aliased", "cost", "converged", "n_iter"
    description = {key: getattr(fit, key) for key in fit_keys} | {"status": str(fit.status)}
    if fit.label_results:
        description["statuses"] = [str(result.status) for result in fit.label_results]
    if summary is not None:
        summary_keys = ["n", "loglik", "deviance", "null_deviance", "aic", "bic", "pseudo_r2"]
        if not fit.is_regularized:
            summary_keys += ["params", "std_errors", "z", "p_values", "lr_p_value"]
        description |= {key: getattr(summary, key) for key in summary_keys}
    return description


def _plot_fit(figure: "Figure", fit: jlr.Fit, data: Dataset) -> None:
    is_plain = (
        isinstance(data.X, Columns) and isinstance(data.y, str) and not fit.schema.needs_offset
    )
    column_count = fit.coef.shape[-1] * is_plain
    if column_count == 1 and fit.is_binary:
        jlr.plot.probability_curve(fit, *data, ax=figure.subplots())
    elif column_count in (1, 2):
        jlr.plot.decision_boundary(fit, *data, ax=figure.subplots())
    elif fit.is_binary:
        left, right = figure.subplots(1, 2)
        jlr.plot.roc(fit, *data, ax=left)
        jlr.plot.calibration(fit, *data, ax=right)
    else:
        jlr.plot.confusion(fit, *data, ax=figure.subplots())
