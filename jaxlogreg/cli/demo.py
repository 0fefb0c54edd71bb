"""`jaxlogreg demo`: split, fit, evaluate and compare, on generated data."""

import argparse

import jaxlogreg as jlr
from jaxlogreg.cli.output import create_figure, save_figure


def run_command(args: argparse.Namespace) -> int:
    figure = create_figure(args.plot)
    X, y, true_boundary = jlr.datasets.two_bands(2000)
    train, validation, test = jlr.split(X, y)
    sizes = (len(part.indices) for part in (train, validation, test))
    print("Two noisy bands, above and below the line x1 = {:g} + {:g} x0.".format(*true_boundary))
    print("Rows: {:,} for training, {:,} for validation, {:,} for the test.\n".format(*sizes))

    fit = jlr.fit(train.X, train.y)
    intercept, slope = -fit.params[:2] / fit.params[2]
    print(f"{fit}\nFitted boundary: x1 = {intercept:.3f} + {slope:.3f} x0\n")
    print(f"On the test set:\n{jlr.evaluate(fit, test.X, test.y)}\n", flush=True)

    comparison = jlr.compare(train.X, train.y)
    print(f"Every solver on the training set:\n{comparison}")
    if figure is not None:
        left, right = figure.subplots(1, 2)
        jlr.plot.decision_boundary(fit, test.X, test.y, true_boundary=true_boundary, ax=left)
        jlr.plot.convergence(comparison, "passes", ax=right)
        left.set_title("The test set")
        save_figure(figure, args.plot)
    return 0
