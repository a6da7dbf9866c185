"""Random probes that cost one kernel, from a seed that `jax.random` draws.

Each call of `jax.random` is a loop that takes a fifth of a second to compile, and an
iteration draws in several places. This is SplitMix (Steele, Lea and Flood, 2014).
"""

import math

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, UInt32

Seed = UInt32[Array, ""]


def seed_from(key: PRNGKeyArray) -> Seed:
    return jax.random.bits(key, dtype="uint32")


def next_seed(seed: Seed, index: Array) -> UInt32[Array, "..."]:
    """An unrelated seed for each index."""
    x = seed + (index.astype("uint32") + 1) * np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise(seed: Seed, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Entries that are uniform between -1 and 1."""
    bits = next_seed(seed, jax.lax.iota("uint32", math.prod(shape)))
    return bits.view("int32").astype(dtype).reshape(shape) * 2.0**-31
