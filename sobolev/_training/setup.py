"""Checking `train`'s arguments before any work, and building its first surrogate."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from .._labels.label import fingerprint
from .._sources.dataset import Dataset
from .._sources.reference import Reference
from .._support.checkpoint import Checkpoint
from .._support.checks import check_count, float_dtype
from .._support.devices import Devices
from .._support.files import PathLike
from .._surrogate.frame import Frame
from .._surrogate.models import default_network
from .._surrogate.queries import Core
from .._surrogate.surrogate import Surrogate
from .coordinates import STANDARDISED, Coordinates, fit_domain, fit_frame

_KEPT_GROUPS = 8


def check_source(source: Any, order: int | None, **labelling: Any) -> None:
    if not isinstance(source, Reference | Dataset):
        raise TypeError(
            f"`source` must be a `Reference` or a `Dataset`, but got "
            f"{type(source).__name__}. Wrap a function as `Reference(f, inputs)`."
        )
    if isinstance(source, Reference):
        return
    if given := [name for name, value in labelling.items() if value is not None]:
        raise ValueError(
            f"`{given[0]}` is for labelling a `Reference`, and a `Dataset` has its "
            "labels. Leave it out. `dataset[rows]` selects a part."
        )
    if order is not None and check_count("order", order, 0, 3) > source.order:
        raise ValueError(
            f"`order` is {order}, but the labels end at order {source.order}."
        )


def check_length(
    steps: int | None, time_budget: float | None, validation: float, resample: int
) -> None:
    check_count("resample", resample, 0)
    if steps is not None and check_count("steps", steps, 1) and time_budget is not None:
        raise ValueError("Pass `steps` or `time_budget`, not both.")
    if time_budget is not None and not 0 < time_budget < np.inf:
        raise ValueError(
            f"`time_budget` must be positive seconds, but got {time_budget}."
        )
    if not 0 <= validation < 1:
        raise ValueError(
            f"`validation` must be from 0 to below 1, but got {validation}."
        )


def check_model(
    source: Reference | Dataset,
    model: Callable | None,
    coordinates: Coordinates | None,
    previous: Surrogate | None,
) -> None:
    d, m = len(source.names), len(source.output_names)
    if not isinstance(coordinates, Coordinates | None):
        raise TypeError(
            f"`coordinates` must be a `sobolev.Coordinates`, but got {coordinates!r}."
        )
    if previous is not None:
        if model is not None or coordinates is not None:
            raise ValueError("`start` brings its own `model` and `coordinates`.")
        if (previous.names, len(previous.output_names)) != (source.names, m):
            raise ValueError(
                f"`start` maps {previous.names} to {previous.output_names}, but the "
                f"source maps {source.names} to {source.output_names}."
            )
    if model is None:
        return
    if coordinates is not None and (coordinates.reduce or coordinates.whiten):
        raise ValueError(
            "Reducing and whitening change the number of inputs, so they need the "
            "default model. Pass `Coordinates(reduce=False, whiten=False)`."
        )
    try:
        output = eqx.filter_eval_shape(model, jax.ShapeDtypeStruct((d,), float_dtype()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"`model` must take one point, of shape ({d},).") from error
    if output.size != m:
        raise ValueError(
            f"`model` must give {m} values, but gives shape {output.shape}."
        )
    if not jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array)):
        raise ValueError("`model` has no parameters to train. Pass an Equinox module.")


def open_checkpoint(
    folder: PathLike | None,
    devices: Devices,
    source: Reference | Dataset,
    key: PRNGKeyArray,
    optimizer: optax.GradientTransformation | None,
    **settings: Any,
) -> Checkpoint | None:
    if folder is None:
        return None
    known = fingerprint(source, key, **settings) | _behaviour(optimizer)
    return Checkpoint(folder, known, devices)


def _behaviour(optimizer: optax.GradientTransformation | None) -> dict[str, Any]:
    """A checkpoint knows an optimiser by its first few updates of a small matrix."""
    if optimizer is None:
        return {"optimizer": "default"}
    params, updates = jnp.array([[1.0, -2.0], [3.0, 0.5]]), []
    try:
        state = optimizer.init(params)
        for step in range(3):
            update, state = optimizer.update(params.T + step, state, params)
            updates.append(update)
    except (TypeError, ValueError, AttributeError):  # It has masks for one model.
        return {"optimizer": "masked"}
    return {"optimizer": np.array(updates)}


def usable_part(dataset: Dataset, order: int | None) -> Dataset:
    """The labels up to an order, without rows of no weight or an empty gradient."""
    dataset = dataset if order is None else dataset.up_to(order)
    if dataset.order == 1 and np.isnan(dataset.gradient).all():
        dataset = dataset.up_to(0)
    if dataset.weights is not None and not dataset.weights.all():
        return dataset[dataset.weights > 0]
    return dataset


def untrained(
    dataset: Dataset,
    model: Callable | None,
    coordinates: Coordinates | None,
    previous: Surrogate | None,
    seed: list[int],
    checkpoint: Checkpoint | None,
) -> Surrogate:
    if previous is not None:
        model, frame = previous.model, jax.device_get(previous.core.frame)
    else:
        frame = fit_frame(
            dataset, coordinates or (Coordinates() if model is None else STANDARDISED)
        )
    if checkpoint is not None:
        # Another machine may turn or flip an axis, and the saved weights would not fit.
        arrays = dataclasses.asdict(frame)
        frame = Frame(**checkpoint.settle("frame", arrays, before="training"))
    if model is None:
        rng = np.random.default_rng([*seed, 5])
        model = default_network(len(frame.projection), dataset.shape[1], rng)
    directions = None
    if (labels := dataset.higher.get(2)) and labels.rank < dataset.shape[2]:
        directions = labels.directions[-_KEPT_GROUPS:].astype(frame.scale.dtype)
    core = Core(model, frame, fit_domain(dataset, frame))
    return Surrogate(
        core, directions, dataset.names, dataset.output_names, dataset.order
    )
