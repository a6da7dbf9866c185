"""Each public function beside the plainest JAX that does its work, small and large.

A case is a pair of functions of the same arrays: ours, and the plain one.
"""

import functools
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

from .studies import figures

KEY = jax.random.key(0)
SIZES = {"small": (6, 50), "large": (300, 3000)}
RULE, ADAM = sobolev.directions.Random(4), optax.adam(1e-2)


@functools.cache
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


def operator_cases(f):
    hessian, squared, newton, third = (
        functools.partial(cls, f, in_axes=0)
        for cls in (
            so.HessianOperator,
            so.SquaredHessianOperator,
            so.GaussNewtonOperator,
            so.ThirdDerivativeOperator,
        )
    )

    def tvv(x, u, v):
        return jax.jvp(lambda x: hvp(f, x, u), (x,), (v,))[1]

    def products(xs, block):
        return each(functools.partial(hvp, f), xs, block)

    def gauss_newton(x, v):
        return jax.vjp(f, x)[1](jax.jvp(f, (x,), (v,))[1])[0]

    def dense(xs, _):
        return jax.hessian(lambda s: jax.vmap(f)(xs + s[None]).mean())(0 * xs[0])

    def randsvd(xs, _):
        q = jax.random.normal(KEY, (xs.shape[1], min(14, xs.shape[1])))
        for _ in range(5):
            q = jnp.linalg.qr(products(xs, q).mean(0))[0]
        return jnp.linalg.svd(products(xs, q).mean(0), full_matrices=False)

    def tucker(xs, _):
        u, (i, j) = jax.random.normal(KEY, (xs.shape[1], 6)), np.triu_indices(6)
        for _ in range(4):
            slices = each(tvv, xs, u[:, i], u[:, j]).mean(0)
            u = jnp.linalg.svd(slices, full_matrices=False)[0][:, :6]
        return u

    return {
        "matmat": (
            lambda xs, v: so.matmat(hessian(xs), v),
            lambda xs, v: products(xs, v).mean(0),
        ),
        "pointwise": (lambda xs, v: hessian(xs).pointwise(v), products),
        "as_matrix": (lambda xs, _: hessian(xs).as_matrix(), dense),
        "squared": (
            lambda xs, v: so.matmat(squared(xs), v),
            lambda xs, v: each(lambda x, v: hvp(f, x, hvp(f, x, v)), xs, v).mean(0),
        ),
        "Gauss-Newton": (
            lambda xs, v: so.matmat(newton(xs), v),
            lambda xs, v: each(gauss_newton, xs, v).mean(0),
        ),
        "contract": (
            lambda xs, v: so.contract(third(xs), v, v),
            lambda xs, v: each(tvv, xs, v, v).mean(0),
        ),
        "randsvd": (lambda xs, _: so.randsvd(hessian(xs), 4, key=KEY), randsvd),
        "eigh": (
            lambda xs, _: so.eigh(hessian(xs), 4, key=KEY),
            lambda xs, v: jnp.linalg.eigh(dense(xs, v)),
        ),
        "tensor_sketch": (
            lambda xs, _: so.tensor_sketch(third(xs), 4, key=KEY),
            tucker,
        ),
    }


def matrix_cases(n):
    def probes(width=14, key=KEY):
        return jax.random.normal(key, (n, min(width, n)))

    def nystrom(a):
        sketch = a @ (omega := jnp.linalg.qr(probes())[0])
        factor = jax.scipy.linalg.solve_triangular(
            jnp.linalg.cholesky(omega.T @ sketch), sketch.T, lower=True
        )
        return jnp.linalg.svd(factor, full_matrices=False)

    def single_pass(a):
        basis, left = jnp.linalg.qr(a @ probes(18))[0], probes(37, jax.random.key(1))
        rows = jnp.linalg.lstsq(left.T @ basis, left.T @ a)[0]
        u, s, vt = jnp.linalg.svd(rows, full_matrices=False)
        return basis @ u, s, vt

    state = so.OjaSubspace(n, 4, key=KEY)
    return {
        "range_finder": (
            lambda a: so.range_finder(a, 4, key=KEY),
            lambda a: jnp.linalg.qr(a @ probes())[0],
        ),
        "svd": (lambda a: so.svd(a, 4, key=KEY), jnp.linalg.svd),
        "nystrom": (lambda a: so.nystrom(a, 4, key=KEY), nystrom),
        "single_pass": (lambda a: so.single_pass([a], 4, key=KEY).svd(), single_pass),
        "OjaSubspace": (
            lambda a: state.update(a, key=KEY),
            lambda a: jnp.linalg.qr(state.basis + 0.1 * a @ state.basis)[0],
        ),
    }


def query_cases(s):
    def network(x):
        frame = s.core.frame
        u = (x - frame.offset_high) / frame.scale
        return frame.value_offset[0] + frame.value_scale[0] * s.model(u)

    return {
        "value": (lambda xs: s(xs), jax.vmap(network)),
        "gradient": (lambda xs: s.gradient(xs), jax.vmap(jax.grad(network))),
        "hvp": (lambda xs: s.hvp(xs, xs), jax.vmap(lambda x: hvp(network, x, x))),
        "hessian": (lambda xs: s.hessian(xs), jax.vmap(jax.hessian(network))),
    }


def labels(f, xs, block):
    return *jax.vmap(jax.value_and_grad(f))(xs), each(
        functools.partial(hvp, f), xs, block
    )


def gaps(ours, truth):
    return jnp.stack([jnp.mean((a - b) ** 2) for a, b in zip(ours, truth, strict=True)])


@functools.cache
def pipeline(size):
    """A reference, a model, its options for `train`, and a short fit."""
    f, xs, _ = setting(size)
    n, d = xs.shape
    reference = sobolev.Reference(f, sobolev.Normal(np.zeros(d), 1))
    model = eqx.nn.MLP(d, "scalar", 64, 3, jax.nn.silu, key=KEY)
    data = sobolev.label(reference, key=KEY, samples=n, directions=RULE)
    options = {"key": KEY, "model": model, "optimizer": ADAM, "steps": 500}
    return reference, data, options, sobolev.train(data, **options).surrogate


def pipeline_cases(size):
    """These check their results on the host, so they cannot be put under `jit`."""
    (f, xs, block), (reference, data, options, s) = setting(size), pipeline(size)
    sampling = {"key": KEY, "samples": len(xs), "audit": False}
    stored = jax.device_put((data.x, data.y, data.gradient, data.hessian.products))
    params, static = eqx.partition(options["model"], eqx.is_array)

    def train(stored):
        def loss(params, rows):
            x, *truth = (a[rows] for a in stored)
            return gaps(labels(eqx.combine(params, static), x, block), truth).sum()

        def step(carry, rows):
            updates, state = ADAM.update(jax.grad(loss)(carry[0], rows), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        rows = jax.random.randint(KEY, (500, min(128, len(xs))), 0, len(xs))
        return jax.lax.scan(step, (params, ADAM.init(params)), rows)[0]

    def evaluate(stored):
        axes = jnp.eye(len(block))
        return gaps(labels(s.model, stored[0], axes), labels(f, stored[0], axes))

    return stored, {
        "label": (
            lambda _: sobolev.label(reference, directions=RULE, **sampling),
            lambda _: labels(f, reference.inputs.sample(KEY, len(xs)), block),
        ),
        "train": (lambda _: sobolev.train(data, audit=False, **options).errors, train),
        "evaluate": (
            lambda _: sobolev.evaluate(s, reference, **sampling).rmse,
            evaluate,
        ),
    }


@pytest.fixture
def compare(race, report):
    def run(ours, plain, *args, jits=True):
        def waited(f):
            return lambda: jax.block_until_ready(f(*args))

        rivals = {"plain": waited(jax.jit(plain))}
        if jits:
            rivals["inside"] = waited(jax.jit(ours))
        cold, warm = race(waited(ours), rounds=3, **rivals)
        report(**{
            "warm ms": figures(warm["ours"], 1e3),
            "direct": f"{warm['plain'] / warm['ours']:.2f}x",
            "under jit": f"{warm['plain'] / warm['inside']:.2f}x" if jits else "",
            "cold s": figures([cold["ours"], cold["plain"]]),
        })  # fmt: skip

    return run


sizes = pytest.mark.parametrize("size", SIZES)


@sizes
@pytest.mark.parametrize("name", list(operator_cases(None)))
def test_operators(name, size, compare):
    f, xs, block = setting(size)
    compare(*operator_cases(f)[name], xs, block)


@sizes
@pytest.mark.parametrize(
    "name", ["range_finder", "svd", "nystrom", "single_pass", "OjaSubspace"]
)
def test_matrices(name, size, compare):
    n = 5 * SIZES[size][0]
    factor = jax.random.normal(KEY, (n, n)) / jnp.arange(1, n + 1)[None]
    compare(*matrix_cases(n)[name], factor @ factor.T)


@sizes
@pytest.mark.parametrize("name", list(query_cases(None)))
def test_queries(name, size, compare):
    xs = setting(size)[1][: 100 if name == "hessian" else None]
    compare(*query_cases(pipeline(size)[3])[name], xs)


@sizes
def test_loss(size, compare):
    _, data, options, _ = pipeline(size)
    model = options["model"]

    def plain(data):
        blocks = data.hessian.directions[data.hessian.group]
        found = jax.vmap(lambda x, v: labels(model, x[None], v))(data.x, blocks)
        return gaps(
            [x[:, 0] for x in found], (data.y, data.gradient, data.hessian.products)
        )

    compare(lambda data: sobolev.loss(model, data), plain, jax.device_put(data))


@sizes
@pytest.mark.parametrize("name", ["label", "train", "evaluate"])
def test_pipeline(name, size, compare):
    stored, cases = pipeline_cases(size)
    compare(*cases[name], stored, jits=False)


@pytest.mark.parametrize(
    "package, needs", [("sketchops", "lineax"), ("sobolev", "lineax, optax")]
)
def test_import(package, needs, race, report):
    def importing(names):
        command = [sys.executable, "-c", f"import {names}"]
        return lambda: subprocess.run(command, check=True).returncode

    warm = race(importing(package), rounds=2, plain=importing(needs))[1]
    report(seconds=figures([warm["ours"], warm["plain"]]))
