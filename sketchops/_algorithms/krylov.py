"""Block Krylov iteration with thick restarts, shared by `eigh` and `svd`.

The rows of `v` are orthonormal. The first `done` have been multiplied, and `lead` more
wait in a queue, as in the band Lanczos method of Ruhe (1979). A step multiplies the
head of the queue and appends what is new. An SVD passes through a second basis `u` on
the way, as in Golub and Kahan's bidiagonalisation. A full basis shrinks to its best
Ritz vectors (Wu and Simon, 2000).

A queue of length `lead` can reveal only `lead` copies of a repeated value. When a
cluster fills it, the iteration starts again with a longer one. A queue of one is always
full, so it is followed by a search for copies, and lengthened only if that finds any.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Inexact, Int, PRNGKeyArray

from .._blocks.basis import append, overlaps, rescaled, rows_from
from .._blocks.noise import next_seed, noise, seed_from
from .._blocks.products import multiply, multiply_adjoint
from .._blocks.trees import dtype_of
from .copies import rule_out_copies
from .goals import Goal, Ritz, Verdict

Count = Int[Array, ""]
_SPARE = 8  # Ritz vectors past those wanted, which speed the search for copies.


class Solution(NamedTuple):
    """The leading `goal.size` Ritz pairs, with the vectors as rows."""

    values: Float[Array, " k"]
    u: Inexact[Array, "k rows"] | None
    v: Inexact[Array, "k columns"]
    residuals: Float[Array, " k"]
    verdict: Verdict
    num_products: Count


class _Space(NamedTuple):
    """`projected[i, j]` is `v[i]`'s part in the `j`th product. It is kept for i >= j."""

    v: Inexact[Array, "capacity columns"]
    u: Inexact[Array, "capacity rows"] | None
    projected: Inexact[Array, "capacity capacity"]
    done: Count
    lead: Count
    steps: Count


def solve(
    op: lx.AbstractLinearOperator,
    goal: Goal,
    key: PRNGKeyArray,
    width: int,
    max_steps: int,
) -> Solution:
    """Iterate on blocks of `width` columns until the goal is met."""
    longest = -(-goal.size // width) * width
    capacity = 2 * goal.size + longest + 4 * width + 20
    if min(op.in_size(), op.out_size()) <= capacity:
        return _solve_densely(op, goal)
    dtype, seed = dtype_of(op.in_structure()), seed_from(key)
    checks = width == 1 < longest and not goal.distinct

    def step(_: Array, space: _Space) -> _Space:
        v, u, projected, done, lead, steps = space
        block = multiply(op, rows_from(v, done, width).T).T
        if u is not None:
            u = append(u, done, block, next_seed(seed + 1, steps))
            block = multiply_adjoint(op, rows_from(u, done, width).T).T
        v = append(v, done + lead, block, next_seed(seed, steps))

        def record(i: Array, projected: Array) -> Array:
            parts = overlaps(rows_from(v, done + i * width, width), block)
            return jax.lax.dynamic_update_slice(
                projected, parts, (done + i * width, done), allow_negative_indices=False
            )

        projected = jax.lax.fori_loop(zero, lead // width + 1, record, projected)
        return _Space(v, u, projected, done + width, lead, steps + 1)

    def begin(lead: Array, steps: Array) -> _Space:
        def add_random(i: Array, v: Array) -> Array:
            fresh = next_seed(seed + 2, steps + i)
            return append(v, i * width, noise(fresh, v[:width].shape, dtype), fresh)

        v, u, projected = (
            jnp.zeros((capacity, n), dtype)
            for n in (op.in_size(), op.out_size(), capacity)
        )
        v = jax.lax.fori_loop(zero, lead // width, add_random, v)
        return _Space(v, None if goal.hermitian else u, projected, zero, lead, steps)

    def room(space: _Space) -> Array:
        return (capacity - space.done - space.lead) // width

    def cycle(state: tuple[_Space, Ritz, Verdict]) -> tuple[_Space, Ritz, Verdict]:
        space, ritz, verdict = state
        # A loop that runs at most once updates the bases in place, as `cond` may not.
        space = jax.lax.while_loop(
            lambda s: room(s) < 1, lambda s: _restart(s, ritz, goal.size), space
        )
        # Ritz pairs cost a dense decomposition, so wait until they could be accurate.
        wait = jnp.log(jnp.clip(verdict.excess, 1, 1e9)) * 0.5 * _blocks(space, width)
        needed = -((space.done - goal.fewest) // width)
        count = jnp.minimum(wait.astype(int), max_steps - space.steps)
        count = jnp.clip(jnp.maximum(count, needed), 1, room(space))
        space = jax.lax.fori_loop(zero, count, step, space)
        ritz = _ritz(space.projected, space.done, goal)
        return space, ritz, goal.judge(ritz)

    def is_crowded(space: _Space, verdict: Verdict) -> Bool[Array, ""]:
        return (
            (verdict.copies >= space.lead) & (space.lead > 1) & (space.lead < longest)
        )

    def continues(state: tuple[_Space, Ritz, Verdict]) -> Bool[Array, ""]:
        space, _, verdict = state
        stuck = (space.steps >= max_steps) | is_crowded(space, verdict)
        return (space.done == 0) | ((verdict.excess > 1) & ~stuck)

    def attempt(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
        space = begin(state[1], state[0].num_products // per_step)
        start = (space, _zeros(ritz_shapes), unknown)
        space, ritz, verdict = jax.lax.while_loop(continues, cycle, start)
        steps, crowded = space.steps, is_crowded(space, verdict)
        rows = ritz.right[:, : goal.size + _SPARE * checks].T @ space.v
        if checks:
            doubt = (space.lead == 1) & (verdict.excess <= 1)
            bar = jnp.where(doubt, verdict.bar, jnp.inf)
            clear, more = rule_out_copies(
                op, goal, ritz, rows, bar, next_seed(seed + 3, steps), max_steps - steps
            )
            steps, crowded = steps + more, crowded | ~clear
        verdict = verdict._replace(met=verdict.met & ~crowded)
        solution = _solution(space.u, rows, ritz, goal, verdict, steps * per_step)
        again = crowded & (steps < max_steps)
        return solution, jnp.where(again, jnp.minimum(4 * space.lead, longest), 0)

    zero, per_step = jnp.zeros((), int), width * (1 if goal.hermitian else 2)
    space = jax.eval_shape(begin, zero, zero)
    ritz_shapes = jax.eval_shape(lambda s: _ritz(s.projected, zero, goal), space)
    unknown = _zeros(jax.eval_shape(goal.judge, ritz_shapes))
    unknown = unknown._replace(excess=unknown.excess + 1e9)
    empty = jax.eval_shape(
        lambda s, r: _solution(s.u, s.v, r, goal, unknown, zero), space, ritz_shapes
    )
    start = (_zeros(empty), zero + width)
    return jax.lax.while_loop(lambda state: state[1] > 0, attempt, start)[0]


def _ritz(projected: Array, done: Count, goal: Goal) -> Ritz:
    """Decompose the leading `done` rows and columns, and put the best pairs first."""
    projected, scale = rescaled(projected)
    is_finite, index = jnp.isfinite(scale), jnp.arange(len(projected))
    projected = jnp.where(is_finite, projected, 0)
    square = jnp.where((index < done)[:, None], projected, 0)
    if goal.hermitian:
        square = jnp.tril(square) + jnp.tril(square, -1).conj().T
    # Padding beyond every true value cannot mix with them, and is easy to find.
    beyond = 1 + jnp.linalg.norm(square)
    square += jnp.diag(jnp.where(index < done, 0, beyond)).astype(square.dtype)
    if goal.hermitian:
        values, right = jnp.linalg.eigh(square)
        left, is_real = right, index < done
    else:
        right, values, left = jnp.linalg.svd(square)
        left, is_real = left.conj().T, index[::-1] < done
    order = jnp.argsort(jnp.where(is_real, -goal.score(values), jnp.inf))
    left, right = left[:, order], right[:, order]
    coupling = jnp.where((index < done)[:, None], 0, projected) @ left
    values, residuals = (
        jnp.where(index < done, x, 0) * jnp.where(is_finite, scale, jnp.nan)
        for x in (values[order], jnp.linalg.norm(coupling, axis=0))
    )
    return Ritz(values, residuals, left, right, done)


def _restart(space: _Space, ritz: Ritz, size: int) -> _Space:
    """Keep the best Ritz vectors, and move the queue up behind them."""
    v, u, projected, done, lead, steps = space
    index, kept = jnp.arange(len(v)), size + (done - size) // 3
    is_kept = (index < kept)[:, None]
    queue = jax.nn.one_hot(index + done - kept, len(v), dtype=v.dtype)
    new_v = jnp.where(is_kept, ritz.right.T, queue)
    new_u = jnp.where(is_kept, ritz.left.T, 0)
    diagonal = jnp.diag(ritz.values).astype(v.dtype)
    projected = jnp.where(is_kept, diagonal, queue @ projected @ new_u.T)
    return _Space(
        new_v @ v, None if u is None else new_u @ u, projected, kept, lead, steps
    )


def _solution(
    u: Array | None,
    rows: Array,
    ritz: Ritz,
    goal: Goal,
    verdict: Verdict,
    products: Count,
) -> Solution:
    k = goal.size
    left = None if u is None else ritz.left[:, :k].T @ u
    return Solution(
        ritz.values[:k], left, rows[:k], ritz.residuals[:k], verdict, products
    )


def _solve_densely(op: lx.AbstractLinearOperator, goal: Goal) -> Solution:
    """A basis would hold the whole space, so multiply by the identity."""
    n, dtype = min(op.in_size(), op.out_size()), dtype_of(op.in_structure())
    if n == op.in_size():
        matrix, scale = rescaled(multiply(op, jnp.eye(n, dtype=dtype)))
    else:
        matrix, scale = rescaled(multiply_adjoint(op, jnp.eye(n, dtype=dtype)).conj().T)
    matrix = jnp.where(jnp.isfinite(scale), matrix, 0)
    if goal.hermitian:
        values, v = jnp.linalg.eigh(matrix)
        order = jnp.argsort(-goal.score(values))
        values, u, v = values[order], v[:, order], v[:, order]
    else:
        u, values, v = jnp.linalg.svd(matrix, full_matrices=False)
        v = v.conj().T
    values *= jnp.where(jnp.isfinite(scale), scale, jnp.nan)
    count, k = jnp.asarray(n, int), goal.size
    verdict = goal.judge(Ritz(values, 0 * values, u, v, count))
    return Solution(values[:k], u.T[:k], v.T[:k], 0 * values[:k], verdict, count)


def _blocks(space: _Space, width: int) -> Array:
    return (space.lead // width).astype(space.v.real.dtype)


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
