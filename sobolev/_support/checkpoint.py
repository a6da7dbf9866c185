"""A folder from which a stopped run resumes."""

import hashlib
import pathlib
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from . import files
from .devices import Devices


class Checkpoint:
    """Named pytrees of arrays, in a folder that belongs to one set of settings.

    A setting is text, which must match, or an array, which must match to rounding.
    """

    def __init__(
        self, folder: files.PathLike, settings: dict[str, Any], devices: Devices
    ) -> None:
        self.folder, self.writes = pathlib.Path(folder), devices.leads
        arrays = {k: v for k, v in settings.items() if isinstance(v, np.ndarray)}
        texts = {k: str(v) for k, v in settings.items() if k not in arrays}
        path = self._path("settings")
        if self.writes and not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            if not any(self.folder.glob("[!.]*")):
                files.write(path, "checkpoint", arrays, texts)
        devices.agree(0.0)  # The other processes wait here for the leader's file.
        if not path.exists():
            raise ValueError(
                f"{self.folder} holds other files, and no checkpoint. Pass a new or "
                "empty folder, which every process can read."
            )
        _, old_arrays, old_texts = files.read(path, "checkpoint")
        old, new = old_arrays | old_texts, arrays | texts
        if changed := [k for k in old | new if not _same(old.get(k), new.get(k))]:
            raise ValueError(
                f"The checkpoint in {self.folder} is from a run with different "
                f"settings: {', '.join(changed)}. Restore them, or pass a new folder."
            )

    def save(self, name: str, tree: PyTree) -> None:
        if self.writes:
            leaves = jax.tree.leaves(eqx.filter(tree, eqx.is_array))
            arrays = {str(i): leaf for i, leaf in enumerate(leaves)}
            files.write(self._path(name), "checkpoint", arrays, {})

    def load(self, name: str, like: PyTree) -> PyTree:
        """What was saved under this name, or `None`. Shapes may differ from `like`."""
        if not self._path(name).exists():
            return None
        arrays = files.read(self._path(name), "checkpoint")[1]
        dynamic, static = eqx.partition(like, eqx.is_array)
        leaves = [arrays[str(i)] for i in range(len(arrays))]
        return eqx.combine(jax.tree.structure(dynamic).unflatten(leaves), static)

    def settle(self, name: str, arrays: dict[str, Any], before: str) -> dict[str, Any]:
        """The arrays saved under this name, or else these, saved if `before` is not yet."""
        if self._path(name).exists():
            return files.read(self._path(name), "checkpoint")[1]
        if self.writes and not self._path(before).exists():
            files.write(self._path(name), "checkpoint", arrays, {})
        return arrays

    def _path(self, name: str) -> pathlib.Path:
        return self.folder / f"{name}.safetensors"


def digest(tree: PyTree) -> str:
    """A hash of a pytree's type, arrays and numbers, the same in any process."""
    total = hashlib.sha256(type(tree).__name__.encode())
    for leaf in jax.tree.leaves(tree):
        if eqx.is_array_like(leaf):
            total.update(np.ascontiguousarray(leaf).data)
        else:
            total.update(getattr(leaf, "__name__", type(leaf).__name__).encode())
    return total.hexdigest()


def _same(old: Any, new: Any) -> bool:
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray)):
        return type(old) is type(new) and old == new
    margin = 1e-5 * np.nanmax(np.abs(old), initial=0)
    return old.shape == new.shape and np.allclose(old, new, 0, margin, equal_nan=True)
