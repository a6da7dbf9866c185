"""From a reference to a dataset."""

from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from .._sources.dataset import Dataset
from .._sources.derivatives import differentiate
from .._sources.distributions import draw
from .._sources.reference import Reference
from .._support import checks
from .._support.checkpoint import Checkpoint, digest
from .._support.devices import Devices
from .._support.files import PathLike
from .._support.keys import draw_key, draw_key_data, seed_of
from ..directions import AbstractRule
from .audit import sound_order
from .labeller import DEFAULT_SAMPLES, Labeller


def label(
    reference: Reference,
    *,
    key: PRNGKeyArray,
    samples: int = DEFAULT_SAMPLES,
    order: int | None = None,
    directions: AbstractRule | None = None,
    batch_size: int = 128,
    audit: bool = True,
    mesh: Mesh | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Draw points, and label each with its value and derivatives.

    The arguments are those of `train`, which makes the same labels from the same key.
    """
    devices = Devices.of(mesh)
    samples = checks.check_count("samples", samples, 1)
    settings: dict[str, Any] = {
        "samples": samples,
        "order": sound_order(reference, key, order, samples, audit),
        "directions": directions,
        "batch_size": batch_size,
    }
    store = None
    if checkpoint is not None:
        store = Checkpoint(checkpoint, fingerprint(reference, key, **settings), devices)
    labeller = Labeller(
        reference, key, **settings, devices=devices, progress=progress, checkpoint=store
    )
    return labeller()


def fingerprint(
    source: Reference | Dataset, key: PRNGKeyArray, **settings: Any
) -> dict[str, Any]:
    """What a checkpoint must share with a run. A function is known by its values."""
    found = {name: digest(value) for name, value in settings.items()}
    found |= {"key": seed_of(key), "dtype": checks.float_dtype()}
    if isinstance(source, Dataset):
        return found | {"dataset": digest(source)}
    rng = np.random.default_rng(0)
    points = draw(source.inputs, draw_key(rng), 32)
    values = differentiate(source.function, points, draw_key_data(rng, 32), 0)[0]
    return found | {"inputs": points, "function": np.asarray(values)}
