import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sobolev
from sobolev._support.devices import aligned_empty
from tests.helpers import compilations
from tests.sobolev.examples import Gated, dense, relative, table, train, wave


def methods(s):
    return [s, s.gradient, s.hessian, s.third]


@pytest.mark.parametrize(
    "order, tolerance", [(0, 2e-3), (1, 2e-3), (2, 5e-3), (3, 0.2)]
)
def test_derivatives_are_in_the_users_units(fit, points, order, tolerance):
    found = methods(fit.surrogate)[order](points)
    assert relative(found, dense(wave, order)(points)) < tolerance
    assert relative(methods(fit.surrogate)[order](points[3]), found[3]) < 1e-4
    assert relative(found, dense(fit.surrogate, order)(points)) < 1e-4


def test_each_derivative_matches_differences_of_the_one_below(fit, points):
    step = np.array([0.4, 0.003])
    for below, above in zip(
        methods(fit.surrogate), methods(fit.surrogate)[1:], strict=False
    ):
        change = (below(points + step) - below(points - step)) / 2
        assert relative(change, np.asarray(above(points)) @ step) < 5e-3


def test_hvp_and_one_pass(fit, points):
    s, v = fit.surrogate, np.array([1.0, -0.01])
    value, gradient, hessian = s.derivatives(points)
    assert (
        relative(value, s(points)) < 1e-6
        and relative(gradient, s.gradient(points)) < 1e-5
    )
    assert relative(s.hvp(points, v), np.asarray(hessian) @ v) < 1e-4
    assert (
        relative(s.hvp(points, points), np.einsum("nij,nj->ni", hessian, points)) < 1e-4
    )


def test_frames_dicts_lists_and_integers(fit):
    s, expected = fit.surrogate, fit.surrogate(np.array([[100.0, 0.2], [90.0, 0.3]]))
    columns = {"vol": [0.2, 0.3], "spot": [100, 90]}
    for x in (
        columns,
        pd.DataFrame(columns | {"desk": ["a", "b"]}),
        [[100, 0.2], [90, 0.3]],
    ):
        np.testing.assert_array_equal(s(x), expected)
    assert relative(s(pd.Series({"vol": 0.2, "spot": 100})), expected[0]) < 1e-6
    assert s(np.empty((0, 2))).shape == (0,)
    with pytest.raises(ValueError, match="no column 'vol'"):
        s(pd.DataFrame({"spot": [100], "sigma": [0.2]}))
    with pytest.raises(ValueError, match=r"\(2,\) or \(n, 2\)"):
        s(np.ones((2, 5)))


def test_far_queries_are_flagged_and_not_clipped(fit, points):
    s, far = fit.surrogate, np.array([[200, 0.2], [300, 0.2], [100, -1], [np.nan, 0.2]])
    assert s.in_domain(points).all() and not s.in_domain(far).any()
    assert s(far[0]) != s(far[1])


def test_changing_batch_sizes_do_not_compile(fit):
    x = np.full((5000, 2), [100, 0.2])
    for n in (16, 128, 1024, 5000):
        fit.surrogate.derivatives(x[:n])
    batches = [jax.device_put(x[:n].astype("float32")) for n in (17, 300, 1024)]
    for batch in batches:
        fit.surrogate.derivatives(batch)
    with compilations() as compiled:
        for n in (2, 11, 133, 1999, 4500):
            assert fit.surrogate.derivatives(x[:n])[2].shape == (n, 2, 2)
        fit.surrogate.derivatives(jax.device_put(x[:77].astype("float32")))
    assert not compiled


def test_points_may_be_bumped_in_place_after_a_query(fit):
    x = aligned_empty((8192, 2), np.dtype("float32"))  # Which JAX need not copy.
    x[:] = [100, 0.2]
    expected = np.array(fit.surrogate.hvp(x, x))
    found = [fit.surrogate.hvp(x, x) for _ in range(5)]
    x[:] = [110, 0.3]
    np.testing.assert_array_equal(found[-1], expected)


def test_as_an_argument_and_a_constant_under_jit(fit, points):
    s = fit.surrogate
    assert (
        relative(
            eqx.filter_jit(lambda s, x: s.hessian(x))(s, points), s.hessian(points)
        )
        < 1e-4
    )
    assert relative(jax.jit(lambda: s(points))(), s(points)) < 1e-6


def test_any_model_with_several_outputs(key):
    x, y, g = table()
    data = sobolev.Dataset(x, np.stack([y, -2 * y], 1), np.stack([g, -2 * g], 1))
    s = train(data, model=Gated(3, 2, key)).surrogate
    assert relative(s.gradient(x), data.gradient) < 0.05
    for order in (2, 3):
        assert (
            relative(methods(s)[order](x[:5]), dense(s, order)(jnp.asarray(x[:5])))
            < 1e-4
        )


@pytest.mark.filterwarnings("ignore:The function was not learnt")
def test_a_network_with_fewer_units_than_inputs(key):
    x, y, g = table()
    data = sobolev.Dataset(x, np.stack([y, -2 * y], 1), np.stack([g, -2 * g], 1))
    model = eqx.nn.MLP(3, 2, 2, 2, jax.nn.silu, key=key)
    s = train(data, model=model, steps=50).surrogate
    for order, found in enumerate(s.derivatives(x[:32])):
        assert relative(found, dense(s, order)(jnp.asarray(x[:32]))) < 1e-4
    assert relative(s.hvp(x[:32], x[0]), np.asarray(found) @ x[0]) < 1e-4


@pytest.mark.filterwarnings("ignore:The function was not learnt")
def test_a_result_that_cannot_fit_is_refused():
    x = np.random.default_rng(0).normal(size=(64, 5000))
    s = train(
        sobolev.Dataset(x, x[:, 0], np.tile(np.eye(1, 5000), (64, 1))), steps=1
    ).surrogate
    with pytest.raises(ValueError, match=r"465\.7 GiB.*hvp"):
        s.third(x[0])
    assert s.hvp(x[0], x[1]).shape == (5000,)
