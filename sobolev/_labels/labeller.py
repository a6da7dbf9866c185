"""The compiled labelling loop, and the host code that paces it."""

import time
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

import sketchops as so

from .._sources.dataset import Dataset
from .._sources.derivatives import Curvature, over_outputs
from .._sources.directional import Directional
from .._sources.distributions import draw
from .._sources.reference import Function, Reference
from .._support import checks
from .._support.checkpoint import Checkpoint
from .._support.devices import AXIS, Devices, padded, to_host
from .._support.keys import as_key, draw_key, draw_key_data, seed_of
from ..directions import AbstractRule, Auto, Full, Selection

ORDER_NAMES = ("value", "gradient", "Hessian", "third derivative")
DEFAULT_SAMPLES = 8192
_PILOT_POINTS = 256
_CALL_SECONDS = 0.5
_CALL_ENTRIES = 2**21
_DEFAULT_PRODUCT_BYTES = 2**29


class _Thinned(AbstractRule):
    """A random few of a rule's directions for each batch, where all would not fit."""

    rule: AbstractRule
    rank: int

    def select(self, curvature: Curvature, state: Any, key: PRNGKeyArray) -> Selection:
        first, second = jax.random.split(key)
        directions, state = self.rule.select(curvature, state, first)
        return jax.random.permutation(second, directions, 1)[:, : self.rank], state

    def select_third(
        self, curvature: Curvature, directions: Array, key: PRNGKeyArray
    ) -> Array:
        return directions


class Labeller:
    """Labels one set of points after another, carrying the direction rule's state.

    Points are labelled in groups, each of which shares its directions. A compiled
    call takes as many groups as fit in half a second. Keys belong to groups, so the
    labels do not depend on how the calls fall.
    """

    def __init__(
        self,
        reference: Reference,
        key: PRNGKeyArray,
        *,
        samples: int,
        order: int,
        directions: AbstractRule | None,
        batch_size: int,
        devices: Devices,
        progress: bool | None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        if not isinstance(directions, AbstractRule | None):
            raise TypeError(
                "`directions` must be a rule, such as `sobolev.directions.RandSVD("
                f"rank=3)`, but got {directions!r}."
            )
        self.reference, self.devices = reference, devices
        self.seed = seed = seed_of(key)
        self.progress, self.checkpoint = progress, checkpoint
        self.samples, self.order = samples, order
        batch_size = checks.check_count("batch_size", batch_size, 1)
        self.batch_size = devices.round_up(min(batch_size, samples))
        self._check_size(2)
        self.groups_at_once = 1

        rng = np.random.default_rng([*seed, 0, 1])
        self.first_points = self._draw(0)
        points = self.first_points[:4096]
        std = (points - points[0]).std(0)
        self.scale = np.where(std > 0, std, 1).astype(points.dtype)
        self.rule, self.state = None, None
        if order > 1:
            self._plan(directions or Auto(), points, rng)

    def __call__(self, index: int = 0) -> Dataset:
        """Draw and label the set of points with this index."""
        points = self._draw(index) if index else self.first_points
        rng = self._stream(index)[1]
        groups = -(-self.samples // self.batch_size)
        shape = (groups, self.batch_size)
        grouped = padded(points, groups * self.batch_size).reshape(*shape, -1)
        point_keys = draw_key_data(rng, *shape, 2)
        group_keys = draw_key_data(rng, groups, 2)
        show = self.progress if index == 0 else False
        stored, done, store = None, 0, self.checkpoint if index == 0 else None
        with self.devices.progress_bar(show, "Labelling", groups, "batch") as bar:
            while done < groups:
                name, like = f"labels-{done:07}", (self._template(), self.state)
                if store is None or (found := store.load(name, like)) is None:
                    arrays = (x[done:] for x in (grouped, point_keys, group_keys))
                    found = self._label_some(*arrays)
                    self._check_finite(found[0][0], grouped[done:])
                    if store is not None:
                        store.save(name, found)
                part, self.state = found
                count = len(part[0][0])
                stored = stored or jax.tree.map(
                    lambda x: np.empty((groups, *x.shape[1:]), x.dtype), part
                )
                for whole, new in zip(
                    *map(jax.tree.leaves, (stored, part)), strict=True
                ):
                    whole[done : done + count] = new
                done += count
                bar.update(count)
        assert stored is not None
        return self._assemble(points, *stored)

    def _draw(self, index: int) -> np.ndarray:
        return draw(self.reference.inputs, as_key(self._stream(index)[0]), self.samples)

    def _stream(self, index: int) -> tuple[np.ndarray, np.random.Generator]:
        """The key of a set's points, and the source of its other keys."""
        rng = np.random.default_rng([*self.seed, index, 2])
        return draw_key_data(rng), rng

    def _plan(self, rule: AbstractRule, points: np.ndarray, rng: Any) -> None:
        function = self.reference.function
        pilot = jax.device_put(points[:_PILOT_POINTS])
        keys = jax.device_put(draw_key_data(rng, len(pilot)))
        pilots = [
            Curvature(function, jax.device_put(self.scale), j, pilot, keys)
            for j in map(jax.device_put, np.arange(function.outputs, dtype=np.int32))
        ]
        self.rule = to_host(rule.plan(pilots, key := draw_key(rng)))
        d = self.reference.dim
        rank = d if isinstance(self.rule, Full) else min(d, 8)  # A guess, at worst.
        rank = checks.check_count("rank", getattr(self.rule, "rank", rank), 1, d)
        column = self.samples * function.outputs * d * points.itemsize
        if isinstance(rule, Auto) and rank * column > _DEFAULT_PRODUCT_BYTES:
            rank = max(_DEFAULT_PRODUCT_BYTES // column, 1)
            self.rule = _Thinned(self.rule, rank)
        self._check_size(2 + rank + (self.order == 3) * rank * (rank + 1) // 2)
        states = [to_host(_init(self.rule, pilot, key)) for pilot in pilots]
        self.state = jax.tree.map(lambda *x: np.stack(x), *states)

    def _check_size(self, columns: int) -> None:
        self.entries = self.reference.dim * self.reference.function.outputs * columns
        checks.check_size(
            f"The labels of {self.samples:,} points",
            self.samples * self.entries,
            "Use fewer `samples`, with `resample=` if need be, or `directions` of a "
            "lower rank.",
        )

    def _template(self) -> tuple[list, list]:
        return [np.empty(0)] * (self.order + 1), [np.empty(0)] * max(self.order - 1, 0)

    def _label_some(self, *arrays: np.ndarray) -> tuple[Any, Any]:
        """Label the first few groups, and time the call to size the next."""
        capacity = int(
            np.clip(_CALL_ENTRIES // (self.entries * self.batch_size), 1, 64)
        )
        count = min(self.groups_at_once, capacity, len(arrays[0]))
        points, point_keys, group_keys = (padded(x, capacity) for x in arrays)
        devices, start = self.devices, time.perf_counter()
        shared = (
            self.reference.function,
            self.rule,
            self.scale,
            self.state,
            group_keys,
        )
        with devices.active():
            results = _label_groups(
                *devices.send((*shared, np.int32(count))),
                *devices.send((points, point_keys), None, AXIS),
                order=self.order,
                devices=devices,
            )
        part, state = to_host(results)
        seconds = devices.agree(time.perf_counter() - start)
        fitting = int(count * _CALL_SECONDS / seconds)
        self.groups_at_once = max(min(fitting, 64), 1)
        return jax.tree.map(lambda x: x[:count], part), state

    def _check_finite(self, labels: list[np.ndarray], points: np.ndarray) -> None:
        for order, array in enumerate(labels):
            if not np.isfinite(array).all():
                group, row = np.argwhere(~np.isfinite(array))[0, :2]
                point = checks.format_point(points[group, row])
                remedy = (
                    "Look for a `sqrt`, `log`, norm or division at zero, in an unused "
                    f"branch of `where` too, or pass `order={order - 1}`."
                    if order
                    else "Narrow the inputs to where the function is defined."
                )
                raise ValueError(
                    f"The reference's {ORDER_NAMES[order]} is not finite at the point "
                    f"{point}. {remedy}"
                )

    def _assemble(self, points: np.ndarray, labels: list, directions: list) -> Dataset:
        n, m = self.samples, self.reference.function.outputs
        rows = [x.reshape(-1, *x.shape[2:])[:n] for x in labels]
        if m == 1:
            rows, directions = ([x[:, 0] for x in xs] for xs in (rows, directions))
        group = np.arange(n) // self.batch_size
        higher = {
            name: Directional(v[:1], products)
            if (v == v[0]).all()
            else Directional(v, products, group)
            for name, v, products in zip(
                ("hessian", "third"), directions, rows[2:], strict=False
            )
        }
        names = {k: getattr(self.reference, k) for k in ("names", "output_names")}
        return Dataset(points, *rows[:2], **higher, **names)


@eqx.filter_jit
def _init(rule: AbstractRule, pilot: Curvature, key: PRNGKeyArray) -> Any:
    return rule.init(pilot, key)


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def _label_groups(
    function: Function,
    rule: AbstractRule | None,
    scale: Float[Array, " d"],
    state: Any,
    group_keys: UInt32[Array, "groups 2 2"],
    count: Int[Array, ""],
    points: Float[Array, "groups batch d"],
    point_keys: UInt32[Array, "groups batch 2 2"],
    order: int,
    devices: Devices,
) -> Any:
    """The labels and directions of the first `count` groups, and the rule's state."""

    @jax.jit  # Traced once, for both its shapes and the loop.
    def label_group(i: Array, state: Any) -> Any:
        def of_output(output: Array | int, state: Any) -> Any:
            seen, fresh = (
                Curvature(function, scale, output, points[i], point_keys[i, :, j])
                for j in range(2)
            )
            directions, blocks = [], []
            if rule is not None:
                keys = as_key(group_keys[i])
                v, state = rule.select(seen, state, keys[0])
                directions = blocks = [_checked(v, scale)]
                if order == 3:
                    u = _checked(rule.select_third(seen, blocks[0], keys[1]), scale)
                    a, b, _ = so.symmetric_pairs(u.shape[1])
                    directions, blocks = [blocks[0], u], [blocks[0], u[:, a], u[:, b]]
            value, *rest = fresh.derivatives(order, *blocks)
            rest = [x / scale.reshape(1, -1, *[1] * (x.ndim - 2)) for x in rest]
            return [value, *rest], [v * scale[:, None] for v in directions], state

        labels, directions, state = over_outputs(of_output, function.outputs, state)
        return ([x.swapaxes(0, 1) for x in labels], directions), state

    def add_group(i: Array, carry: Any) -> Any:
        part, state = label_group(i, carry[1])
        return jax.tree.map(lambda a, x: a.at[i].set(x), carry[0], part), state

    shapes = jax.eval_shape(label_group, count, state)[0]
    empty = jax.tree.map(lambda x: jnp.zeros((len(points), *x.shape), x.dtype), shapes)
    start = jnp.zeros_like(count)
    return devices.replicate(jax.lax.fori_loop(start, count, add_group, (empty, state)))


def _checked(directions: Array, scale: Array) -> Array:
    if directions.ndim != 2 or len(directions) != len(scale):
        raise ValueError(
            f"A rule must return its directions as columns, ({len(scale)}, k), but "
            f"they are {directions.shape}."
        )
    # One bad point spoils a whole sketch. Without it, the labels show which point.
    fallback = jnp.eye(*directions.shape, dtype=scale.dtype)
    finite = jnp.isfinite(directions).all()
    return jnp.where(finite, directions.astype(scale.dtype), fallback)
