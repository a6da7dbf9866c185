"""A call on a basket of normally distributed assets."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from .._sources.distributions import Normal, Uniform
from .._sources.reference import Reference
from .._support.checks import check_count
from ._payoffs import smooth_relu

_STRIKE, _VOLATILITY = 1.1, 0.2


class _Price(eqx.Module):
    weights: Float[np.ndarray, " d"]

    def __call__(self, spots: Float[Array, " d"]) -> Float[Array, ""]:
        z = (jnp.dot(self.weights, spots) - _STRIKE) / _VOLATILITY
        return _VOLATILITY * (z * norm.cdf(z) + norm.pdf(z))


class _Simulation(eqx.Module):
    weights: Float[np.ndarray, " d"]
    factor: Float[np.ndarray, "d d"]
    paths: int
    payoff: Callable

    def __call__(
        self, spots: Float[Array, " d"], key: PRNGKeyArray
    ) -> Float[Array, ""]:
        draws = jax.random.normal(key, (self.paths, len(spots)), spots.dtype)
        moves = draws @ jnp.asarray(self.factor).T @ self.weights
        moneyness = jnp.dot(self.weights, spots) - _STRIKE
        return (
            jnp.mean(self.payoff(moneyness + moves) + self.payoff(moneyness - moves))
            / 2
        )


def bachelier(
    dim: int = 7,
    *,
    paths: int | None = None,
    payoff: Callable = smooth_relu,
    seed: int = 0,
) -> Reference:
    """A one-year call, struck at 1.1, on a basket whose volatility is 0.2.

    Training spots are normal around 1, at 1.5 times the assets' volatilities. Test
    spots are uniform around 1, as in Huge and Savine's "Differential Machine Learning".

    Args:
        dim: The number of assets.
        paths: Price by this many antithetic pairs of paths, each drawing every asset.
            The default is the closed form, which is always the `exact` function.
        payoff: What stands for `max(x, 0)` on a path.
        seed: Draws the weights, volatilities and correlations.
    """
    rng, d = np.random.default_rng(seed), check_count("dim", dim, 1)
    weights, volatilities = rng.uniform(1, 10, d), rng.uniform(5, 50, d)
    weights /= weights.sum()
    loadings = rng.uniform(-1, 1, (2 * d, d))
    loadings *= volatilities / np.linalg.norm(loadings, axis=0)
    loadings *= _VOLATILITY / np.linalg.norm(loadings @ weights)
    cov, reach = loadings.T @ loadings, (1 + ((d - 1) / 12) ** 0.5 / 2) / 2

    f = price = _Price(weights)
    if paths is not None:
        f = _Simulation(
            weights, np.linalg.cholesky(cov), check_count("paths", paths, 1), payoff
        )
    return Reference(
        f,
        Normal(np.ones(d), 1.5**2 * cov),
        stochastic=paths is not None,
        names=[f"spot{i}" for i in range(d)],
        output_names=["price"],
        exact=price,
        test_inputs=Uniform(np.full(d, 1 - reach), 1 + reach),
    )
