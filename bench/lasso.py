"""Lasso paths, beside the two libraries that are built for them."""

from typing import Any

import numpy as np

from bench import gaps
from bench.cases import Case
from bench.harness import Row, Target
from bench.worker import Competitor, Variables, make_subject
from jaxlogreg.backends.threads import N_THREADS

_N_PENALTIES = 50


def _make_lasso_grid(X: Any, y: Any) -> Variables:
    """Return glmnet's default range of penalties."""
    max_penalty = 1.000001 * abs((y - y.mean()) @ X).max() / len(y)
    min_ratio = 1e-4 if len(y) > X.shape[1] else 1e-2
    return {"penalties": max_penalty * np.geomspace(1, min_ratio, _N_PENALTIES), "penalty": "l1"}


def _make_peer(name: str, package: str, n_threads: int = 1) -> Competitor:
    setup = "from bench import lasso_peers"
    call = f"lasso_peers.fit_path({package!r}, X, y, penalties, tol, {n_threads})"
    return Competitor(name, setup, call, 1e-9, external_package=package)


_SUBJECT = make_subject("None, penalties, jlr.path(X, y, l1=penalties, tol=tol).params")
_PEERS = [
    _make_peer("adelie", "adelie"),
    _make_peer("adelie on all cores", "adelie", N_THREADS),
    _make_peer("glmnet", "glmnet"),
]

# Coordinate descent is fastest on independent columns.
ROWS = [
    Row(
        f"path of {_N_PENALTIES} lassos",
        Case("independent", *shape),
        _SUBJECT,
        _PEERS,
        _make_lasso_grid,
        gaps.make_path_gap,
        Target("later", 2, 4),
    )
    for shape in ((200_000, 100), (5_000, 1_000), (500, 20_000))
]
