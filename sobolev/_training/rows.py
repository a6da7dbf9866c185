"""Labels in the network's units, and the batch that a step draws from them."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

import sketchops as so

from .._sources.dataset import Dataset
from .._sources.directional import Directional
from .._surrogate.frame import Frame, Stored
from .coordinates import chunks, standardised


class Batch(NamedTuple):
    """Points as columns, each with one output, and one direction of each kind."""

    x: Float[Array, "d n"]
    output: Float[Array, "m n"] | None
    tangents: list[Float[Array, "d n"]]
    labels: list[Array]
    weights: Float[Array, " n"] | None


class Rows(eqx.Module):
    """A row is one output at one point, and row `i * m + j` is output `j` at point `i`."""

    x: Float[Stored, "n d"]
    y: Float[Stored, "n m"]
    gradient: Float[Stored, "n m d"] | None
    higher: list[Directional]
    weights: Float[Stored, " n"] | None

    def draw(self, rows: Int[Array, " b"], bits: UInt32[Array, " b"]) -> Batch:
        """Gather rows, and mix each one's directions into one with random signs.

        Products are linear in each direction, so the mixture's label is the same
        mixture of the labels. Its squared error is an unbiased estimate of their mean
        squared error, and so the cost of a step does not grow with their number.
        """
        m, dtype = self.y.shape[1], self.x.dtype
        point, output = (rows // m, rows % m) if m > 1 else (rows, 0)

        def take(table: Stored, *index: Array | int) -> Array:
            return jnp.asarray(table).at[index].get(mode="promise_in_bounds")

        def mix(table: Stored, first: Array, signs: Array) -> Array:
            return jnp.sum(take(table, first, output) * signs[:, :, None], axis=1).T

        labels, tangents = [take(self.y, point, output)], []
        if self.gradient is not None:
            labels.append(take(self.gradient, point, output).T)
        for order, higher in enumerate(self.higher, start=2):
            k, group = higher.directions.shape[2], take(higher.group, point)
            if order == 2:
                signs = [weights := _signs(bits, k, dtype)]
            else:
                signs = [_signs(bits >> shift, k, dtype) for shift in (12, 22)]
                (a, b), (i, j, _) = signs, so.symmetric_pairs(k)
                copies = np.where(i == j, 0.5, 1.0).astype(dtype)[None]
                weights = (a[:, i] * b[:, j] + a[:, j] * b[:, i]) * copies
            tangents += [mix(higher.directions, group, s) for s in signs[:k]]
            labels.append(mix(higher.products, point, weights))
        return Batch(
            x=take(self.x, point).T,
            output=jax.nn.one_hot(output, m, dtype=dtype, axis=0) if m > 1 else None,
            tangents=tangents,
            labels=labels,
            weights=None if self.weights is None else take(self.weights, point),
        )


def _signs(bits: UInt32[Array, " b"], k: int, dtype: np.dtype) -> Float[Array, "b k"]:
    """Random rows of a Hadamard matrix, whose entries are uncorrelated, over sqrt(k)."""
    shared = bits[:, None] & np.arange(k, dtype=np.uint32)[None]
    return (1 - 2 * (jax.lax.population_count(shared) & 1).astype(dtype)) / k**0.5


def make_rows(dataset: Dataset, frame: Frame) -> Rows:
    """Standardise the labels, less any trend. Directions get unit length."""
    (n, m, d), dtype = dataset.shape, frame.scale.dtype
    scale, level, height = (
        np.asarray(a, float)
        for a in (frame.scale, frame.value_offset, frame.value_scale)
    )
    per_height = 1 / np.where(height > 0, height, 1)
    linear, quadratic = jax.device_get((frame.linear, frame.quadratic))

    x, y = np.empty((n, d), dtype), np.empty((n, m), dtype)
    gradient = None if dataset.gradient is None else np.empty((n, m, d), dtype)
    for rows in chunks(dataset):
        x[rows] = u = standardised(frame, dataset.x[rows])
        value, slope = level, 0.0
        if linear is not None and quadratic is not None:
            slope = linear + (u @ quadratic).swapaxes(0, 1)
            value = level + np.einsum("nmi,ni->nm", linear + slope, u) / 2
        y[rows] = (dataset.y[rows].reshape(-1, m) - value) * per_height
        if gradient is not None:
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
        products = np.empty(labels.products.mT.shape, dtype)
        for rows in chunks(dataset):
            group = labels.group[rows] if len(v) > 1 else [0]
            scaled = labels.products[rows].mT * factors[group]
            products[rows] = scaled if trend is None else scaled - trend[group]
        higher.append(Directional(v.astype(dtype), products, labels.group))

    weights = dataset.weights
    weights = None if weights is None else (weights / weights.mean()).astype(dtype)
    return Rows(x, y, gradient, higher, weights)
