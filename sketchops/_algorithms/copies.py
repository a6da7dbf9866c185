"""Showing that a Lanczos run from one vector has missed no copy of a value.

A second run starts at random, outside the best Ritz vectors. After each step its
vector is `p(op) z` for a known polynomial `p`, and has length 1. So if `p` is large
past some value, `z` holds almost nothing of any eigenvector there, and since `z` is
random there is none.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._blocks.basis import overlaps
from .._blocks.noise import Seed, noise
from .._blocks.products import multiply, multiply_adjoint
from .goals import Goal, Ritz

# The chance of overlooking a value right at the bar. It falls fast above that.
_RISK = 1e-3
# The share of its distance from the bar that setting a Ritz vector aside may cost.
_SHARE = 0.1


class _Run(NamedTuple):
    """The three-term recurrence, which needs no basis. `T` is its tridiagonal matrix."""

    x: Inexact[Array, "1 n"]
    previous: Inexact[Array, "1 n"]
    length: Float[Array, ""]
    pivots: Float[Array, " ends"]
    """Those of `level - T`. One that is not positive shows a value past the level."""
    growth: Float[Array, " ends"]
    """The logarithm of `p` at the level."""
    steps: Int[Array, ""]


def rule_out_copies(
    op: lx.AbstractLinearOperator,
    goal: Goal,
    ritz: Ritz,
    vectors: Inexact[Array, "k n"],
    bar: Float[Array, ""],
    seed: Seed,
    max_steps: Int[Array, ""],
) -> tuple[Bool[Array, ""], Int[Array, ""]]:
    """Whether every value that scores above `bar` is in `ritz`, and the steps taken.

    `vectors` are the leading right Ritz vectors. An infinite bar takes no steps.
    """
    (k, n), dtype = vectors.shape, vectors.dtype
    norm = jnp.abs(ritz.values).max()
    gaps = (bar - goal.score(ritz.values[:k])) / norm
    # By the Schur complement, setting inexact vectors aside hides at most this much.
    costs = jnp.cumsum(jnp.where(gaps > 0, (ritz.residuals[:k] / norm) ** 2 / gaps, 0))
    aside = (gaps <= 0) | (costs <= _SHARE * gaps)
    aside &= jnp.arange(k) < ritz.count
    level = bar / norm - jnp.max(jnp.where(aside, costs, 0))
    level = level if goal.hermitian else level**2
    ends = jnp.array([1, -1], level.dtype)
    ends = ends if goal.score is jnp.abs else goal.score(ends[:1])

    def outside(x: Array) -> tuple[Array, Array]:
        x -= jnp.where(aside[None], overlaps(vectors, x).T, 0) @ vectors
        length = jnp.sqrt(overlaps(x, x).real[0, 0])
        return x / length.astype(dtype), length

    def step(run: _Run) -> _Run:
        y = multiply(op, run.x.T) / norm.astype(dtype)
        y = (y if goal.hermitian else multiply_adjoint(op, y) / norm.astype(dtype)).T
        diagonal = overlaps(run.x, y).real[0, 0]
        y -= diagonal.astype(dtype) * run.x + run.length.astype(dtype) * run.previous
        x, length = outside(y)
        pivots = level - ends * diagonal - run.length**2 / run.pivots
        growth = run.growth + jnp.log(pivots / length)
        return _Run(x, run.x, length, pivots, growth, run.steps + 1)

    def is_clear(run: _Run) -> Array:
        return (run.growth > math.log(n**0.5 / _RISK)).all() | ~jnp.isfinite(bar)

    def continues(run: _Run) -> Array:
        return ~is_clear(run) & (run.pivots > 0).all() & (run.steps < max_steps)

    z, length = outside(noise(seed, (1, n), dtype))
    start = _Run(z, 0 * z, 0 * length, jnp.ones_like(ends), 0 * ends, 0 * max_steps)
    run = jax.lax.while_loop(continues, step, start)
    return is_clear(run), run.steps
