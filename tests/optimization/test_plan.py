"""The route that each kind of problem takes."""

import numpy as np
import pytest

from jaxlogreg.matrices.base import RowCost
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.optimization.plan import ProblemProperties, is_accelerator_faster, make_plan

RIDGE = {"has_l2": True, "has_free_columns": False}
LASSO = {"has_l1": True, "has_free_columns": False}


def dense(n_rows, n_columns, **properties):
    return ProblemProperties(
        n_rows, n_columns, Dense(np.empty((0, n_columns))).row_cost, **properties
    )


def words(n_columns, **properties):
    return ProblemProperties(
        100_000, n_columns, RowCost(50, 10_000, 50), is_dense=False, **properties
    )


ROUTES = [
    (dense(1000, 10), "Newton; rows in memory"),
    (dense(10_000, 60), "Newton; rows in memory"),
    (dense(10_000, 300), "L-BFGS, preconditioned by a Hessian; rows in memory"),
    (
        dense(10**6, 100),
        "L-BFGS, preconditioned by a Hessian, from a sample of 60,600 rows; rows in memory",
    ),
    (
        dense(10**6, 100, in_memory=False),
        "L-BFGS, preconditioned by a Hessian, from a sample of 60,600 rows; rows streamed",
    ),
    (dense(10**6, 100, firth=True), "Newton; rows in memory"),
    (dense(1000, 10, is_traced=True), "Newton; rows in one compiled program"),
    (
        dense(30_000, 384, n_classes=50, **RIDGE),
        "L-BFGS, preconditioned by one Gram for all classes; rows in memory",
    ),
    (
        dense(1500, 2600, **RIDGE),
        "L-BFGS, preconditioned by a sketch of the Hessian; rows in memory",
    ),
    (words(50_000, **RIDGE), "L-BFGS, preconditioned by the Hessian's diagonal; rows in memory"),
    (
        ProblemProperties(10**6, 100_008, RowCost(3, 30, 10, 100_000), is_dense=False),
        "L-BFGS, preconditioned by a Hessian, with 100,000 levels eliminated; rows in memory",
    ),
    (dense(1000, 10, **LASSO), "proximal Newton; rows in memory"),
    (dense(500, 20_000, **LASSO), "proximal Newton, on a working set of columns; rows in memory"),
    (dense(1000, 10, solver="lbfgs"), "lbfgs; rows in memory"),
    (dense(1000, 10, solver="bfgs", solver_is_traced=True), "bfgs; rows on one device"),
    (dense(1000, 10, n_devices=4), "Newton; rows on 4 devices"),
    (dense(1000, 10, n_processes=2), "Newton; rows in memory in 2 processes"),
]


@pytest.mark.parametrize(("properties", "route"), ROUTES, ids=range(len(ROUTES)))
def test_routes(properties, route):
    assert str(make_plan(properties)) == route


@pytest.mark.parametrize(
    ("n_rows", "n_fits", "n_threads", "expected"),
    [
        (10**6, 1, 2, False),
        (10**7, 1, 2, False),
        (10**6, 1000, 16, True),
        (10**5, 300, 16, False),
    ],
)
def test_host_data_goes_to_an_accelerator_only_if_that_is_quicker(
    n_rows, n_fits, n_threads, expected
):
    assert is_accelerator_faster(dense(n_rows, 100), n_fits, lambda: n_threads) == expected


def test_rows_that_do_not_fit_on_the_accelerator_stay_in_memory():
    plan = make_plan(dense(10**9, 100, on_accelerator=True, fits_device_memory=False))
    assert str(plan).endswith("in memory, since they do not fit on the accelerator")


@pytest.mark.parametrize(("n_columns", "has_hessian"), [(4096, True), (4097, False)])
def test_free_columns_get_a_hessian_while_there_is_room(n_columns, has_hessian):
    assert make_plan(words(n_columns)).has_hessian == has_hessian
