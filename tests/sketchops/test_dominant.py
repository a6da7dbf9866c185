import equinox as eqx
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from hypothesis import given

import sketchops as so
from tests import helpers
from tests.helpers import assert_close, assert_orthonormal, with_eigenvalues

N = 80  # Past the size at which a rank of 4 is solved densely.
ORDERS = {
    "magnitude": lambda x: -abs(x),
    "largest": np.negative,
    "smallest": np.positive,
}
any_dtype = st.sampled_from(["float32", "float64", "complex64"])


def check_eigh(matrix, result, expected, rtol=1e-3):
    values, vectors = np.asarray(result.values), np.asarray(result.vectors)
    floor = 100 * np.finfo(values.dtype).eps * np.linalg.norm(matrix.astype(complex), 2)
    np.testing.assert_allclose(values, expected, rtol=2 * rtol, atol=floor)
    assert_orthonormal(vectors, values.dtype)
    residuals = np.linalg.norm(
        matrix.astype(complex) @ vectors - vectors * values, axis=0
    )
    assert (residuals <= rtol * np.abs(values) + floor).all()
    np.testing.assert_allclose(result.residuals, residuals, rtol=0.01, atol=floor)
    assert result.converged


@given(helpers.spectra(N), helpers.seeds, any_dtype, st.sampled_from(list(ORDERS)))
def test_eigh_matches_the_spectrum(magnitudes, seed, dtype, which):
    values = magnitudes * np.random.default_rng(seed).choice([-1, 1.01], N)
    matrix = with_eigenvalues(values, seed, dtype)
    with helpers.precision(dtype):
        result = so.eigh(matrix, 4, key=jax.random.key(seed), which=which)
    check_eigh(matrix, result, sorted(values, key=ORDERS[which])[:4])


@given(helpers.spectra(N), helpers.seeds, any_dtype, st.booleans())
def test_svd_matches_the_spectrum(values, seed, dtype, wide):
    shape = (N, N + 9) if wide else (N + 9, N)
    matrix = helpers.with_singular_values(values, *shape, seed, dtype)
    with helpers.precision(dtype):
        result = so.svd(matrix, 4, key=jax.random.key(seed))
        u, s, v = (np.asarray(x) for x in (result.u, result.s, result.v))
    floor = 100 * np.finfo(dtype).eps * values[0]
    np.testing.assert_allclose(s, values[:4], rtol=2e-3, atol=floor)
    assert_orthonormal(u, dtype), assert_orthonormal(v, dtype)
    for residual in (matrix @ v - u * s, matrix.conj().T @ u - v * s):
        assert (np.linalg.norm(residual, axis=0) <= 1e-3 * s + floor).all()


@pytest.mark.parametrize(
    "head, tail",
    [
        ((), 0),
        ((), 1),
        ((3,), 0),
        ((5, 5, 5), 1),
        ((2, 2, 2, 2, 2), 1),
        ((5, -5, -7, 1), 0),
    ],
)
@pytest.mark.parametrize("width", [1, 2])
def test_degenerate_operators(head, tail, width, dtype, key):
    values = np.append(head, np.full(N - len(head), float(tail)))
    for matrix in (
        np.diag(values).astype(dtype),
        with_eigenvalues(values, dtype=dtype),
    ):
        check_eigh(
            matrix,
            so.eigh(matrix, 4, key=key, which="largest", block_size=width),
            np.sort(values)[:-5:-1],
        )
        result = so.svd(matrix, 4, key=key, block_size=width)
        np.testing.assert_allclose(result.s, np.sort(abs(values))[:-5:-1], atol=1e-5)
        assert_orthonormal(result.u, dtype), assert_orthonormal(result.v, dtype)


@pytest.mark.parametrize(
    "which, expected",
    [("magnitude", [-7, 5, -5]), ("largest", [5, 1, -5]), ("smallest", [-7, -5, 1])],
)
def test_signed_order(which, expected, key):
    result = so.eigh(jnp.diag(jnp.array([5.001, -5, -7, 1])), 3, key=key, which=which)
    np.testing.assert_allclose(result.values, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "which, dtype",
    [("magnitude", "float32"), ("smallest", "float64"), ("svd", "complex64")],
)
@given(helpers.seeds, st.integers(0, 4), st.integers(1, 4), st.sampled_from([0, 1e-4]))
def test_one_vector_finds_every_copy(which, dtype, seed, repeated, copies, split):
    rng = np.random.default_rng(seed)
    values = rng.choice([0.7, 0.97]) ** np.arange(N) * rng.choice([-1, 1], N)
    values[0] = -1
    values[-copies:] = sorted(values, key=ORDERS.get(which, ORDERS["magnitude"]))[
        repeated
    ] * (1 + split * rng.normal(size=copies))
    scale = 10.0 ** rng.choice([-15, 0, 15])
    matrix = with_eigenvalues(scale * values, seed, dtype)
    options = {"key": jax.random.key(seed), "block_size": 1}
    with helpers.precision(dtype):
        if which == "svd":
            found = so.svd(matrix, 6, **options).s / scale
            np.testing.assert_allclose(found, np.sort(abs(values))[:-7:-1], rtol=2e-3)
        else:
            result = so.eigh(matrix, 6, which=which, **options)
            check_eigh(
                matrix, result, scale * np.array(sorted(values, key=ORDERS[which])[:6])
            )


def test_distinct_values_need_fewer_products(key):
    values = 1 / (1.0 + np.arange(300))
    matrix = with_eigenvalues(values)
    sure, vouched = (
        so.eigh(matrix, 6, key=key, block_size=1, distinct=distinct)
        for distinct in (False, True)
    )
    check_eigh(matrix, vouched, values[:6])
    assert vouched.num_products < sure.num_products < 2 * vouched.num_products


def test_repeats_in_a_heavy_hessian(key):
    """Each scale has three coordinates, and the batch is large enough for one column."""
    scales = jnp.repeat(0.8 ** jnp.arange(200.0), 3)
    hessian = so.HessianOperator(
        lambda x, y: y * scales @ x**2 / 2,
        jnp.ones(600),
        jnp.ones(512),
        in_axes=(None, 0),
    )
    assert hessian.is_heavy
    np.testing.assert_allclose(so.eigh(hessian, 7, key=key).values, scales[:7], 1e-3)
    assert so.eigh(hessian, key=key, rtol=0.6, max_rank=12).rank == 9


def test_tiny_operators_are_exact(key):
    np.testing.assert_array_equal(
        so.eigh(np.diag([0.0, 1.0]), 2, key=key).values, [1, 0]
    )
    np.testing.assert_allclose(
        so.svd(np.array([[3.0, 4.0]]), 1, key=key).s, [5], rtol=1e-6
    )


def test_every_copy_is_found_at_rank_100(key):
    values = np.concatenate(
        [np.full(70, 3), 2 + 1e-5 * np.arange(25), np.linspace(1.5, 0, 505)]
    )
    matrix = with_eigenvalues(values)
    check_eigh(matrix, so.eigh(matrix, 100, key=key), np.sort(values)[::-1][:100])


def test_restarts_on_a_slowly_decaying_spectrum(key):
    values = np.linspace(1, -0.9, 600)
    matrix = with_eigenvalues(values)
    result = so.eigh(matrix, 4, key=key, rtol=1e-4)
    check_eigh(matrix, result, values[:4], 1e-4)
    assert 100 < result.num_products < 600
    np.testing.assert_allclose(
        so.svd(matrix, 4, key=key, rtol=1e-4).s, values[:4], rtol=1e-4
    )


def test_both_ends_of_an_even_spectrum(key):
    values = np.linspace(1, 0, 300) * np.random.default_rng(0).choice([-1, 1], 300)
    matrix = with_eigenvalues(values)
    result = so.eigh(matrix, 4, key=key, max_steps=400)
    check_eigh(matrix, result, values[:4])


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_scale_does_not_change_the_vectors(scale, key):
    matrix = with_eigenvalues(1 / (1 + np.arange(N)))
    for vectors in (
        lambda m: so.eigh(m, 4, key=key).vectors,
        lambda m: so.svd(m, 4, key=key).v,
    ):
        overlap = np.asarray(vectors(matrix)).T @ np.asarray(
            vectors(matrix * np.float32(scale))
        )
        np.testing.assert_allclose(abs(overlap), np.eye(4), atol=2e-3)


@pytest.mark.parametrize("solver", [so.eigh, so.svd])
@pytest.mark.parametrize("n", [30, 200])
def test_adaptive_rank(solver, n, key):
    values = (-0.7) ** np.arange(n)
    matrix = with_eigenvalues(values)
    result = solver(matrix, key=key, rtol=1e-2, max_rank=20)
    assert result.rank == np.sum(abs(values) > 1e-2)
    error = np.linalg.norm(matrix - np.asarray(result.as_operator().as_matrix()), 2)
    assert error <= 1e-2
    np.testing.assert_allclose(result.error, error, rtol=0.05)
    flat = with_eigenvalues(0.97 ** np.arange(n))
    with pytest.raises(eqx.EquinoxRuntimeError, match="max_rank"):
        solver(flat, key=key, rtol=1e-2, max_rank=20)
    assert solver(0 * matrix, key=key, rtol=1e-2, max_rank=20).rank == 0


def test_missing_the_tolerance(key):
    matrix = with_eigenvalues(np.linspace(1, 0.9, N))
    with pytest.raises(eqx.EquinoxRuntimeError, match="max_steps"):
        so.eigh(matrix, 4, key=key, max_steps=3)
    result = so.eigh(matrix, 4, key=key, max_steps=3, throw=False)
    assert not result.converged and result.num_products == 12


@pytest.mark.parametrize("n", [5, N])
@pytest.mark.parametrize("solver", [so.eigh, so.svd])
def test_bad_input(solver, n, key):
    matrix = np.eye(n, dtype="float32")
    for rank in (0, -1, n + 1):
        with pytest.raises(ValueError, match=f"`rank`.*from 1 to {n}"):
            solver(matrix, rank, key=key)
    matrix[2, 2] = np.nan
    with pytest.raises(eqx.EquinoxRuntimeError, match="not finite"):
        solver(matrix, 4, key=key)


def test_bad_settings(key):
    with pytest.raises(ValueError, match="square"):
        so.eigh(np.ones((3, 4)), 1, key=key)
    with pytest.raises(ValueError, match="`which`"):
        so.eigh(np.eye(3), 1, key=key, which="LM")


def test_gradient_with_repeats_and_deficient_rank(key):
    diagonal = jnp.zeros(N).at[:3].set(jnp.array([2.0, 2.0, 1.0]))
    for values in (
        lambda m: so.eigh(m, 4, key=key).values,
        lambda m: so.svd(m, 4, key=key).s,
    ):
        gradient = jax.grad(lambda d, values=values: values(jnp.diag(d)).sum())(
            diagonal
        )
        assert np.isfinite(gradient).all()
        np.testing.assert_allclose(gradient[:3], 1, atol=1e-4)


def test_vmap_under_jit(key):
    spectra = [0.5 ** np.arange(N), np.append([4, 4, 4], 0.9 ** np.arange(N - 3))]
    matrices = np.stack([with_eigenvalues(s) for s in spectra])
    values = jax.jit(jax.vmap(lambda m: so.eigh(m, 4, key=key).values))(matrices)
    np.testing.assert_allclose(values, np.array(spectra)[:, :4], rtol=1e-3)


def test_hessian_of_a_model_over_data(key):
    model, xs = (
        eqx.nn.MLP(6, "scalar", 8, 2, jnp.tanh, key=key),
        jax.random.normal(key, (10, 6)),
    )

    def loss(model, x):
        return (model(x) - x[0]) ** 2

    hessian = so.HessianOperator(loss, model, xs, in_axes=(None, 0), chunk_size=4)
    damped = hessian + 0.5 * lx.IdentityLinearOperator(hessian.in_structure())
    result = so.eigh(damped, 3, key=key, which="smallest")
    expected = np.linalg.eigvalsh(np.asarray(hessian.as_matrix()))[:3] + 0.5
    np.testing.assert_allclose(result.values, expected, rtol=2e-3)
    assert result.vectors.layers[0].weight.shape == (8, 6, 3)
    product = so.matmat(result.as_operator(), result.vectors).layers[0].bias
    assert_close(product, result.vectors.layers[0].bias * result.values[None])
