"""Generated functions and matrices, with dense truths to compare against."""

import contextlib
import dataclasses

import equinox as eqx
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np

seeds = st.integers(0, 2**16)
dtypes = st.sampled_from(["float32", "float64"])
scales = st.sampled_from([1.0, -1.0, 1e-6, -1e6])


def precision(dtype):
    return jax.enable_x64(dtype in ("float64", "complex128"))


def assert_close(actual, expected, dtype="float32", factor=1.0):
    """Agreement to rounding, relative to the largest expected entry."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    atol = 300 * factor * float(np.finfo(dtype).eps) * float(np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def assert_orthonormal(q, dtype="float32"):
    q = np.asarray(q)
    assert_close(q.conj().T @ q, np.eye(q.shape[1]), dtype)


def orthogonal(rng, rows, columns, dtype="float64"):
    draws = rng.normal(size=(rows, columns))
    if np.dtype(dtype).kind == "c":
        draws = draws + 1j * rng.normal(size=(rows, columns))
    return np.linalg.qr(draws)[0]


def with_singular_values(values, rows, columns, seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)
    u, v = (orthogonal(rng, n, len(values), dtype) for n in (rows, columns))
    return ((u * values) @ v.conj().T).astype(dtype)


def with_eigenvalues(values, seed=0, dtype="float32"):
    q = orthogonal(np.random.default_rng(seed), len(values), len(values), dtype)
    return ((q * values) @ q.conj().T).astype(dtype)


class Ridges(eqx.Module):
    """A sum of nonlinear functions of linear features, of either curvature."""

    weights: jax.Array
    amplitudes: jax.Array
    kind: str = eqx.field(static=True)

    def __call__(self, x):
        shape = {"sin": jnp.sin, "softplus": jax.nn.softplus, "cube": lambda t: t**3}
        return self.amplitudes @ shape[self.kind](self.weights @ x)


@dataclasses.dataclass
class Case:
    f: Ridges
    xs: np.ndarray
    chunk_size: int | None
    dtype: str
    rng: np.random.Generator

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(self.dtype)

    def dense(self, order):
        derivative = jax.hessian(self.f)
        if order == 3:
            derivative = jax.jacfwd(derivative)
        return np.asarray(jax.jit(jax.vmap(derivative))(self.xs))


@st.composite
def cases(draw):
    rng, dtype = np.random.default_rng(draw(seeds)), draw(dtypes)
    d, n = draw(st.integers(1, 6)), draw(st.sampled_from([1, 7, 10]))
    f = Ridges(
        rng.normal(size=(4, d)).astype(dtype),
        (draw(scales) * rng.normal(size=4)).astype(dtype),
        draw(st.sampled_from(["sin", "softplus", "cube"])),
    )
    xs = rng.normal(size=(n, d)).astype(dtype)
    return Case(f, xs, draw(st.sampled_from([None, 1, 4])), dtype, rng)


@st.composite
def spectra(draw, size):
    """Magnitudes, largest first: decaying fast or slowly, repeated, or of low rank."""
    i = np.arange(size)
    shapes = [0.5**i, 1 / (1 + i), 0.3 ** (i // 3), np.where(i < 2, 1.0 / (1 + i), 0)]
    return draw(st.sampled_from(shapes)) * abs(draw(scales))


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
