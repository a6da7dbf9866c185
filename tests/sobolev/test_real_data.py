"""Stored labels as they really come: awkward scales, gaps and degenerate columns."""

import jax
import numpy as np
import pytest

import sobolev
from tests.sobolev.examples import relative, table, train

X, Y, G = table()
TEST_X, TEST_Y, TEST_G = table(200, seed=1)


def gradient_error(data, **options):
    return relative(train(data, **options).surrogate.gradient(TEST_X), TEST_G)


def test_extreme_scales_and_offsets(dtype):
    scale, offset = np.array([1e-4, 1e4, 0.01]), np.array([0, 0, 1e6])
    plain = train(sobolev.Dataset(X, Y, G)).surrogate
    s = train(sobolev.Dataset(offset + scale * X, 1e6 * Y, 1e6 * G / scale)).surrogate
    x = offset + scale * TEST_X
    assert s(x).dtype == dtype and s.in_domain(x).mean() > 0.97
    assert relative(s(x), 1e6 * TEST_Y) < 3 * relative(plain(TEST_X), TEST_Y) < 0.01
    assert relative(np.asarray(s.gradient(x)) * scale, 1e6 * TEST_G) < 0.01
    hessian = np.asarray(s.hessian(x)) * np.outer(scale, scale) / 1e6
    assert relative(hessian, plain.hessian(TEST_X)) < 0.05


def test_constant_and_unused_columns_get_no_sensitivity(dtype):
    rng = np.random.default_rng(0)
    x = np.column_stack([X, np.full(600, 7.0), rng.normal(size=600)])
    s = train(sobolev.Dataset(x, Y, np.pad(G, ((0, 0), (0, 2))))).surrogate
    gradient = np.asarray(s.gradient(x))
    assert relative(gradient[:, :3], G) < 0.01 and not gradient[:, 3:].any()
    assert not s.in_domain(x[0] + [0, 0, 0, 1, 0])


@pytest.mark.parametrize("gradient", [None, 0 * G])
def test_a_constant_target(gradient):
    fit = train(sobolev.Dataset(X, np.full(600, 2.5), gradient), steps=300)
    value, slope, bend = fit.surrogate.derivatives(TEST_X)
    assert (value == 2.5).all() and not slope.any() and not bend.any() and fit.learnt


def test_collinear_columns_keep_their_own_partials():
    x = np.column_stack([X[:, :2], 2 * X[:, 0]])
    gradient = np.column_stack([np.cos(x[:, 0]), 2 * x[:, 1], np.full(600, 0.5)])
    y = np.sin(x[:, 0]) + x[:, 1] ** 2 + x[:, 2] / 2
    s = train(sobolev.Dataset(x, y, gradient)).surrogate
    assert relative(s.gradient(x), gradient) < 0.01
    assert not s.in_domain([0.5, 0, -1])


@pytest.mark.parametrize("size, tolerance", [(1e-3, 0.02), (1e-4, 0.25)])
def test_a_weak_input_keeps_its_sensitivity(size, tolerance):
    x = np.random.default_rng(0).uniform(-1, 1, (2000, 6))
    basket = x[:, :5].sum(1) / 2
    gradient = np.column_stack([*[np.cos(basket) / 2] * 5, size * np.cos(x[:, 5])])
    data = sobolev.Dataset(x, np.sin(basket) + size * np.sin(x[:, 5]), gradient)
    s = train(data, steps=3000).surrogate
    assert s.model.in_size == 2
    assert relative(s.gradient(x)[:, 5], gradient[:, 5]) < tolerance


def test_missing_partials_are_skipped_and_counted():
    gradient = np.where(np.random.default_rng(0).random(G.shape) < 0.3, np.nan, G)
    gradient[:, 1] = np.nan
    data = sobolev.Dataset(X, Y, gradient)
    fit = train(data)
    assert relative(fit.surrogate.gradient(TEST_X), TEST_G) < 0.03
    report = sobolev.evaluate(fit.surrogate, data)
    assert (
        report[1, "x1"].missing == 600 and report[1].missing == np.isnan(gradient).sum()
    )
    assert "missing" in str(report) and "missing" in str(fit)


def test_sample_weights():
    bad = np.arange(600) % 3 == 0
    data = sobolev.Dataset(X, Y + bad, G, weights=np.where(bad, 1e-6, 1))
    assert relative(train(data).surrogate(TEST_X), TEST_Y) < 0.01


def test_two_outputs_of_unlike_size():
    x = np.linspace(-2, 2, 400)
    y, g = np.stack([np.sin(x), 1e6 * x**2], 1), np.stack([np.cos(x), 2e6 * x], 1)
    s = train(sobolev.Dataset(x, y, g)).surrogate
    assert (
        s(x).shape == (400, 2)
        and s(x[:1]).shape == (2,)
        and s.hessian(x).shape == (400, 2, 1, 1)
    )
    for j in range(2):
        assert relative(s(x)[:, j], y[:, j]) < 1e-3
        assert relative(s.gradient(x)[:, j, 0], g[:, j]) < 2e-3


@pytest.mark.parametrize("n, batch_size", [(9, 128), (13, 4)])
def test_every_point_is_used(n, batch_size):
    x, y = np.arange(n), np.random.default_rng(0).normal(size=n)
    for row in (0, n - 1):
        a, b = (
            train(
                sobolev.Dataset(x, values), batch_size=batch_size, steps=3000
            ).surrogate
            for values in (y, y + 2 * (x == row))
        )
        assert b(x)[row] - a(x)[row] > 1.5


def test_sorted_rows_are_no_worse():
    order = np.argsort(X[:, 0])
    shuffled = gradient_error(sobolev.Dataset(X, Y, G))
    assert gradient_error(sobolev.Dataset(X[order], Y[order], G[order])) < 2 * shuffled


def test_early_exercise_labels():
    """Nearly collinear rates, steep one-path gradients, and half of the rows zero."""
    rng = np.random.default_rng(0)
    x = 0.03 + 0.01 * rng.normal(size=(8000, 1)) + 2e-4 * rng.normal(size=(8000, 5))
    slopes = np.array([300.0, 250, 200, 150, 100])
    moneyness = (x - 0.03) @ slopes
    path = moneyness + 8 * rng.normal(size=8000)
    data = sobolev.Dataset(x, np.maximum(path, 0), (path > 0)[:, None] * slopes)
    assert np.linalg.cond(np.corrcoef(x.T)) > 1e4
    delta = np.asarray(jax.scipy.stats.norm.cdf(moneyness / 8))[:, None] * slopes
    assert relative(train(data, steps=None).surrogate.gradient(x), delta) < 0.06
