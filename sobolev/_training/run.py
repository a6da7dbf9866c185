"""Driving the compiled loop through its rounds, with recovery and checkpoints."""

import dataclasses
import math
import time
import warnings
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import PyTree

from .._evaluation.evaluate import Examiner
from .._learning.balance import AbstractBalance
from .._support.checkpoint import Checkpoint
from .._support.checks import SobolevWarning
from .._support.devices import AXIS, Devices, padded, to_host
from .._surrogate.surrogate import Surrogate
from .feed import Feed
from .fit import History
from .loop import Carry, Learner, advance
from .schedule import Schedule, compare

_CALL_WORK, _MAX_CALL_STEPS = 2e10, 400
_SAVE_SECONDS, _TESTS = 2.0, 32
_RESTARTS = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _State:
    """All that a checkpoint must hold."""

    carry: Any
    best: Any
    best_scores: Any
    records: Any
    round: Any
    length: Any
    step: Any
    total: Any
    restarts: Any


class Run:
    """One call's training. `finish` returns the best surrogate and its losses."""

    def __init__(
        self,
        surrogate: Surrogate,
        optimizer: optax.GradientTransformation,
        balance: AbstractBalance,
        feed: Feed,
        schedule: Schedule,
        *,
        started: float,
        examiner: Examiner | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        params, self.static = eqx.partition(surrogate.model, eqx.is_inexact_array)
        self.surrogate = surrogate
        self.params = to_host(params)
        self.devices = feed.devices
        self.learner = self.devices.put(
            Learner(
                self.static, feed.frame.projection, optimizer, balance, self.devices
            )
        )
        self.feed, self.schedule, self.examiner = feed, schedule, examiner
        self.started = started
        self.saved = time.perf_counter()
        self.checkpoint = checkpoint
        self.capacity = int(np.clip(_CALL_WORK // schedule.work, 1, _MAX_CALL_STEPS))
        self.pace = math.inf  # Seconds for one step.

        carry = self._fresh(self.params)
        self.first_scores = self._score(carry)
        counters = np.array([0, schedule.lengths[0], 0, 0, 0])
        self.state = _State(
            carry, self.params, self.first_scores, np.empty((0, 0)), *counters
        )
        if checkpoint and (found := checkpoint.load("training", self._snapshot())):
            self.state, index, rule_state = found
            self.state.carry = self.devices.put(self.state.carry)
            self.started -= self.state.records[-1, 1]
            self._check_resumed()
            feed.open(int(index), rule_state)

    def finish(self, progress: bool | None) -> tuple[Surrogate, np.ndarray]:
        state, planned = self.state, sum(self.schedule.lengths)
        with self.devices.progress_bar(progress, "Training", planned, "step") as bar:
            while state.length:
                if not self._train_some():
                    self._restart("diverged")
                elif state.step == state.length:
                    self._close_round()
                bar.total = max(bar.total, int(state.total + state.length - state.step))
                bar.update(int(state.total) - bar.n)
                self._save(force=not state.step)
        if state.restarts:
            warnings.warn(
                "Training diverged or collapsed, and recovered with its updates scaled "
                f"by {0.1**state.restarts:g}.",
                SobolevWarning,
                stacklevel=3,
            )
        return self._with(state.best), state.best_scores[:-1]

    def history(self) -> History:
        orders = len(self.first_scores) - 1
        ends = [1, 2, 2 + orders, 2 + 2 * orders]
        step, seconds, loss, weights, test = np.split(self.state.records, ends, axis=1)
        test = test if test.size else None
        return History(step[:, 0].astype(int), seconds[:, 0], loss, weights, test)

    def _train_some(self) -> bool:
        """One compiled call. Says whether the losses stayed finite."""
        state, start = self.state, time.perf_counter()
        count = min(self.capacity, int(state.length - state.step))
        if self.examiner is not None:
            count = min(count, -(-int(state.length) // _TESTS))
        rows, indices, luck = self.feed.take(int(state.total), count)
        count = len(indices)
        rates = self.schedule.rates(state.step + np.arange(count), int(state.length))
        state.carry, records, weights = self._advance(
            state.carry, rows, rates * 0.1**state.restarts, indices, luck
        )
        state.step, state.total = state.step + count, state.total + count
        now, losses = time.perf_counter(), records[:, :-1].mean((0, 2))
        self.pace = (now - start) / count
        row = [state.total, now - self.started, *losses, *weights / weights.sum()]
        if self.examiner is not None:
            row += list(self.examiner.rmse(self._with(to_host(state.carry.params))))
            self.started += time.perf_counter() - now
        state.records = np.vstack([state.records.reshape(-1, len(row)), row])
        return bool(np.isfinite(losses).all())

    def _close_round(self) -> None:
        """Keep the round's result if it is clearly the best, and plan the next."""
        state = self.state
        scores = self._score(state.carry)
        if not scores[0].mean() < 10 * max(self.first_scores[0].mean(), 1):
            return self._restart("diverged")
        verdict = 1
        if self.schedule.continues or (state.round and self.feed.validates):
            verdict = compare(scores[:-1], state.best_scores[:-1])
        if verdict > 0:
            state.best, state.best_scores = to_host(state.carry.params), scores

        left = (self.schedule.deadline or 0) + self.started - time.perf_counter()
        affordable = self.devices.agree(0.95 * left / self.pace)
        state.round = state.round + 1
        state.step = 0 * state.step
        last = int(state.length)
        length = self.schedule.next_length(int(state.round), last, verdict, affordable)
        state.length = np.int64(length)
        if not state.length and state.total >= 200 and self._has_collapsed():
            self._restart("collapsed to a constant")

    def _has_collapsed(self) -> bool:
        frame = self.feed.frame
        if frame.linear is not None:  # What a trend leaves may be only rounding.
            return False
        outputs = len(frame.value_scale)
        losses, values = (
            self.state.best_scores[i].reshape(-1, outputs) for i in (0, -1)
        )
        labels = np.asarray(self.feed.first.y)[self.feed.scored_points]
        still = values.std(0) < 0.02 * labels.std(0)
        return bool((still & (losses.mean(0) > 0.5)).any())

    def _restart(self, failure: str) -> None:
        state = self.state
        if state.restarts == _RESTARTS:
            raise RuntimeError(
                f"Training {failure}, and did so again with updates up to 1,000 times "
                "smaller. Check the optimiser's rate and the model, and that the labels "
                "are more than noise."
            )
        if failure != "diverged":
            state.best, state.best_scores = self.params, self.first_scores
            state.round = 0 * state.round
            state.length = np.int64(self.schedule.lengths[0])
        state.carry, state.step = self._fresh(state.best), 0 * state.step
        state.restarts = state.restarts + 1

    def _with(self, params: PyTree) -> Surrogate:
        core = dataclasses.replace(
            self.surrogate.core, model=eqx.combine(params, self.static)
        )
        return Devices(None).put(dataclasses.replace(self.surrogate, core=core))

    def _fresh(self, params: PyTree) -> Carry:
        rows = self.feed.first
        sizes, learner = (rows.order, rows.x.shape[1], rows.ranks), self.learner
        states = _initial_states(learner.optimizer, learner.balance, params, *sizes)
        # Through the host, every leaf has the strong type and place that it will keep.
        return self.devices.put(Carry(params, *to_host(states)))

    def _score(self, carry: Carry) -> np.ndarray:
        """The losses and then the values of the held-out rows, as `(orders + 1, rows)`."""
        scored, size = self.feed.scored, self.feed.batch_size
        indices = np.resize(scored, (-(-len(scored) // size), size))
        luck = np.random.default_rng(0).integers(
            2**31, size=indices.shape, dtype=np.int32
        )
        cuts = range(self.capacity, len(indices), self.capacity)
        parts = [
            self._advance(carry, self.feed.first, np.zeros(len(i)), i, b)[1]
            for i, b in zip(np.split(indices, cuts), np.split(luck, cuts), strict=True)
        ]
        return np.hstack(list(np.concatenate(parts)))[:, : len(scored)]

    def _advance(self, carry: Carry, rows: Any, *arrays: np.ndarray) -> tuple:
        count = len(arrays[0])
        rates, *drawn = (padded(a, self.capacity) for a in arrays)
        with self.devices.active():
            carry, *results = advance(
                self.learner,
                carry,
                rows,
                *self.devices.send((rates.astype(rows.x.dtype), np.int32(count))),
                *self.devices.send(drawn, None, AXIS),
            )
        records, weights = to_host(results)
        return carry, records[:count], weights

    def _check_resumed(self) -> None:
        """The saved network must give the values that it gave before it was saved."""
        best = self.state.carry._replace(params=self.devices.put(self.state.best))
        now, before = self._score(best)[-1], self.state.best_scores[-1]
        if not np.allclose(now, before, rtol=0.01, atol=0.01):
            raise ValueError(
                "The checkpoint's network does not give the values that it gave before. "
                "Resume it on the machine that wrote it, or pass a new folder."
            )

    def _snapshot(self) -> tuple:
        return self.state, np.int64(self.feed.index), self.feed.rule_state

    def _save(self, force: bool) -> None:
        if self.checkpoint and (
            force or time.perf_counter() > self.saved + _SAVE_SECONDS
        ):
            self.checkpoint.save("training", self._snapshot())
            self.saved = time.perf_counter()


@eqx.filter_jit
def _initial_states(optimizer: Any, balance: Any, params: PyTree, *sizes: Any) -> tuple:
    return optimizer.init(params), balance.init(*sizes)
