"""A surrogate's value, gradient and Hessian, beside plain JAX and beside the pricers."""

import functools

import jax
import numpy as np
import pytest

import sobolev
from sobolev import problems

from .conftest import versus
from .studies import figures

KEY = jax.random.key(0)
REFERENCES = {
    "heston": problems.heston,
    "bachelier-1000-paths": functools.partial(problems.bachelier, paths=1000),
    "black-box-3": functools.partial(problems.rosenbrock, 3),
}


@functools.cache
def trained(name):
    reference = REFERENCES[name]()
    return reference, sobolev.train(reference, key=KEY).surrogate


def all_three(f):
    return lambda *args: (*jax.value_and_grad(f)(*args), jax.hessian(f)(*args))


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("n", [1, 10_000])
def test_against_plain_jax(name, n, race, report):
    reference, s = trained(name)
    frame, x = s.core.frame, reference.inputs.sample(KEY, n)

    def network(x):
        z = frame.projection @ ((x - frame.offset_high) / frame.scale)
        return frame.value_offset[0] + frame.value_scale[0] * s.model(z)

    plain, x = (
        (jax.jit(all_three(network)), x[0])
        if n == 1
        else (jax.jit(jax.vmap(all_three(network))), x)
    )
    wait = jax.block_until_ready
    inside = jax.jit(lambda x: s.derivatives(x))
    cold, warm = race(
        lambda: wait(s.derivatives(x)),
        rounds=15,
        plain=lambda: wait(plain(x)),
        inside=lambda: wait(inside(x)),
    )
    ratio = f"{warm['plain'] / warm.pop('inside'):.2f}x"
    report(**versus(cold, warm), **{"plain, warm, with ours under jit": ratio})


@pytest.mark.parametrize("name", list(REFERENCES)[:2])
def test_against_the_pricer(name, race, report):
    reference, s = trained(name)
    x, keys = reference.inputs.sample(KEY, 1024), jax.random.split(KEY, 1024)
    greeks = all_three(reference.f)
    pricer = jax.jit(
        lambda *args: jax.lax.map(lambda a: greeks(*a), args, batch_size=32)
    )
    args = (x, keys) if reference.stochastic else (x,)
    times = race(lambda: s.derivatives(x), rounds=3, pricer=lambda: pricer(*args))
    found = sobolev.evaluate(s, reference, key=KEY)
    report(
        **versus(*times),
        **{"relative errors": figures(np.array([found[n].relative for n in range(3)]))},
    )
