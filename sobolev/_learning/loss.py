"""The Sobolev loss of each order, for a loop of your own."""

from collections.abc import Callable

import equinox as eqx
import jax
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
    labels = [batch.y.reshape(n, m)]
    if batch.gradient is not None:
        labels.append(batch.gradient.reshape(n, m, d))
    counts: list[Array | float] = [1.0] * len(labels)
    blocks = []
    for order, higher in batch.higher.items():
        vectors, copies = higher.blocks(order)
        blocks += vectors
        labels.append(higher.products)
        counts.append(jnp.asarray(copies, batch.x.dtype).reshape(1, 1, 1, -1))
    function = Function(model, False, m)
    predictions = differentiate(function, batch.x, None, batch.order, *blocks)
    rows = jnp.ones(n, batch.x.dtype) if batch.weights is None else batch.weights

    def mean_square(prediction: Array, label: Array, count: Array | float) -> Array:
        known = ~jnp.isnan(label)
        weights = jnp.where(known, jax.lax.broadcast_in_dim(rows, label.shape, [0]), 0)
        errors = jnp.where(known, prediction - label.astype(prediction.dtype), 0)
        total = jnp.sum(weights * count)
        return jnp.sum(weights * count * errors**2) / jnp.where(total > 0, total, 1)

    return jnp.stack(list(map(mean_square, predictions, labels, counts)))
