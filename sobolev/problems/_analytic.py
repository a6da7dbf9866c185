"""Test functions whose curvature is known."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._sources.distributions import Uniform
from .._sources.reference import Reference
from .._support.checks import check_count

Point = Float[Array, " d"]
Value = Float[Array, ""]


class _Ellipsoid(eqx.Module):
    rotation: Float[np.ndarray, "d d"] | None

    def __call__(self, x: Point) -> Value:
        x = x if self.rotation is None else jnp.dot(self.rotation, x)
        return jnp.sum(jnp.arange(len(x), 0, -1, dtype=x.dtype) * x**2)


class _Cubic(eqx.Module):
    rank: int

    def __call__(self, x: Point) -> Value:
        return jnp.sum(
            0.5 ** jnp.arange(self.rank, dtype=x.dtype) * x[: self.rank] ** 3
        )


def _rosenbrock(x: Point) -> Value:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _ackley(x: Point) -> Value:
    cone = jnp.exp(-0.2 * jnp.sqrt(jnp.mean(x**2)))
    return 20 + jnp.e - 20 * cone - jnp.exp(jnp.mean(jnp.cos(2 * jnp.pi * x)))


def _cube(dim: int, low: float, high: float) -> Uniform:
    return Uniform(np.full(check_count("dim", dim, 1), low), high)


def ellipsoid(dim: int = 20, *, rotated: bool = False, seed: int = 0) -> Reference:
    """`sum_i sum_{j <= i} x_j^2` on `[-5, 5]^dim`, optionally under a random rotation."""
    inputs = _cube(dim, -5.0, 5.0)
    draws = np.random.default_rng(seed).normal(size=(dim, dim)) if rotated else None
    return Reference(
        _Ellipsoid(None if draws is None else np.linalg.qr(draws)[0]), inputs
    )


def cubic(dim: int = 20, *, rank: int = 3) -> Reference:
    """`sum_{i < rank} x_i^3 / 2^i` on `[-1, 1]^dim`. Its mean Hessian is zero."""
    inputs = _cube(dim, -1.0, 1.0)
    return Reference(_Cubic(check_count("rank", rank, 1, dim)), inputs)


def rosenbrock(dim: int = 20) -> Reference:
    """Rosenbrock's valley on `[-1.5, 2.5]^dim`. Its curvature has full rank."""
    return Reference(_rosenbrock, _cube(check_count("dim", dim, 2), -1.5, 2.5))


def ackley(dim: int = 20) -> Reference:
    """Ackley's function on `[-5, 5]^dim`, whose ripples are too fine to learn."""
    return Reference(_ackley, _cube(dim, -5.0, 5.0))
