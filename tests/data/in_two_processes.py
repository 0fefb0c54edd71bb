"""Run twice at once by test_distributed.py, with a port and a process number."""

import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import jaxlogreg as jlr
from jaxlogreg.data import placement
from jaxlogreg.data.distributed import all_gather
from tests.support import assert_proved, in_batches


def main(port, process_id):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        process_id,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    X, y = jlr.datasets.correlated(30_000, 6)
    X, y = X[np.argsort(y)], np.sort(y)
    # The first process has few rows, all of one class.
    rows = slice(700, None) if process_id else slice(700)

    # Gloo times out, so no exchange may begin before the slower process has arrived.
    exchanges, exchange = [], multihost_utils.process_allgather
    multihost_utils.process_allgather = lambda v: exchanges.append(time.time()) or exchange(v)
    time.sleep(process_id)
    arrived = time.time()
    fit = jlr.fit(X[rows], y[rows], distributed=True)
    assert exchanges[0] >= max(all_gather(lambda: arrived))
    assert_proved(fit, X, y)
    print(fit.params.tobytes().hex())
    mixed = [in_batches(X[rows], y[rows])] if process_id else [X[rows], y[rows]]
    assert_proved(jlr.fit(*mixed, l2=0.01, distributed=True), X, y, l2=0.01)
    grades = y + (np.arange(len(y)) % 3 == 0)
    ordinal = jlr.fit(X[rows], grades[rows], family="ordinal", distributed=True)
    np.testing.assert_allclose(ordinal.cost, jlr.fit(X, grades, family="ordinal").cost, rtol=1e-8)
    with mock.patch.object(placement, "is_accelerator", return_value=True):
        on_devices = jlr.fit(X[rows], y[rows], device=jax.local_devices()[0], distributed=True)
    assert "on one accelerator in 2 processes" in str(on_devices.plan)
    assert_proved(on_devices, X, y)
    distributed_summary = jlr.summary(fit, X[rows], y[rows], cov="HC0", distributed=True)
    np.testing.assert_allclose(
        distributed_summary.std_errors, jlr.summary(fit, X, y, cov="HC0").std_errors
    )
    report = jlr.evaluate(fit, X[rows], y[rows], distributed=True)
    assert vars(report) == pytest.approx(vars(jlr.evaluate(fit, X, y)))

    with_nan = X[rows].copy()
    with_nan[5, 1] = np.nan if process_id else 0
    for options, message in [
        ({"X": with_nan}, "X has NaN at row 5, column 1"),
        ({"X": X[rows, : 5 + process_id]}, "columns"),
        ({"y": y[rows][process_id:]}, "one value for each"),
        ({"weights": np.full(len(y[rows]), process_id - 0.5)}, "weights must not be negative"),
        ({"l2": -process_id}, "l2 must be finite and not negative"),
        ({"l2": process_id}, "Process 0 has .* but process 1 has"),
        ({"y": X[rows, 0] > np.median(X[:, 0])}, "complete separation: column x0"),
    ]:
        with pytest.raises(ValueError, match=message):
            jlr.fit(**{"X": X[rows], "y": y[rows], **options}, distributed=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
