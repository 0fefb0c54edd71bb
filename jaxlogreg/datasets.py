"""Generated data with a known answer, for examples and benchmarks."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.inputs.validation import as_count, as_number

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Matrix = NDArray[np.float64] | csr_array[np.float64, tuple[int, int]]


class Dataset(NamedTuple):
    X: Matrix
    y: NDArray[np.int64]


class Line(NamedTuple):
    intercept: float
    slope: float

    def __call__(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        return self.intercept + self.slope * x


class Bands(NamedTuple):
    X: NDArray[np.float64]
    y: NDArray[np.int64]
    line: Line


def two_bands(
    n_rows: int = 1000,
    seed: int = 0,
    *,
    intercept: float = 1.0,
    slope: float = 0.5,
    x_range: tuple[float, float] = (0.0, 10.0),
    distance: float = 1.0,
    spread: float = 0.8,
) -> Bands:
    """Points alternately above a line (class 1) and below it (class 0).

    x is uniform on `x_range`. Each point's offset from the line is normal, with mean `distance`
    and standard deviation `spread`, so the bands overlap and the line is the best boundary.
    """
    rng, noise = _draw_normal(n_rows, 1, seed)
    line, x = Line(intercept, slope), rng.uniform(*x_range, n_rows)
    y = 1 - np.arange(n_rows) % 2
    offset = as_number("distance", distance) + as_number("spread", spread) * noise[:, 0]
    return Bands(np.column_stack([x, line(x) + (2 * y - 1) * offset]), y, line)


def independent(n_rows: int, n_columns: int, seed: int = 0) -> Dataset:
    """Independent standard normal columns and balanced classes: a well-conditioned problem."""
    rng, X = _draw_normal(n_rows, n_columns, seed)
    return Dataset(X, _draw_outcomes(_draw_logits(X, rng), rng))


def correlated(
    n_rows: int, n_columns: int, seed: int = 0, correlation: float = 0.9, n_classes: int = 2
) -> Dataset:
    """Columns in mixed units, like real measurements.

    Adjacent columns have the given correlation, standard deviations range from 0.01 to 100, and
    means are up to three standard deviations from zero.
    """
    correlation = as_number("correlation", correlation, at_most=1)
    rng, X = _draw_normal(n_rows, n_columns, seed)
    lag = np.arange(n_columns) - np.arange(n_columns)[:, None]
    mixing = np.triu(correlation ** np.abs(lag))
    mixing[1:] *= np.sqrt(1 - correlation**2)
    for part in np.array_split(X, 1 + X.size // 2**20):
        part[:] = part @ mixing
    if as_count("n_classes", n_classes, least=2) == 2:
        y = _draw_outcomes(_draw_logits(X, rng), rng)
    else:
        logits = np.array([_draw_logits(X, rng) for _ in range(n_classes)])
        y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    X += rng.uniform(-3, 3, n_columns)
    X *= 10 ** rng.uniform(-2, 2, n_columns)
    return Dataset(X, y)


def rare_events(
    n_rows: int, n_columns: int, seed: int = 0, rate: float = 0.03, rarest: float = 2e-4
) -> Dataset:
    """A fraction `rate` of positives; half the columns are 0/1, with frequencies to `rarest`."""
    rate = as_number("rate", rate, positive=True, at_most=0.5)
    rarest = as_number("rarest", rarest, positive=True, at_most=1)
    rng, X = _draw_normal(n_rows, n_columns, seed)
    n_indicators = n_columns // 2
    continuous, indicators = X[:, : n_columns - n_indicators], X[:, n_columns - n_indicators :]
    for part in np.array_split(indicators, 1 + indicators.size // 2**20):
        part[:] = rng.random(part.shape) < np.geomspace(0.3, rarest, n_indicators)
    logit = _draw_logits(continuous, rng) + indicators @ rng.normal(0, 0.5, n_indicators)
    latent = logit + rng.logistic(size=n_rows)
    y = (latent > np.quantile(latent, 1 - rate)).astype(np.int64)
    for outcome in (0, 1):
        # An indicator that is 1 in only one class would separate the data.
        rows = np.flatnonzero(y == outcome)
        indicators[rng.choice(rows, n_indicators), np.arange(n_indicators)] = 1
    return Dataset(X, y)


def power_law(n_rows: int, n_columns: int, seed: int = 0, per_row: int = 40) -> Dataset:
    """A CSR array like counts of words: column j is drawn with probability about 1/j."""
    from scipy.sparse import csr_array

    rng, values = _draw_normal(n_rows, as_count("per_row", per_row), seed)
    ranks = (as_count("n_columns", n_columns) + 1) ** rng.random(values.size)
    row_starts = np.arange(0, values.size + 1, per_row)
    entries = abs(values).ravel(), ranks.astype(np.int32) - 1, row_starts.astype(np.int32)
    X = csr_array(entries, (n_rows, n_columns))
    X.sum_duplicates()
    logit = _draw_logits(X, rng)
    return Dataset(X, _draw_outcomes(logit - logit.mean(), rng))


def _draw_normal(
    n_rows: int, n_columns: int, seed: int
) -> tuple[np.random.Generator, NDArray[np.float64]]:
    rng = np.random.default_rng(seed)
    shape = as_count("n_rows", n_rows, least=2), as_count("n_columns", n_columns)
    return rng, rng.standard_normal(shape)


def _draw_logits(X: Matrix, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return logits with a standard deviation of 1.5, for a Bayes accuracy of about 75%."""
    logit = X @ rng.standard_normal(X.shape[1:])
    return np.asarray(1.5 * logit / logit.std())


def _draw_outcomes(logit: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.int64]:
    return (logit + rng.logistic(size=len(logit)) > 0).astype(np.int64)
