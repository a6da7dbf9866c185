"""Between JAX's keys and NumPy's generators, whose draws need no compilation."""

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32


def seed_of(key: PRNGKeyArray) -> list[int]:
    return np.asarray(jax.random.key_data(key)).tolist()


def draw_key_data(
    rng: np.random.Generator, *shape: int
) -> UInt32[np.ndarray, "*shape 2"]:
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def as_key(data: UInt32[Array | np.ndarray, "*shape 2"]) -> Array:
    words = jax.device_put(data) if isinstance(data, np.ndarray) else data
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def draw_key(rng: np.random.Generator) -> PRNGKeyArray:
    return as_key(draw_key_data(rng))
