"""From a reference or a dataset to a surrogate."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from .._evaluation.evaluate import Examiner
from .._labels.audit import sound_order
from .._labels.consistency import check_gradients
from .._labels.labeller import DEFAULT_SAMPLES, Labeller
from .._learning.balance import AbstractBalance, NoiseWeights
from .._sources.dataset import Dataset
from .._sources.reference import Reference
from .._support import checks
from .._support.devices import Devices
from .._support.files import PathLike
from .._support.keys import seed_of
from .._surrogate.surrogate import Surrogate
from ..directions import AbstractRule
from . import setup
from .coordinates import Coordinates
from .feed import Feed
from .fit import Fit, judge
from .run import Run
from .schedule import DEFAULT_OPTIMIZER, Schedule


def train(
    source: Reference | Dataset,
    *,
    key: PRNGKeyArray,
    order: int | None = None,
    samples: int | None = None,
    directions: AbstractRule | None = None,
    resample: bool | int = False,
    steps: int | None = None,
    time_budget: float | None = None,
    batch_size: int = 128,
    validation: float = 0.1,
    model: Callable | None = None,
    optimizer: optax.GradientTransformation | None = None,
    balance: AbstractBalance | None = None,
    coordinates: Coordinates | None = None,
    start: Fit | Surrogate | None = None,
    test: Reference | Dataset | None = None,
    audit: bool = True,
    mesh: Mesh | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Fit:
    """Train a surrogate on values and derivatives. Only `source` and `key` are needed.

    Args:
        source: A `Reference` to label, or a `Dataset` of stored labels.
        key: The same key gives the same result, unless there is a `time_budget`.
        order: The highest order to supervise, up to 3. The default is all that a
            dataset has, or 2 for a reference, lowered with a warning if not sound.
        samples: How many points to label, those held out included. The default is 8,192.
        directions: A rule from `sobolev.directions`. The default is `Auto()`.
        resample: Label a new set of points after this many passes over the last. With
            `True`, no point is used twice.
        steps: Train for exactly this long. By default held-out labels set the length.
        time_budget: Aim to take this many seconds in all, in place of the default effort.
        batch_size: The points in a step, and in the batch that a sketch averages over.
        validation: The share of points to hold out: at most 8,192, and none of under 40.
        model: Any Equinox module of `(d,)`. It sees standardised inputs and values.
        optimizer: Any Optax transformation. The default is `soap`, with a schedule.
        balance: `NoiseWeights()`, the default, `StaticWeights()` or `LearntWeights()`.
        coordinates: What to do beyond standardising. The default is all that
            `Coordinates` offers for the default model, and nothing for yours.
        start: A fit or a surrogate to train further. It keeps its coordinates, and is
            returned as it was unless held-out labels show a gain.
        test: Something to score against as training goes, for `fit.history.test`.
        audit: Whether to check a reference for kinks and jumps, and stored gradients
            against their values.
        mesh: Spread labelling and training over all of this mesh's devices.
        checkpoint: A folder. Run the same call again to resume from it.
        progress: Whether to show progress bars. By default they appear on a terminal.

    Raises:
        RuntimeError: If training diverges or collapses, and cannot recover.
    """
    started, devices = time.perf_counter(), Devices.of(mesh)
    previous = start.surrogate if isinstance(start, Fit) else start
    labelling: dict[str, Any] = {"samples": samples, "directions": directions}
    setup.check_source(source, order, resample=resample or None, **labelling)
    setup.check_length(steps, time_budget, validation, resample)
    setup.check_model(source, model, coordinates, previous)
    store = setup.open_checkpoint(
        checkpoint, devices, source, key, optimizer, **labelling, order=order,
        audit=audit, resample=resample, steps=steps, time_budget=time_budget,
        batch_size=batch_size, validation=validation, model=model, balance=balance,
        start=previous, coordinates=str(coordinates), test=test is None,
    )  # fmt: skip

    labeller = None
    if isinstance(source, Reference):
        samples = DEFAULT_SAMPLES if samples is None else samples
        samples = checks.check_count("samples", samples, 1)
        labeller = Labeller(
            source, key, samples=samples, directions=directions,
            order=sound_order(source, key, order, samples, audit), batch_size=batch_size,
            devices=devices, progress=progress, checkpoint=store,
        )  # fmt: skip
        dataset = labeller()
    else:
        dataset = setup.usable_part(source, order)
        if audit:
            check_gradients(dataset)

    seed = seed_of(key)
    surrogate = setup.untrained(dataset, model, coordinates, previous, seed, store)
    feed = Feed(
        dataset, surrogate.core.frame, seed, batch_size=batch_size,
        validation=validation, labeller=labeller, resample=int(resample),
        emphasise=model is None, devices=devices,
    )  # fmt: skip
    schedule = Schedule.plan(
        surrogate.model, feed, steps, time_budget,
        anneals=optimizer is None, continues=previous is not None,
    )  # fmt: skip
    examiner = None if test is None else Examiner(test, surrogate, key=key)
    run = Run(
        surrogate, optimizer or DEFAULT_OPTIMIZER, balance or NoiseWeights(), feed,
        schedule, started=started, examiner=examiner, checkpoint=store,
    )  # fmt: skip
    surrogate, losses = run.finish(progress)

    errors, learnt = judge(source, losses, dataset[feed.scored_points], feed.frame)
    fit = Fit(surrogate, run.history(), errors, learnt, dataset)
    if not learnt:
        remedy = "Use more points or more time, or labels with less noise."
        warnings.warn(f"{fit} {remedy}", checks.SobolevWarning, stacklevel=2)
    return fit
