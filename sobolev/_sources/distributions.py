"""Where a reference's inputs come from."""

from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._support.checks import float_dtype
from .tables import as_numbers, check_finite, column_names


@runtime_checkable
class Distribution(Protocol):
    """Any object with this method can be a reference's `inputs`."""

    def sample(self, key: PRNGKeyArray, n: int, /) -> Any:
        """Draw `n` points, as an `(n, d)` array."""


class Uniform(eqx.Module):
    """Independent inputs, each uniform between two bounds.

    Args:
        low: The lower bounds, `(d,)`. A number stands for every input.
        high: The upper bounds. An input whose bounds are equal is constant.
    """

    low: Float[np.ndarray, " d"]
    high: Float[np.ndarray, " d"]

    def __init__(self, low: Any, high: Any) -> None:
        low, high = _vector("low", low), _vector("high", high)
        if len(low) != len(high) and 1 not in (len(low), len(high)):
            raise ValueError(f"`low` has {len(low)} entries, but `high` {len(high)}.")
        self.low, self.high = (np.array(x) for x in np.broadcast_arrays(low, high))
        if (self.low > self.high).any():
            i = np.argmax(self.low > self.high)
            raise ValueError(
                f"`low` must not exceed `high`, but for input {i} they are "
                f"{self.low[i]} and {self.high[i]}."
            )

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each input's mean and standard deviation."""
        return (self.low + self.high) / 2, (self.high - self.low) / 12**0.5

    @eqx.filter_jit
    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n d"]:
        low, high = self.low[None], self.high[None]
        return jax.random.uniform(key, (n, low.size), minval=low, maxval=high)


class Normal(eqx.Module):
    """Jointly normal inputs.

    Args:
        mean: The means, `(d,)`.
        cov: The covariance matrix, `(d, d)`, which may be singular. For independent
            inputs it may be their variances, `(d,)`, or one variance for all.
    """

    mean: Float[np.ndarray, " d"]
    factor: Float[np.ndarray, "*d"]

    def __init__(self, mean: Any, cov: Any) -> None:
        mean, cov = _vector("mean", mean), np.atleast_1d(as_numbers("cov", cov))
        check_finite("cov", cov)
        d = max(len(mean), len(cov))
        if len(mean) not in (1, d) or cov.shape not in ((1,), (d,), (d, d)):
            raise ValueError(
                f"`mean` has {len(mean)} entries, so `cov` must be {len(mean)} x "
                f"{len(mean)}, but its shape is {cov.shape}."
            )
        variances = np.diag(cov) if cov.ndim == 2 else np.broadcast_to(cov, d)
        if (variances < 0).any():
            raise ValueError("`cov` has a negative variance.")
        self.mean = np.broadcast_to(mean, d).copy()
        std = np.sqrt(variances, dtype=float)
        self.factor = std if cov.ndim == 1 else _square_root(cov, std)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each input's mean and standard deviation."""
        rows = self.factor.reshape(len(self.mean), -1)
        return self.mean, np.linalg.norm(rows, axis=1)

    @eqx.filter_jit
    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n d"]:
        draws = jax.random.normal(key, (n, len(self.mean)))
        if self.factor.ndim == 1:
            return draws * self.factor[None] + self.mean[None]
        return jnp.matmul(draws, self.factor.T, precision="highest") + self.mean[None]


class Empirical(eqx.Module):
    """Given points, drawn without replacement until they run out.

    Args:
        points: An `(n, d)` array, or a data frame, whose columns name the inputs.
    """

    points: Float[np.ndarray, "n d"]
    names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(self, points: Any) -> None:
        self.names, array = column_names(points), as_numbers("points", points)
        if array.ndim not in (1, 2) or array.size == 0:
            raise ValueError(f"`points` must be (n, d), but got shape {array.shape}.")
        self.points = array.reshape(len(array), -1)
        check_finite("points", self.points, self.names or ())

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each input's mean and standard deviation."""
        shifted = self.points - self.points[0]
        return self.points.mean(0, dtype=float), shifted.std(0, dtype=float)

    @eqx.filter_jit
    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n d"]:
        rows = jnp.resize(jax.random.permutation(key, len(self.points)), (n,))
        return jnp.asarray(self.points, float)[rows]


def draw(inputs: Distribution, key: PRNGKeyArray, n: int) -> Float[np.ndarray, "n d"]:
    """`n` checked points, in the dtype that the reference will see."""
    points = as_numbers("inputs.sample", inputs.sample(key, n))
    if points.ndim not in (1, 2) or len(points) != n:
        raise ValueError(
            f"`inputs.sample(key, {n})` must be ({n}, d), but it is {points.shape}."
        )
    check_finite("inputs.sample", points)
    return points.reshape(n, -1).astype(float_dtype(), copy=False)


def _vector(name: str, values: Any) -> np.ndarray:
    vector = np.atleast_1d(as_numbers(name, values)).astype(float)
    if vector.ndim != 1 or vector.size == 0:
        raise ValueError(f"`{name}` must be (d,), but got shape {vector.shape}.")
    check_finite(name, vector)
    return vector


def _square_root(cov: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Factor the correlations, so that inputs of tiny scale keep their accuracy."""
    unit = np.where(std > 0, std, 1)
    correlation = cov / np.outer(unit, unit)
    values, vectors = np.linalg.eigh(correlation)
    if np.abs(correlation - correlation.T).max() > 1e-5 or values[0] < -1e-5 * len(cov):
        raise ValueError(
            "`cov` must be symmetric and positive semidefinite. Pass the covariance "
            "itself, not its Cholesky factor."
        )
    return std[:, None] * (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
