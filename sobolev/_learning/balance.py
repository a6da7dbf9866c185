"""How the loss of each order is weighted."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

Losses = Float[Array, " orders"]


class AbstractBalance(eqx.Module):
    """A pure `init` and `update` pair, as in Optax, that yields the weights."""

    @abc.abstractmethod
    def init(self, order: int, dim: int, ranks: tuple[int, ...] = ()) -> PyTree:
        """The first state. `ranks` counts the second- and third-order directions."""

    @abc.abstractmethod
    def update(self, losses: Losses, state: Any) -> tuple[Losses, PyTree]:
        """The weights for a step with these losses, and the next state."""


class StaticWeights(AbstractBalance):
    """The thesis's base weights: `[1, alpha d, beta d^2, gamma d^3]`, normalised.

    Args:
        alpha: The weight of each entry of the gradient.
        beta: That of the Hessian. For `k` directions the default is `2 k / d^2`.
        gamma: That of the third derivative. The default is `6 k^2 / d^3`.
    """

    alpha: float = 1.0
    beta: float | None = None
    gamma: float | None = None

    def __check_init__(self) -> None:
        if not all(x is None or x >= 0 for x in (self.alpha, self.beta, self.gamma)):
            raise ValueError("`alpha`, `beta` and `gamma` must not be negative.")

    def init(self, order: int, dim: int, ranks: tuple[int, ...] = ()) -> Losses:
        k2, k3 = (*ranks, dim, dim)[:2]
        second = 2 * k2 if self.beta is None else self.beta * dim**2
        third = 6 * k3**2 if self.gamma is None else self.gamma * dim**3
        weights = np.array([1.0, self.alpha * dim, second, third][: order + 1])
        return jnp.asarray(weights / weights.sum())

    def update(self, losses: Losses, state: Any) -> tuple[Losses, PyTree]:
        return state, state


class LearntWeights(AbstractBalance):
    """Uncertainty weights (Kendall, Gal and Cipolla, 2018), in a bounded form.

    Adam learns a log-variance `s` for each order, on the objective
    `sum(base * (exp(-s) * (loss + delta) + s)) / 2`.

    Args:
        base: The weights to start from.
        delta: A floor under each loss, without which the objective has no minimum.
        learning_rate: Adam's rate for `s`.
    """

    base: StaticWeights = StaticWeights()
    delta: float = 1e-2
    learning_rate: float = 1e-2

    def init(self, order: int, dim: int, ranks: tuple[int, ...] = ()) -> PyTree:
        base = self.base.init(order, dim, ranks)
        s = jnp.zeros_like(base)
        return base, s, optax.adam(self.learning_rate).init(s)

    @jax.numpy_dtype_promotion("standard")  # Optax needs it.
    def update(self, losses: Losses, state: Any) -> tuple[Losses, PyTree]:
        base, s, adam = state
        weights = base * jnp.exp(-s)
        gradient = (base - weights * (losses + self.delta)) / 2
        step, adam = optax.adam(self.learning_rate).update(gradient, adam)
        return weights / 2, (base, optax.apply_updates(s, step), adam)


class NoiseWeights(AbstractBalance):
    """The default: an order's weight is its number of entries over its typical loss.

    This is maximum likelihood with unknown noise, so noisy labels count for little.
    No entry is trusted more than those of the orders below it. The typical loss is a
    running geometric mean, which a few outlying labels do not sway.

    Args:
        decay: The decay of that mean.
    """

    decay: float = 0.98

    def init(self, order: int, dim: int, ranks: tuple[int, ...] = ()) -> PyTree:
        # A step sees `dim` entries of each derivative. Being correlated, they count half.
        entries = jnp.asarray(np.array([1.0] + [max(dim / 2, 1)] * order))
        return entries, jnp.zeros_like(entries)

    def update(self, losses: Losses, state: Any) -> tuple[Losses, PyTree]:
        (entries, logs), floor = state, jnp.finfo(losses.dtype).eps ** 2
        logs = self.decay * logs + (1 - self.decay) * jnp.log(losses + floor)
        weights = entries * jnp.exp(logs[0] - jax.lax.cummax(logs))
        return weights / weights.sum(), (entries, logs)
