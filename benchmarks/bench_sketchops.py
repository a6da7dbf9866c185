"""`sketchops` beside matfree, SciPy, scikit-learn and plain JAX, in float32."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
import pytest
import scipy.sparse.linalg
from jax.flatten_util import ravel_pytree
from matfree import decomp, eig
from sklearn.datasets import load_digits
from sklearn.utils.extmath import randomized_svd

import sketchops as so

from .conftest import versus
from .studies import figures

KEY, RANK, TOLERANCE = jax.random.key(0), 10, 1e-3


def cross_entropy(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y)


def digits(n):
    data = load_digits()
    return jnp.asarray(np.resize(data.data / 16, (n, 64))), jnp.asarray(
        np.resize(data.target, n)
    )


@functools.cache
def classifier(width):
    """An MLP after 100 steps of Adam on scikit-learn's digits."""
    model, adam = eqx.nn.MLP(64, 10, width, 2, jnp.tanh, key=KEY), optax.adam(1e-3)
    state, (x, y) = adam.init(eqx.filter(model, eqx.is_array)), digits(1800)

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(
            lambda m: jax.vmap(cross_entropy, (None, 0, 0))(m, x, y).mean()
        )(model)
        updates, state = adam.update(grads, state)
        return eqx.apply_updates(model, updates), state

    for _ in range(100):
        model, state = step(model, state)
    return model


def hessian_case(name):
    """Our operator's arguments, and the plainest product on flat vectors with its own."""
    if name == "784 inputs":
        model = eqx.nn.MLP(784, "scalar", 128, 2, jnp.tanh, key=KEY)
        (params, static), xs = (
            eqx.partition(model, eqx.is_array),
            jax.random.normal(KEY, (512, 784)),
        )

        def product(v, params, xs):
            gradient = jax.grad(eqx.combine(params, static))
            return jax.vmap(lambda x: jax.jvp(gradient, (x,), (v,))[1])(xs).mean(0)

        return (
            functools.partial(so.HessianOperator, model, xs, in_axes=0),
            product,
            (params, xs),
        )

    width, examples = (964, 512) if "million" in name else (128, 1800)
    model, data = classifier(width), digits(examples)
    params, static = eqx.partition(model, eqx.is_array)
    flat, unravel = ravel_pytree(params)

    def product(v, flat, x, y):
        def loss(flat):
            return jax.vmap(cross_entropy, (None, 0, 0))(
                eqx.combine(unravel(flat), static), x, y
            ).mean()

        return jax.jvp(jax.grad(loss), (flat,), (v,))[1]

    build = functools.partial(
        so.HessianOperator, cross_entropy, model, *data, in_axes=(None, 0, 0)
    )
    return build, product, (flat, *data)


def top(values, vectors):
    order = jnp.argsort(-jnp.abs(values))[:RANK]
    return values[order], vectors[order]


def least(candidates, is_enough):
    """The first of the candidates that is enough, if any is."""
    return next(filter(is_enough, candidates), None)


CASES = ["784 inputs", "26,000 parameters", "a million parameters"]


@pytest.mark.parametrize("name", CASES)
def test_top_eigenpairs(name, race, report):
    """Peers get the least work that brings their residuals, or only values, to 1e-3."""
    build, product, args = hessian_case(name)
    n, found = build().in_size(), so.eigh(build(), RANK, key=KEY)
    start, jitted = jax.random.normal(KEY, (n,)), jax.jit(product)
    block = jax.vmap(product, (0, *[None] * len(args)))

    @functools.partial(jax.jit, static_argnums=0)
    def lanczos(depth, start, *args):
        return top(*eig.eigh_partial(decomp.tridiag_sym(depth))(product, start, *args))

    @jax.jit
    def algorithm_3(steps, *args):
        def power(_, rows):
            return jnp.linalg.qr(block(rows, *args).T)[0].T

        rows = jax.lax.fori_loop(
            0, 2 * steps + 1, power, jax.random.normal(KEY, (RANK + 10, n))
        )
        u, s, _ = jnp.linalg.svd(block(rows, *args), full_matrices=False)
        return s[:RANK], u.T[:RANK] @ rows

    def eigsh():
        op = scipy.sparse.linalg.LinearOperator(
            (n, n), lambda v: np.array(jitted(v, *args)), dtype="float32"
        )
        return scipy.sparse.linalg.eigsh(op, RANK, tol=TOLERANCE, v0=np.asarray(start))

    def has_values(pairs):
        return np.allclose(abs(pairs[0]), abs(found.values), rtol=TOLERANCE, atol=0)

    def has_residuals(pairs):
        return has_values(pairs) and all(
            jnp.linalg.norm(jitted(v, *args) - value * v) <= TOLERANCE * abs(value)
            for value, v in reversed(list(zip(*pairs, strict=True)))
        )

    depths = functools.lru_cache(1)(lambda depth: lanczos(depth, start, *args))
    loose = least(range(18, 300, 2), lambda depth: has_values(depths(depth)))
    depth = least(range(loose, 300, 2), lambda depth: has_residuals(depths(depth)))
    steps = least(itertools.count(1), lambda q: has_values(algorithm_3(q, *args)))
    depths.cache_clear()
    times = race(
        lambda: so.eigh(build(), RANK, key=KEY),
        rounds=20 if n < 1e5 else 2,
        **{
            "matfree": lambda: lanczos(depth, start, *args),
            "matfree for values": lambda: lanczos(loose, start, *args),
            "SciPy": eigsh,
            "distinct=True": lambda: so.eigh(build(), RANK, key=KEY, distinct=True),
            "algorithm 3": lambda: algorithm_3(steps, *args),
        },
    )
    work = f"{found.num_products} / {depth} / {loose} / {(2 * steps + 2) * (RANK + 10)}"
    report(**versus(*times), products=work)


@pytest.mark.parametrize("name", CASES[:2])
def test_block_of_8_products(name, race, report):
    build, product, args = hessian_case(name)
    op, plain = build(), jax.jit(jax.vmap(product, (0, *[None] * len(args))))
    rows = jax.random.normal(KEY, (8, op.in_size()))
    block = jax.tree.map(
        lambda x: jax.random.normal(KEY, (*x.shape, 8)), op.in_structure()
    )
    report(
        **versus(*race(lambda: so.matmat(op, block), plain=lambda: plain(rows, *args)))
    )


def test_dense_svd(race, report):
    rng, values = np.random.default_rng(0), np.arange(1, 2001) ** -0.5
    u, v = (
        np.linalg.qr(rng.normal(size=(n, 2000)).astype("float32"))[0]
        for n in (8000, 2000)
    )
    matrix = (u * values.astype("float32")) @ v.T
    on_device = jnp.asarray(matrix)

    def ours():
        return so.svd(on_device, 50, key=KEY).s

    def sklearn():
        return randomized_svd(matrix, 50, random_state=0)[1]

    errors = [np.abs(f() / values[:50] - 1).max() for f in (ours, sklearn)]
    report(**versus(*race(ours, **{"scikit-learn": sklearn})), errors=figures(errors))


def test_third_derivative_subspace(race, report):
    rng, d = np.random.default_rng(0), 200
    ridges = jnp.asarray(rng.normal(size=(400, d)) / d**0.5)
    heights, x = jnp.arange(1.0, 401) ** -1, jnp.asarray(rng.normal(size=d))

    def f(x):
        return heights @ jnp.sin(ridges @ x)

    unfolded = jax.jit(lambda x: jax.jacfwd(jax.hessian(f))(x).reshape(d, -1))

    @jax.jit
    def hosvd(x):  # Through the Gram matrix, which is far faster than a direct SVD.
        return jnp.linalg.eigh(unfolded(x) @ unfolded(x).T)[1][:, -5:]

    def ours():
        return so.tensor_sketch(so.ThirdDerivativeOperator(f, x), 5, key=KEY).vectors

    found, best = (jnp.sum((u.T @ unfolded(x)) ** 2) for u in (ours(), hosvd(x)))
    report(**versus(*race(ours, HOSVD=lambda: hosvd(x))), energy=f"{found / best:.1%}")


def test_outside_jit(race, report):
    model, (x, y) = eqx.nn.MLP(64, 10, 4, 1, jnp.tanh, key=KEY), digits(16)
    params, static = eqx.partition(model, eqx.is_array)

    def sketch(model, x, y):
        return so.eigh(
            so.HessianOperator(cross_entropy, model, x, y, in_axes=(None, 0, 0)),
            1,
            key=KEY,
        )

    inside = jax.jit(lambda params, x, y: sketch(eqx.combine(params, static), x, y))
    warm = race(
        lambda: sketch(model, x, y),
        inside=lambda: jax.block_until_ready(inside(params, x, y)),
    )[1]
    report(**{"extra ms": figures(warm["ours"] - warm["inside"], 1e3)})


def test_preconditioned_newton_step(race, report):
    model, (x, y), damping = classifier(128), digits(512), 1e-3

    @eqx.filter_jit
    def step(model, rank):
        curvature = so.GaussNewtonOperator(
            lambda model, x, y: model(x),
            model,
            x,
            y,
            in_axes=(None, 0, 0),
            loss=lambda logits, x, y: optax.softmax_cross_entropy_with_integer_labels(
                logits, y
            ),
        )
        damped = curvature + damping * lx.IdentityLinearOperator(
            curvature.in_structure()
        )
        gradient = eqx.filter_grad(
            lambda m: jax.vmap(cross_entropy, (None, 0, 0))(m, x, y).mean()
        )(model)
        options = (
            {
                "preconditioner": so.nystrom(curvature, rank, key=KEY).preconditioner(
                    damping
                )
            }
            if rank
            else {}
        )
        op = lx.TaggedLinearOperator(damped, lx.positive_semidefinite_tag)
        if not rank:  # In float32, lineax's CG needs eigenvalues well above 1.
            op = lx.TaggedLinearOperator(
                damped * (10 / damping), lx.positive_semidefinite_tag
            )
            gradient = jax.tree.map(lambda g: g * (10 / damping), gradient)
        return lx.linear_solve(op, gradient, lx.CG(1e-3, 1e-3), options=options).stats[
            "num_steps"
        ]

    times = race(lambda: step(model, 100), rounds=3, plain=lambda: step(model, 0))
    report(**versus(*times), iterations=f"{step(model, 0)} to {step(model, 100)}")
