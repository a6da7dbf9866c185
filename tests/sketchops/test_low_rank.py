"""Nystrom, the single-pass sketch, results as operators, and other libraries' views."""

import equinox as eqx
import hypothesis.strategies as st
import jax
import jax.flatten_util
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
import pytest
import scipy.sparse.linalg
from hypothesis import given

import sketchops as so
from tests import helpers
from tests.helpers import assert_close, with_eigenvalues

any_dtype = st.sampled_from(["float32", "float64", "complex64"])


@given(helpers.spectra(40), helpers.seeds, any_dtype)
def test_nystrom_lies_below_and_near(values, seed, dtype):
    matrix = with_eigenvalues(values, seed, dtype)
    with helpers.precision(dtype):
        result = so.nystrom(matrix, 6, key=jax.random.key(seed))
        rest = np.linalg.eigvalsh(matrix - np.asarray(result.as_operator().as_matrix()))
    helpers.assert_orthonormal(result.vectors, dtype)
    rounding = 1e3 * np.finfo(dtype).eps * values[0]
    assert rest[0] > -rounding
    assert rest[-1] <= values[6] + values[6:].sum() + rounding


def test_nystrom_edges(key):
    np.testing.assert_allclose(
        so.nystrom(np.zeros((5, 5)), 2, key=key).values, 0, atol=1e-12
    )
    for scale in (1e-20, 1e20):
        result = so.nystrom(scale * np.diag([0.0, 1, 3, 0, 0]), 2, key=key)
        np.testing.assert_allclose(result.values, [3 * scale, scale], rtol=1e-4)
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative eigenvalue"):
        so.nystrom(np.diag([1.0, -1, 2, 0, 0]), 2, key=key)


@jax.enable_x64()
def test_preconditioner_cuts_cg_iterations(key):
    matrix, damping = (
        with_eigenvalues(1 / (1 + np.arange(200)) ** 2, dtype="float64"),
        1e-4,
    )
    damped = matrix + damping * np.eye(200)
    op = lx.MatrixLinearOperator(jnp.asarray(damped), lx.positive_semidefinite_tag)
    b, solver = jnp.ones(200), lx.CG(rtol=1e-6, atol=1e-6)
    options = {
        "preconditioner": so.nystrom(matrix, 60, key=key).preconditioner(damping)
    }
    plain, helped = (lx.linear_solve(op, b, solver, options=o) for o in (None, options))
    assert 3 * helped.stats["num_steps"] < plain.stats["num_steps"]
    assert_close(helped.value, np.linalg.solve(damped, b))


def test_preconditioned_cg_in_float32_with_small_eigenvalues(key):
    """Unscaled, this system is below the size at which lineax's CG gives NaN."""
    values, damping = jnp.arange(1.0, 20_001) ** -2, 1e-3
    preconditioner = so.nystrom(
        lx.DiagonalLinearOperator(values), 40, key=key
    ).preconditioner(damping)
    op = lx.TaggedLinearOperator(
        lx.DiagonalLinearOperator(values + damping), lx.positive_semidefinite_tag
    )
    step = lx.linear_solve(
        op,
        jnp.ones(20_000),
        lx.CG(1e-4, 1e-4),
        options={"preconditioner": preconditioner},
    )
    np.testing.assert_allclose(step.value, 1 / (values + damping), rtol=1e-3)


@given(helpers.seeds, any_dtype, st.booleans())
def test_single_pass_recovers_a_weighted_mean(seed, dtype, wide):
    shape = (20, 30) if wide else (30, 20)
    parts = [
        helpers.with_singular_values([2.0, 1], *shape, seed + i, dtype)
        for i in range(2)
    ]
    with helpers.precision(dtype):
        sketch = so.single_pass(
            zip(parts, (3, 1), strict=True), 4, key=jax.random.key(seed)
        )
        op, mean = sketch.svd().as_operator(), (3 * parts[0] + parts[1]) / 4
        assert_close(op.as_matrix(), mean, dtype)
        assert_close((op.T @ op).as_matrix(), mean.T @ mean, dtype)


def test_single_pass_weights_batches_of_4_4_and_2(key):
    xs, params = jax.random.normal(key, (10, 3)), {"w": jnp.array([0.3, -1.0, 0.5])}

    def loss(params, x):
        return jnp.sin(params["w"] @ x)

    batches = (
        2.0 * so.HessianOperator(loss, params, xs[i : i + 4], in_axes=(None, 0))
        for i in (0, 4, 8)
    )
    result = so.single_pass(batches, 3, key=key).eigh()
    dense = 2 * jax.vmap(jax.hessian(loss), (None, 0))(params, xs)["w"]["w"].mean(0)
    assert_close(
        result.values, sorted(np.linalg.eigvalsh(dense), key=lambda x: -abs(x))
    )
    assert result.vectors["w"].shape == (3, 3)
    with pytest.raises(ValueError, match="empty"):
        so.single_pass(batches, 3, key=key)
    with pytest.raises(ValueError, match="same structures"):
        so.single_pass([np.eye(3), np.eye(4)], 2, key=key)


def test_single_pass_as_a_scan_carry(key):
    parts = np.stack([with_eigenvalues([3.0, 1, 0, 0, 0], seed) for seed in range(3)])

    @eqx.filter_jit
    def values(parts):
        start = so.SinglePassSketch(parts[0], 2, key=key)
        return jax.lax.scan(lambda s, a: (s.update(a), None), start, parts)[0].svd().s

    assert_close(values(parts), np.linalg.svdvals(parts.mean(0))[:2])
    with pytest.raises(eqx.EquinoxRuntimeError, match="not finite"):
        values(parts * np.nan)


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_gauss_newton_matches_dense(chunk_size, dtype, key):
    model = eqx.nn.MLP(3, 4, 5, 1, jnp.tanh, key=key)
    xs, ys = jax.random.normal(key, (10, 3)), jax.nn.one_hot(jnp.arange(10) % 4, 4)
    params, static = eqx.partition(model, eqx.is_array)
    flat, unravel = jax.flatten_util.ravel_pytree(params)
    jacobians = jax.jacobian(lambda p: jax.vmap(eqx.combine(unravel(p), static))(xs))(
        flat
    )
    bends = jax.vmap(jax.hessian(optax.softmax_cross_entropy))(jax.vmap(model)(xs), ys)
    for loss, middle in [
        (lambda logits, x, y: optax.softmax_cross_entropy(logits, y), bends),
        (None, np.broadcast_to(np.eye(4), bends.shape)),
    ]:
        op = so.GaussNewtonOperator(
            lambda model, x, y: model(x), model, xs, ys,
            loss=loss, in_axes=(None, 0, 0), chunk_size=chunk_size,
        )  # fmt: skip
        expected = np.einsum("nai,nab,nbj->ij", jacobians, middle, jacobians) / 10
        assert_close(op.as_matrix(), expected, dtype)
    assert lx.is_positive_semidefinite(op)
    assert_close(so.eigh(op, 1, key=key).values, np.linalg.eigvalsh(expected)[-1:])


def test_scipy_view():
    hessian = so.HessianOperator(lambda p: jnp.sum(p["x"] ** 3), {"x": jnp.arange(8.0)})
    values = scipy.sparse.linalg.eigsh(
        so.as_scipy(hessian), 2, return_eigenvectors=False
    )
    assert_close(np.sort(values), [36, 42])
    matrix = helpers.with_singular_values([2.0, 1], 4, 3, dtype="complex64")
    view = so.as_scipy(matrix)
    assert_close(view @ np.eye(3), matrix)
    assert_close(view.H @ np.ones(4), matrix.conj().sum(0))
