"""Growing an orthonormal basis, whose vectors are the rows of a zero-padded array."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int, PRNGKeyArray

_MAX_SWEEPS = 8


def rescaled(x: Array) -> tuple[Array, Float[Array, ""]]:
    """`x` over its largest magnitude, so that squares stay in range, and that scale."""
    scale = jnp.max(jnp.abs(x))
    return x / jnp.where(scale > 0, scale, 1).astype(x.dtype), scale


def overlaps(
    rows: Inexact[Array, "m n"], block: Inexact[Array, "k n"]
) -> Inexact[Array, "m k"]:
    """The inner products of two sets of rows."""
    # XLA's CPU kernel is up to ten times slower if a transpose is fused into it.
    apart = jax.lax.optimization_barrier
    return apart(rows.conj() @ apart(block.T))


def append(
    basis: Inexact[Array, "capacity n"],
    count: Int[Array, ""],
    block: Inexact[Array, "width n"],
    key: PRNGKeyArray,
) -> Inexact[Array, "capacity n"]:
    """Write orthonormal rows after the first `count`, so that all span `block` too.

    If the block adds too few directions, random ones make up the number. Each sweep
    is the SVQB of Stathopoulos and Wu (2002), which unlike a Cholesky factor survives
    a singular Gram matrix.
    """
    width, eps = len(block), jnp.finfo(block.dtype).eps

    def sweep(rows: Array, block: Array) -> tuple[Array, Array]:
        block -= overlaps(rows, block).T @ rows
        squares, vectors = jnp.linalg.eigh(overlaps(block, block).T)
        floor = eps * jnp.maximum(squares[-1], eps)
        stretch = jax.lax.rsqrt(jnp.maximum(squares, floor)).astype(block.dtype)
        return (stretch[:, None] * vectors.conj().T) @ block, squares

    def unsettled(state: tuple[Array, Array, Array]) -> Array:
        _, squares, sweeps = state
        return ((squares[0] < 0.5) | (squares[-1] > 2)) & (sweeps < _MAX_SWEEPS)

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        block, squares, sweeps = state
        # A row that two sweeps could not lift held nothing but rounding.
        empty = (squares < eps) & (sweeps > 1)

        def refill() -> Array:
            noise = jax.random.normal(jax.random.fold_in(key, sweeps), block.shape)
            return jnp.where(empty[:, None], noise.astype(block.dtype), block)

        return *sweep(
            basis, jax.lax.cond(empty.any(), refill, lambda: block)
        ), sweeps + 1

    # Most of a Krylov block lies along the newest rows. Taking that out first is
    # cheap, and then one sweep over the whole basis is nearly always enough.
    newest = jax.lax.dynamic_slice_in_dim(
        basis, jnp.maximum(count - 2 * width, 0), 2 * width
    )
    block, squares = sweep(newest, rescaled(block)[0])
    start = (block, jnp.zeros_like(squares), jnp.ones((), int))
    block = jax.lax.while_loop(unsettled, again, start)[0]
    return jax.lax.dynamic_update_slice_in_dim(basis, block, count, 0)
