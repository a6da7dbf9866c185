import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import sobolev
from sobolev import directions, problems
from tests import helpers
from tests.sobolev.examples import WAVE, dense, relative

RULES = [
    directions.GradientPCA(1),
    directions.RandSVD(1, oversample=1, power_iters=1),
    directions.Streaming(1, oversample=1),
    directions.Auto(max_rank=2),
]


def share_along(dataset, axis):
    """How much of `axis` the last group's directions hold, in standardised inputs."""
    std = dataset.x.std(0)
    basis, axis = (
        np.linalg.qr(dataset.hessian.directions[-1] / std[:, None])[0],
        axis * std,
    )
    return np.sum((axis @ basis) ** 2) / np.sum(axis**2)


@settings(max_examples=4)
@given(helpers.cases(), st.sampled_from([directions.Full(), directions.Random(1)]))
def test_labels_match_dense_derivatives(case, rule):
    with helpers.precision(case.dtype):
        d = case.xs.shape[1]
        reference = sobolev.Reference(
            case.f, sobolev.Uniform(-np.ones(d), np.arange(d))
        )
        data = sobolev.label(
            reference,
            key=jax.random.key(0),
            samples=10,
            order=3,
            directions=rule,
            batch_size=4,
            audit=False,
        )
        value, gradient, hessian, third = (
            np.asarray(dense(case.f, n)(data.x)) for n in range(4)
        )
    v, u = (labels.directions[labels.group] for labels in (data.hessian, data.third))
    i, j = np.triu_indices(u.shape[-1])
    for ours, truth in [
        (data.y, value),
        (data.gradient, gradient),
        (data.hessian.products, hessian @ v),
        (
            data.third.products,
            np.einsum("nabc,nbk,nck->nak", third, u[..., i], u[..., j]),
        ),
    ]:
        helpers.assert_close(ours, truth, case.dtype, factor=10)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_rules_find_a_baskets_direction_through_monte_carlo_noise(rule, key):
    reference = problems.bachelier(12, paths=1)
    data = sobolev.label(reference, key=key, samples=2048, directions=rule, audit=False)
    assert data.hessian.rank == 1
    assert share_along(data, reference.exact.weights) > 0.99


def test_the_default_survives_a_butterfly_under_noise(key):
    axis = np.random.default_rng(0).normal(size=40).astype("float32") / 6

    def butterfly(x, key):
        s, noise = x @ axis, jax.random.normal(key, (40,))
        calls = problems.smooth_relu(s + jnp.array([-0.5, 0, 0.5]), 0.4)
        return calls @ jnp.array([1.0, -2, 1]) + 0.01 * noise @ x**2

    reference = sobolev.Reference(
        butterfly, sobolev.Uniform(-np.ones(40), 1), stochastic=True
    )
    data = sobolev.label(reference, key=key, samples=512)
    assert data.hessian.rank <= 2 and share_along(data, axis) > 0.98


def test_the_default_is_full_for_few_inputs(fit):
    assert fit.dataset.hessian.rank == 2


def test_the_energy_cut(key):
    reference = sobolev.Reference(
        lambda x: x[0] ** 2 + 0.01 * x @ x, sobolev.Uniform(-np.ones(5), 1)
    )
    rule = directions.RandSVD(3, energy=0.95)
    data = sobolev.label(reference, key=key, samples=64, directions=rule, audit=False)
    assert np.any(data.hessian.directions[0], axis=0).tolist() == [True, False, False]


def test_labels_are_not_biased_towards_the_noise_that_chose_them(key):
    def noisy(x, key):
        return x @ x / 2 + x @ jax.random.normal(key, (8, 8)) @ x

    reference = sobolev.Reference(
        noisy, sobolev.Normal(np.zeros(8), 1), stochastic=True
    )
    rule = directions.RandSVD(1)
    labels = sobolev.label(reference, key=key, directions=rule, audit=False).hessian
    v = labels.directions[labels.group]
    assert abs(np.sum(v * labels.products) / np.sum(v * v) - 1) < 0.08


def test_a_new_rule_is_one_class(key):
    class Last(directions.AbstractRule):
        def select(self, curvature, state, key):
            return jnp.eye(curvature.dim)[:, -1:], state

    data = sobolev.label(WAVE, key=key, samples=16, directions=Last(), audit=False)
    expected = dense(WAVE.f, 2)(data.x)[:, :, 1:] * data.hessian.directions[0, 1, 0]
    assert relative(data.hessian.products, expected) < 1e-5


def test_a_gradient_that_is_not_finite_names_its_point(key):
    reference = sobolev.Reference(
        lambda x: jnp.sqrt(jnp.abs(x[0])), sobolev.Empirical([3, 0, 1])
    )
    with pytest.raises(
        ValueError, match=r"gradient is not finite at the point \[0\.\]"
    ):
        sobolev.label(reference, key=key, samples=3, order=1, audit=False)


def test_bad_requests_are_refused(key):
    with pytest.raises(ValueError, match=r"`rank`.*from 1 to 2"):
        sobolev.label(WAVE, key=key, directions=directions.RandSVD(3), audit=False)
    with pytest.raises(ValueError, match="GiB"):
        sobolev.label(WAVE, key=key, samples=10**10, audit=False)
    with pytest.raises(ValueError, match="`order`"):
        sobolev.label(WAVE, key=key, order=4)


def test_default_directions_are_thinned_to_fit(key, monkeypatch):
    monkeypatch.setattr("sobolev._labels.labeller._DEFAULT_PRODUCT_BYTES", 100)
    data = sobolev.label(WAVE, key=key, samples=64, batch_size=4, order=3, audit=False)
    v = data.hessian.directions[data.hessian.group]
    assert v.shape == (64, 2, 1) and v.any(axis=0).all()
    assert relative(data.hessian.products, dense(WAVE.f, 2)(data.x) @ v) < 1e-5
