"""What `train` returns, and the verdict on it."""

import dataclasses

import numpy as np
from jaxtyping import Float

from .._evaluation.evaluate import was_learnt
from .._labels.labeller import ORDER_NAMES
from .._sources.dataset import Dataset
from .._sources.derivatives import differentiate
from .._sources.reference import Reference
from .._support.keys import draw_key_data
from .._surrogate.frame import Frame
from .._surrogate.surrogate import Surrogate
from .rows import make_rows


@dataclasses.dataclass(frozen=True)
class History:
    """Training, sampled every few hundred steps. Columns are orders.

    Attributes:
        step: The number of steps taken.
        seconds: The time spent, with labelling and compilation but without tests.
        loss: The mean loss since the last record, in the network's units.
        weights: The weight of each order, as a share of their sum.
        test: The RMSE on `train`'s `test`, in the user's units, if that was given.
    """

    step: np.ndarray
    seconds: np.ndarray
    loss: Float[np.ndarray, "records orders"]
    weights: Float[np.ndarray, "records orders"]
    test: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Fit:
    """A trained surrogate, with the evidence for it.

    Attributes:
        surrogate: The result.
        history: Losses, weights and test errors during training.
        errors: The relative RMS error of each order, for the worst output, on the
            held-out labels, or on training labels if none were. It includes their noise.
        learnt: False if those errors are too large for the surrogate to be of use.
        dataset: The labels, or their first set if they were resampled.
    """

    surrogate: Surrogate
    history: History
    errors: np.ndarray
    learnt: bool
    dataset: Dataset

    @property
    def order(self) -> int:
        """The highest order that was supervised."""
        return self.surrogate.order

    def __str__(self) -> str:
        errors = ", ".join(
            f"{n} {e:.2g}" for n, e in zip(ORDER_NAMES, self.errors, strict=False)
        )
        verdict = "" if self.learnt else "The function was not learnt. "
        text = (
            f"{verdict}Relative errors against the labels, with their noise: {errors}."
        )
        if self.order and (missing := np.isnan(self.dataset.gradient).sum()):
            text += f" {missing:,} partials were missing."
        return text

    __repr__ = __str__


def judge(
    source: Reference | Dataset, losses: np.ndarray, scored: Dataset, frame: Frame
) -> tuple[np.ndarray, bool]:
    """Each order's relative error on the scored points, and whether that will do."""
    errors = _relative_errors(losses, scored, frame)
    if isinstance(source, Dataset):
        return errors, was_learnt(errors, clean=False)
    if not source.stochastic or was_learnt(errors[:2], clean=True):
        return errors, was_learnt(errors[: 2 if source.stochastic else 4], clean=True)

    # Label the points again, to see how much of the error is the labels' own noise.
    scored, (n, m, d) = scored.up_to(1), scored.shape
    keys = draw_key_data(np.random.default_rng(0), n)
    again = Dataset(
        scored.x, *differentiate(source.function, scored.x, keys, scored.order)
    )
    a, b = (make_rows(labels, frame) for labels in (scored, again))
    gaps = [np.square(a.y - b.y).ravel()]
    if a.gradient is not None and b.gradient is not None:
        gaps.append(np.square(a.gradient - b.gradient).reshape(n * m, d).mean(1))
    # The squared gaps are twice the noise, which allows for the doubt in both figures.
    noise = _relative_errors(np.array(gaps), scored, frame)
    return errors, was_learnt(
        np.maximum(errors[:2] ** 2 - noise**2, 0) ** 0.5, clean=True
    )


def _relative_errors(losses: np.ndarray, scored: Dataset, frame: Frame) -> np.ndarray:
    """Turn each scored row's losses into each order's error over its labels' size."""
    rows = make_rows(scored, dataclasses.replace(frame, linear=None, quadratic=None))
    sizes = [np.maximum(np.var(rows.y, axis=0, dtype=float), 1)]
    for x in [rows.gradient, *(labels.products for labels in rows.higher)][
        : scored.order
    ]:
        square = np.nan_to_num(np.asarray(x, float)) ** 2
        # A derivative that is nearly zero is judged against the order below it.
        size = square.reshape(*square.shape[:2], -1).mean((0, 2))
        sizes.append(np.maximum(size, 1e-3 * sizes[-1] / scored.shape[2]))
    errors = losses.reshape(len(losses), len(scored), -1).mean(1) / np.array(sizes)
    return np.sqrt(errors * (np.asarray(frame.value_scale) > 0)).max(1)
