"""What an iteration is after, and how near its Ritz pairs have come."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int

# Residuals below this many roundings of the largest value mean nothing.
_ROUNDINGS = 8
# Values within this many tolerances of each other may hide further copies.
_CLUSTER = 4


class Ritz(NamedTuple):
    """Approximate pairs, best first. Those past `count` are padding, and zero."""

    values: Float[Array, " m"]
    residuals: Float[Array, " m"]
    left: Inexact[Array, "_ m"]
    right: Inexact[Array, "_ m"]
    count: Int[Array, ""]


class Verdict(NamedTuple):
    excess: Float[Array, ""]
    """The largest residual over its tolerance. It is NaN if a product was not finite."""
    met: Bool[Array, ""]
    copies: Int[Array, ""]
    """The size of the largest cluster of which one more copy would change the answer."""
    bar: Float[Array, ""]
    """A score between the last wanted and the next that is clearly higher, or infinity."""
    rank: Int[Array, ""]
    error: Float[Array, ""] | None


@dataclasses.dataclass(frozen=True)
class Goal:
    """The `rank` pairs of highest score, or if `adapts`, enough of them for `rtol`."""

    rank: int
    rtol: float
    adapts: bool
    hermitian: bool
    score: Callable[[Array], Array]
    dimension: int
    distinct: bool

    @property
    def size(self) -> int:
        """The most pairs that can matter. One past the rank shows what is left out."""
        return min(self.rank + self.adapts, self.dimension)

    @property
    def fewest(self) -> int:
        """How many pairs it takes to judge."""
        return 1 if self.adapts else self.rank

    def judge(self, ritz: Ritz) -> Verdict:
        values, residuals = ritz.values, ritz.residuals
        index, limits = jnp.arange(len(values)), jnp.finfo(values.dtype)
        norm = jnp.maximum(jnp.abs(values).max(), limits.tiny / limits.eps)
        values = values / norm
        residuals = residuals / norm
        floor = _ROUNDINGS * limits.eps
        scores = self.score(values)
        if self.adapts:
            # The margin leaves room in the error for the residuals.
            rank = jnp.minimum(jnp.sum(scores > 0.99 * self.rtol), self.rank)
            last = rank
            allowed = jnp.full_like(values, max(0.005 * self.rtol, floor))
        else:
            rank, last = jnp.asarray(self.rank), self.rank - 1
            allowed = jnp.maximum(self.rtol * jnp.abs(values), floor)
        ratios = residuals / allowed
        lowest = scores.at[last].get(mode="fill", fill_value=0)

        wanted = index <= last
        if self.score is jnp.abs:
            # The next value at the other end may yet overtake the last one wanted.
            opposite = (values * values[last] < 0) & ~wanted
            rival = index == jnp.argmax(opposite)
            wanted |= rival & (scores + residuals > lowest)
        excess = jnp.max(jnp.where(wanted, ratios, 0))
        is_short = (ritz.count <= last) & (ritz.count < self.dimension)
        excess = jnp.where(is_short, jnp.maximum(excess, 1e3), excess) + 0 * norm

        near = jnp.abs(values[:, None] - values[None]) <= _CLUSTER * allowed[:, None]
        matters = (index < last) & (ratios <= 1) & (scores > lowest + allowed)
        matters &= not self.distinct
        copies = jnp.max(
            jnp.where(matters, jnp.sum(near & (index < ritz.count)[None], 1), 0)
        )

        bar = norm * jnp.min(jnp.where(matters, (scores + lowest) / 2, jnp.inf))

        met, error = excess <= 1, None
        if self.adapts:
            slack = jnp.linalg.norm(jnp.where(index <= last, residuals, 0))
            error = jnp.hypot(
                lowest + jnp.where(index == last, residuals, 0).sum(), slack
            )
            met &= error <= max(self.rtol, floor)
        return Verdict(excess, met, copies.astype(int), bar, rank.astype(int), error)
