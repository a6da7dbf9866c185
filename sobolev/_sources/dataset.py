"""Labelled points, from a reference or from the user's own engine."""

import re
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from .._support import files
from .directional import Directional, read_directional
from .tables import as_numbers, check_finite, check_names, column_names, in_order

_PARTS = ("directions", "products", "group")


class Dataset(eqx.Module):
    """Points with their values and derivatives, in the user's own units.

    Arguments may be arrays, lists or data frames. They are kept as NumPy arrays, at
    their own precision. `dataset[rows]` selects rows, under `jit` too.

    Args:
        x: The inputs, `(n, d)`. A data frame's columns name them.
        y: The values, `(n,)`, or `(n, m)` for several outputs.
        gradient: `(n, d)`, or `(n, m, d)`. NaN marks a missing partial. A data
            frame's columns are matched by name if each names an input, as `spot` and
            `dV/d_spot` do, and otherwise by position.
        hessian: A `Directional`, or a dense `(n, d, d)` array.
        third: A `Directional`, or a dense `(n, d, d, d)` array.
        weights: Each row's weight in the loss, `(n,)`.
        names: The inputs' names.
        output_names: The outputs' names.
    """

    x: Any
    y: Any
    gradient: Any
    hessian: Directional | None
    third: Directional | None
    weights: Any
    names: tuple[str, ...] = eqx.field(static=True)
    output_names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        x: Any,
        y: Any,
        gradient: Any = None,
        *,
        hessian: Any = None,
        third: Any = None,
        weights: Any = None,
        names: Iterable | None = None,
        output_names: Iterable | None = None,
    ) -> None:
        _check_same_index(x=x, y=y, gradient=gradient, weights=weights)
        self.x, self.names = _read_table("x", x, names)
        values, self.output_names = _read_table("y", y, output_names)
        (n, d), m = self.x.shape, values.shape[1]
        if len(values) != n:
            raise ValueError(f"`x` has {n} rows, but `y` has {len(values)}.")
        self.y, shape = (values[:, 0], (n, d)) if m == 1 else (values, (n, m, d))
        given = [label is not None for label in (gradient, hessian, third)]
        if given != sorted(given, reverse=True):
            raise ValueError(
                "Labels of one order need those of every order below. Pass NaN for a "
                "gradient that is not known."
            )
        self.gradient = (
            _read_gradient(gradient, shape, self.names) if given[0] else None
        )
        self.hessian = read_directional("hessian", hessian, shape) if given[1] else None
        self.third = read_directional("third", third, shape) if given[2] else None
        self.weights = None if weights is None else _read_weights(weights, n)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> "Dataset":
        if isinstance(rows, int | np.integer):
            rows = np.array([rows])
        traced = isinstance(rows, Tracer)

        def take(node: Any) -> Any:
            if isinstance(node, Directional):
                return Directional(
                    node.directions, *map(take, (node.products, node.group))
                )
            return (jnp.asarray(node) if traced else node)[rows]

        return jax.tree.map(take, self, is_leaf=lambda x: isinstance(x, Directional))

    @property
    def order(self) -> int:
        """The highest order that has labels."""
        return sum(x is not None for x in (self.gradient, self.hessian, self.third))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of points, outputs and inputs."""
        return len(self), len(self.output_names), len(self.names)

    @property
    def higher(self) -> dict[int, Directional]:
        """The labels above first order, by order, always with an axis of outputs."""
        labels = {2: self.hessian, 3: self.third}
        return {n: x.with_output_axis() for n, x in labels.items() if x is not None}

    def up_to(self, order: int) -> "Dataset":
        """The same points, without the labels above an order."""
        above = ("gradient", "hessian", "third")[order : self.order]
        if not above:
            return self
        return eqx.tree_at(
            lambda s: [getattr(s, name) for name in above], self, [None] * len(above)
        )

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, which `sobolev.load` reads."""
        arrays = {k: getattr(self, k) for k in ("x", "y", "gradient", "weights")}
        for name in ("hessian", "third"):
            labels = getattr(self, name)
            arrays |= {f"{name}.{part}": getattr(labels, part, None) for part in _PARTS}
        settings = {"names": self.names, "output_names": self.output_names}
        files.write(path, "dataset", arrays, settings)


def restore_dataset(arrays: dict[str, Any], settings: dict) -> Dataset:
    for name in ("hessian", "third"):
        if f"{name}.group" in arrays:
            arrays[name] = Directional(*(arrays.pop(f"{name}.{p}") for p in _PARTS))
    return Dataset(**arrays, **settings)


def _read_table(
    name: str, data: Any, names: Iterable | None
) -> tuple[np.ndarray, tuple]:
    array = as_numbers(name, data)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"`{name}` must have a row for each point, but its shape is {array.shape}."
        )
    array = array.reshape(len(array), -1)
    names = column_names(data) if names is None else names
    names = check_names(names, array.shape[1], name)
    check_finite(name, array, names)
    return array, names


def _read_gradient(data: Any, shape: tuple, names: tuple[str, ...]) -> np.ndarray:
    gradient = as_numbers("gradient", _match_columns(data, names))
    if [n for n in gradient.shape if n > 1] != [n for n in shape if n > 1]:
        hint = " It looks transposed." * (sorted(gradient.shape) == sorted(shape))
        axes = "points, inputs" if len(shape) == 2 else "points, outputs, inputs"
        raise ValueError(
            f"`gradient` must have shape {shape}, which is ({axes}), but got "
            f"{gradient.shape}.{hint}"
        )
    gradient = gradient.reshape(shape)
    check_finite("gradient", gradient, names, nan=True)
    return gradient


def _match_columns(gradient: Any, names: tuple[str, ...]) -> Any:
    """Order a data frame's columns by the input whose name each of them ends with."""
    columns = column_names(gradient) or ()

    def input_of(column: str) -> str:
        ends = [
            n for n in names if re.search(rf"(^|[\W_]|d){re.escape(n)}\W*$", column)
        ]
        return max(ends, key=len, default="")

    inputs = [column if column in names else input_of(column) for column in columns]
    if sorted(inputs) != sorted(names):
        return gradient
    return in_order(gradient, tuple(columns[inputs.index(name)] for name in names))


def _read_weights(data: Any, n: int) -> np.ndarray:
    weights = as_numbers("weights", data)
    if weights.size != n:
        raise ValueError(f"`weights` must have shape ({n},), but got {weights.shape}.")
    check_finite("weights", weights := weights.reshape(n))
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError(
            "`weights` must not be negative, nor all zero, but row "
            f"{weights.argmin()} is {weights.min()}."
        )
    return weights


def _check_same_index(**tables: Any) -> None:
    """Rows are matched by position, so frames sorted differently would be wrong."""
    indexed = {k: np.asarray(t.index) for k, t in tables.items() if hasattr(t, "iloc")}
    first, index = next(iter(indexed.items()), ("", np.empty(0)))
    for name, other in indexed.items():
        if not np.array_equal(index, other) and set(index) == set(other):
            raise ValueError(
                f"`{first}` and `{name}` have the same index in different orders. "
                f"Align them with `{name}.loc[{first}.index]`, or pass arrays if their "
                "rows already match by position."
            )
