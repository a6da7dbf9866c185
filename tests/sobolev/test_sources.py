import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sobolev
from tests.sobolev.examples import table

X, Y, G = table(50)
NAMES = ["spot", "vol", "rate"]


def with_entry(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


def test_frames_lists_and_columns_match_clean_arrays():
    x = pd.DataFrame(X, columns=NAMES)
    gradient = pd.DataFrame(G, columns=[f"dV/d_{name}" for name in NAMES]).iloc[:, ::-1]
    for data in (
        sobolev.Dataset(x, pd.Series(Y), gradient),
        sobolev.Dataset(
            x.astype("Float64"), pd.DataFrame({"pv": Y}), gradient.astype(str)
        ),
        sobolev.Dataset(X.tolist(), Y[:, None], G.tolist(), names=NAMES),
    ):
        assert data.names == tuple(NAMES)
        for ours, clean in zip((data.x, data.y, data.gradient), (X, Y, G), strict=True):
            np.testing.assert_array_equal(ours, clean)


def test_one_input_and_integers():
    flat = sobolev.Dataset(range(5), [0, 1, 4, 9, 16], [0, 2, 4, 6, 8], hessian=[2] * 5)
    assert flat.x.shape == flat.gradient.shape == (5, 1) and flat.x.dtype == np.float64
    assert flat.order == 2 and flat[1:3].y.tolist() == [1, 4]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": with_entry(X, (7, 1), np.nan)}, "row 7, column 'vol'"),
        ({"y": with_entry(Y, [9, 20], np.inf)}, "`y` is not finite in row 9"),
        ({"gradient": with_entry(G, (3, 2), -np.inf)}, "row 3, column 'rate'"),
        ({"gradient": G.T}, "transposed"),
        ({"y": Y[1:]}, "50 rows, but `y` has 49"),
        ({"weights": -Y}, "negative"),
        ({"names": ["a", "a", "b"]}, "'a' is repeated"),
        ({"hessian": np.zeros((50, 3, 2))}, r"\(50, 3, 3\)"),
        ({"x": with_entry(X.astype(object), (4, 0), "1,5")}, "row 4.* is '1,5'"),
        ({"x": pd.DataFrame(X), "y": pd.Series(Y).sort_values()}, "different orders"),
    ],
)
def test_bad_data_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        sobolev.Dataset(**{"x": X, "y": Y, "gradient": G, "names": NAMES} | change)


def test_distributions(key):
    cov = np.array([[4e-8, 1.0], [1.0, 1e8]])
    points = np.asarray(sobolev.Normal([0, 5e4], cov).sample(key, 40_000), float)
    np.testing.assert_allclose(np.cov(points.T), cov, rtol=0.05)
    points = np.asarray(sobolev.Uniform([0, 2], 2).sample(key, 1000))
    np.testing.assert_allclose(
        [points.min(0), points.max(0)], [[0, 2], [2, 2]], atol=0.02
    )
    assert sorted(sobolev.Empirical(np.arange(6)).sample(key, 6)[:, 0]) == list(
        range(6)
    )
    with pytest.raises(ValueError, match="input 1"):
        sobolev.Uniform([0, 3], [1, 2])
    with pytest.raises(ValueError, match="Cholesky"):
        sobolev.Normal([0, 0], [[1, 0], [0.5, 1]])


def test_bad_references():
    box = sobolev.Uniform([0, 0], 1)
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        sobolev.Reference(lambda x: jnp.outer(x, x), box)
    with pytest.raises(TypeError, match="stochastic=True"):
        sobolev.Reference(lambda x, key: x[0], box)
    with pytest.raises(TypeError, match="sample"):
        sobolev.Reference(jnp.sum, np.ones((5, 2)))


def test_a_domain_that_float32_cannot_resolve():
    narrow = sobolev.Uniform(1e6 - 0.01, 1e6 + 0.01)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        sobolev.Reference(jnp.sum, narrow)
    with jax.enable_x64():
        assert sobolev.Reference(jnp.sum, narrow).dim == 1
