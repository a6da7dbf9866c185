"""European calls under Heston's model, by Lewis's single integral."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._sources.distributions import Uniform
from .._sources.reference import Reference
from .._support.checks import check_count

_NODES = 192


@jax.numpy_dtype_promotion("standard")
def heston_call(
    spot: ArrayLike,
    v0: ArrayLike,
    *,
    strike: ArrayLike,
    maturity: ArrayLike,
    rate: ArrayLike,
    kappa: ArrayLike,
    theta: ArrayLike,
    xi: ArrayLike,
    rho: ArrayLike,
) -> Array:
    """The price of a European call. Arguments broadcast, and all are differentiable.

    Args:
        spot: The asset's price.
        v0: Its variance now.
        strike: The option's strike.
        maturity: In years.
        rate: The continuously compounded interest rate.
        kappa: The speed at which the variance reverts.
        theta: Its long-run level.
        xi: Its volatility, above zero.
        rho: Its correlation with the asset, strictly between -1 and 1.
    """
    return jnp.vectorize(_call)(spot, v0, strike, maturity, rate, kappa, theta, xi, rho)


def _call(*arguments: Array) -> Array:
    spot, v0, strike, t, rate, kappa, theta, xi, rho = arguments
    moneyness = jnp.log(spot / strike) + rate * t
    # Far out, the integrand decays exponentially and oscillates. Tilting the contour
    # turns that oscillation into more decay (Andersen and Lake, 2018).
    reach = (v0 + kappa * theta * t) / xi
    frequency = moneyness - rho * reach
    tilt = jnp.where(frequency * moneyness > 0, jnp.sign(moneyness) * jnp.pi / 12, 0)
    decay = reach * jnp.sqrt(1 - rho**2) * jnp.cos(tilt) + frequency * jnp.sin(tilt)
    # Before that, it falls like a Gaussian.
    variance = theta * t - (v0 - theta) * jnp.expm1(-kappa * t) / kappa
    length = 25 / decay + jnp.sqrt(50 / variance)
    end = jax.lax.stop_gradient(length * jnp.exp(1j * tilt))
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    s = jnp.asarray((nodes + 1) / 2, length.dtype)
    u, du = end * s**2, end * s * jnp.asarray(weights, length.dtype)

    # In this form nothing cancels, and the logarithm stays on its principal branch.
    q = u**2 + 0.25
    b = kappa - rho * xi * (0.5 + 1j * u)
    h = jnp.sqrt(b**2 + xi**2 * q)
    m, rise = -q / (b + h), -jnp.expm1(-h * t)
    g = xi**2 * m / (b + h)
    d = m * rise / (1 - g + g * rise)
    c = kappa * (m * t - 2 / xi**2 * jnp.log1p(g * rise / (1 - g)))
    exponent = c * theta + d * v0 + 1j * u * moneyness
    integral = jnp.sum((jnp.exp(exponent) * (du / q)).real)
    return spot - jnp.sqrt(spot * strike) * jnp.exp(-rate * t / 2) / jnp.pi * integral


class _Basket(eqx.Module):
    weights: Float[np.ndarray, " assets"]

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        prices = heston_call(
            x[::2], x[1::2], strike=100.0, maturity=1.0, rate=0.0,
            kappa=1.0, theta=0.09, xi=1.0, rho=-0.3,
        )  # fmt: skip
        return jnp.dot(self.weights, prices)


def heston(assets: int = 7, *, seed: int = 0) -> Reference:
    """A weighted sum of one-year calls struck at 100, by each spot and variance.

    Args:
        assets: The number of calls, each of which has two inputs.
        seed: Draws the weights.
    """
    weights = np.random.default_rng(seed).uniform(
        1, 10, check_count("assets", assets, 1)
    )
    return Reference(
        _Basket(weights / weights.sum()),
        Uniform(np.tile([50, 0.01], assets), np.tile([150, 0.1], assets)),
        names=[f"{name}{i}" for i in range(assets) for name in ("spot", "variance")],
        output_names=["price"],
    )
