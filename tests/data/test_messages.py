"""The wire format between processes."""

import collections
import datetime
import decimal
import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.data.base import Block
from jaxlogreg.data.messages import decode_message, encode_message
from jaxlogreg.matrices.categorical import CategoricalDesign
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.hstack import hstack_designs
from jaxlogreg.matrices.sparse import Sparse


def round_trip(value):
    return decode_message(encode_message(value) + b"\0" * 9)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, 0.1, -math.inf, "line\nbreak \ud800", b"\0\n"],
        ((1, [2]), {3}, {"tuple": 4, (5,): {}}, collections.Counter(["a", "a"])),
        [decimal.Decimal("1.10"), datetime.date(2020, 1, 2), datetime.timedelta(1, 2, 3)],
        [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.time(4, 5)],
        [np.float32(0.1), np.float64(0.1), np.str_("a"), np.True_, np.datetime64("2020-01")],
        jlr.Status.CONVERGED,
    ],
)
def test_values_keep_their_types(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float64, jnp.bfloat16, "U3", object])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)], ids=str)
def test_arrays_keep_their_dtypes_and_shapes(dtype, shape):
    array = np.arange(math.prod(shape)).reshape(shape).astype(dtype).T
    np.testing.assert_array_equal(round_trip([np.ones(1, "u1"), array])[1], array, strict=True)


def test_blocks_of_every_design():
    X = np.arange(6.0).reshape(3, 2)
    category = CategoricalDesign(np.arange(3), np.ones(2), None, 2)
    stacked = hstack_designs([Dense(X), category], [np.array([0, 3]), np.array([1, 2])])
    for design in (Dense(X), Sparse(sparse.csr_array(X)), stacked):
        block = round_trip(Block(design, np.arange(3)))
        assert type(block.X) is type(design)
        np.testing.assert_array_equal(block.X.to_dense(), design.to_dense())


def test_other_types_are_refused():
    with pytest.raises(TypeError, match="type complex cannot be sent"):
        encode_message([1j])
    for tag in ("collections:OrderedDict", "jaxlogreg.errors:warn", "jaxlogreg.absent:Record"):
        with pytest.raises(ValueError, match="unknown type"):
            decode_message(f'{{"{tag}": []}}\n'.encode())
