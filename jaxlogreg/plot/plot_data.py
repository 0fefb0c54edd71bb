"""A model and its data, prepared for a plot over one or two features."""

from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.errors import make_nonfinite_error
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.encoding_inference import infer_encoding
from jaxlogreg.inputs.frames import Columns
from jaxlogreg.inputs.gathering import drop_rows
from jaxlogreg.matrices.base import HostDesign, take_dense_rows
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.plot.style import COLOURS, GREY, Axes, escape_text

if TYPE_CHECKING:
    from matplotlib.legend import Legend

type FeatureMap = Callable[[Vector], Container]

# More points than this only overlap.
_MAX_POINTS = 4000
_GRID_SIZE = 300


class ScatterStyle(TypedDict):
    s: float
    alpha: float
    linewidths: float


class PlotData:
    """A model, the features that it is drawn over, and the sample of rows that is drawn.

    A formula of numeric variables is drawn over the columns that it reads. Lines are at the mean
    offset, unless the offset is one of those columns.
    """

    def __init__(
        self,
        fit: Fit,
        data: tuple[Container, ArrayLike | None, ArrayLike | None],
        feature_map: FeatureMap | None,
        feature_counts: tuple[int, ...],
    ) -> None:
        """`data` is X, y and the offset. `feature_counts` has those that the plot supports."""
        (X, y, offset), schema = data, fit.schema
        weights = None if y is None else schema.get_weights_name(X)
        # With a feature map, X does not have the columns of the model's encoding.
        reader = schema._replace(encoding=None) if feature_map else schema
        inputs = reader.gather_rows(X, y, weights, offset)
        if inputs.labelled_rows is not None:
            inputs = drop_rows(inputs, ~np.isin(np.arange(inputs.n_rows), inputs.labelled_rows))
        self.fit, self._inputs, self._feature_map = fit, inputs, feature_map
        self._formula_columns: list[str] = []
        encoding = self._choose_encoding(inputs.X)
        design = encoding.build_design(inputs.X) if isinstance(inputs.X, Columns) else inputs.X  # type: ignore[union-attr]
        row_count, self.feature_count = map(int, design.shape)
        if self.feature_count not in feature_counts or row_count == 0:
            raise ValueError(
                f"this plot needs X with {' or '.join(map(str, feature_counts))} column(s) and "
                f"some rows, not shape {design.shape}. For a model on features made from those, "
                "pass the raw columns and feature_map. For any model, probability_curve takes "
                "along=, the variable to draw."
            )
        self.X = take_dense_rows(design)
        if entry := Dense(self.X).find_nonfinite_entry():
            raise make_nonfinite_error("X", entry[2], *entry[:2])
        is_offset_drawn = dict(schema.named).get("offset") in self._formula_columns
        self.offsets = None if is_offset_drawn else schema.validate_offset(inputs.offset)
        self.mean_offset = None if self.offsets is None else float(self.offsets.mean())
        self.offset_label = f" at offset {self.mean_offset:.3g}" if np.any(self.offsets) else ""
        self.compute_logits(self.X[:1])
        rng = np.random.default_rng(0)
        self.drawn_rows = np.sort(rng.choice(row_count, min(row_count, _MAX_POINTS), replace=False))
        numbered = [f"x{column}" for column in range(self.feature_count)]
        self.names = list(map(escape_text, numbered if encoding is None else encoding.names))
        size, alpha = (24, 0.7) if len(self.drawn_rows) <= 500 else (9, 0.5)
        self.scatter_style = ScatterStyle(s=size, alpha=alpha, linewidths=0)

    def _choose_encoding(self, X: Columns | HostDesign) -> Encoding | None:
        """Return the encoding of the features that are drawn."""
        encoding = None if self._feature_map else self.fit.schema.encoding
        if not isinstance(X, Columns):
            return encoding
        if encoding is None:
            return infer_encoding(X, X.names)
        if encoding.formula is None or any(variable.levels for variable in encoding.variables):
            return encoding
        X.require(encoding.columns)
        self._formula_columns = encoding.columns
        return infer_encoding(X, encoding.columns)

    def to_model_input(self, points: Vector) -> Container:
        if self._formula_columns:
            return Columns(dict(zip(self._formula_columns, points.T, strict=True)))
        return self._feature_map(points) if self._feature_map else Dense(points)

    def compute_logits(self, points: Vector, offsets: Vector | None = None) -> Vector:
        offset = self.mean_offset if offsets is None else offsets
        self.fit.require_probabilities("A plot of predictions")
        if self.fit.family.shares_slopes:
            # An ordinal model has no logit for each class, and these serve as well.
            probabilities = self.fit.predict_proba(self.to_model_input(points), offset=offset)
            return np.log(probabilities.clip(np.finfo(float).tiny))
        return self.fit.decision_function(self.to_model_input(points), offset=offset)

    def make_grid(self, column: int) -> Vector:
        values = self.X[self.drawn_rows, column]
        # A formula's logarithm or spline may be undefined beyond the data.
        margin = 0 if self._formula_columns else 0.04 * (np.ptp(values) or 1)
        return np.linspace(values.min() - margin, values.max() + margin, _GRID_SIZE)

    def draw_classes(self, ax: Axes, heights: Vector | None = None) -> None:
        """Scatter the drawn rows by true class, at `heights` or by default at their targets.

        A soft label of more than two classes is drawn as its largest class.
        """
        schema = self.fit.schema._replace(n_columns=self.feature_count)
        targets = schema.build_table(self._inputs._replace(X=Dense(self.X))).block.y
        targets, prefix = targets[..., self.drawn_rows].astype(float), "y = "
        if targets.ndim == 2:
            targets, prefix = targets.argmax(0), "y is mostly "
        x, y = self.X[self.drawn_rows, 0], targets if heights is None else heights
        if ((targets > 0) & (targets < 1)).any():
            label = "Observed proportion"
            ax.scatter(x, y, c=targets, cmap="cividis", label=label, **self.scatter_style)
            return
        labels = self.fit.labels.decode(np.arange(len(self.fit.classes))).tolist()
        for target, colour, marker in zip(range(len(labels)), cycle(COLOURS), cycle("o^sDvP")):
            rows, label = targets == target, prefix + escape_text(labels[target])
            ax.scatter(
                x[rows], y[rows], color=colour, marker=marker, label=label, **self.scatter_style
            )

    def draw_boundary(self, ax: Axes, threshold: float) -> None:
        """Draw it as a contour, which handles curved and vertical boundaries."""
        x, y = np.meshgrid(self.make_grid(0), self.make_grid(1))
        logits, is_visible = self.compute_logits(np.column_stack([x.ravel(), y.ravel()])), False
        for margins in [logits] if self.fit.is_binary else _compute_class_margins(logits):
            if margins.min() < threshold < margins.max():
                heights, is_visible = margins.reshape(x.shape), True
                ax.contour(x, y, heights, levels=[threshold], colors="black", linestyles="-")
        label = f"Fitted boundary{self.offset_label}" + ("" if is_visible else " (out of view)")
        ax.plot([], [], color="black", label=label)
        ax.set(xlim=x[0, [0, -1]], ylim=y[[0, -1], 0], ylabel=self.names[1])

    def draw_crossings(self, ax: Axes, threshold: float, height: float, label: str) -> None:
        """Mark where the logit of a one-feature model crosses `threshold`."""
        x = self.make_grid(0)
        margins = self.compute_logits(x[:, None]) - threshold
        ax.axhline(height, color=GREY, linestyle=":", linewidth=1)
        for index in np.flatnonzero(np.diff(margins >= 0)):
            fraction = margins[index] / (margins[index] - margins[index + 1])
            crossing = x[index] + (x[1] - x[0]) * fraction
            text = f"{label} at {self.names[0]} = {crossing:.4g}"
            ax.plot(crossing, height, "D", color="black", markerfacecolor="white", label=text)

    def add_legend(
        self, ax: Axes, location: Literal["best", "upper left", "upper right"] = "best"
    ) -> "Legend":
        """Also label the x axis."""
        ax.set_xlabel(self.names[0])
        is_sampled = len(self.drawn_rows) < len(self.X)
        title = f"{len(self.drawn_rows):,} of {len(self.X):,} rows" if is_sampled else None
        return ax.legend(loc=location, title=title, fontsize="small", title_fontsize="small")

    @property
    def probability_label(self) -> str:
        return f"Probability that y = {escape_text(self.fit.positive)}"


def _compute_class_margins(logits: Vector) -> list[Vector]:
    """Return, for each class that is predicted somewhere, its logit minus the largest other one."""
    second, first = np.sort(logits)[:, -2:].T
    predicted = logits.argmax(axis=1)
    return [
        logits[:, index] - np.where(predicted == index, second, first)
        for index in np.unique(predicted)
    ]
