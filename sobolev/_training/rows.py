"""Labels in the network's units, and the batch that a step draws from them."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import sketchops as so

from .._sources.dataset import Dataset
from .._sources.directional import Directional
from .._support.devices import Stored, aligned_empty
from .._surrogate.frame import Frame
from .coordinates import chunks, standardised

_WEAK, _MAX_EMPHASIS = 0.1, 1e3


class Batch(NamedTuple):
    """Points as columns, each with one output, and one direction of each kind."""

    x: Float[Array, "d n"]
    output: Float[Array, "m n"] | None
    tangents: list[Float[Array, "d n"]]
    labels: list[Array]
    weights: Float[Array, " n"] | None
    emphasis: Float[Array, "d n"] | None


class Rows(eqx.Module):
    """A row is one output at one point: row `i * m + j` is output `j` at point `i`.

    In `higher`, the axis of inputs is last, so that each product is contiguous.
    """

    x: Float[Stored, "n d"]
    y: Float[Stored, "n m"]
    gradient: Float[Stored, "n m d"] | None
    higher: list[Directional]
    weights: Float[Stored, " n"] | None
    emphasis: Float[Stored, "m d"] | None

    @property
    def order(self) -> int:
        return (self.gradient is not None) + len(self.higher)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(labels.directions.shape[2] for labels in self.higher)

    def draw(self, rows: Int[Array, " b"], luck: Int[Array, " b"]) -> Batch:
        """Gather rows, each with one of its directions, and one of their pairs.

        That is an unbiased estimate of the loss over all of them, and so the cost of a
        step does not grow with their number. `luck` holds the random choices.
        """
        m, dtype = self.y.shape[1], self.x.dtype
        point, output = jax.lax.div(rows, np.int32(m)), jax.lax.rem(rows, np.int32(m))

        def take(table: Stored, index: Array) -> Array:
            flat = jnp.reshape(table, (-1, table.shape[-1]) if table.ndim > 1 else -1)
            return (
                flat.at[index]
                .get(mode="promise_in_bounds", wrap_negative_indices=False)
                .T
            )

        labels, tangents = [take(self.y.ravel(), rows)], []
        if self.gradient is not None:
            labels.append(take(self.gradient, rows))
        for order, (higher, k) in enumerate(
            zip(self.higher, self.ranks, strict=True), 2
        ):
            i = jax.lax.rem(luck, np.int32(k))
            chosen, column = [i], i
            if order == 3 and k > 1:
                chosen.append(
                    j := jax.lax.rem(jax.lax.div(luck, np.int32(k)), np.int32(k))
                )
                low, high = jnp.minimum(i, j), jnp.maximum(i, j)
                column = high + (low * (2 * k - 1 - low) >> 1)  # As `triu_indices`.
            first = (take(higher.group, point) * m + output) * k
            tangents += [take(higher.directions, first + index) for index in chosen]
            labels.append(
                take(higher.products, rows * higher.products.shape[2] + column)
            )
        return Batch(
            x=take(self.x, point),
            output=jax.nn.one_hot(output, m, dtype=dtype, axis=0) if m > 1 else None,
            tangents=tangents,
            labels=labels,
            weights=None if self.weights is None else take(self.weights, point),
            emphasis=None if self.emphasis is None else take(self.emphasis, output),
        )


def make_rows(dataset: Dataset, frame: Frame) -> Rows:
    """Standardise the labels, less any trend. Directions get unit length."""
    (n, m, d), dtype = dataset.shape, frame.scale.dtype
    scale, level, height = (
        np.asarray(a, float)
        for a in (frame.scale, frame.value_offset, frame.value_scale)
    )
    per_height = 1 / np.where(height > 0, height, 1)
    linear, quadratic = jax.device_get((frame.linear, frame.quadratic))

    x, y = aligned_empty((n, d), dtype), aligned_empty((n, m), dtype)
    gradient = None if dataset.gradient is None else aligned_empty((n, m, d), dtype)
    for rows in chunks(dataset):
        x[rows] = u = standardised(frame, dataset.x[rows])
        value, slope = level, 0.0
        if linear is not None and quadratic is not None:
            slope = linear + (u @ quadratic).swapaxes(0, 1)
            value = level + np.einsum("nmi,ni->nm", linear + slope, u) / 2
        y[rows] = (dataset.y[rows].reshape(-1, m) - value) * per_height
        if gradient is not None and dataset.gradient is not None:
            g = dataset.gradient[rows].reshape(-1, m, d) * scale - slope
            gradient[rows] = g * per_height[:, None]

    higher = []
    for order, labels in dataset.higher.items():
        v = labels.directions.mT / scale
        length = np.linalg.norm(v, axis=-1, keepdims=True)
        per_length = 1 / np.where(length > 0, length, 1)
        v = v * per_length
        if order == 3:
            i, j, _ = so.symmetric_pairs(labels.rank)
            per_length = per_length[:, :, i] * per_length[:, :, j]
        factors = per_length * per_height[:, None, None] * scale
        trend = None
        if order == 2 and quadratic is not None:
            trend = v @ quadratic * per_height[:, None, None]
        products = aligned_empty(labels.products.mT.shape, dtype)
        for rows in chunks(dataset):
            group = labels.group[rows] if len(v) > 1 else [0]
            scaled = labels.products[rows].mT * factors[group]
            products[rows] = scaled if trend is None else scaled - trend[group]
        higher.append(Directional(v.astype(dtype), products, labels.group))

    weights = dataset.weights
    weights = None if weights is None else (weights / weights.mean()).astype(dtype)
    return Rows(x, y, gradient, higher, weights, None)


def weak_input_emphasis(gradient: Stored | None) -> np.ndarray | None:
    """Factors on each partial's errors, so that a weak input is not drowned out."""
    if gradient is None:
        return None
    size = np.sqrt(np.mean(np.nan_to_num(gradient[:8192]).astype(float) ** 2, axis=0))
    wanted = _WEAK * size.max(1, keepdims=True)
    factors = np.clip(wanted / np.where(size > 0, size, np.inf), 1, _MAX_EMPHASIS)
    return factors.astype(gradient.dtype) if factors.max() > 1 else None
