"""Which rows each step sees. It depends only on the key and the step's number."""

import dataclasses
import math

import numpy as np
from jaxtyping import PyTree

from .._labels.labeller import Labeller
from .._sources.dataset import Dataset
from .._support.checks import check_count
from .._support.devices import Devices
from .._surrogate.frame import Frame
from .rows import Rows, make_rows, weak_input_emphasis

_MAX_HELD_OUT, _MIN_LAP = 8192, 8192


class Feed:
    """Splits the labels, shuffles them, and replaces them if `resample` is set."""

    def __init__(
        self,
        dataset: Dataset,
        frame: Frame,
        seed: list[int],
        *,
        batch_size: int,
        validation: float,
        labeller: Labeller | None,
        resample: int,
        emphasise: bool,
        devices: Devices,
    ) -> None:
        (n, m, _), self.devices = dataset.shape, devices
        self.seed, self.frame, self.labeller = seed, frame, labeller
        rows = make_rows(dataset, frame)
        self.emphasis = weak_input_emphasis(rows.gradient) if emphasise else None
        self.first = self.current = self._place(rows)

        # The split ignores the key, so that a continued fit holds out the same points.
        points = np.random.default_rng(n).permutation(n)
        held = min(int(validation * n), _MAX_HELD_OUT) if n >= 40 else 0
        self.validates = held > 0
        self.scored_points = points[: held or 1024]
        self.scored, self.pool = (
            (p[:, None] * m + np.arange(m)).ravel().astype(np.int32)
            for p in (self.scored_points, points if resample else points[held:])
        )
        size = min(check_count("batch_size", batch_size, 1), len(self.pool))
        self.batch_size = devices.round_up(size)
        self.steps_per_set = math.ceil(resample * len(self.pool) / self.batch_size)
        self.index, self.rule_state = 0, labeller and labeller.state
        self._lap: tuple = (None, None)

    def take(self, step: int, count: int) -> tuple[Rows, np.ndarray, np.ndarray]:
        """The labels, row indices and random choices of up to `count` steps."""
        index = 0
        if self.steps_per_set:
            index, step = divmod(step, self.steps_per_set)
            index += self.validates  # The first set is then held out.
            count = min(count, self.steps_per_set - step)
            self.open(index)
        position, parts = step * self.batch_size, []
        end = position + count * self.batch_size
        epochs = -(-_MIN_LAP // len(self.pool))
        while position < end:
            lap, start = divmod(position, epochs * len(self.pool))
            parts.append(
                self._shuffled(index, lap, epochs)[:, start : start + end - position]
            )
            position += parts[-1].shape[1]
        indices, luck = np.hstack(parts).reshape(2, count, self.batch_size)
        return self.current, indices, luck

    def open(self, index: int, rule_state: PyTree = None) -> None:
        """Label the set with this index, from the rule's state in a checkpoint if any."""
        if self.labeller is not None and index != self.index:
            if rule_state is not None:
                self.labeller.state = rule_state
            self.index, self.rule_state = index, self.labeller.state
            self.current = self._place(make_rows(self.labeller(index), self.frame))

    def _place(self, rows: Rows) -> Rows:
        return self.devices.put(dataclasses.replace(rows, emphasis=self.emphasis))

    def _shuffled(self, index: int, lap: int, epochs: int) -> np.ndarray:
        if self._lap[0] != (index, lap):
            rng = np.random.default_rng([*self.seed, index, lap, 4])
            order = rng.permuted(np.tile(self.pool, (epochs, 1)), axis=1).ravel()
            luck = rng.integers(2**31, size=len(order), dtype=np.int32)
            self._lap = (index, lap), np.stack([order, luck])
        return self._lap[1]
