"""Derivative products of one scalar function, sharing its primal pass."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from .batch import Batch


def check_scalar(batch: Batch) -> None:
    output = batch.profile.output
    if getattr(output, "shape", None) != () or not jnp.issubdtype(
        output.dtype, jnp.floating
    ):
        found = jax.tree.map(lambda y: f"{y.dtype} of shape {y.shape}", output)
        raise ValueError(
            f"`f` must return a real scalar, but it returns {found}. Sum or index its "
            "result, or pass `in_axes` if an axis runs over points."
        )


def linearise_gradient(
    batch: Batch, f: Callable[[PyTree], Scalar], shift: PyTree
) -> tuple[Scalar, PyTree, Callable[[PyTree], PyTree]]:
    """The value, the gradient, and the function `v -> H v`."""
    gradient, hvp, value = _linearise(
        batch, lambda s: jax.value_and_grad(f)(s)[::-1], shift
    )
    return value, gradient, lambda v: nan_unless_finite(value, hvp(v))


def linearise_at_many_points(
    batch: Batch, chunk: PyTree, counted: Array
) -> Callable[[PyTree], PyTree]:
    """A chunk's share of `v -> H v`, as the gradient of `u H v` in `u`.

    Both tangents enter before the map over points, so whatever `f` first does
    linearly to its input, such as a network's first layer, is done to each only once.
    """
    origin = batch.origin()

    def form(u: PyTree, v: PyTree) -> tuple[Scalar, Scalar]:
        def at(point: PyTree) -> tuple[Scalar, Scalar]:
            (value, _), (_, bend) = jax.jvp(
                lambda shift: jax.jvp(batch.at(point), (shift,), (u,)), (origin,), (v,)
            )
            return bend, value

        bends, values = jax.vmap(at)(chunk)
        return jnp.sum(jnp.where(counted, bends, 0)) / batch.size, jnp.sum(0 * values)

    product = functools.partial(jax.grad(form, has_aux=True), origin)
    _, hvp, value = jax.linearize(product, origin, has_aux=True)
    return lambda v: nan_unless_finite(value, hvp(v))


def linearise_outputs(
    batch: Batch, chunk: PyTree, size: int
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """The outputs at each point of a chunk, and the function `v -> J v` for them all."""
    origin = batch.origin()

    def each(fn: Callable[[Callable], PyTree]) -> PyTree:
        return jax.vmap(lambda point: fn(batch.at(point)), axis_size=size)(chunk)

    if batch.profile.reverse_only:
        outputs, pull = jax.vjp(lambda shift: each(lambda f: f(shift)), origin)
        push = jax.linear_transpose(pull, outputs)
        return outputs, lambda v: push((v,))[0]

    def tangents(v: PyTree) -> PyTree:  # `v` enters before the map, as above.
        return each(lambda f: jax.jvp(f, (origin,), (v,)))[::-1]

    _, push, outputs = jax.linearize(tangents, origin, has_aux=True)
    return outputs, push


def third_products(
    batch: Batch, f: Callable[[PyTree], Scalar], u: PyTree, v: PyTree, in_turn: bool
) -> PyTree:
    """`T[:, u_j, v_j]` for each pair of columns."""

    def product(u: PyTree, v: PyTree) -> PyTree:
        def hvp_at(shift: PyTree) -> tuple[PyTree, Scalar]:
            value, _, hvp = linearise_gradient(batch, f, shift)
            return hvp(u), value

        _, derivative, value = _linearise(batch, hvp_at, batch.origin())
        return nan_unless_finite(value, derivative(v))

    return over_columns(product, u, v, in_turn=in_turn)


def over_columns(
    fn: Callable[..., PyTree], *blocks: PyTree, in_turn: bool = False
) -> PyTree:
    """Map over columns. Whatever does not depend on them is computed once."""
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), blocks)
    if len(jax.tree.leaves(rows)[0]) == 1:  # A unit axis still costs XLA transposes.
        return jax.tree.map(
            lambda x: x[..., None], fn(*jax.tree.map(lambda x: x[0], rows))
        )
    if in_turn:
        results = jax.lax.map(lambda row: fn(*row), rows)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), results)
    return jax.vmap(fn, out_axes=-1)(*rows)


def _linearise(
    batch: Batch, field: Callable[[PyTree], tuple[PyTree, Scalar]], shift: PyTree
) -> tuple[PyTree, Callable[[PyTree], PyTree], Scalar]:
    """Linearise a gradient field. Its Jacobian is symmetric, so either mode serves."""
    if not batch.profile.reverse_only:
        return jax.linearize(field, shift, has_aux=True)
    primal, pullback, aux = jax.vjp(field, shift, has_aux=True)
    return primal, lambda v: pullback(v)[0], aux


def nan_unless_finite(value: Scalar, products: PyTree) -> PyTree:
    # Outside its domain a function can have finite derivatives, as log does at -1.
    factor = jnp.where(jnp.isfinite(value), 1.0, jnp.nan)
    return jax.tree.map(lambda x: x * factor.astype(x.dtype), products)
