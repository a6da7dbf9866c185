import equinox as eqx
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import sketchops as so
from tests.helpers import (
    assert_close,
    assert_orthonormal,
    cases,
    dtypes,
    orthogonal,
    precision,
    scales,
    seeds,
    spectra,
    with_eigenvalues,
    with_singular_values,
)


@given(spectra(30), st.sampled_from([(30, 50), (50, 30)]), st.integers(0, 1), dtypes)
def test_range_finder_meets_the_expected_error_bound(values, shape, q, dtype):
    """Corollary 10.10 of Halko, Martinsson and Tropp, on a mean over keys."""
    k, p = 5, 4
    matrix = with_singular_values(values, *shape, dtype=dtype)
    with precision(dtype):
        bases = jax.vmap(
            lambda key: so.range_finder(matrix, k, key=key, oversample=p, power_iters=q)
        )(jax.random.split(jax.random.key(0), 16))
    bases = np.asarray(bases)
    assert bases.shape == (16, shape[0], k + p)
    assert_orthonormal(bases[0], dtype)
    error = np.linalg.norm(matrix - bases @ bases.mT @ matrix, 2, axis=(1, 2)).mean()
    tail = values[k:] ** (2 * q + 1)
    bound = (1 + np.sqrt(k / (p - 1))) * tail[0]
    bound += np.e * np.sqrt(k + p) / p * np.linalg.norm(tail)
    assert error <= bound ** (1 / (2 * q + 1)) + 100 * np.finfo(dtype).eps * values[0]


@given(cases())
def test_randsvd_of_a_hessian_is_exact_once_clamped(case):
    with precision(case.dtype):
        op = so.HessianOperator(case.f, case.xs, in_axes=0, chunk_size=case.chunk_size)
        r = so.randsvd(op, case.xs.shape[1], key=jax.random.key(0))
        rebuilt = np.asarray(r.u) * np.asarray(r.s) @ np.asarray(r.vt)
        assert_close(rebuilt, case.dense(2).mean(0), case.dtype, 10)


@given(
    spectra(12),
    st.sampled_from([(12, 40), (40, 12)]),
    st.sampled_from(["float32", "complex64", "complex128"]),
)
def test_randsvd_agrees_with_the_dense_svd(values, shape, dtype):
    matrix = with_singular_values(values, *shape, dtype=dtype)
    with precision(dtype):
        r = jax.tree.map(np.asarray, so.randsvd(matrix, 3, key=jax.random.key(0)))
    assert_close(r.s, values[:3], dtype)
    assert_close(matrix @ r.v, r.u * r.s, dtype)
    assert_orthonormal(r.u, dtype)


def test_energy_cut(key):
    r = so.randsvd(np.diag([4.0, -3, 1, 0.1]), 4, key=key, energy=0.95)
    assert r.rank == 2
    assert_close(r.s, [4, 3, 0, 0])


def test_values_are_differentiable(key):
    matrix = with_singular_values([3.0, 2, 1], 5, 4)
    u, _, vt = np.linalg.svd(matrix)
    gradient = jax.grad(lambda a: so.randsvd(a, 2, key=key).s.sum())(matrix)
    assert_close(gradient, u[:, :2] @ vt[:2])

    def core_energy(x):
        op = so.ThirdDerivativeOperator(lambda x: x[0] ** 4, x)
        return jnp.sum(so.tensor_sketch(op, 1, key=key).core ** 2)

    assert_close(jax.grad(core_energy)(jnp.ones(3)), [2 * 24**2, 0, 0])


@given(seeds, st.sampled_from([1.0, -1.0, 1e-20, -1e20]), dtypes)
def test_oja_finds_the_largest_magnitudes_through_noise(seed, scale, dtype):
    values = np.concatenate([[-5, 4, -3], np.linspace(-1, 1, 17)])
    matrix = with_eigenvalues(values, seed, "float64")
    noise = np.random.default_rng(seed).normal(size=(60, 20, 20)) * 0.1
    stream = (scale * (matrix + noise + noise.mT)).astype(dtype)
    with precision(dtype):
        keys = jax.random.split(jax.random.key(seed), 60)
        start = so.OjaSubspace(20, 3, key=keys[0])
        state, _ = jax.lax.scan(_oja_step, start, (stream, keys))
    assert_orthonormal(state.basis, dtype)
    assert np.sum((matrix @ np.asarray(state.basis)) ** 2) > 0.98 * 50


def _oja_step(state, item):
    return state.update(item[0], key=item[1]), None


def captured(tensor, basis):
    core = np.einsum(
        "ijk,ia,jb,kc->abc", tensor, *[np.asarray(basis)] * 3, optimize=True
    )
    return core, np.sum(core.astype(float) ** 2)


@given(seeds, spectra(12), scales, dtypes, st.booleans())
def test_tensor_sketch_matches_hosvd(seed, values, scale, dtype, warm):
    rng = np.random.default_rng(seed)
    factors = orthogonal(rng, 20, 12) + 0.05 * rng.normal(size=(20, 12))
    values = np.sign(scale) * values * rng.choice([-1, 1], 12)
    tensor = np.einsum("r,ir,jr,kr->ijk", values, factors, factors, factors).astype(
        dtype
    )
    init = rng.normal(size=(20, 2)) if warm else None
    with precision(dtype):
        r = so.tensor_sketch(tensor, 3, key=jax.random.key(seed), init=init)
    hosvd = np.linalg.svd(tensor.reshape(20, -1), full_matrices=False)[0][:, :3]
    core, energy = captured(tensor, r.vectors)
    assert_orthonormal(r.vectors, dtype)
    assert_close(r.core, core, dtype)
    assert energy >= 0.95 * captured(tensor, hosvd)[1]


def test_tensor_sketch_of_a_pure_cross_term(key):
    op = so.ThirdDerivativeOperator(lambda x: x[0] * x[3] * x[7], jnp.ones(30))
    r = jax.jit(lambda key: so.tensor_sketch(op, 3, key=key))(key)
    assert float(jnp.sum(r.core**2)) == pytest.approx(6, rel=1e-4)


def test_pytrees_carry_columns_last(key):
    def f(p):
        return 3 * p["b"] ** 3 + jnp.sum(p["w"] ** 3)

    params = {"b": jnp.array(1.0), "w": jnp.ones((2, 3))}
    r = so.randsvd(so.HessianOperator(f, params), 2, key=key)
    assert r.u["w"].shape == (2, 3, 2)
    assert_close(r.s, [18, 6])
    t = so.tensor_sketch(so.ThirdDerivativeOperator(f, params), 1, key=key)
    assert_close(abs(t.vectors["b"]), [1.0])


SKETCHES = {
    "range_finder": so.range_finder,
    "randsvd": so.randsvd,
    "oja": lambda op, rank, key: so.OjaSubspace(3, rank, key=key).update(op, key=key),
    "tensor_sketch": so.tensor_sketch,
}


def operator_for(name, f, xs):
    kind = so.ThirdDerivativeOperator if name == "tensor_sketch" else so.HessianOperator
    return kind(f, xs, in_axes=0)


@pytest.mark.parametrize("name", SKETCHES)
@pytest.mark.parametrize("rank", [0, -1, 4, 1.5])
def test_a_rank_out_of_range_is_named(name, rank, key):
    op = operator_for(name, jnp.prod, jnp.ones((2, 3)))
    with pytest.raises((ValueError, TypeError), match=r"`rank`.*from 1 to 3|'rank'"):
        SKETCHES[name](op, rank, key=key)


@pytest.mark.parametrize("name", SKETCHES)
def test_nan_at_one_point_raises(name, key):
    xs = jnp.ones((5, 3)).at[2, 1].set(-1.0)
    op = operator_for(name, lambda x: jnp.log(x).sum(), xs)
    with pytest.raises(eqx.EquinoxRuntimeError, match="not finite"):
        SKETCHES[name](op, 1, key=key)
