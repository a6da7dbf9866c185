import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import QuantLib as ql
import scipy.optimize
import scipy.stats

from sobolev import problems
from tests.sobolev.examples import dense, relative


def quantlib_call(spot, v0, strike, days, rate, kappa, theta, xi, rho):
    today = ql.Settings.instance().evaluationDate = ql.Date(2, 1, 2024)
    rates, dividends = (
        ql.YieldTermStructureHandle(ql.FlatForward(today, r, ql.Actual365Fixed()))
        for r in (rate, 0.0)
    )
    quote = ql.QuoteHandle(ql.SimpleQuote(spot))
    process = ql.HestonProcess(rates, dividends, quote, v0, kappa, theta, xi, rho)
    option = ql.VanillaOption(
        ql.PlainVanillaPayoff(ql.Option.Call, strike), ql.EuropeanExercise(today + days)
    )
    option.setPricingEngine(
        ql.AnalyticHestonEngine(ql.HestonModel(process), 1e-9, 1_000_000)
    )
    return option.NPV()


@pytest.mark.parametrize(
    "kappa, theta, xi, rho",
    [(1.0, 0.09, 1.0, -0.3), (3.0, 0.04, 0.3, -0.9), (0.4, 0.05, 0.6, 0.5)],
)
def test_heston_against_quantlib(kappa, theta, xi, rho):
    grid = list(
        itertools.product(
            [30.0, 60, 100, 150, 300],
            [0.01, 0.1],
            [100],
            [7, 91, 365, 3650, 10950],
            [-0.01, 0.05],
        )
    )
    spot, v0, strike, days, rate = np.array(grid, "float32").T
    prices = jax.jit(problems.heston_call)(
        spot,
        v0,
        strike=strike,
        maturity=days / 365,
        rate=rate,
        kappa=kappa,
        theta=theta,
        xi=xi,
        rho=rho,
    )
    expected = [quantlib_call(*case, kappa, theta, xi, rho) for case in grid]
    assert prices.dtype == jnp.float32
    assert np.max(np.abs(np.asarray(prices) - expected) / spot) < 1e-5


def test_heston_greeks_against_differences_of_quantlib():
    def price(spot, v0=0.04):
        return quantlib_call(spot, v0, 100, 365, 0.0, 1.0, 0.09, 1.0, -0.3)

    f, x = problems.heston(1).f, np.float32([[95, 0.04]])
    slopes = [
        (price(95.1) - price(94.9)) / 0.2,
        (price(95, 0.0401) - price(95, 0.0399)) / 2e-4,
    ]
    np.testing.assert_allclose(dense(f, 1)(x)[0], slopes, rtol=1e-4)
    gamma = (price(95.1) - 2 * price(95) + price(94.9)) / 0.01
    np.testing.assert_allclose(dense(f, 2)(x)[0, 0, 0], gamma, rtol=1e-3)


def test_bachelier_simulation_agrees_with_the_closed_form(key):
    reference, x = problems.bachelier(5, paths=100_000), jnp.full(5, 1.0)
    z = -0.1 / 0.2
    exact = 0.2 * (z * scipy.stats.norm.cdf(z) + scipy.stats.norm.pdf(z))
    np.testing.assert_allclose(reference.exact(x), exact, rtol=1e-5)
    np.testing.assert_allclose(reference.f(x, key), exact, rtol=0.02)
    assert (
        relative(
            jax.jit(jax.hessian(reference.f))(x, key), jax.hessian(reference.exact)(x)
        )
        < 0.02
    )


@pytest.mark.parametrize(
    "payoff, sharp",
    [
        (problems.smooth_relu, lambda x: np.maximum(x, 0)),
        (problems.bridge_relu, lambda x: np.maximum(x, 0)),
        (problems.smooth_step, lambda x: x > 0),
    ],
)
def test_payoffs_are_sharp_outside_and_have_three_derivatives(payoff, sharp):
    with jax.enable_x64():
        x = np.array([-3, -1.01, 1.01, 1e30])
        np.testing.assert_array_equal(payoff(x, 1.0), sharp(x))
        edges = np.array([-1.0, 1.0])
        for order in range(4):
            f = dense(lambda x: payoff(x, 1.0), order)
            np.testing.assert_allclose(f(edges - 1e-8), f(edges + 1e-8), atol=1e-4)


def test_smoothing_bias():
    x = np.linspace(-8, 8, 16001)
    mass = scipy.stats.norm.pdf(x) / 1000

    def bias(payoff, exact):
        return abs(mass @ np.asarray(payoff(x - 0.5, 1.0)) / exact - 1)

    call = scipy.stats.norm.pdf(0.5) - 0.5 * scipy.stats.norm.cdf(-0.5)
    assert (
        bias(problems.smooth_relu, call)
        < 0.002
        < 0.05
        < bias(problems.bridge_relu, call)
    )
    assert bias(problems.smooth_step, scipy.stats.norm.cdf(-0.5)) < 0.002


def test_analytic_functions():
    x = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, 20))
    np.testing.assert_allclose(
        problems.rosenbrock().f(x), scipy.optimize.rosen(np.asarray(x)), rtol=1e-5
    )
    np.testing.assert_allclose(
        problems.ellipsoid().f(x), np.cumsum(x**2).sum(), rtol=1e-5
    )
    np.testing.assert_allclose(
        problems.cubic().f(x), np.dot(x[:3] ** 3, [1, 0.5, 0.25]), rtol=1e-5
    )
    np.testing.assert_allclose(
        problems.ackley().f(jnp.ones(20)), 20 - 20 * np.exp(-0.2), rtol=1e-5
    )
    rotated = np.asarray(dense(problems.ellipsoid(rotated=True).f, 2)(x[None])[0])
    np.testing.assert_allclose(
        np.linalg.eigvalsh(rotated), 2 * np.arange(1, 21), rtol=1e-4
    )
    assert abs(rotated - np.diag(np.diag(rotated))).max() > 1


def test_the_cnn_knows_a_nine():
    from sobolev.problems._cnn import _digits

    reference, (images, digits) = problems.cnn(steps=300), _digits()
    odds = jax.jit(jax.vmap(reference.f))(images[4000:])
    assert reference.dim == 196
    assert np.mean((np.asarray(odds) > 0) == (digits[4000:] == 9)) > 0.96
