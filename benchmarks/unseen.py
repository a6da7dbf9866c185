"""Functions and data on which no default was tuned."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from smt.examples.b777_engine.b777_engine import get_b777_engine

import sobolev
from sobolev.problems import smooth_relu


def borehole(x):
    rw, r, tu, hu, tl, hl, length, kw = x
    log = jnp.log(r / rw)
    return (
        2
        * jnp.pi
        * tu
        * (hu - hl)
        / (log * (1 + 2 * length * tu / (log * rw**2 * kw) + tu / tl))
    )


def piston(x):
    mass, area, volume, k, pressure, ambient, gas = x
    force = pressure * area + 19.62 * mass - k * volume / area
    heat = pressure * volume / gas * ambient
    v = area / (2 * k) * (jnp.sqrt(force**2 + 4 * k * heat) - force)
    return 2 * jnp.pi * jnp.sqrt(mass / (k + area**2 * heat / v**2))


def black_scholes(x):
    spot, vol, maturity, rate, dividend = x
    spread = vol * jnp.sqrt(maturity)
    forward = spot * jnp.exp((rate - dividend) * maturity)
    d = jnp.log(forward / 100) / spread + spread / 2
    return jnp.exp(-rate * maturity) * (
        forward * norm.cdf(d) - 100 * norm.cdf(d - spread)
    )


def _asian_moments(x):
    spot, vol, rate = x
    times = jnp.arange(1.0, 13) / 12
    mean = jnp.log(spot) + (rate - vol**2 / 2) * times.mean()
    return mean, vol * jnp.sqrt(jnp.minimum(times[:, None], times[None]).mean())


def asian(x, key):
    """A geometric Asian call on 16 paths of 12 steps."""
    spot, vol, rate = x
    steps = (rate - vol**2 / 2) / 12 + vol * jax.random.normal(key, (16, 12)) / 12**0.5
    average = spot * jnp.exp(jnp.cumsum(steps, axis=1).mean(1))
    return jnp.exp(-rate) * smooth_relu(average - 100, 5.0).mean()


def asian_exact(x):
    mean, std = _asian_moments(x)
    d = (mean - jnp.log(100)) / std
    return jnp.exp(-x[2]) * (
        jnp.exp(mean + std**2 / 2) * norm.cdf(d + std) - 100 * norm.cdf(d)
    )


def pendulum(x):
    """The angle of a damped, driven pendulum after 60 steps."""

    def step(state, t):
        speed = state[1] + 0.05 * (
            x[4] * jnp.cos(x[5] * t) - x[2] * state[1] - x[3] * jnp.sin(state[0])
        )
        return (state[0] + 0.05 * speed, speed), None

    return jax.lax.scan(step, (x[0], x[1]), 0.05 * jnp.arange(60.0))[0][0]


def best_of(x):
    """A soft maximum of six random portfolios of 60 assets."""
    portfolios = np.random.default_rng(0).normal(size=(6, 60)) / 4
    return jax.nn.logsumexp(jnp.asarray(portfolios) @ x)


def _on(f, low, high, **options):
    return sobolev.Reference(f, sobolev.Uniform(low, high), **options)


FUNCTIONS = {
    "borehole": _on(
        borehole,
        [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855],
        [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045],
    ),
    "piston": _on(
        piston,
        [30, 0.005, 0.002, 1000, 90000, 290, 340],
        [60, 0.02, 0.01, 5000, 110000, 296, 360],
    ),
    "Black-Scholes": _on(
        black_scholes, [60, 0.1, 0.25, 0, 0], [140, 0.5, 3, 0.06, 0.04]
    ),
    "Asian, 16 paths": _on(
        asian, [70, 0.15, 0], [130, 0.4, 0.05], stochastic=True, exact=asian_exact
    ),
    "pendulum": _on(pendulum, [-1.5, -1, 0.1, 1, 0, 0.5], [1.5, 1, 0.5, 3, 0.5, 2]),
    "soft best-of": _on(best_of, -np.ones(60), 1),
}


def engine_deck():
    """A simulated Boeing 777 engine, with its partials, as `smt` ships it."""
    x, y, gradient, _ = get_b777_engine()
    return {
        f"engine {name}": sobolev.Dataset(x, y[:, j], gradient[:, j])
        for j, name in enumerate(["thrust", "fuel use"])
    }
