import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from hypothesis import given
from jax.flatten_util import ravel_pytree

import sketchops as so
from tests.helpers import assert_close, cases, precision


def quartic(x):
    return jnp.sum(x**4) + jnp.sum(x) ** 2 + jnp.sum(x**2)


XS = np.random.default_rng(0).normal(size=(10, 4)).astype("float32")
MEAN = np.mean(jax.vmap(jax.hessian(quartic))(XS), axis=0)


@given(cases())
def test_hessian_matches_dense(case):
    with precision(case.dtype):
        (n, d), dense = case.xs.shape, case.dense(2)
        op = so.HessianOperator(case.f, case.xs, in_axes=0, chunk_size=case.chunk_size)
        shared, own = case.normal(d, 2), case.normal(n, d, 2)
        assert_close(so.matmat(op, shared), dense.mean(0) @ shared, case.dtype, 10)
        assert_close(op.pointwise(shared), dense @ shared, case.dtype)
        expansion = op.expand(own)
        assert_close(expansion.products, dense @ own, case.dtype)
        value, gradient = jax.jit(jax.vmap(jax.value_and_grad(case.f)))(case.xs)
        assert_close(expansion.value, value, case.dtype)
        assert_close(expansion.gradient, gradient, case.dtype)


@given(cases())
def test_squared_hessian_matches_dense(case):
    with precision(case.dtype):
        squares, block = case.dense(2) @ case.dense(2), case.normal(case.xs.shape[1], 2)
        op = so.SquaredHessianOperator(
            case.f, case.xs, in_axes=0, chunk_size=case.chunk_size
        )
        assert_close(op.as_matrix(), squares.mean(0), case.dtype)
        assert_close(op.pointwise(block), squares @ block, case.dtype)


@given(cases())
def test_third_derivative_matches_dense(case):
    with precision(case.dtype):
        (n, d), dense = case.xs.shape, case.dense(3)
        op = so.ThirdDerivativeOperator(
            case.f, case.xs, in_axes=0, chunk_size=case.chunk_size
        )
        unfolded = dense.mean(0).reshape(d, d * d)
        u, v, z = case.normal(n, d, 2), case.normal(n, d, 2), case.normal(d * d)
        assert_close(op.as_matrix(), unfolded, case.dtype, 10)
        assert_close(op.mv(z), unfolded @ z, case.dtype, 10)
        each = np.einsum("bijk,bjc,bkc->bic", dense, u, v)
        assert_close(op.pointwise(u, v), each, case.dtype)


def test_contract_takes_vectors_blocks_arrays_and_sums():
    op = so.ThirdDerivativeOperator(quartic, XS, in_axes=0)
    dense = jax.vmap(jax.jacfwd(jax.hessian(quartic)))(XS)
    u, v = XS[:3].T, XS[3:6].T
    expected = np.einsum("bijk,jc,kc->bic", dense, u, v)
    assert_close(op.pointwise(u[:, 0], v[:, 0]), expected[..., 0])
    for tensor in (op, dense.mean(0), dense.mean(0).reshape(4, 16), 2.0 * op - op):
        assert_close(so.contract(tensor, u, v), expected.mean(0))
        assert_close(so.contract(tensor, u[:, 0], v[:, 0]), expected.mean(0)[:, 0])


def test_one_point_and_other_batch_axes():
    one = so.HessianOperator(quartic, XS[0])
    assert_close(one.as_matrix(), jax.hessian(quartic)(XS[0]))
    assert_close(one.pointwise(np.eye(4)), jax.hessian(quartic)(XS[0]))
    assert_close(so.HessianOperator(quartic, XS.T, in_axes=1).as_matrix(), MEAN)
    assert_close(so.HessianOperator(jnp.sin, 1.0).mv(1.0), -np.sin(1.0))


def test_model_over_data_holds_other_leaves_fixed(key):
    model = (eqx.nn.MLP(4, "scalar", 3, 1, jnp.tanh, key=key), jnp.arange(2), True)

    def loss(model, x, y):
        return (model[0](x) - y) ** 2

    op = so.HessianOperator(
        loss, model, XS, XS[:, 0], in_axes=(None, 0, 0), chunk_size=4
    )
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(params)

    def mean_loss(w):
        model = eqx.combine(unravel(w), rest)
        return jax.vmap(loss, (None, 0, 0))(model, XS, XS[:, 0]).mean()

    dense = jax.jit(jax.hessian(mean_loss))(flat)
    assert_close(op.as_matrix(), dense)
    assert_close(ravel_pytree(op.mv(model))[0], dense @ flat)
    assert_close(lx.materialise(op).as_matrix(), dense)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_monte_carlo_noise_is_not_squared(make_key):
    def f(x, key):
        return (1 + 2 * jax.random.normal(key)) * jnp.sum(x**2) / 2

    xs, keys = jnp.ones((20_000, 1)), jax.random.split(make_key(0), 20_000)
    for operator in (so.HessianOperator, so.SquaredHessianOperator):
        value = operator(f, xs, keys, in_axes=0).as_matrix()[0, 0]
        assert value == pytest.approx(1, abs=0.15)
    same = so.SquaredHessianOperator(f, xs, keys, in_axes=0, second_args=(keys,))
    assert same.as_matrix()[0, 0] == pytest.approx(5, abs=0.3)


def test_operator_algebra():
    op = so.HessianOperator(quartic, XS, in_axes=0, chunk_size=4)
    other = lx.MatrixLinearOperator(jnp.asarray(XS[:4]))
    combined = ((2.0 * op + other) @ op / 4.0 - op).T
    dense = ((2 * MEAN + XS[:4]) @ MEAN / 4 - MEAN).T
    assert_close(so.matmat(combined, XS.T), dense @ XS.T)
    assert_close(combined.mv(jnp.asarray(XS[0])), dense @ XS[0])
    assert_close(lx.diagonal(op), np.diag(MEAN))
    assert_close(lx.tridiagonal(op)[1], np.diag(MEAN, -1))


@pytest.mark.parametrize("solver", [lx.CG(1e-5, 1e-5), lx.GMRES(1e-5, 1e-5), lx.LU()])
def test_linear_solve(solver):
    op = so.HessianOperator(
        quartic, XS, in_axes=0, chunk_size=4, tags=lx.positive_semidefinite_tag
    )
    solution = lx.linear_solve(op, jnp.ones(4), solver).value
    assert_close(solution, np.linalg.solve(MEAN, np.ones(4)), factor=10)


def test_least_squares_with_the_unfolding():
    op = so.ThirdDerivativeOperator(quartic, XS, in_axes=0)
    solver = lx.Normal(lx.CG(1e-6, 1e-6))
    solution = lx.linear_solve(op, jnp.ones(4), solver).value
    assert_close(op.mv(solution), np.ones(4), factor=10)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_gradient_through_a_solve_with_a_closure(transform):
    def solve(scale):
        op = so.HessianOperator(
            lambda x: scale * quartic(x), XS, in_axes=0, chunk_size=4
        )
        return lx.linear_solve(op, jnp.ones(4), lx.GMRES(1e-6, 1e-6)).value.sum()

    expected = -np.linalg.solve(MEAN, np.ones(4)).sum() / 4
    assert_close(transform(jax.grad(solve))(2.0), expected, factor=10)


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (sine(x), (x, sine(x))), lambda r, g: (g * jnp.cos(r[0]),))


def scanned(x):
    return jax.lax.scan(lambda total, t: (total + jnp.sin(t) ** 2, None), 0.0, x)[0]


@pytest.mark.parametrize(
    "f", [lambda x: jnp.sum(sine(x) ** 2), scanned, jax.checkpoint(scanned)]
)
def test_custom_rules_scans_and_checkpoints(f):
    hessian = so.HessianOperator(f, XS, in_axes=0, chunk_size=4)
    assert_close(hessian.as_matrix(), np.diag(2 * np.cos(2 * XS).mean(0)))
    newton = so.GaussNewtonOperator(f, XS, in_axes=0)
    assert_close(newton.as_matrix(), np.sin(2 * XS).T @ np.sin(2 * XS) / len(XS))
    third = so.ThirdDerivativeOperator(f, XS, in_axes=0)
    assert_close(
        so.contract(third, np.ones(4), np.ones(4)), -4 * np.sin(2 * XS).mean(0)
    )


def test_an_uneven_last_chunk_sees_only_real_points():
    xs = np.abs(XS) + 1
    op = so.HessianOperator(lambda x: jnp.log(x).sum(), xs, in_axes=0, chunk_size=4)
    assert_close(op.as_matrix(), np.diag(np.mean(-1 / xs**2, axis=0)))


@pytest.mark.parametrize("chunk_size", [None, 64])
def test_memory_is_flat_in_the_number_of_points(chunk_size):
    def f(x):
        return jnp.sum(jnp.tanh(jnp.outer(x, jnp.linspace(0, 1, 2000))) ** 2)

    @jax.jit
    def product(xs):
        op = so.HessianOperator(f, xs, in_axes=0, chunk_size=chunk_size)
        return so.matmat(op, jnp.ones((4, 3)))

    def memory(n):
        compiled = product.lower(jax.ShapeDtypeStruct((n, 4), "float32")).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(100_000) < 1.2 * memory(10_000)


def test_a_large_third_derivative_is_never_unfolded(key):
    op = so.ThirdDerivativeOperator(lambda x: x[0] ** 3 + x[1], jnp.ones(10_000))
    assert abs(so.tensor_sketch(op, 1, key=key).core[0, 0, 0]) == pytest.approx(6)
    with pytest.raises(ValueError, match="past the limit"):
        op.as_matrix()
    with pytest.raises(ValueError, match="Use `contract`"):
        op.T.mv(jnp.ones(10_000))


def test_new_data_needs_no_new_trace(key):
    calls = []

    def f(x):
        calls.append(1)
        return quartic(x)

    so.randsvd(so.HessianOperator(f, XS, in_axes=0), 2, key=key)
    before = len(calls)
    so.randsvd(so.HessianOperator(f, XS + 1, in_axes=0), 2, key=key)
    assert len(calls) == before


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: so.HessianOperator(jnp.sin, XS[0]), r"scalar.*shape \(4,\)"),
        (lambda: so.HessianOperator(quartic, jnp.arange(3)), "floating-point"),
        (lambda: so.HessianOperator(quartic, XS, chunk_size=0), "chunk_size"),
        (lambda: so.HessianOperator(quartic, XS, in_axes=2), "axis 2"),
        (lambda: so.HessianOperator(jnp.dot, XS, XS[:3], in_axes=0), r"\[3, 10\]"),
        (lambda: so.HessianOperator(quartic, XS, in_axes=(0, 0)), "2 entries"),
        (lambda: so.HessianOperator(quartic, XS[0]).mv(XS[:, 0]), r"\(4,\).*\(10,\)"),
        (lambda: so.matmat(so.HessianOperator(quartic, XS[0]), XS), "axis of columns"),
        (lambda: so.contract(np.ones((4, 4, 4)), XS.T, XS[:2].T), "paired"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("chunk_size", [None, 150])
def test_a_batch_large_enough_to_take_columns_in_turn(chunk_size, dtype, key):
    model = eqx.nn.MLP(5, "scalar", 64, 2, jnp.tanh, key=key)
    xs = jax.random.normal(key, (400, 5))
    op = so.HessianOperator(model, xs, in_axes=0, chunk_size=chunk_size)
    assert op.batch.is_deep
    hessian, block = jax.hessian(lambda x: model(x)), xs[:3].T
    dense = jax.jit(jax.vmap(hessian))(xs)
    assert_close(op.as_matrix(), dense.mean(0), dtype)
    values = so.eigh(op, 5, key=key, which="smallest").values
    assert_close(values, np.linalg.eigvalsh(dense.mean(0)), dtype)
    assert_close(op.pointwise(block), np.asarray(dense) @ np.asarray(block), dtype)
    options = {"in_axes": 0, "chunk_size": chunk_size}
    squared = so.SquaredHessianOperator(model, xs, **options)
    assert_close(squared.as_matrix(), (dense @ dense).mean(0), dtype)
    third = jax.jit(jax.vmap(jax.jacfwd(hessian)))(xs)
    assert_close(
        so.ThirdDerivativeOperator(model, xs, **options).pointwise(block, block),
        np.einsum("bijk,jc,kc->bic", third, block, block),
        dtype,
    )
