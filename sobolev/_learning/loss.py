"""The Sobolev loss of each order, for a loop of your own."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._sources.dataset import Dataset
from .._sources.derivatives import differentiate
from .._sources.reference import Function


@eqx.filter_jit
def loss(model: Callable, batch: Dataset) -> Float[Array, " orders"]:
    """The mean squared error of each order that a batch has labels for.

    Second and third order are measured along the labels' directions, and averaged
    over them: over all `k^2` pairs at third order, of which only the distinct ones
    are computed. Missing partials are skipped, and sample weights apply.

    Args:
        model: Any function of one `(d,)` point, in the batch's units.
        batch: A `Dataset`, such as `dataset[rows]`.
    """
    n, m, d = batch.shape
    higher = [labels.blocks(order) for order, labels in batch.higher.items()]
    blocks = [block for vectors, _ in higher for block in vectors]
    value, *rest = differentiate(
        Function(model, False, m), batch.x, None, batch.order, *blocks
    )
    dtype = value.dtype
    rows = jnp.ones(n, dtype) if batch.weights is None else batch.weights.astype(dtype)

    def mean(entries: Array) -> Array:
        return jnp.sum(entries.reshape(n, -1).mean(1) * rows) / _nonzero(rows.sum())

    def squares(prediction: Array, label: Array) -> Array:
        return (prediction - label.reshape(prediction.shape).astype(dtype)) ** 2

    losses = [mean(squares(value, batch.y))]
    if batch.gradient is not None:
        known = ~jnp.isnan(label := batch.gradient.reshape(n, m, d))
        errors = jnp.where(known, squares(rest[0], jnp.where(known, label, 0)), 0)
        losses.append(mean(errors) / _nonzero(mean(known.astype(dtype))))
    for found, labels, (_, copies) in zip(
        rest[1:], batch.higher.values(), higher, strict=True
    ):
        shares = jnp.asarray(copies / copies.mean(), dtype).reshape(1, 1, 1, -1)
        losses.append(mean(squares(found, labels.products) * shares))
    return jnp.stack(losses)


def _nonzero(total: Array) -> Array:
    return jnp.where(total > 0, total, 1)
