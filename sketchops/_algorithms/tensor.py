"""The dominant subspace of a symmetric third-order tensor."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._blocks.dense import dominant_columns, orthonormalise
from .._blocks.noise import noise, seed_from
from .._blocks.products import (
    OperatorLike,
    as_unfolding,
    contract,
    symmetric_pairs,
    unpack_pairs,
)
from .._blocks.trees import conform, dtype_of, flatten, unflatten
from .checks import NOT_FINITE, all_finite, check_count, require
from .derivatives import differentiable_as, frozen


class TensorSketch(eqx.Module):
    """A symmetric Tucker form: `T ~ einsum("abc,ia,jb,kc", core, U, U, U)`.

    Attributes:
        vectors: The orthonormal columns `U`, the most dominant first.
        core: The tensor in that basis, `T[u_a, u_b, u_c]`.
    """

    vectors: PyTree
    core: Float[Array, "k k k"]


def tensor_sketch(
    op: OperatorLike,
    rank: int,
    *,
    key: PRNGKeyArray,
    init: PyTree = None,
    oversample: int = 2,
    power_iters: int = 2,
    throw: bool = True,
) -> TensorSketch:
    """Find the subspace that holds most of a symmetric tensor, using only `contract`.

    Independent probes `T[:, a, b]` give a first basis. Each power step is one round of
    the higher-order orthogonal iteration of De Lathauwer, De Moor and Vandewalle
    (2000). The number of products does not depend on the dimension.

    Args:
        op: A `ThirdDerivativeOperator`, a `d x d^2` operator, or a `(d, d, d)` array.
        rank: The number of directions, from 1 to `d`.
        key: Draws the probes.
        init: A block of directions to start from, such as the Hessian's dominant ones.
            They join the probes, so a poor guess does no harm.
        oversample: Extra directions to carry through the iteration.
        power_iters: Rounds of refinement, each of `s (s + 1) / 2` products, where
            `s = rank + oversample`.
        throw: Whether to raise if the products are not finite.
    """
    result, finite = _tensor_sketch(op, rank, key, init, oversample, power_iters)
    return require(result, finite, NOT_FINITE, throw)


def _slices(op: lx.AbstractLinearOperator, u: Array, v: Array) -> Array:
    structure = op.out_structure()
    return flatten(contract(op, unflatten(u, structure), unflatten(v, structure)))


def _pair_slices(op: lx.AbstractLinearOperator, basis: Array) -> Array:
    i, j, _ = symmetric_pairs(basis.shape[1])
    return _slices(op, basis[:, i], basis[:, j])


def _core(op: lx.AbstractLinearOperator, basis: Array) -> Array:
    return unpack_pairs(basis.T @ _pair_slices(op, basis))


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def _tensor_sketch(
    op: OperatorLike,
    rank: int,
    key: PRNGKeyArray,
    init: PyTree,
    oversample: int,
    power_iters: int,
) -> tuple[TensorSketch, Array]:
    op = as_unfolding(op)
    fixed, d, structure = frozen(op), op.out_size(), op.out_structure()
    rank, dtype = check_count("rank", rank, 1, d), dtype_of(structure)
    width = min(rank + check_count("oversample", oversample, 0), d)
    weights = jnp.asarray(symmetric_pairs(width)[2][None], dtype)

    a, b = 3**0.5 * noise(seed_from(key), (2, d, 2 * width + 4), dtype)  # Variance 1.
    if init is not None:
        guess = orthonormalise(flatten(conform(init, structure, columns=True)))
        a, b = (jnp.hstack([jax.lax.stop_gradient(guess), x]) for x in (a, b))
    probes = _slices(fixed, a, b)

    def refine(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        # The probes break ties, for a tensor with nothing inside the current basis.
        basis = dominant_columns(jnp.hstack([carry[1] * weights, 1e-3 * ties]), width)
        return (basis, _pair_slices(fixed, basis)), None

    ties = probes / probes.shape[1] ** 0.5
    start = (jnp.zeros((d, width), dtype), jnp.zeros((d, weights.size), dtype))
    rounds = check_count("power_iters", power_iters, 0) + 1
    (basis, slices), _ = jax.lax.scan(refine, start, length=rounds)

    # Truncate by the higher-order SVD of the small core, which costs no products.
    core = unpack_pairs(basis.T @ slices)
    rotation = dominant_columns(core.reshape(width, -1), rank)
    core = jnp.einsum("ijk,ia,jb,kc->abc", core, rotation, rotation, rotation)
    vectors = basis @ rotation
    core = differentiable_as(_core, core, op, vectors)
    return TensorSketch(unflatten(vectors, structure), core), all_finite(
        (probes, slices)
    )
