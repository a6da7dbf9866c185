"""Answering queries outside `jit`, with little overhead and few compilations."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from .._sources.tables import as_numbers, column_names, in_order
from .._support.checks import check_size
from .._support.devices import aligned_empty, padded
from .queries import Core, Query, answer

# A batch is cut into tiles of these sizes, the last of which is padded, so that few
# sizes are compiled. A power of two in their range runs whole, and stays on its device.
_TILES = (16, 128, 1024, 8192)
_TILE_ENTRIES = 2**23


class Dispatcher:
    """A surrogate flattened once, so that a call passes only a list of arrays."""

    def __init__(self, core: Core, names: tuple[str, ...]) -> None:
        arrays, static = eqx.partition(core, eqx.is_array)
        self.leaves, treedef = jax.tree.flatten(arrays)
        others, static_treedef = jax.tree.flatten(static)
        self.run = _compiled(treedef, static_treedef, tuple(others))
        self.is_traced = any(isinstance(x, Tracer) for x in self.leaves)
        self.closures = {}
        self.names, self.point = names, (len(names),)
        self.dtype, self.outputs = core.frame.scale.dtype, len(core.frame.value_scale)
        if not self.is_traced:
            self.offset = np.asarray(core.frame.offset_high)
        if self.dtype != jax.dtypes.canonicalize_dtype(self.dtype):
            raise ValueError("This surrogate is float64. Turn on `jax_enable_x64`.")

    def __call__(self, query: Query, x: Any, v: Any = None) -> list:
        if isinstance(x, jax.Array) and x.shape == self.point and v is None:
            return self._for_one_point(query, False)(x)
        x = self.read("x", x)
        is_centred = isinstance(x, np.ndarray) and not self.is_traced
        inputs = [self.centre(x) if is_centred else x]
        if v is not None:
            inputs = self._with_directions(inputs[0], self.read("v", v))
        # Closed over by a traced function, even a constant's result is a tracer.
        traced = self.is_traced or any(isinstance(a, Tracer) for a in inputs)
        if inputs[0].ndim == 1:
            return self._for_one_point(query, is_centred)(*inputs)
        if traced:
            return self.run(query, is_centred, self.leaves, *inputs)
        n, d = inputs[0].shape
        entries = query.entries(self.outputs, d)
        check_size("The result", n * entries, "Ask for fewer points at a time.")
        largest = max(_TILE_ENTRIES // entries, 1)
        run = functools.partial(self.run, query, is_centred, self.leaves)
        with jax.ensure_compile_time_eval():
            if _TILES[0] <= n <= min(largest, _TILES[-1]) and n.bit_count() == 1:
                return run(*inputs)
            return _in_tiles(run, [np.asarray(a) for a in inputs], largest)

    def centre(self, x: np.ndarray) -> np.ndarray:
        """Subtract the offset at the points' own precision, before float32 loses it.

        The result is a copy, so the caller may change `x` while the query still runs.
        """
        offset = self.offset if x.ndim == 1 else self.offset[None]
        out = (np.empty if x.ndim == 1 else aligned_empty)(x.shape, self.dtype)
        return np.subtract(x, offset, out=out, casting="same_kind")

    def read(self, name: str, x: Any) -> Any:
        """Points as `(d,)` or `(n, d)`. Data frames and dicts are matched by name."""
        if not isinstance(x, jax.Array | np.ndarray):
            x = self._from_container(name, x)
        if isinstance(x, np.ndarray):
            x = as_numbers(name, x)
        d = len(self.names)
        if d == 1 and x.ndim < 2:
            return x.reshape(1) if x.size == 1 else x.reshape(-1, 1)
        if x.ndim not in (1, 2) or x.shape[-1] != d:
            raise ValueError(f"`{name}` must be ({d},) or (n, {d}), but got {x.shape}.")
        return x

    def _for_one_point(self, query: Query, is_centred: bool) -> Callable:
        """With the weights as constants, since passing them would take most of the time."""
        found = self.closures.get((query, is_centred))
        if found is None:
            call = functools.partial(
                self.run.__wrapped__, query, is_centred, self.leaves
            )
            found = self.closures[query, is_centred] = jax.jit(call)
        return found

    def _from_container(self, name: str, x: Any) -> Any:
        keys = column_names(x)
        if keys is None and hasattr(x, "keys") and len(self.names) > 1:
            keys = tuple(key for key in x.keys() if isinstance(key, str))  # noqa: SIM118
        unnamed = self.names == tuple(f"x{i}" for i in range(len(self.names)))
        if keys and (missing := [n for n in self.names if n not in keys]):
            if not unnamed:
                raise ValueError(
                    f"`{name}` has no column {missing[0]!r}: it has {keys}."
                )
        elif hasattr(x, "columns"):
            x = in_order(x, self.names)
        elif keys or isinstance(x, dict):
            x = np.stack(np.broadcast_arrays(*(x[n] for n in self.names)), axis=-1)
        if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(x)):
            return jnp.asarray(x)
        return as_numbers(name, x)

    def _with_directions(self, x: Any, v: Any) -> list:
        if v.ndim == 2 and v.shape != x.shape:
            raise ValueError(
                f"`v` must be {self.point} or {x.shape}, but got {v.shape}."
            )
        xp = jnp if isinstance(v, Tracer) else np
        v = v.astype(self.dtype) if isinstance(v, np.ndarray) else v  # Also a copy.
        return [x, v if v.shape == x.shape else xp.broadcast_to(v, x.shape)]


def _in_tiles(run: Callable, inputs: list[np.ndarray], largest: int) -> list:
    n = len(inputs[0])
    sizes = [size for size in _TILES if size <= largest] or [largest]
    tiles, start = [], 0
    while start < n or not tiles:
        size = max((s for s in sizes if s <= 2 * (n - start)), default=sizes[0])
        tiles.append(run(*(padded(a[start:], size) for a in inputs)))
        start += size
    # Slicing or joining JAX arrays would compile once for each batch size.
    joined = [
        _joined(*map(np.asarray, parts))[:n] for parts in zip(*tiles, strict=True)
    ]
    return jax.device_put(joined, may_alias=True)


def _joined(*parts: np.ndarray) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    out = aligned_empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    return np.concatenate(parts, out=out)


@functools.lru_cache(maxsize=32)
def _compiled(treedef: Any, static_treedef: Any, others: tuple) -> Any:
    """One jitted function for all surrogates of the same structure."""

    def run(query: Query, is_centred: bool, leaves: list, x: Any, *v: Any) -> list:
        core = eqx.combine(treedef.unflatten(leaves), static_treedef.unflatten(others))
        frame = core.frame
        points, *directions = (
            jnp.atleast_2d(a).astype(frame.scale.dtype) for a in (x, *v)
        )
        if not is_centred:
            points -= frame.offset_high[None]
        entries = query.entries(len(frame.value_scale), len(frame.scale))
        check_size("The result for one point", entries, "Use `hvp`, or `sketchops`.")
        found = answer(core, query, points, *directions)
        return found if x.ndim == 2 else [part[0] for part in found]

    return jax.jit(run, static_argnums=(0, 1))
