import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sobolev
from tests.sobolev.examples import WAVE


@pytest.fixture(scope="session")
def fit():
    """One short default fit of two named inputs, for the tests that only read it."""
    return sobolev.train(
        WAVE, key=jax.random.key(0), samples=1024, steps=1500, test=WAVE
    )


@pytest.fixture
def points():
    return np.asarray(WAVE.inputs.sample(jax.random.key(1), 20), jnp.float32)
