"""The data that is timed."""

import functools
import json
import pickle
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bench.worker import NpyFile
from jaxlogreg import datasets

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def draw_labels(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a label a row from `logits`, of shape (rows,) or (classes, rows)."""
    logits = 1.5 * (logits - logits.mean(-1, keepdims=True)) / logits.std()
    if logits.ndim == 1:
        return (logits + rng.logistic(size=len(logits)) > 0).astype(np.int64)
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)


def make_factors(n_rows: int, n_columns: int, seed: int, n_classes: int = 2) -> tuple[Any, Any]:
    """Columns of one scale that share eight strong factors, as genes or spectra do."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns))
    X += rng.standard_normal((n_rows, 8)) @ rng.normal(0, 0.5, (8, n_columns))
    coef = rng.standard_normal(n_columns if n_classes == 2 else (n_classes, n_columns))
    return X, draw_labels(coef @ X.T, rng)


def make_embeddings(n_rows: int, n_columns: int, seed: int, n_classes: int = 2) -> tuple[Any, Any]:
    """Overlapping classes in a rotated Gaussian, with a nonzero mean and power-law variances."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    X = rng.standard_normal((n_rows, n_columns))
    X += rng.normal(0, 3 / np.sqrt(n_columns), (n_classes, n_columns))[y]
    rotation = np.linalg.qr(rng.standard_normal((n_columns, n_columns)))[0]
    column_stds = np.arange(1, n_columns + 1) ** -0.6
    return X @ (column_stds[:, None] * rotation) + rng.normal(0, 0.05, n_columns), y


def make_tfidf(n_rows: int, n_columns: int, seed: int) -> tuple[Any, Any]:
    """Documents of 100 words, weighted by inverse document frequency, with unit norm."""
    rng, X = np.random.default_rng(seed), datasets.power_law(n_rows, n_columns, seed, 100).X
    X.data *= 1 + np.log((1 + n_rows) / (1 + np.bincount(X.indices, None, n_columns)))[X.indices]
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    return X, draw_labels(X @ rng.standard_normal(n_columns), rng)


def make_documents(n_rows: int, n_columns: int, seed: int) -> tuple[Any, Any]:
    """Documents of 1 to 900 words, about 70 on average as in RCV1, with unit norm."""
    from scipy.sparse import csr_array

    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(3.9, 0.95, n_rows), 1, 900).astype(int)
    frequencies = rng.permutation(1 / (np.arange(n_columns) + 10))
    rows = np.repeat(np.arange(n_rows, dtype=np.int32), lengths)
    columns = rng.choice(n_columns, len(rows), p=frequencies / frequencies.sum()).astype(np.int32)
    X = csr_array((rng.uniform(0.2, 1.2, len(rows)), (rows, columns)), (n_rows, n_columns))
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    return X, draw_labels(X @ rng.standard_normal(n_columns), rng)


def make_frame(
    n_rows: int, n_columns: int, seed: int, levels: tuple[int, ...] = (), skew: float = 1.0
) -> tuple[Any, Any]:
    """Numeric columns x0, x1, ..., then categorical c0, c1, ... with power-law level counts."""
    rng = np.random.default_rng(seed)
    numbers = rng.standard_normal((n_rows, n_columns))
    X, logit = pd.DataFrame(numbers).add_prefix("x"), numbers @ rng.standard_normal(n_columns)
    for index, count in enumerate(min(count, n_rows // 10) for count in levels):
        sizes = np.arange(1.0, count + 1) ** -skew
        codes = rng.choice(count, n_rows, p=sizes / sizes.sum())
        codes[rng.choice(n_rows, count, replace=False)] = np.arange(count)
        X[f"c{index}"] = pd.Categorical.from_codes(codes, [f"v{code:06}" for code in range(count)])
        logit += rng.standard_normal(count)[codes]
    return X, draw_labels(logit, rng)


def make_widths(n_rows: int, n_columns: int, seed: int) -> tuple[Any, Any]:
    """Lists of 50 data sets, from 2 columns up."""
    counts = np.linspace(2, n_columns, 50).astype(int).tolist()
    return tuple(zip(*(datasets.independent(n_rows, n, seed + n) for n in counts), strict=True))


def make_separated(n_rows: int, n_columns: int, seed: int) -> tuple[Any, Any]:
    """A linear combination of all columns determines y."""
    X = datasets.correlated(n_rows, n_columns, seed).X
    score = X @ (np.random.default_rng(seed).standard_normal(n_columns) / X[:1000].std(axis=0))
    return X, (score > np.median(score)).astype(np.int64)


def make_nearly_separated(n_rows: int, n_columns: int, seed: int) -> tuple[Any, Any]:
    """One column is 1 in ten rows, all positive."""
    X, y = datasets.correlated(n_rows, n_columns, seed)
    X[:, -1] = np.isin(np.arange(n_rows), np.flatnonzero(y)[:10])
    return X, y


def make_collinear(n_rows: int, n_columns: int, seed: int) -> tuple[Any, Any]:
    X, y = datasets.correlated(n_rows, n_columns, seed)
    X[:, -1] = X[:, 0] + X[:, 1]
    return X, y


def _read_real_data(name: str) -> tuple[Any, Any]:
    case = json.loads((SHARED_DATA / "reference.json").read_text())[name]
    table = pd.read_csv(SHARED_DATA / case["file"])[[*case["features"], case["target"]]].dropna()
    X = pd.get_dummies(table[case["features"]], columns=case["categorical"], drop_first=True)
    return np.ascontiguousarray(X, float), np.unique(table[case["target"]], return_inverse=True)[1]


_GENERATORS = {
    generator.__name__.removeprefix("make_"): generator
    for generator in (
        *(datasets.correlated, datasets.independent, datasets.rare_events, datasets.power_law),
        *(make_factors, make_embeddings, make_tfidf, make_frame, make_widths),
        *(make_documents, make_separated, make_nearly_separated, make_collinear),
    )
} | {"even_frame": functools.partial(make_frame, skew=0.3)}

_NEIGHBOUR_KINDS = {
    "correlated": "factors",
    "independent": "factors",
    "factors": "embeddings",
    "embeddings": "factors",
    "tfidf": "power_law",
    "power_law": "tfidf",
    "documents": "tfidf",
    "frame": "even_frame",
}


def _to_table(X: Any, y: Any) -> pd.DataFrame:
    return (X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).add_prefix("x")).assign(y=y)


def _to_polars(X: Any) -> Any:
    import polars as pl

    return pl.DataFrame(X)


def _write_csv(X: Any, y: Any, path: str) -> None:
    import duckdb

    duckdb.from_df(_to_table(X, y).round(5)).write_csv(path)


def _write_libsvm(X: Any, y: Any, path: str) -> None:
    from sklearn.datasets import dump_svmlight_file

    dump_svmlight_file(X, y, path, zero_based=False)


# The container of X. A "table" also contains y; for a file, X is its path.
_CONVERTERS = {
    "": lambda X, y: X,
    "float32": lambda X, y: X.astype(np.float32),
    "integers": lambda X, y: (10 * X / X.std(axis=0)).astype(np.int32),
    "booleans": lambda X, y: np.median(X, axis=0) < X,
    "Fortran order": lambda X, y: np.asfortranarray(X),
    "pandas": lambda X, y: pd.DataFrame(X),
    "polars": lambda X, y: _to_polars(X),
    "table": _to_table,
}
_FILE_WRITERS = {"csv": _write_csv, "libsvm": _write_libsvm}


@dataclass(frozen=True)
class Case:
    """With no rows, `kind` names a real data set in reference.json."""

    kind: str
    n_rows: int = 0
    n_columns: int = 0
    n_classes: int = 2
    container: str = ""
    levels: tuple[int, ...] = ()
    seed: int = 1

    @property
    def name(self) -> str:
        shape = f"{self.n_rows:,} × {self.n_columns:,} " * (self.n_rows > 0)
        levels = f" with {sum(self.levels):,} levels" * bool(self.levels)
        classes = f" in {self.n_classes} classes" * (self.n_classes > 2)
        container = f", {self.container}" * bool(self.container)
        return f"{shape}{self.kind.replace('_', ' ')}{levels}{classes}{container}"

    def scale_rows(self, scale: float) -> Self:
        """Multiply the row count by `scale`. Below 1, the column count shrinks with it."""
        if scale == 1 or not self.n_rows:
            return self
        n_rows = max(int(self.n_rows * scale), min(self.n_rows, 1000))
        n_columns = max(int(self.n_columns * min(n_rows / self.n_rows, 1)), min(self.n_columns, 20))
        return replace(self, n_rows=n_rows, n_columns=n_columns)

    def make_neighbour(self) -> Self:
        """Return a case from a second generator, with a similar shape."""
        kind, levels = _NEIGHBOUR_KINDS.get(self.kind, self.kind), self.levels
        shape = int(0.7 * self.n_rows), int(1.3 * self.n_columns)
        levels = tuple(int(1.3 * count) for count in levels)
        return type(self)(kind, *shape, self.n_classes, self.container, levels, self.seed + 1)

    def generate_data(self) -> tuple[Any, Any]:
        if not self.n_rows:
            return _read_real_data(self.kind)
        options = {"n_classes": self.n_classes} if self.n_classes > 2 else {}
        options |= {"levels": self.levels} if self.levels else {}
        return _GENERATORS[self.kind](self.n_rows, self.n_columns, self.seed, **options)

    def write_data(self, directory: Path) -> Path:
        """Return the path of X and y for `load_variables`, writing the file if it is absent."""
        path = directory / "-".join(map(str, astuple(self)))
        if not path.exists():
            X, y = self.generate_data()
            if self.container in _FILE_WRITERS:
                _FILE_WRITERS[self.container](X, y, stored_X := f"{path}.{self.container}")
            elif isinstance(stored_X := _CONVERTERS[self.container](X, y), np.ndarray):
                np.save(f"{path}.npy", stored_X)
                stored_X = NpyFile(f"{path}.npy")
            path.write_bytes(pickle.dumps({"X": stored_X, "y": y}))
        return path
