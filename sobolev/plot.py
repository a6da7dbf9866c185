"""Figures of training and of its results. It needs the extra `plot`.

Each function returns a Matplotlib figure, to show or to `savefig`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure

import sketchops as so

from ._evaluation.evaluate import Examiner
from ._evaluation.truth import is_probed
from ._labels.labeller import ORDER_NAMES
from ._sources.dataset import Dataset
from ._sources.derivatives import Curvature
from ._sources.distributions import draw
from ._sources.reference import Reference
from ._support import checks
from ._support.keys import draw_key_data, seed_of
from ._surrogate.surrogate import Surrogate
from ._training.fit import Fit, History

__all__ = ["derivatives", "errors", "spectrum", "weights"]

Runs = Fit | History | Sequence[Fit | History]
_AXIS_NAMES = {"step": "step", "seconds": "wall time (s)"}
_MAX_MARKERS = 4000


def errors(runs: Runs | Mapping[str, Runs], *, by: str = "step") -> Figure:
    """The error of each order during training: the median and range over seeds.

    Test errors are drawn if every run was given `test=`, and otherwise training errors.

    Args:
        runs: A fit or its history, a list of them, or a dict of those by name.
        by: `"step"`, or `"seconds"`, the median time that the runs took to a step.
    """
    if by not in _AXIS_NAMES:
        raise ValueError(f"`by` must be 'step' or 'seconds', but got {by!r}.")
    named = runs if isinstance(runs, Mapping) else {"": runs}
    groups = [_histories(group) for group in named.values()]
    tested = all(h.test is not None for group in groups for h in group)

    def curves(history: History) -> np.ndarray:
        return (
            history.test if tested and history.test is not None else history.loss**0.5
        )

    figure, axes = _panels(max(curves(group[0]).shape[1] for group in groups))
    lines = []
    for i, group in enumerate(groups):
        # Runs are aligned by step, since only the first of them pays for compilation.
        grid = np.maximum.accumulate(_spread(group, [getattr(h, by) for h in group])[1])
        for order, ax in enumerate(axes[: min(curves(h).shape[1] for h in group)]):
            low, middle, high = _spread(group, [curves(h)[:, order] for h in group])
            line = ax.semilogy(grid, middle, color=f"C{i}")
            ax.fill_between(grid, low, high, color=f"C{i}", alpha=0.2, linewidth=0)
            ax.set(title=ORDER_NAMES[order], xlabel=_AXIS_NAMES[by])
            lines += [] if order else line
    axes[0].set_ylabel("test RMSE" if tested else "training RMSE, standardised")
    if isinstance(runs, Mapping):
        legend = figure.legend(lines, list(map(str, named)), loc="outside right upper")
        plt.setp(legend.get_texts(), parse_math=False)
    return figure


def weights(run: Fit | History) -> Figure:
    """Each order's share of the loss weights, by step."""
    (history,), (figure, (ax,)) = _histories(run), _panels(1)
    for name, column in zip(ORDER_NAMES, history.weights.T, strict=False):
        ax.semilogy(history.step, column, label=name)
    ax.set(xlabel="step", ylabel="share of the weights")
    ax.legend()
    return figure


def derivatives(
    surrogate: Surrogate,
    source: Reference | Dataset,
    *,
    key: PRNGKeyArray | None = None,
    order: int | None = None,
    samples: int = 512,
    output: int = 0,
) -> Figure:
    """Predicted against true entries of each derivative, with their errors beneath.

    The arguments are those of `evaluate`, and `output` picks one of several. Where
    that scores a derivative along probes or stored directions, so does this.
    """
    checks.check_count("output", output, 0, len(surrogate.output_names) - 1)
    examiner = Examiner(source, surrogate, key=key, order=order, samples=samples)
    figure, axes = _panels(examiner.order + 1, rows=2)
    kept = [[] for _ in range(examiner.order + 1)]
    rng = np.random.default_rng(0)
    for chunk, found in examiner.predictions(surrogate):
        for pairs, *both in zip(kept, chunk.labels, found, strict=True):
            both = np.stack([x[: chunk.size, output].ravel() for x in both], axis=1)
            share = -(-_MAX_MARKERS * chunk.size // len(examiner.points))
            pairs.append(rng.permutation(both)[:share])
    for n, (pairs, (top, bottom)) in enumerate(zip(kept, axes.T, strict=True)):
        name, d = ORDER_NAMES[n], len(surrogate.names)
        directional = n > 1 if isinstance(source, Dataset) else is_probed(n, d)
        true, ours = np.concatenate(pairs).T
        top.axline((np.nanmean(true),) * 2, slope=1, color="0.6", linewidth=0.8)
        top.scatter(true, ours, s=4, zorder=2)
        bottom.scatter(true, ours - true, s=4, color="C1")
        top.set_title(f"{name}, along directions" if directional else name)
        bottom.set_xlabel("true")
    axes[0, 0].set_ylabel("predicted")
    axes[1, 0].set_ylabel("predicted - true")
    figure.suptitle(surrogate.output_names[output], parse_math=False)
    return figure


def spectrum(
    reference: Reference,
    *,
    key: PRNGKeyArray,
    rank: int = 20,
    samples: int = 512,
    output: int = 0,
) -> Figure:
    """The leading curvatures, in standardised inputs.

    Where the mean Hessian lies far below the root mean square, curvature changes sign,
    and `RandSVD` and `Streaming` will miss it.
    """
    checks.check_count("output", output, 0, len(reference.output_names) - 1)
    rng, rank = np.random.default_rng(seed_of(key)), min(rank, reference.dim)
    points = draw(reference.inputs, key, checks.check_count("samples", samples, 2))
    arrays = (points.std(0), output, points, draw_key_data(rng, samples))
    curvature = Curvature(reference.function, *jax.device_put(arrays))
    mean, square = (
        np.asarray(so.eigh(op, rank, key=key, rtol=1e-2).values)
        for op in (curvature.hessian, curvature.squared_hessian)
    )
    (figure, (ax,)), index = _panels(1), np.arange(1, rank + 1)
    ax.plot(index, np.abs(square) ** 0.5, "o-", label="root mean square")
    for sign, marker, name in ((1, "^", "positive"), (-1, "v", "negative")):
        if (chosen := sign * mean > 0).any():
            ax.plot(index[chosen], sign * mean[chosen], marker, label=f"mean, {name}")
    # Below this the squares hold only rounding, or nothing.
    floor = np.sqrt(np.finfo(square.dtype).eps * np.abs(square).max()) * 10
    ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(floor or 1)))
    ax.set(xlabel="index", ylabel="Hessian eigenvalue")
    ax.locator_params("x", integer=True)
    ax.legend()
    return figure


def _histories(runs: Runs) -> list[History]:
    runs = runs if isinstance(runs, Sequence) else [runs]
    return [run.history if isinstance(run, Fit) else run for run in runs]


def _spread(group: list[History], series: list[np.ndarray]) -> np.ndarray:
    """The least, median and greatest over the runs, at each step that any recorded."""
    steps = np.unique(np.concatenate([history.step for history in group]))
    pairs = zip(group, series, strict=True)
    aligned = [np.interp(steps, h.step, x, np.nan, np.nan) for h, x in pairs]
    return np.nanquantile(aligned, [0, 0.5, 1], axis=0)


def _panels(columns: int, rows: int = 1) -> tuple[Figure, Any]:
    size = (1.4 + 3.1 * columns, 0.9 + 2.4 * rows)
    figure, axes = plt.subplots(
        rows, columns, figsize=size, sharex="col", squeeze=False, layout="constrained"
    )
    return figure, axes[0] if rows == 1 else axes
