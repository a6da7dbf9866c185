"""Growing an orthonormal basis, whose vectors are the rows of a zero-padded array."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .noise import Seed, next_seed, noise

_MAX_SWEEPS = 8


def rescaled(x: Array) -> tuple[Array, Float[Array, ""]]:
    """`x` over its largest magnitude, so that squares stay in range, and that scale."""
    scale = jnp.max(jnp.abs(x))
    return x / jnp.where(scale > 0, scale, 1).astype(x.dtype), scale


def overlaps(
    rows: Inexact[Array, "m n"], block: Inexact[Array, "k n"]
) -> Inexact[Array, "m k"]:
    """The inner products of two sets of rows."""
    if len(block) == 1:
        return (rows.conj() @ block[0])[:, None]
    # XLA's CPU kernel is up to ten times slower if a transpose is fused into it.
    apart = jax.lax.optimization_barrier
    return apart(rows.conj() @ apart(block.T))


def rows_from(basis: Array, start: Int[Array, ""], count: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(
        basis, jnp.maximum(start, 0), count, allow_negative_indices=False
    )


def append(
    basis: Inexact[Array, "capacity n"],
    count: Int[Array, ""],
    block: Inexact[Array, "width n"],
    seed: Seed,
) -> Inexact[Array, "capacity n"]:
    """Write orthonormal rows after the first `count`, so that all span `block` too.

    If the block adds too few directions, random ones make up the number.
    """
    eps, size = jnp.finfo(block.dtype).eps, max(2 * len(block), 4)

    def project(i: Array, block: Array) -> Array:
        rows = rows_from(basis, count - (i + 1) * size, size)
        return block - overlaps(rows, block).T @ rows

    def unsettled(state: tuple[Array, Array, Array]) -> Array:
        _, squares, sweeps = state
        moved = (squares[0] < 0.5) | (squares[-1] > 2)
        return (sweeps < 2) | (moved & (sweeps < _MAX_SWEEPS))

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        block, squares, sweeps = state
        # A row that two sweeps could not lift held nothing but rounding.
        empty = (squares < eps) & (sweeps > 1)
        fresh = noise(next_seed(seed, sweeps), block.shape, block.dtype)
        block = jnp.where(empty[:, None], fresh, block)
        # Most of a Krylov block lies along the newest rows. Taking that out first is
        # cheap, and then one sweep over all the rows is nearly always enough.
        parts = jnp.where(sweeps == 0, 1, -(-count // size))
        block = jax.lax.fori_loop(jnp.zeros_like(parts), parts, project, block)
        return *_normalise(block), sweeps + 1

    squares = jnp.zeros(len(block), block.real.dtype)
    start = (rescaled(block)[0], squares, jnp.zeros_like(count))
    block = jax.lax.while_loop(unsettled, sweep, start)[0]
    return jax.lax.dynamic_update_slice_in_dim(
        basis, block, count, 0, allow_negative_indices=False
    )


def _normalise(block: Array) -> tuple[Array, Array]:
    """The rows made orthonormal, and the squares of their singular values, ascending.

    This is the SVQB of Stathopoulos and Wu (2002), which unlike a Cholesky factor
    survives a singular Gram matrix.
    """
    gram, eps = overlaps(block, block).T, jnp.finfo(block.dtype).eps
    squares, vectors = gram[0].real, jnp.ones_like(gram)
    if len(block) > 1:
        vectors, squares = jax.lax.linalg.eigh(gram, symmetrize_input=False)
    floor = eps * jnp.maximum(squares[-1], eps)
    stretch = jax.lax.rsqrt(jnp.maximum(squares, floor)).astype(block.dtype)
    return (stretch[:, None] * vectors.conj().T) @ block, squares
