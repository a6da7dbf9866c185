"""Loops over a batch in bounded memory, which leave a sharded batch where it is.

The batch is reshaped to `(lanes, points, ...)`, with a lane for each device, and the
loop slices the second axis. A loop over the first would gather the batch on every
device. Each lane keeps its own sum, so the devices communicate once, at the end.

Nothing is padded: the last chunk overlaps the one before, and the repeated points get
no weight. So the function only ever sees the user's own points.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree


def sum_chunks(
    fn: Callable[[PyTree, Bool[Array, " chunk"]], PyTree],
    points: PyTree,
    size: int,
    chunk_size: int,
    like: PyTree,
) -> PyTree:
    """Add up `fn(chunk, counted)`, a pytree shaped as `like`, over the chunks."""
    if chunk_size >= size:
        return fn(points, jnp.ones(size, bool))
    lanes, starts, width, overlap = _plan(points, size, chunk_size)
    skips = np.append(np.zeros(len(starts) - 1, int), overlap)

    def lane_sum(lane: PyTree) -> PyTree:
        @jax.checkpoint
        def add(total: PyTree, step: tuple[Array, Array]) -> tuple[PyTree, None]:
            part = fn(_slice(lane, step[0], width), jnp.arange(width) >= step[1])
            return jax.tree.map(jnp.add, total, part), None

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, like), (starts, skips))[0]

    return jax.tree.map(lambda x: x.sum(0), _over_lanes(lane_sum, points, lanes))


def map_points(
    fn: Callable[[PyTree], PyTree], points: PyTree, size: int, chunk_size: int
) -> PyTree:
    """`jax.vmap(fn)(points)`, a chunk at a time."""
    if chunk_size >= size:
        return jax.vmap(fn, axis_size=size)(points)
    lanes, starts, width, overlap = _plan(points, size, chunk_size)

    def join(chunks: Array) -> Array:
        if overlap == 0:
            return _merge(chunks)
        return jnp.concatenate([_merge(chunks[:-1]), chunks[-1, overlap:]])

    def lane_map(lane: PyTree) -> PyTree:
        chunks = jax.lax.map(lambda i: jax.vmap(fn)(_slice(lane, i, width)), starts)
        return jax.tree.map(join, chunks)

    return jax.tree.map(_merge, _over_lanes(lane_map, points, lanes))


def _plan(
    points: PyTree, size: int, chunk_size: int
) -> tuple[int, np.ndarray, int, int]:
    """The lanes, each chunk's start in a lane, their width, and the last overlap."""
    devices = max(jax.typeof(x).sharding.mesh.size for x in jax.tree.leaves(points))
    # A sharding imposed inside `jit` does not show in the type.
    lanes = math.gcd(size, devices if devices > 1 else jax.device_count())
    length = size // lanes
    steps = -(-length // max(chunk_size // lanes, 1))
    width = -(-length // steps)
    starts = np.minimum(np.arange(steps) * width, length - width)
    return lanes, starts, width, steps * width - length


def _over_lanes(fn: Callable[[PyTree], PyTree], points: PyTree, lanes: int) -> PyTree:
    if lanes == 1:  # XLA's CPU backend is slower on products with a batch axis.
        return jax.tree.map(lambda x: x[None], fn(points))
    split = jax.tree.map(lambda x: x.reshape(lanes, -1, *x.shape[1:]), points)
    return jax.vmap(fn)(split)


def _slice(lane: PyTree, start: Array, width: int) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, width), lane)


def _merge(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
