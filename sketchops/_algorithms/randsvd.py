"""The randomized range finder and SVD of Halko, Martinsson and Tropp (2011)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact, PRNGKeyArray, PyTree

from .._blocks.dense import orthonormalise
from .._blocks.products import OperatorLike, as_operator, multiply, multiply_adjoint
from .._blocks.trees import dtype_of, unflatten
from .checks import NOT_FINITE, all_finite, check_count, check_fraction, require
from .derivatives import differentiable_as, frozen, rayleigh_quotients
from .results import SVD


def range_finder(
    op: OperatorLike,
    rank: int,
    *,
    key: PRNGKeyArray,
    oversample: int = 10,
    power_iters: int = 0,
    throw: bool = True,
) -> PyTree:
    """Find orthonormal columns `Q` such that `Q Q^H op` is close to `op`.

    Args:
        op: A lineax operator, or a matrix.
        rank: The rank to aim for, from 1 to the operator's smaller dimension.
        key: Draws the Gaussian test matrix.
        oversample: Extra columns, which make a poor draw unlikely.
        power_iters: Passes of `op @ op^H`, which help when the spectrum decays slowly.
        throw: Whether to raise if the products are not finite.

    Returns:
        A block of `min(rank + oversample, *shape)` columns.
    """
    basis, finite = _range_finder(op, rank, key, oversample, power_iters)
    return require(basis, finite, NOT_FINITE, throw)


def randsvd(
    op: OperatorLike,
    rank: int,
    *,
    key: PRNGKeyArray,
    oversample: int = 10,
    power_iters: int = 2,
    energy: float | None = None,
    throw: bool = True,
) -> SVD:
    """Approximate the leading singular triplets at a fixed cost.

    The cost is `2 * power_iters + 2` block products, of `rank + oversample` columns.
    The other arguments are those of `range_finder`. `v` has had one more product than
    `u`, so for a symmetric operator it is the better estimate of the eigenvectors.

    Args:
        energy: Keep only the fewest values whose squares make up this fraction of the
            sum over the whole sketch. The rest are set to zero, and the result's
            `rank` counts those kept.
    """
    if energy is not None:
        check_fraction("energy", energy)
    result, finite = _randsvd(op, rank, key, oversample, power_iters, energy)
    return require(result, finite, NOT_FINITE, throw)


def _sketch_range(
    op: lx.AbstractLinearOperator,
    rank: int,
    key: PRNGKeyArray,
    oversample: int,
    power_iters: int,
) -> tuple[Inexact[Array, "rows width"], Array]:
    limit = min(op.in_size(), op.out_size())
    width = check_count("rank", rank, 1, limit) + check_count(
        "oversample", oversample, 0
    )
    shape, dtype = (op.in_size(), min(width, limit)), dtype_of(op.in_structure())

    def power_step(_: Array, sketch: Array) -> Array:
        # Without orthonormalising, rounding leaves only the dominant direction.
        rows = orthonormalise(multiply_adjoint(op, orthonormalise(sketch)))
        return multiply(op, rows)

    sketch = multiply(op, jax.random.normal(key, shape, dtype))
    if check_count("power_iters", power_iters, 0):
        sketch = jax.lax.fori_loop(0, power_iters, power_step, sketch)
    return orthonormalise(sketch), all_finite(sketch)


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def _range_finder(
    op: OperatorLike, rank: int, key: PRNGKeyArray, oversample: int, power_iters: int
) -> tuple[PyTree, Array]:
    op = frozen(as_operator(op))
    basis, finite = _sketch_range(op, rank, key, oversample, power_iters)
    return unflatten(basis, op.out_structure()), finite


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def _randsvd(
    op: OperatorLike,
    rank: int,
    key: PRNGKeyArray,
    oversample: int,
    power_iters: int,
    energy: float | None,
) -> tuple[SVD, Array]:
    op = as_operator(op)
    fixed = frozen(op)
    basis, finite = _sketch_range(fixed, rank, key, oversample, power_iters)
    v, s, rotation = jnp.linalg.svd(multiply_adjoint(fixed, basis), full_matrices=False)
    u, v = basis @ rotation[:rank].conj().T, v[:, :rank]

    kept = jnp.ones(rank, bool)
    if energy is not None:
        shares = (s / jnp.maximum(s[0], jnp.finfo(s.dtype).tiny)) ** 2
        kept = (jnp.cumsum(shares) - shares)[:rank] < energy * shares.sum()
    values = differentiable_as(rayleigh_quotients, s[:rank], op, u, v)
    result = SVD(
        u=unflatten(u, op.out_structure()),
        s=jnp.where(kept, values, 0),
        v=unflatten(v, op.in_structure()),
        rank=kept.sum(),
    )
    return result, finite & all_finite(s)
