"""Errors for bad arguments, and for results that cannot be trusted."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, PyTree

from .._blocks.trees import is_key

T = TypeVar("T")

NOT_FINITE = (
    "The operator's products are not finite. The matrix, or the function or its "
    "derivatives at one of the points, gives NaN or infinity."
)


def check_count(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an `int`, if it is one in the given range."""
    if (
        not isinstance(value, int | np.integer)
        or value < low
        or (high is not None and value > high)
    ):
        allowed = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be an integer {allowed}, but got {value}.")
    return int(value)


def check_fraction(name: str, value: float) -> None:
    if not 0 < value <= 1:
        raise ValueError(f"`{name}` must be above 0 and at most 1, but got {value}.")


def check_square(op: lx.AbstractLinearOperator) -> int:
    if op.in_size() != op.out_size():
        raise ValueError(
            f"Eigenpairs need a square operator, but got one of {op.out_size()} x "
            f"{op.in_size()}. Use `svd`."
        )
    return op.in_size()


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def require(result: T, ok: Any, message: str, throw: bool) -> T:
    """Raise unless `ok`: at once if it is known, or else when the trace is run."""
    if not throw:
        return result
    if isinstance(ok, Tracer):
        keys, rest = eqx.partition(result, is_key)  # `error_if` cannot carry these.
        return eqx.combine(keys, eqx.error_if(rest, ~ok, message))
    if not ok:
        raise eqx.EquinoxRuntimeError(message)
    return result
