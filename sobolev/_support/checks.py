"""Errors for bad arguments, and the one warning category."""

import jax
import numpy as np

MAX_LABEL_BYTES = 2**33


class SobolevWarning(UserWarning):
    """A result was returned, but it is less than what was hoped for."""


def check_count(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an `int`, if it is one in the given range."""
    is_integer = isinstance(value, int | np.integer)
    if is_integer and low <= value and (high is None or value <= high):
        return int(value)
    allowed = f"{low} or more" if high is None else f"from {low} to {high}"
    raise ValueError(f"`{name}` must be an integer, {allowed}, but got {value!r}.")


def check_size(what: str, entries: int, alternative: str) -> None:
    """Refuse an array of more than 8 GiB before any work is spent on it."""
    size = entries * float_dtype().itemsize
    if size > MAX_LABEL_BYTES:
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB, past the limit of "
            f"{MAX_LABEL_BYTES // 2**30} GiB. {alternative}"
        )


def float_dtype() -> np.dtype:
    """JAX's default: float32, or float64 under `jax_enable_x64`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def resolves(mean: np.ndarray, std: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whether a dtype has a thousand steps across each input's deviation, if any."""
    return (std == 0) | (std >= 1000 * float(np.finfo(dtype).eps) * np.abs(mean))


def format_point(x: np.ndarray) -> str:
    return np.array2string(np.asarray(x), precision=6, threshold=12, separator=", ")
