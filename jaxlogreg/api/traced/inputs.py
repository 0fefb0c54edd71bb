"""The arguments of the pure functions. Shapes are checked while tracing; values cannot be."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxlogreg.backends.arrays import Array
from jaxlogreg.backends.fork_safety import require_unforked_runtime
from jaxlogreg.data.base import Block
from jaxlogreg.data.matched_groups import MatchedGroups
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import require_aligned
from jaxlogreg.matrices.base import is_sparse
from jaxlogreg.matrices.device import DeviceDense
from jaxlogreg.models.families.base import Family

# A softmax in bfloat16 sums to 1 within this.
_SUM_TOLERANCE = 0.02
_TRACEABLE_TYPES = type(None), float, int, np.ndarray, jax.Array


class Arguments(NamedTuple):
    """The arguments as the caller passed them. None stands for the default."""

    X: Container
    y: Container
    weights: Container = None
    offset: Container = None
    l2: Container = 0.0
    l1: Container = None
    penalty_factors: Container = None
    lower_bounds: Container = None
    upper_bounds: Container = None
    groups: MatchedGroups | None = None

    def to_traceable(self) -> "Arguments":
        require_unforked_runtime()
        require_aligned(X=self.X, y=self.y, weights=self.weights, offset=self.offset)
        for name in "penalty_factors", "lower_bounds", "upper_bounds":
            require_column_order(name, getattr(self, name), self.X)
        return Arguments(*map(to_traceable, self._fields, self))


def require_column_order(name: str, values: Container, X: Container) -> None:
    if isinstance(values, Mapping):
        raise TypeError(f"{name} must be an array here, not a dict; jlr.fit takes names")
    if hasattr(values, "iloc") and list(values.index) != list(getattr(X, "columns", ())):
        raise ValueError(
            f"{name} has labels that are not X's columns in order. Pass "
            f"{name}[X.columns] to match by label, or .to_numpy() to match by position."
        )


class Inputs(NamedTuple):
    """The arguments in one dtype, with rows along the last axis. The weights sum to 1."""

    block: Block
    total_weight: Array
    l2: Array
    l1: Array | None
    factors: Array
    is_valid: Array
    lower_bounds: Array | None = None
    upper_bounds: Array | None = None
    # Each class's weight, if y holds the indices of ordered classes.
    class_weights: Array | None = None

    @property
    def X(self) -> jax.Array:
        return jnp.asarray(self.block.X.to_dense())


def to_traceable(name: str, values: Container) -> Container:
    """Convert lists, which jit would flatten into scalars, and data frames, which it refuses."""
    if isinstance(values, _TRACEABLE_TYPES):
        return values
    if is_sparse(values):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray(), or use jlr.fit")
    return jnp.asarray(values)


def as_scalar(name: str, value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    if np.ndim(value) != 0:
        raise ValueError(
            f"{name} must be one number; for many, use jax.vmap"
            + (", and for a value for each column, penalty_factors" if name in ("l1", "l2") else "")
        )
    return jnp.asarray(value).astype(dtype)


def read_inputs(given: Arguments, family: Family, *others: jax.Array) -> Inputs:
    """Return the inputs in the widest floating dtype among X and `others`."""
    n_classes = family.n_classes if family.logits_shape and not family.shares_slopes else None
    X = jnp.asarray(given.X)
    if X.ndim != 2 or len(X) == 0:
        raise ValueError(f"X must have shape (rows, columns) and some rows, not {X.shape}")
    if any(jnp.iscomplexobj(value) for value in (*given[:-1], *others) if value is not None):
        raise TypeError("the arguments must hold real numbers, not complex ones")
    floating = [v.dtype for v in (X, *others) if jnp.issubdtype(v.dtype, jnp.floating)]
    dtype = jnp.result_type(jnp.float32, *floating) if floating else jnp.result_type(float)
    vector_shape, matrix_shape = X.shape[:1], (len(X), n_classes)

    def read_array(name: str, *shapes: tuple[int | None, ...], hint: str = "") -> Array:
        if (values := getattr(given, name)) is None:
            return None
        if np.shape(values) not in shapes:
            expected = " or ".join(map(str, shapes))
            raise ValueError(f"{name} must have shape {expected}{hint}, not {np.shape(values)}")
        return jnp.asarray(values).astype(dtype).T

    if given.y is None:
        raise TypeError("y must be an array, not None")
    y = read_array("y", vector_shape, *([matrix_shape] if n_classes else []))
    offset = read_array("offset", matrix_shape if n_classes else vector_shape)
    weights = read_array("weights", vector_shape)
    factors = read_array("penalty_factors", X.shape[1:], hint=", one value for each column of X")
    factors = jnp.ones(X.shape[1], dtype) if factors is None else factors
    l2 = as_scalar("l2", given.l2, dtype)
    l1 = None if given.l1 is None else as_scalar("l1", given.l1, dtype)

    is_valid, class_weights = jnp.asarray(True), None
    if (groups := given.groups) is not None:
        weights = groups.is_matched * jnp.asarray(1 if weights is None else weights, dtype)
        for bucket in groups.buckets:
            is_valid &= jnp.all(bucket.gather(weights) == weights[bucket.rows[0]])
        X = jnp.asarray(groups.centre(X.astype(dtype).T).T)
    total = jnp.asarray(len(X), dtype) if weights is None else weights.sum()
    normalized = (1 if weights is None else weights) / total
    is_valid &= (total > 0) & jnp.all(normalized >= 0) & jnp.all(factors >= 0) & (l2 >= 0)
    is_valid &= True if l1 is None else l1 >= 0
    if family.shares_slopes:
        is_in_class = jnp.arange(family.n_classes, dtype=dtype)[:, None] == y
        is_valid &= is_in_class.any(0).all()
        class_weights = jnp.sum(is_in_class * normalized, -1)
    elif n_classes is None:
        is_valid &= jnp.all((y >= 0) & (y <= 1))
    elif y.ndim == 1:
        y = (jnp.arange(n_classes, dtype=dtype)[:, None] == y).astype(dtype)
        is_valid &= y.any(0).all()
    else:
        sums = y.sum(0)
        is_valid &= jnp.all(y >= 0) & jnp.all(abs(sums - 1) < _SUM_TOLERANCE)
        # The loss is linear in y, and is written for proportions that sum to exactly 1.
        y, normalized = y / sums, normalized * sums
    block = Block(DeviceDense(X.astype(dtype)), y, normalized, offset, groups=groups)
    inputs = Inputs(block, total, l2, l1, factors, is_valid, class_weights=class_weights)
    if given.lower_bounds is None and given.upper_bounds is None:
        return inputs

    def read_bound(name: str, default: float) -> jax.Array:
        values = read_array(name, (), X.shape[1:])
        return jnp.full(X.shape[1], default if values is None else values, dtype)

    lower, upper = read_bound("lower_bounds", -np.inf), read_bound("upper_bounds", np.inf)
    is_valid &= jnp.all((lower <= upper) & (lower < np.inf) & (upper > -np.inf))
    return inputs._replace(is_valid=is_valid, lower_bounds=lower, upper_bounds=upper)


def mask_invalid(values: Array, is_valid: Array) -> jax.Array:
    """Return `values` if `is_valid`, and otherwise NaN with NaN derivatives."""
    return jnp.asarray(values) * jnp.where(is_valid, 1, jnp.nan)


def find_mesh(tree: object) -> AbstractMesh | None:
    """Return the mesh of the first array in `tree` that has one, or None."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def call_on_mesh[T](function: Callable[..., T], *args: object) -> T:
    """On a mesh of explicit axes, the compiler shards the work, and each device has the result."""
    mesh = find_mesh(args)
    if mesh is None or not mesh.explicit_axes:
        return function(*args)
    replicated = NamedSharding(mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        auto_sharded = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=replicated
        )
        return auto_sharded(*args)  # type: ignore[no-any-return]
