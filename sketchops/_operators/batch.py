"""A function together with the points, keys or data that it is averaged over."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree, Scalar

from .._blocks.trees import Structure, conform, extra_axes, size_of
from .chunks import map_points, sum_chunks
from .profile import ClosedOverTracerError, Profile, profile

# A chunk's intermediate values, counted before XLA fuses any, stay under this.
_CHUNK_BYTES = 2**26
_HEAVY_BYTES = 2**19


class Batch(eqx.Module):
    """`f(x, *args)` at each member of a batch, as a function of a shift in `x`.

    All derivatives are taken in the shift, at zero. One shift shared by every point
    gives the derivative of the mean, whether the points differ in `x` or in the data.
    """

    f: Callable
    args: tuple
    mapped: tuple[bool, ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)
    chunk_size: int | None = eqx.field(static=True)
    profile: Profile = eqx.field(static=True)

    def __init__(
        self, f: Callable, args: tuple, in_axes: Any, chunk_size: int | None
    ) -> None:
        if not callable(f):
            raise TypeError(f"`f` must be a function, but got {type(f).__name__}.")
        if chunk_size is not None and not (
            isinstance(chunk_size, int | np.integer) and chunk_size > 0
        ):
            raise ValueError(f"`chunk_size` must be 1 or more, but got {chunk_size}.")
        if isinstance(args[0], float):
            args = (jnp.asarray(args[0]), *args[1:])
        self.args, self.mapped, self.size = _batch_first(args, in_axes)
        self.chunk_size = chunk_size
        _check_differentiable(self.args[0])
        try:
            self.f, self.profile = f, profile(f, self.args, self.mapped)
        except ClosedOverTracerError:
            # Only now, since a converted function is new and would be traced afresh.
            points, shared = self._split()
            first = eqx.combine(jax.tree.map(lambda x: x[0], points), shared)
            self.f = _Converted(f, first)
            self.profile = profile(self.f, self.args, self.mapped)

    @property
    def points(self) -> PyTree:
        """The arguments that have a batch axis, with `None` in place of the rest."""
        return self._split()[0]

    @property
    def is_batched(self) -> bool:
        return any(self.mapped)

    @property
    def is_heavy(self) -> bool:
        """Whether a mean's columns are best taken in turn."""
        # Several devices would have to communicate once for each column.
        return self._spills_cache and jax.device_count() == 1

    @property
    def is_deep(self) -> bool:
        """The same for each point's own products, which must then be transposed."""
        return (
            self._spills_cache and self.profile.point_bytes > 16 * self._gradient_bytes
        )

    @property
    def _gradient_bytes(self) -> int:
        return 4 * size_of(self.structure())

    @property
    def _spills_cache(self) -> bool:
        """Whether one column keeps a CPU busy, so that more at once gain nothing."""
        work = self.size * self.profile.point_bytes
        return (
            jax.default_backend() == "cpu" and self.size >= 32 and work > _HEAVY_BYTES
        )

    def structure(self) -> Structure:
        """The shapes and dtypes of the differentiable leaves of one point's `x`."""
        leaves, treedef = jax.tree.flatten(self.args[0])
        return treedef.unflatten(
            jax.ShapeDtypeStruct(x.shape[m:], x.dtype)
            if eqx.is_inexact_array(x)
            else None
            for x, m in zip(leaves, self.mapped, strict=False)
        )

    def origin(self) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.structure())

    def at(self, point: PyTree) -> Callable[[PyTree], PyTree]:
        """`f` at one of `points`, as a function of the shift."""
        x, *rest = eqx.combine(point, self._split()[1])
        return lambda shift: self.f(eqx.apply_updates(x, shift), *rest)

    def share_of_mean(
        self, chunk: PyTree, counted: Bool[Array, " chunk"]
    ) -> Callable[[PyTree], Scalar]:
        """What a chunk of points adds to the mean of `f`, as a function of the shift."""

        def share(shift: PyTree) -> Scalar:
            values = jax.vmap(lambda p: self.at(p)(shift), axis_size=len(counted))(
                chunk
            )
            return jnp.sum(jnp.where(counted, values, 0)) / self.size

        return share

    def points_at_once(self, passes: int, *, separately: bool = False) -> int:
        """The chunk size, if each point holds `passes` copies of its intermediates.

        Points that are differentiated `separately` each hold a whole gradient too.
        """
        if self.chunk_size is not None:
            return self.chunk_size
        point_bytes, shared_bytes = self.profile.point_bytes, self.profile.shared_bytes
        if separately:
            held = passes * (point_bytes + self._gradient_bytes)
            return max(_CHUNK_BYTES // held, 1)
        # Chunks much smaller than the shared parameters would save no memory.
        return max(max(_CHUNK_BYTES // passes, 8 * shared_bytes) // point_bytes, 1)

    def sum(
        self, fn: Callable[[PyTree, Array], PyTree], like: PyTree, passes: int
    ) -> PyTree:
        """Add up `fn(chunk, counted)` over the chunks."""
        return sum_chunks(fn, self.points, self.size, self.points_at_once(passes), like)

    def map(
        self,
        fn: Callable[..., PyTree],
        *blocks: PyTree,
        passes: int,
        points: PyTree = None,
    ) -> PyTree:
        """`fn(point, *blocks)` at each point. A block is shared, or one per point."""
        structure = self.structure()
        own = [self.is_batched and extra_axes(b, structure) > 1 for b in blocks]
        blocks = tuple(
            conform(b, structure, columns=True, leading=(self.size,) * is_own)
            for b, is_own in zip(blocks, own, strict=True)
        )
        varying, shared = eqx.partition(blocks, tuple(own))
        with jax.default_matmul_precision("highest"):
            results = map_points(
                lambda item: fn(item[0], *eqx.combine(item[1], shared)),
                (self.points if points is None else points, varying),
                self.size,
                self.points_at_once(passes, separately=True),
            )
        return results if self.is_batched else jax.tree.map(lambda x: x[0], results)

    def _split(self) -> tuple[PyTree, PyTree]:
        mask = jax.tree.structure(self.args).unflatten(self.mapped)
        return eqx.partition(self.args, mask)


class _Converted(eqx.Module):
    """A function with the tracers that it closed over turned into pytree leaves."""

    f: Callable

    def __init__(self, f: Callable, args: tuple) -> None:
        self.f = eqx.filter_closure_convert(f, *_strongly_typed(args))

    def __call__(self, *args: Any) -> PyTree:
        return self.f(*_strongly_typed(args))


def _strongly_typed(args: tuple) -> tuple:
    return jax.tree.map(
        lambda x: x.astype(x.dtype) if getattr(x, "weak_type", False) else x, args
    )


def _batch_first(args: tuple, in_axes: Any) -> tuple[tuple, tuple[bool, ...], int]:
    """Move each batch axis to the front. Also say which leaves have one, and its size."""
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if isinstance(in_axes, tuple) and len(in_axes) != len(args):
        raise ValueError(
            f"`in_axes` has {len(in_axes)} entries, but `f` has {len(args)} arguments."
        )
    axes = []
    jax.tree.map(
        lambda axis, arg: axes.extend([axis] * len(jax.tree.leaves(arg))),
        in_axes,
        args,
        is_leaf=lambda axis: axis is None,
    )
    leaves, treedef = jax.tree.flatten(args)
    mapped = [
        eqx.is_array(x) and a is not None for x, a in zip(leaves, axes, strict=True)
    ]
    for i, (x, axis) in enumerate(zip(leaves, axes, strict=True)):
        if isinstance(x, np.ndarray | np.generic):
            leaves[i] = x = jnp.asarray(x)
        if mapped[i] and not -x.ndim <= axis < x.ndim:
            raise ValueError(
                f"`in_axes` asks for axis {axis} of an array of shape {x.shape}. "
                "Use `None` for an argument that all points share."
            )
        if mapped[i] and axis != 0:
            leaves[i] = jnp.moveaxis(x, axis, 0)
    sizes = {len(x) for x, m in zip(leaves, mapped, strict=True) if m} or {1}
    if len(sizes) > 1 or 0 in sizes:
        raise ValueError(
            f"The batch axes must share one nonzero size, but got {sorted(sizes)}. "
            "Use `None` in `in_axes` for an argument that all points share."
        )
    return treedef.unflatten(leaves), tuple(mapped), sizes.pop()


def _check_differentiable(x: PyTree) -> None:
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(x) if eqx.is_inexact_array(leaf)]
    if not dtypes or any(jnp.issubdtype(t, jnp.complexfloating) for t in dtypes):
        raise TypeError(
            "Derivatives are taken in the first argument of `f`, which must hold real "
            "floating-point arrays. Convert it with `jnp.asarray(x, float)`."
        )
