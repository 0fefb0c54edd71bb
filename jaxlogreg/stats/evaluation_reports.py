"""What `evaluate` returns."""

from dataclasses import asdict, dataclass

from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.formatting import Grid, Report, format_count, format_number
from jaxlogreg.inputs.columns import Level

# With more classes, a printed report leaves out the table that has a row for each.
_MAX_PRINTED_CLASSES = 30


class _MetricReport(Report):
    def __str__(self) -> str:
        heading, *grids = self._sections()
        return f"{heading}\n" + "\n\n".join(map(str, grids))


@dataclass(frozen=True, repr=False)
class Evaluation(_MetricReport):
    """Counts are sums of weights. Rates are fractions, and NaN where there are no cases."""

    n: float
    positives: float
    negatives: float
    accuracy: float
    sensitivity: float
    specificity: float
    false_positives: float
    false_negatives: float
    log_loss: float
    auc: float
    brier: float
    baseline_accuracy: float
    cutoff: float
    positive: Level
    precision: float
    recall: float
    f1: float
    average_precision: float
    calibration_slope: float

    def to_columns(self) -> dict[str, list[float | Level]]:
        """Return one row, so that the frames of several models can be concatenated."""
        return {name: [value] for name, value in asdict(self).items()}

    def _sections(self) -> list[str | Grid]:
        heading = (
            f"{format_count(self.n)} cases: {format_count(self.positives)} positive "
            f"(y = {self.positive!r}), {format_count(self.negatives)} negative; "
            f"cut-off {self.cutoff:g}"
        )
        rows = [
            ("Accuracy", _format_rate(self.accuracy)),
            ("  on positive cases (sensitivity)", _format_rate(self.sensitivity)),
            ("  on negative cases (specificity)", _format_rate(self.specificity)),
            ("  of always guessing the larger class", _format_rate(self.baseline_accuracy)),
            ("False positives", format_count(self.false_positives)),
            ("False negatives", format_count(self.false_negatives)),
            ("Log loss", f"{self.log_loss:.4f}"),
            ("AUC", format_number(self.auc, ".4f", "undefined")),
            ("Brier score", f"{self.brier:.4f}"),
            *_format_shared_rows(self),
        ]
        return [heading, Grid(rows, has_header=False)]


@dataclass(frozen=True, eq=False, repr=False)
class ClassEvaluation(_MetricReport):
    """For more than two classes. `confusion[i, j]` is the cases of class i predicted as j.

    `precision`, `recall`, `f1` and `average_precision` are means over the classes that occur.
    `calibration_slope` is that of the most probable class. `confusion` is None past 2,000 classes,
    and `average_precision` is NaN past 2²⁶ rows times classes.
    """

    n: float
    classes: NDArray[Level]
    confusion: Vector | None
    accuracy: float
    class_accuracy: Vector
    log_loss: float
    brier: float
    baseline_accuracy: float
    precision: float
    recall: float
    f1: float
    average_precision: float
    calibration_slope: float
    class_sizes: Vector
    class_precision: Vector
    class_f1: Vector
    top_k: int | None
    top_k_accuracy: float | None

    def to_columns(self) -> dict[str, NDArray[Level]]:
        """Return a row for each true class."""
        columns = {
            "class": self.classes,
            "n": self.class_sizes,
            "accuracy": self.class_accuracy,
        }
        if self.confusion is None:
            return columns
        predicted = zip(self.classes, self.confusion.T, strict=True)
        return columns | {f"predicted {label}": counts for label, counts in predicted}

    def _sections(self) -> list[str | Grid]:
        rows = [
            ("Accuracy", _format_rate(self.accuracy)),
            ("  of always guessing the largest class", _format_rate(self.baseline_accuracy)),
            ("Log loss", f"{self.log_loss:.4f}"),
            ("Brier score", f"{self.brier:.4f}"),
            *_format_shared_rows(self),
        ]
        if self.top_k_accuracy is not None:
            rows.insert(2, (f"Top-{self.top_k} accuracy", _format_rate(self.top_k_accuracy)))
        heading = f"{format_count(self.n)} cases in {len(self.classes):,} classes"
        if self.confusion is None or len(self.classes) > _MAX_PRINTED_CLASSES:
            return [heading, Grid(rows, has_header=False)]
        labels = [str(label) for label in self.classes]
        matrix = [["True \\ predicted", *labels, "Accuracy"]]
        for label, row, rate in zip(labels, self.confusion, self.class_accuracy, strict=True):
            matrix.append([label, *map(format_count, row), _format_rate(rate)])
        return [heading, Grid(rows, has_header=False), Grid(matrix)]


@dataclass(frozen=True, eq=False, repr=False)
class LabelEvaluation(_MetricReport):
    """For a multilabel fit. `by_label` has the `Evaluation` of each of `classes`.

    A field that an `Evaluation` has too is the mean over the labels for which it is defined, except
    that a label that occurs and is never predicted has precision 0.
    """

    n: float
    classes: NDArray[Level]
    by_label: list[Evaluation]
    accuracy: float
    log_loss: float
    auc: float
    brier: float
    precision: float
    recall: float
    f1: float
    average_precision: float
    calibration_slope: float
    # The fraction of the rows whose labels are all correct; and F1 of all labels' cases together.
    subset_accuracy: float
    micro_f1: float

    def to_columns(self) -> dict[str, list[float | Level]]:
        """Return a row for each label."""
        rows = list(map(asdict, self.by_label))
        columns = {name: [row[name] for row in rows] for name in rows[0] if name != "positive"}
        return {"label": self.classes.tolist()} | columns

    def _sections(self) -> list[str | Grid]:
        rows = [
            ("Accuracy, macro average", _format_rate(self.accuracy)),
            ("Rows with every label right", _format_rate(self.subset_accuracy)),
            ("Log loss", f"{self.log_loss:.4f}"),
            ("AUC, macro average", format_number(self.auc, ".4f", "undefined")),
            ("Brier score", f"{self.brier:.4f}"),
            *_format_shared_rows(self),
            ("F1, micro average", format_number(self.micro_f1, ".4f", "undefined")),
        ]
        heading = f"{format_count(self.n)} cases with {len(self.classes):,} labels"
        if len(self.classes) > _MAX_PRINTED_CLASSES:
            return [heading, Grid(rows, has_header=False)]
        table = [["Label", "Positives", "Precision", "Recall", "AUC"]]
        for label, each in zip(self.classes, self.by_label, strict=True):
            rates = map(_format_rate, (each.precision, each.recall))
            auc = format_number(each.auc, ".4f", "undefined")
            table.append([str(label), format_count(each.positives), *rates, auc])
        return [heading, Grid(rows, has_header=False), Grid(table)]


def _format_rate(value: float) -> str:
    return format_number(value, ".2%", "undefined")


def _format_shared_rows(
    report: Evaluation | ClassEvaluation | LabelEvaluation,
) -> list[tuple[str, str]]:
    suffix = "" if isinstance(report, Evaluation) else ", macro average"
    return [
        (f"Precision{suffix}", _format_rate(report.precision)),
        *([(f"Recall{suffix}", _format_rate(report.recall))] if suffix else []),
        (f"F1{suffix}", format_number(report.f1, ".4f", "undefined")),
        (f"Average precision{suffix}", format_number(report.average_precision, ".4f", "undefined")),
        ("Calibration slope", format_number(report.calibration_slope, ".3f", "undefined")),
    ]
