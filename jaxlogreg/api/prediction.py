"""Predictions from logits, a block of rows at a time: on every core, or on the device of X."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Array, Vector, is_traced, xp
from jaxlogreg.backends.compilation import Static, run_compiled, to_host, tracing_context
from jaxlogreg.backends.dlpack import export_array, import_array
from jaxlogreg.data.base import Block
from jaxlogreg.data.device import DeviceRows, choose_device_block_size
from jaxlogreg.data.memory import Table
from jaxlogreg.data.placement import is_device_resident
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_numbers, make_row_count_error
from jaxlogreg.matrices.device import DeviceDense
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.families.binomial import compute_sigmoid

# Maps logits to predictions, both with the rows along their last axis. For a device it
# is a `jax.tree_util.Partial` of a function at module level, so that its program is cached.
type Predict = Callable[[Array], Array]
# From this many rows on, `argmax`, which makes an inner call for each row, is the slower method.
_MIN_VECTORIZED_ROWS = 512


def compute_linear_predictor(block: Block, params: Array) -> Array:
    logits = block.X.matvec(params[..., 1:])
    logits += params[..., :1]
    if block.offset is not None:
        logits += block.offset
    return logits


def find_most_probable(logits: Array) -> Array:
    """Return the index of the first maximum in each column of (classes, rows) logits."""
    class_count, row_count = logits.shape
    if row_count < _MIN_VECTORIZED_ROWS or is_traced(logits):
        return logits.argmax(axis=0)
    dtype = np.int16 if class_count < 2**15 else np.int32
    reversed_indices = np.arange(class_count, dtype=dtype)[::-1, None]
    is_maximum = logits == logits.max(axis=0)
    return np.asarray(class_count - 1 - (is_maximum * reversed_indices).max(axis=0))


def get_logits(logits: Array) -> Array:
    return logits


def remove_threshold(threshold: Array, logits: Array) -> Array:
    """Return an ordinal model's x·coef plus the offset, given its first threshold."""
    return logits[0] + threshold.astype(logits.dtype)


def predict_probabilities(family: Family, is_flipped: Static, logits: Array) -> Array:
    return family.compute_probabilities(-logits if is_flipped.value else logits)


def predict_targets(family: Family, cutoff: Static, logits: Array) -> Array:
    """Return whether each row is positive; or with more than two classes, its class's index."""
    if logits.ndim > 1:
        return find_most_probable(family.score_classes(logits))
    # These are the logits whose probability rounds to 0.5 or more.
    return logits >= -(2.0**-53) if cutoff.value == 0.5 else compute_sigmoid(logits) >= cutoff.value


def predict_labels(labels: Array, predict: Predict, logits: Array) -> Array:
    """`labels` has the label of each target that `predict` may give."""
    return xp.take(labels, predict(logits).astype(np.int32))


def is_label_predictor(predict: Predict) -> bool:
    """Return whether its results are labels, which keep their dtype."""
    return getattr(predict, "func", None) is predict_labels


def predict_table(table: Table, params: Vector, predict: Predict) -> NDArray[Any]:
    """Return predictions with the rows along the first axis.

    X is searched for NaN and infinity only if a logit is not finite.
    """
    row_count = table.shape[0]
    # The first block to finish allocates the output, by the atomic `setdefault`.
    outputs: dict[None, NDArray[Any]] = {}

    def predict_block(block: Block) -> float:
        logits = compute_linear_predictor(block, params)
        values = predict(logits)
        output = np.empty((*values.shape[:-1], row_count), values.dtype)
        outputs.setdefault(None, output)[..., block.row_slice] = values
        return float(np.add.reduce(logits, None))

    with np.errstate(all="ignore"):
        if not math.isfinite(table.reduce(predict_block)):
            table.require_finite()
    return outputs[None].T


def is_device_input(X: Container, offset: Container = None) -> bool:
    """Return whether predictions are computed by JAX: for a tracer, or an array on a device."""
    return is_traced(X, offset) or (
        type(X) is not np.ndarray and is_device_resident(import_array("X", X))
    )


def predict_on_device(
    X: Container, offset: Container, params: Vector, predict: Predict
) -> Container | None:
    """Return an array of X's library and device, or None if a logit is not finite.

    Logits are float64, and the result is float32 unless X is float64. A tracer is not checked, and
    its logits have the result's dtype.
    """
    array, offset = import_array("X", X), import_array("offset", offset)
    if offset is not None:
        offset = offset if isinstance(offset, jax.Array) else as_numbers("offset", offset)
        if offset.shape not in ((), array.shape[:1], (len(array), 1)):
            raise make_row_count_error("offset", offset.shape, len(array))
    if is_traced(array, offset):
        with tracing_context():
            params = params.astype(_get_result_dtype(array))
            return _predict_rows(array, offset, params, predict, Static(None))[0]
    # Only a product with several vectors copies its rows in float64.
    is_one_block = params.ndim == 1 or len(array.devices()) > 1
    size = (
        None
        if is_one_block
        else choose_device_block_size(DeviceDense(array).row_cost, len(params), True)
    )
    predictions, is_finite = run_compiled(
        _predict_rows, array, offset, params, predict, Static(size)
    )
    return export_array(predictions, X) if to_host(is_finite) else None


def _get_result_dtype(X: Array) -> type[np.floating]:
    return np.float64 if X.dtype == np.float64 else np.float32


def _predict_rows(
    X: Array, offset: Array | None, params: Array, predict: Predict, block_rows: Static
) -> tuple[Array, Array]:
    if offset is not None:
        offset = jnp.broadcast_to(jnp.ravel(offset).astype(params.dtype), len(X))
    rows = Block(DeviceDense(X), jnp.zeros(len(X), bool), 1.0, offset)

    def predict_block(block: Block) -> tuple[Array, Array]:
        logits = compute_linear_predictor(block, params)
        predictions = predict(logits).T
        if predictions.dtype == logits.dtype and not is_label_predictor(predict):
            predictions = predictions.astype(_get_result_dtype(X))
        return predictions, jnp.isfinite(jnp.atleast_2d(logits)).all(0)

    predictions, is_finite = DeviceRows(rows, block_rows.value).compute_by_row(predict_block)
    return predictions, is_finite.all()
