"""The randomized Nystrom approximation of Tropp, Yurtsever, Udell and Cevher (2017)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._blocks.basis import rescaled
from .._blocks.dense import orthonormalise
from .._blocks.products import OperatorLike, as_operator, multiply
from .._blocks.trees import dtype_of, unflatten
from .checks import NOT_FINITE, all_finite, check_count, check_square, require
from .derivatives import differentiable_as, frozen, rayleigh_quotients
from .results import Eigh

_INDEFINITE = (
    "`nystrom` needs a positive semidefinite operator, and this one has a negative "
    "eigenvalue. Use `eigh`, or a `GaussNewtonOperator` in place of a Hessian."
)


def nystrom(
    op: OperatorLike,
    rank: int,
    *,
    key: PRNGKeyArray,
    oversample: int = 10,
    throw: bool = True,
) -> Eigh:
    """Approximate a positive semidefinite operator from below, with one block product.

    The result's `preconditioner(damping)` plugs into `lineax.CG`.

    Args:
        op: A positive semidefinite lineax operator or matrix. It needs no tag.
        rank: The number of eigenpairs.
        key: Draws the test matrix.
        oversample: Extra columns in the sketch.
        throw: Whether to raise if the sketch is indefinite or not finite.
    """
    result, finite, definite = _nystrom(op, rank, key, oversample)
    result = require(result, finite, NOT_FINITE, throw)
    return require(result, definite, _INDEFINITE, throw)


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def _nystrom(
    op: OperatorLike, rank: int, key: PRNGKeyArray, oversample: int
) -> tuple[Eigh, Array, Array]:
    op = as_operator(op)
    n, dtype = check_square(op), dtype_of(op.in_structure())
    width = check_count("rank", rank, 1, n) + check_count("oversample", oversample, 0)
    probes = orthonormalise(jax.random.normal(key, (n, min(width, n)), dtype))
    sketch, scale = rescaled(multiply(frozen(op), probes))

    # Shifting the operator keeps the core clear of singularity, and is undone below.
    core, rotation = jnp.linalg.eigh(probes.conj().T @ sketch)
    rounding = jnp.finfo(dtype).eps * jnp.maximum(jnp.linalg.norm(sketch), 1)
    shift = rounding + 2 * jnp.maximum(-core[0], 0)
    root = rotation * jax.lax.rsqrt(core + shift)[None].astype(dtype)
    factor = (sketch + shift.astype(dtype) * probes) @ root
    vectors, roots, _ = jnp.linalg.svd(factor, full_matrices=False)
    values = scale * jnp.maximum(roots[:rank] ** 2 - shift, 0)
    vectors = vectors[:, :rank]

    values = differentiable_as(rayleigh_quotients, values, op, vectors, vectors)
    result = Eigh(values, unflatten(vectors, op.in_structure()), jnp.asarray(rank))
    return result, all_finite(sketch), core[0] > -100 * rounding
