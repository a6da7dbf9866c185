"""How long to train, and at what rate.

A run is a series of rounds, each four times as long as the last and each with its own
warm-up and decay. Held-out labels then choose among the rounds' results, so the length
follows the noise: clean labels get the longest round, and noisy ones stop early.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np

from .._learning.soap import soap
from .._support.checks import float_dtype
from .feed import Feed

DEFAULT_OPTIMIZER = soap(2e-2, b2=0.97)
_GROWTH, _ROUNDS = 4, 3
_EFFORT, _STEP_OVERHEAD = 1.3e11, 3e6  # In floating-point operations.
_MIN_STEPS, _MAX_STEPS = 3200, 12800
# More points get more steps: 40 passes, until that is ample, and never fewer than 4.
_EPOCHS, _AMPLE_STEPS, _MIN_EPOCHS = 40, 50_000, 4


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The lengths of the rounds. With a deadline, more follow while time is left."""

    lengths: tuple[int, ...]
    work: float
    """Roughly the floating-point operations in a step."""
    deadline: float | None
    anneals: bool
    continues: bool

    @classmethod
    def plan(
        cls,
        model: Callable,
        feed: Feed,
        steps: int | None,
        deadline: float | None,
        *,
        anneals: bool,
        continues: bool,
    ) -> "Schedule":
        """By default, about the same total work whatever the cost of one step."""
        params = jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))
        weights = sum(x.size for x in params) + 32 * feed.first.x.shape[1]
        work = 6.0 * weights * feed.batch_size * (1, 2, 4, 10)[feed.first.order]
        longest = np.clip(_EFFORT / (work + _STEP_OVERHEAD), _MIN_STEPS, _MAX_STEPS)
        epoch = len(feed.pool) / feed.batch_size
        longest = int(
            max(longest, min(_EPOCHS * epoch, _AMPLE_STEPS), _MIN_EPOCHS * epoch)
        )
        lengths = tuple(longest // _GROWTH**i for i in reversed(range(_ROUNDS)))
        if float_dtype() == np.float64 and longest <= _MAX_STEPS:
            lengths += (_GROWTH * longest,)
        if steps or (continues and not deadline):
            lengths = (steps or longest,)
        return cls(lengths, work, deadline, anneals, continues)

    def rates(self, steps: np.ndarray, length: int) -> np.ndarray:
        """Factors on the optimiser's updates, at these steps of a round."""
        if not self.anneals:
            return np.ones(len(steps))
        done = (steps + 0.5) / length
        # In a long run the noise of the last steps is the limit, unless rounding is.
        power = 3 if float_dtype() == np.float64 and length > _MAX_STEPS else 1
        return np.minimum(done / 0.03, 1) * (1 - done) ** power

    def next_length(
        self, finished: int, last: int, verdict: int, affordable: float
    ) -> int:
        """The next round's steps, given how many fit in the time left. Zero ends.

        A network that got worse is overfitting. Rounds past the usual ones need a gain.
        """
        if verdict < 0:
            return 0
        if self.deadline is None:
            goes_on = finished < len(self.lengths) and (finished < _ROUNDS or verdict)
            return self.lengths[finished] if goes_on else 0
        if affordable < last:
            return 0
        longer = _GROWTH * last
        return longer if affordable > (1 + _GROWTH / 2) * longer else int(affordable)


def compare(new: np.ndarray, old: np.ndarray) -> int:
    """1 if the held-out losses `(orders, rows)` are clearly lower, -1 if higher, or 0.

    Each order counts by its relative change. Rows are paired, which cancels most of
    the labels' noise. A few rows can hold all of the error on clean labels, so a large
    change needs no statistics.
    """
    new, old = new.astype(float), old.astype(float)
    size = (new + old).mean(1, keepdims=True) / 2 + 1e-300
    gains = ((old - new) / size).mean(0)
    doubt = min(gains.std() / len(gains) ** 0.5, 0.1)
    return int(gains.mean() > doubt) - int(gains.mean() < -2 * doubt)
