"""Values are differentiable, as Rayleigh quotients at fixed vectors."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Inexact

from .._blocks.products import multiply, prepare

T = TypeVar("T")


def frozen(op: lx.AbstractLinearOperator) -> lx.AbstractLinearOperator:
    """The operator that an iteration runs on: prepared, and with no derivative."""
    arrays, rest = eqx.partition(op, eqx.is_inexact_array)
    return prepare(eqx.combine(jax.lax.stop_gradient(arrays), rest))


def differentiable_as(
    formula: Callable[..., Array], values: Array, *args: Any
) -> Array:
    """`values`, with the derivative of `formula(*args)`, which only runs if asked."""

    @eqx.filter_custom_jvp
    def attach(values: Array, args: tuple) -> Array:
        return values

    @attach.def_jvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        return primals[0], eqx.filter_jvp(formula, primals[1], tangents[1])[1]

    return attach(values, args)


def rayleigh_quotients(
    op: lx.AbstractLinearOperator, u: Inexact[Array, "m k"], v: Inexact[Array, "n k"]
) -> Float[Array, " k"]:
    return jnp.sum(u.conj() * multiply(op, v), axis=0).real
