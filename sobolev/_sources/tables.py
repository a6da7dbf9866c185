"""Reading arrays, lists and data frames as numbers with names."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np


def as_numbers(name: str, data: Any) -> np.ndarray:
    """A float array. Float32 stays as it is, and all else becomes float64."""
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(float), np.nan)
    array = np.asarray(data)
    if array.dtype in (np.float32, np.float64):
        return array
    if array.dtype.kind in "cmM":
        raise TypeError(f"`{name}` must hold real numbers, but got {array.dtype}.")
    if hasattr(data, "isna"):  # pandas's own missing value is not a float.
        array = np.where(np.asarray(data.isna()), np.nan, array.astype(object))
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must hold only numbers, but {_first_non_number(data, array)}. "
            "Convert that column, or drop it."
        ) from error


def column_names(data: Any) -> tuple[str, ...] | None:
    """A data frame's column names, unless they are only positions."""
    columns = list(getattr(data, "columns", ()))
    if columns == list(range(len(columns))):
        return None
    return tuple(str(column) for column in columns)


def check_names(names: Iterable | None, count: int, prefix: str) -> tuple[str, ...]:
    if names is None:
        return tuple(f"{prefix}{i}" for i in range(count))
    names = (names,) if isinstance(names, str) else tuple(str(n) for n in names)
    if len(names) != count:
        raise ValueError(f"Expected {count} names, but got {len(names)}: {names}.")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"Names must differ, but {repeated[0]!r} is repeated.")
    return names


def in_order(data: Any, names: tuple[str, ...]) -> Any:
    """A data frame's columns in the order of `names`, if it has them all."""
    found = column_names(data)
    if found is None or not set(names) <= set(found):
        return data
    return data[[list(data.columns)[found.index(name)] for name in names]]


def check_finite(
    name: str, array: np.ndarray, names: tuple[str, ...] = (), *, nan: bool = False
) -> None:
    """Name the first row that is not finite. With `nan`, only infinities count."""
    bad = np.isinf(array) if nan else ~np.isfinite(array)
    if bad.any():
        index: Any = np.unravel_index(bad.argmax(), bad.shape)
        column = f", column {names[index[-1]]!r}" if names and len(index) > 1 else ""
        raise ValueError(
            f"`{name}` is not finite in row {index[0]}{column}: it is {array[index]}. "
            "Mend that row, or drop it."
        )


def _first_non_number(data: Any, array: np.ndarray) -> str:
    for index, item in np.ndenumerate(array):
        try:
            float(np.nan if item is None else item)
        except (TypeError, ValueError):
            names = column_names(data)
            column = f", column {names[index[1]]!r}" if names else ""
            return f"row {index[0] if index else 0}{column} is {str(item)!r}"
    return "it does not"
