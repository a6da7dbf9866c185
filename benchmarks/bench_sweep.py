"""Each public function beside the plainest JAX that does its work, small and large."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sketchops as so
import sobolev

from .conftest import versus

KEY = jax.random.key(0)
SIZES = {"small": (6, 32), "large": (300, 2048)}


def setting(size):
    d, n = SIZES[size]
    rng = np.random.default_rng(1)
    inner, outer = (jnp.asarray(rng.normal(size=(96, k)) / k**0.5) for k in (d, 96))
    heights = 1 / jnp.arange(1.0, 97)

    def f(x):
        return heights @ jax.nn.softplus(outer @ jnp.tanh(inner @ x))

    return f, jnp.asarray(rng.normal(size=(n, d))), jnp.asarray(rng.normal(size=(d, 4)))


def hvp(f, x, v):
    return jax.jvp(jax.grad(f), (x,), (v,))[1]


def each(product, xs, *blocks):
    return jax.vmap(lambda x: jax.vmap(lambda *v: product(x, *v), 1, 1)(*blocks))(xs)


def operator_cases(f, xs, block):
    def hessian():
        return so.HessianOperator(f, xs, in_axes=0)

    def third():
        return so.ThirdDerivativeOperator(f, xs, in_axes=0)

    def tvv(x, u, v):
        return jax.jvp(lambda x: hvp(f, x, u), (x,), (v,))[1]

    def products(xs, block):
        return each(lambda x, v: hvp(f, x, v), xs, block)

    def gauss_newton(x, v):
        return jax.vjp(f, x)[1](jax.jvp(f, (x,), (v,))[1])[0]

    def randsvd(xs, _):
        q = jax.random.normal(KEY, (xs.shape[1], min(14, xs.shape[1])))
        for _ in range(5):
            q = jnp.linalg.qr(products(xs, q).mean(0))[0]
        return jnp.linalg.svd(products(xs, q).mean(0), full_matrices=False)

    return {
        "matmat": (
            lambda: so.matmat(hessian(), block),
            lambda xs, v: products(xs, v).mean(0),
        ),
        "pointwise": (lambda: hessian().pointwise(block), products),
        "squared": (
            lambda: so.matmat(so.SquaredHessianOperator(f, xs, in_axes=0), block),
            lambda xs, v: each(lambda x, v: hvp(f, x, hvp(f, x, v)), xs, v).mean(0),
        ),
        "Gauss-Newton": (
            lambda: so.matmat(so.GaussNewtonOperator(f, xs, in_axes=0), block),
            lambda xs, v: each(gauss_newton, xs, v).mean(0),
        ),
        "contract": (
            lambda: so.contract(third(), block, block),
            lambda xs, v: each(tvv, xs, v, v).mean(0),
        ),
        "randsvd": (lambda: so.randsvd(hessian(), 4, key=KEY), randsvd),
        "eigh": (
            lambda: so.eigh(hessian(), 4, key=KEY),
            lambda xs, _: jnp.linalg.eigh(
                jax.hessian(lambda s: jax.vmap(f)(xs + s[None]).mean())(0 * xs[0])
            ),
        ),
    }


def matrix_cases(matrix):
    width = min(14, len(matrix))

    def probes():
        return jax.random.normal(KEY, (len(matrix), width))

    def nystrom(a):
        sketch = a @ (omega := jnp.linalg.qr(probes())[0])
        factor = jax.scipy.linalg.solve_triangular(
            jnp.linalg.cholesky(omega.T @ sketch), sketch.T, lower=True
        )
        return jnp.linalg.svd(factor, full_matrices=False)

    state = so.OjaSubspace(len(matrix), 4, key=KEY)
    return {
        "range_finder": (
            lambda: so.range_finder(matrix, 4, key=KEY),
            lambda a: jnp.linalg.qr(a @ probes())[0],
        ),
        "svd": (lambda: so.svd(matrix, 4, key=KEY), jnp.linalg.svd),
        "nystrom": (lambda: so.nystrom(matrix, 4, key=KEY), nystrom),
        "Oja": (
            lambda: state.update(matrix, key=KEY),
            lambda a: jnp.linalg.qr(state.basis + 0.1 * a @ state.basis)[0],
        ),
    }


def waited(f, *args):
    return lambda: jax.block_until_ready(f(*args))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", list(operator_cases(None, None, None)))
def test_operators(name, size, race, report):
    f, xs, block = setting(size)
    ours, plain = operator_cases(f, xs, block)[name]
    report(
        **versus(*race(waited(ours), rounds=3, plain=waited(jax.jit(plain), xs, block)))
    )


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["range_finder", "svd", "nystrom", "Oja"])
def test_matrices(name, size, race, report):
    n = 5 * SIZES[size][0]
    factor = jax.random.normal(KEY, (n, n)) / jnp.arange(1, n + 1)[None]
    matrix = factor @ factor.T
    ours, plain = matrix_cases(matrix)[name]
    report(
        **versus(*race(waited(ours), rounds=2, plain=waited(jax.jit(plain), matrix)))
    )


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "name", ["label", "loss", "evaluate", "value", "gradient", "hvp"]
)
def test_sobolev(name, size, race, report):
    f, xs, block = setting(size)
    (n, d), rule = xs.shape, sobolev.directions.Random(4)
    reference = sobolev.Reference(f, sobolev.Normal(np.zeros(d), 1))
    options = {"key": KEY, "samples": n, "audit": False}
    model = eqx.nn.MLP(d, "scalar", 64, 3, jax.nn.silu, key=KEY)
    fit = sobolev.train(
        reference,
        directions=rule,
        model=model,
        optimizer=optax.adam(1e-2),
        steps=100,
        **options,
    )
    s, data = fit.surrogate, jax.device_put(fit.dataset)

    def labels(f, xs, block=block):
        return *jax.vmap(jax.value_and_grad(f))(xs), each(
            lambda x, v: hvp(f, x, v), xs, block
        )

    def gaps(ours, truth):
        return [jnp.mean((a - b) ** 2) for a, b in zip(ours, truth, strict=True)]

    axes, stored = jnp.eye(d), (data.y, data.gradient, data.hessian.products)
    ours, plain = {
        "label": (
            lambda: sobolev.label(reference, directions=rule, **options),
            lambda _: labels(f, reference.inputs.sample(KEY, n)),
        ),
        "loss": (
            lambda: sobolev.loss(model, data),
            lambda xs: gaps(labels(model, xs), stored),
        ),
        "evaluate": (
            lambda: sobolev.evaluate(s, reference, **options).rmse,
            lambda xs: gaps(labels(model, xs, axes), labels(f, xs, axes)),
        ),
        "value": (lambda: s(xs), jax.vmap(model)),
        "gradient": (lambda: s.gradient(xs), jax.vmap(jax.grad(model))),
        "hvp": (
            lambda: s.hvp(xs, xs),
            lambda xs: jax.vmap(lambda x: hvp(model, x, x))(xs),
        ),
    }[name]
    report(**versus(*race(waited(ours), rounds=2, plain=waited(jax.jit(plain), xs))))


@pytest.mark.parametrize(
    "package, needs", [("sketchops", "lineax"), ("sobolev", "lineax, optax")]
)
def test_import(package, needs, race, report):
    def importing(names):
        return lambda: (
            subprocess.run(
                [sys.executable, "-c", f"import {names}"], check=True
            ).returncode
        )

    report(**versus(*race(importing(package), rounds=2, plain=importing(needs))))
