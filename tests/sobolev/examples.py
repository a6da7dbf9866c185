"""Small problems with closed-form derivatives, which several test files share."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import sobolev


def wave(x):
    return 30 * jnp.sin(x[0] / 20) * jnp.exp(4 * x[1])


WAVE = sobolev.Reference(
    wave,
    sobolev.Uniform([80, 0.1], [120, 0.4]),
    names=["spot", "vol"],
    output_names=["price"],
)


def table(n=600, seed=0):
    """Points in three dimensions, with the values and gradients of a smooth function."""
    x = np.random.default_rng(seed).uniform(-1, 1, (n, 3))
    a, b, c = x.T
    y = np.sin(2 * a) * np.exp(b / 2) + 0.5 * c**3 + b * c
    gradient = [
        2 * np.cos(2 * a) * np.exp(b / 2),
        np.sin(2 * a) * np.exp(b / 2) / 2 + c,
        1.5 * c**2 + b,
    ]
    return x, y, np.stack(gradient, axis=1)


def train(source, **options):
    options = {"key": jax.random.key(0), "steps": 1000} | options
    return sobolev.train(source, **options)


def relative(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def dense(f, order):
    for _ in range(order):
        f = jax.jacfwd(f)
    return jax.jit(jax.vmap(f))


class Gated(eqx.Module):
    """A model that is not an MLP."""

    inner: eqx.nn.Linear
    outer: eqx.nn.Linear

    def __init__(self, inputs, outputs, key):
        first, second = jax.random.split(key)
        self.inner = eqx.nn.Linear(inputs, 32, key=first)
        self.outer = eqx.nn.Linear(16, outputs, key=second)

    def __call__(self, x):
        h = self.inner(x)
        return self.outer(jax.nn.softplus(h[:16]) * jnp.tanh(h[16:]))
