"""Eigenpairs and singular triplets, to a tolerance."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, PRNGKeyArray

from .._blocks.products import OperatorLike, as_operator, is_heavy
from .._blocks.trees import unflatten
from .checks import NOT_FINITE, check_count, check_fraction, check_square, require
from .derivatives import differentiable_as, frozen, rayleigh_quotients
from .goals import Goal
from .krylov import solve
from .results import SVD, Eigh

_SCORES = {"magnitude": jnp.abs, "largest": jnp.positive, "smallest": jnp.negative}
_NOT_CONVERGED = (
    "The tolerance was not met. Raise `max_steps` or `rtol`, or `max_rank` if no rank "
    "was given. With `throw=False` you get the best result so far, and its `residuals`."
)
Result = TypeVar("Result", SVD, Eigh)


def eigh(
    op: OperatorLike,
    rank: int | None = None,
    *,
    key: PRNGKeyArray,
    which: str = "magnitude",
    rtol: float = 1e-3,
    max_rank: int = 64,
    max_steps: int = 4096,
    block_size: int | None = None,
    distinct: bool = False,
    throw: bool = True,
) -> Eigh:
    """Find eigenpairs at an end of the spectrum, with every copy of a repeated value.

    This is block Lanczos with restarts. It holds about `4 * rank + 30` vectors.

    Args:
        op: A Hermitian lineax operator or matrix. That is assumed, and needs no tag.
        rank: The number of pairs. With `None`, the fewest that approximate `op` to
            within `rtol` of its spectral norm: see the result's `rank` and `error`.
        key: Draws the starting vectors.
        which: `"magnitude"`, `"largest"` or `"smallest"`, and so the values' order.
        rtol: The bound on each residual `|op v - value v|`, relative to its value,
            with a floor at the rounding of the largest.
        max_rank: The most pairs to find if `rank` is `None`.
        max_steps: The most block products, once there have been enough for `rank`.
        block_size: The columns in each product. The default suits a CPU.
        distinct: Vouch that no wanted value is repeated, and so skip the search for
            copies. With a block of one, that saves about a quarter of the products.
        throw: Whether to raise if the tolerance is missed or products are not finite.
    """
    if which not in _SCORES:
        raise ValueError(f"`which` must be one of {tuple(_SCORES)}, but got {which!r}.")
    if rank is None and which != "magnitude":
        raise ValueError(f"`which={which!r}` needs a `rank`.")
    settings = (rank, rtol, max_rank, max_steps, block_size, distinct)
    return _checked(*_decompose(op, key, Eigh, _SCORES[which], *settings), throw)


def svd(
    op: OperatorLike,
    rank: int | None = None,
    *,
    key: PRNGKeyArray,
    rtol: float = 1e-3,
    max_rank: int = 64,
    max_steps: int = 4096,
    block_size: int | None = None,
    distinct: bool = False,
    throw: bool = True,
) -> SVD:
    """Find the leading singular triplets of any operator or matrix.

    This is block Golub-Kahan bidiagonalisation with restarts, so small values are not
    lost to squaring. The arguments are those of `eigh`. A step is one product with
    `op` and one with its adjoint, and a residual is `|op^H u - s v|`.
    """
    settings = (rank, rtol, max_rank, max_steps, block_size, distinct)
    return _checked(*_decompose(op, key, SVD, jnp.positive, *settings), throw)


def _checked(result: Result, finite: Array, throw: bool) -> Result:
    result = require(result, finite, NOT_FINITE, throw)
    return require(result, result.converged, _NOT_CONVERGED, throw)


def _width(op: lx.AbstractLinearOperator, goal: Goal) -> int:
    """Narrow blocks need the fewest products, and wide ones can make each cheaper."""
    if is_heavy(op) and goal.size < 24:
        return 1
    wanted = max(goal.rank // (8 if goal.adapts else 3), 2)
    if isinstance(op, lx.MatrixLinearOperator):  # Reading it takes most of the time.
        wanted = max(wanted, 4)
    return min(goal.size, 32, 2 ** (wanted.bit_length() - 1))


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def _decompose(
    op: OperatorLike,
    key: PRNGKeyArray,
    kind: type,
    score: Callable,
    rank: int | None,
    rtol: float,
    max_rank: int,
    max_steps: int,
    block_size: int | None,
    distinct: bool,
) -> tuple[Any, Array]:
    op, hermitian, adapts = as_operator(op), kind is Eigh, rank is None
    limit = check_square(op) if hermitian else min(op.in_size(), op.out_size())
    if adapts:
        rank = min(check_count("max_rank", max_rank, 1), limit)
    rank = check_count("rank", rank, 1, limit)
    check_fraction("rtol", rtol)
    goal = Goal(rank, rtol, adapts, hermitian, score, limit, distinct)
    width = _width(op, goal) if block_size is None else block_size
    width = check_count("block_size", width, 1)
    found = solve(frozen(op), goal, key, width, check_count("max_steps", max_steps, 1))

    kept = jnp.arange(rank) < found.verdict.rank
    left = found.v if found.u is None else found.u
    u, v = (jnp.where(kept[None], x[:rank].T, 0) for x in (left, found.v))
    values = jnp.where(kept, found.values[:rank], 0)
    values = differentiable_as(rayleigh_quotients, values, op, u, v)
    u, v = unflatten(u, op.out_structure()), unflatten(v, op.in_structure())
    result = kind(
        *((values, v) if hermitian else (u, values, v)),
        rank=found.verdict.rank,
        residuals=jnp.where(kept, found.residuals[:rank], 0),
        converged=found.verdict.met,
        num_products=found.num_products,
        error=found.verdict.error,
    )
    return result, jnp.isfinite(found.values).all()
