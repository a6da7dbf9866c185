import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sobolev
from sobolev import directions, problems
from tests.sobolev.examples import Gated, dense, train


def test_loss_matches_dense_derivatives(key):
    reference, model = problems.rosenbrock(3), Gated(3, "scalar", key)
    rule = directions.Random(2)
    batch = sobolev.label(
        reference, key=key, samples=16, order=3, directions=rule, audit=False
    )
    gaps = [
        np.asarray(dense(model, n)(batch.x) - dense(reference.f, n)(batch.x))
        for n in range(4)
    ]
    v, u = batch.hessian.directions[0], batch.third.directions[0]
    gaps[2:] = gaps[2] @ v, np.einsum("nabc,bi,cj->naij", gaps[3], u, u)
    np.testing.assert_allclose(
        sobolev.loss(model, batch), [np.mean(g**2) for g in gaps], rtol=1e-4
    )
    gradient = eqx.filter_grad(lambda m: sobolev.loss(m, batch[:4]).sum())(model)
    assert np.isfinite(gradient.inner.weight).all() and gradient.inner.weight.any()


@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_explicit_mlp_trains_as_automatic_differentiation_does(order, key):
    class Opaque(eqx.Module):
        inner: eqx.nn.MLP

        def __call__(self, x):
            return self.inner(x)

    data = sobolev.label(
        problems.rosenbrock(3), key=key, samples=32, order=order, audit=False
    )
    model = eqx.nn.MLP(3, "scalar", 8, 2, jax.nn.silu, key=key)
    with pytest.warns(sobolev.SobolevWarning, match="not learnt"):
        a, b = (
            train(data, model=m, steps=3, optimizer=optax.sgd(0.1))
            for m in (model, Opaque(model))
        )
    for ours, theirs in zip(
        a.surrogate.model.layers, b.surrogate.model.inner.layers, strict=True
    ):
        np.testing.assert_allclose(ours.weight, theirs.weight, atol=2e-6)
    assert abs(a.surrogate.model.layers[0].weight - model.layers[0].weight).max() > 1e-4


def test_base_weights():
    np.testing.assert_allclose(
        sobolev.StaticWeights().init(3, 7, (2, 2)), np.array([1, 7, 4, 24]) / 36
    )
    given = sobolev.StaticWeights(alpha=2.0, beta=1.0, gamma=0.5).init(3, 2)
    np.testing.assert_allclose(given, np.array([1, 4, 4, 4]) / 13)


def test_learnt_weights_stay_bounded_when_a_loss_is_zero():
    balance, losses = sobolev.LearntWeights(), jnp.array([1.0, 0.1, 0.0])
    state, base = balance.init(2, 3), sobolev.StaticWeights().init(2, 3)
    _, weights = jax.lax.scan(
        lambda s, _: balance.update(losses, s)[::-1], state, length=200_000
    )
    np.testing.assert_allclose(
        weights[-1], base / (losses + balance.delta) / 2, rtol=0.05
    )


@pytest.mark.parametrize("balance", [sobolev.LearntWeights(), sobolev.NoiseWeights()])
def test_a_noisy_order_is_down_weighted(balance):
    state, losses = balance.init(3, 7, (1, 1)), jnp.array([0.1, 0.1, 0.1, 10.0])
    _, weights = jax.lax.scan(
        lambda s, _: balance.update(losses, s)[::-1], state, length=3000
    )
    assert weights[-1, 3] < weights[-1, 1] / 50


def test_soap_beats_adam_on_a_badly_conditioned_problem(dtype):
    rng = np.random.default_rng(0)
    a = jnp.asarray(np.linalg.qr(rng.normal(size=(12, 12)))[0] * np.logspace(0, -2, 12))
    start = {
        "matrix": jnp.ones((12, 3)),
        "cube": jnp.ones((2, 2, 2)),
        "number": jnp.ones(()),
    }

    def loss(p):
        return (
            jnp.sum((a.T @ p["matrix"]) ** 2)
            + jnp.sum(p["cube"] ** 2)
            + p["number"] ** 2
        )

    @jax.numpy_dtype_promotion("standard")
    def distance(optimizer):
        def step(_, carry):
            updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
            return optax.apply_updates(carry[0], updates), state

        return optax.tree.norm(
            jax.lax.fori_loop(0, 600, step, (start, optimizer.init(start)))[0]
        )

    rate = optax.cosine_decay_schedule(0.05, 600)
    assert distance(sobolev.soap(rate)) < distance(optax.adam(rate)) / 10
