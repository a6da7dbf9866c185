"""Rules that choose the directions along which curvature is supervised.

A new rule is one small class:

```python
class Axes(sobolev.directions.AbstractRule):
    def select(self, curvature, state, key):
        return jnp.eye(curvature.dim, 2), state
```
"""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

import sketchops as so

from ._sources.derivatives import Curvature
from ._support.checks import check_count
from ._support.keys import draw_key, seed_of

__all__ = [
    "AbstractRule",
    "Auto",
    "Curvature",
    "Full",
    "GradientPCA",
    "RandSVD",
    "Random",
    "Streaming",
]

Selection = tuple[Float[Array, "d k"], Any]


class AbstractRule(eqx.Module):
    """Chooses directions for each batch of points, in standardised inputs."""

    @abc.abstractmethod
    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        """The directions for one batch, as unit columns, and the next state.

        This runs under `jit`, so the number of columns is fixed. A column of zeros is
        ignored.
        """

    def init(self, curvature: Curvature, key: PRNGKeyArray) -> Any:
        """The first state, a pytree of arrays. It runs under `jit`."""
        return None

    def select_third(
        self, curvature: Curvature, directions: Float[Array, "d k"], key: PRNGKeyArray
    ) -> Float[Array, "d k3"]:
        """The third-order directions: a tensor sketch, started from the Hessian's."""
        rank = min(directions.shape[1], curvature.dim)
        sketch = so.tensor_sketch(
            curvature.third,
            rank,
            key=key,
            init=directions,
            oversample=1,
            power_iters=0,
            throw=False,
        )
        return sketch.vectors

    def plan(self, pilots: list[Curvature], key: PRNGKeyArray) -> "AbstractRule":
        """The rule to use, given a pilot batch of each output. It runs outside `jit`."""
        return self


class Full(AbstractRule):
    """Every input's axis, and so the whole Hessian and third derivative."""

    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        return jnp.eye(curvature.dim), state

    def select_third(
        self, curvature: Curvature, directions: Array, key: PRNGKeyArray
    ) -> Array:
        return directions


class Random(AbstractRule):
    """`rank` random orthonormal directions for each batch. Choosing them is free."""

    rank: int

    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        shape = (curvature.dim, _rank(self.rank, curvature))
        return so.orthonormalise(jax.random.normal(key, shape)), state


class GradientPCA(AbstractRule):
    """The `rank` principal components of each batch's centred gradients."""

    rank: int

    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        gradients = curvature.gradients.T
        centred = gradients - gradients.mean(1, keepdims=True)
        return so.dominant_columns(centred, _rank(self.rank, curvature)), state


class RandSVD(AbstractRule):
    """A randomized SVD of each batch's mean Hessian.

    Curvatures of opposite sign cancel in that mean. `Auto` has no such weakness.

    Args:
        rank: The number of directions.
        oversample: Extra columns in the sketch.
        power_iters: Power steps, for a spectrum that decays slowly.
        energy: Drop the directions past this share of the explained variance.
    """

    rank: int
    oversample: int = 5
    power_iters: int = 0
    energy: float | None = None

    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        sketch = so.randsvd(
            curvature.hessian,
            _rank(self.rank, curvature),
            key=key,
            oversample=self.oversample,
            power_iters=self.power_iters,
            energy=self.energy,
            throw=False,
        )
        kept = jnp.arange(self.rank) < sketch.rank
        return jnp.where(kept[None], sketch.v, 0), state


class Streaming(AbstractRule):
    """The leading directions of a `sketchops.OjaSubspace`, updated by each batch.

    Args:
        rank: The number of directions.
        oversample: Extra directions to track.
        step_size: The weight of each new batch.
    """

    rank: int
    oversample: int = 5
    step_size: float = 0.1

    def init(self, curvature: Curvature, key: PRNGKeyArray) -> so.OjaSubspace:
        extra = check_count("oversample", self.oversample, 0)
        tracked = min(_rank(self.rank, curvature) + extra, curvature.dim)
        return so.OjaSubspace(curvature.dim, tracked, key=key, step_size=self.step_size)

    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        state = state.update(curvature.hessian, key=key, throw=False)
        return state.basis[:, : self.rank], state


class Auto(AbstractRule):
    """The default: as few directions as capture the curvature, found on a pilot batch.

    It sketches the mean *squared* Hessian on half of the pilot, and chooses the rank
    on the other half. If `max_rank` directions are not enough, some of them are
    redrawn for each batch. It is `Full` where a sketch would save little: up to
    `2 * max_rank` inputs, and up to `4 * max_rank` if the curvature is spread out.

    Args:
        energy: The share of `mean |H|^2` to capture.
        max_rank: The most directions to take from a sketch.
    """

    energy: float = 0.999
    max_rank: int = 8

    def __check_init__(self) -> None:
        check_count("max_rank", self.max_rank, 1)
        if not 0 < self.energy <= 1:
            raise ValueError(f"`energy` must be in (0, 1], but got {self.energy}.")

    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        raise TypeError("`Auto` selects through the rule that its `plan` returns.")

    def plan(self, pilots: list[Curvature], key: PRNGKeyArray) -> AbstractRule:
        d, rng = pilots[0].dim, np.random.default_rng(seed_of(key))
        if d <= 2 * self.max_rank:
            return Full()
        bases, ranks = zip(*(self._sketch(p, rng) for p in pilots), strict=True)
        if max(ranks) <= self.max_rank:
            return _Fixed(np.stack(bases)[..., : max(ranks)], explore=0)
        if d <= 4 * self.max_rank:
            return Full()
        kept = self.max_rank // 2
        return _Fixed(np.stack(bases)[..., :kept], explore=self.max_rank - kept)

    def _sketch(
        self, pilot: Curvature, rng: np.random.Generator
    ) -> tuple[np.ndarray, int]:
        """Candidates, and how many of them hold the energy of held-out points."""
        basis, along, rest = map(
            np.asarray, _candidates(pilot, self.max_rank, draw_key(rng))
        )
        # Each point's shortfall at each rank. Monte Carlo noise must not raise the rank.
        total = along.sum(1, keepdims=True) + rest[:, None]
        short = self.energy * total - along.cumsum(1)
        noise = 0 if pilot.keys is None else 2 * short.std(0) / len(short) ** 0.5
        enough = np.append(short.mean(0) <= noise, True)
        return basis, int(enough.argmax()) + 1


class _Fixed(AbstractRule):
    """Given directions for each output, and `explore` random ones outside them."""

    bases: Float[Array | np.ndarray, "outputs d k"]
    explore: int

    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        basis = jnp.asarray(self.bases)[curvature.f.output]
        if self.explore:
            probes = jax.random.normal(key, (curvature.dim, self.explore))
            basis = so.orthonormalise(jnp.hstack([basis, probes]))
        return basis, state

    def select_third(
        self, curvature: Curvature, directions: Array, key: PRNGKeyArray
    ) -> Array:
        # Where H(x) stays inside a subspace at every x, so does its derivative.
        return directions


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def _candidates(pilot: Curvature, rank: int, key: PRNGKeyArray) -> tuple[Array, ...]:
    """Sketch on even points. Give each odd point's energy along and off the sketch."""

    def half(start: int) -> Curvature:
        def rows(c: Curvature) -> list:
            return [c.points] if c.keys is None else [c.points, c.keys]

        return eqx.tree_at(rows, pilot, replace_fn=lambda x: x[start::2])

    sketch = so.randsvd(
        half(0).squared_hessian, rank, key=key, oversample=2, power_iters=0, throw=False
    )
    # The sketch's key serves again: these probes act outside what it found.
    probes = jax.random.rademacher(key, (pilot.dim, 2), sketch.v.dtype)
    block = jnp.hstack([sketch.v, probes - sketch.v @ (sketch.v.T @ probes)])
    energy = jnp.sum(block[None] * half(1).squared_hessian.pointwise(block), axis=1)
    return sketch.v, energy[:, :rank], energy[:, rank:].mean(1)


def _rank(rank: int, curvature: Curvature) -> int:
    return check_count("rank", rank, 1, curvature.dim)
