"""Where arrays go, and which process speaks."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
import tqdm.auto
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

AXIS = "points"
Stored = jax.Array | np.ndarray
"""An array on the host or on a device. Under `jit` it is always the latter."""


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of a mesh of any shape, in one row. `None` is the default device."""

    mesh: Mesh | None

    @classmethod
    def of(cls, mesh: Mesh | None) -> "Devices":
        if mesh is None:
            return cls(None)
        return cls(Mesh(mesh.devices.ravel(), (AXIS,), axis_types=(AxisType.Auto,)))

    @property
    def leads(self) -> bool:
        """Whether this process is the one that writes files and shows progress."""
        return not self._is_shared or jax.process_index() == 0

    def round_up(self, count: int) -> int:
        size = 1 if self.mesh is None else self.mesh.size
        return -(-count // size) * size

    def active(self) -> Any:
        """A context in which this mesh replaces any that the caller has set."""
        return jax.set_mesh(self.mesh)

    def put(self, tree: PyTree, *spec: str | None) -> PyTree:
        """Place arrays that every process holds alike. With no `spec`, replicate."""

        def put_leaf(x: Any) -> Any:
            if not eqx.is_array(x):
                return x
            if self.mesh is None:
                return jax.device_put(x)
            sharding = NamedSharding(self.mesh, PartitionSpec(*spec))
            return jax.make_array_from_callback(
                x.shape, sharding, np.asarray(x).__getitem__
            )

        return jax.tree.map(put_leaf, tree)

    def send(self, tree: PyTree, *spec: str | None) -> PyTree:
        """`put`, for one compiled call, which by itself is quicker on one device."""
        return tree if self.mesh is None else self.put(tree, *spec)

    def replicate(self, tree: PyTree) -> PyTree:
        """Under `jit`, give every device the whole of each array."""
        if self.mesh is None:
            return tree
        return eqx.filter_shard(tree, NamedSharding(self.mesh, PartitionSpec()))

    def agree(self, value: float) -> float:
        """The leading process's value, for decisions that depend on a clock."""
        if not self._is_shared:
            return value
        with jax.set_mesh(None):
            return float(multihost_utils.broadcast_one_to_all(np.float32(value)))

    def progress_bar(self, show: bool | None, name: str, total: int, unit: str) -> Any:
        """With `show=None`, the bar appears on a terminal and not in a log."""
        disable = None if show is None else not show
        return tqdm.auto.tqdm(
            desc=name,
            total=total,
            unit=unit,
            leave=False,
            disable=disable if self.leads else True,
        )

    @property
    def _is_shared(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array on a 64-byte boundary, which a CPU device can use without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def padded(rows: np.ndarray, count: int) -> np.ndarray:
    """The first `count` rows, repeated if there are fewer, for a compiled shape."""
    if len(rows) >= count:
        return rows[:count]
    return np.resize(rows, (count, *rows.shape[1:]))


def to_host(tree: PyTree) -> PyTree:
    """NumPy views of replicated arrays. The wait for them answers Ctrl-C."""
    tree = jax.block_until_ready(tree)
    return jax.tree.map(lambda x: np.asarray(x) if eqx.is_array(x) else x, tree)
