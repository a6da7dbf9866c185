import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sobolev
from sobolev import problems
from tests.sobolev.examples import table, train

NAMES = ["spot", "vol", "rate"]


def on_path(payoff):
    def price(x, key):
        steps = 0.07 * jax.random.normal(key, (8,))
        return payoff(x[0] * jnp.exp(jnp.cumsum(steps)))

    return sobolev.Reference(price, sobolev.Uniform(0.7, 1.3), stochastic=True)


def on_square(f):
    return sobolev.Reference(f, sobolev.Uniform([-1, -1], 1))


CALL = on_path(lambda s: jnp.maximum(s[-1] - 1, 0))
CASES = {
    "call": (CALL, 1),
    "digital": (on_path(lambda s: jnp.where(s[-1] > 1, 1.0, 0.0)), 0),
    "barrier": (
        on_path(lambda s: jnp.where(s.max() < 1.3, jnp.maximum(s[-1] - 1, 0), 0)),
        0,
    ),
    "relu network": (
        on_square(eqx.nn.MLP(2, "scalar", 16, 2, key=jax.random.key(0))),
        1,
    ),
    "squared relu": (on_square(lambda x: jax.nn.relu(x[0] - x[1]) ** 2), 2),
    "smoothed call": (on_path(lambda s: problems.smooth_relu(s[-1] - 1, 0.05)), 3),
    "linear": (on_square(lambda x: 1e4 + x[0]), 3),
    "ripples": (on_square(lambda x: jnp.sin(40 * x[0]) * x[1]), 3),
}


@pytest.mark.parametrize("name", CASES)
def test_the_highest_sound_order(name, key):
    reference, order = CASES[name]
    assert sobolev.audit(reference, key=key).order == order


def test_the_point_is_on_the_kink(key):
    found = sobolev.audit(on_square(lambda x: jnp.abs(x[0] - 0.3) + x[1] ** 2), key=key)
    assert found.orders == (0, 1) and abs(found.point[0] - 0.3) < 1e-3


def test_training_warns_once_or_raises():
    with pytest.warns(sobolev.SobolevWarning, match="kink near.*smooth_relu") as caught:
        assert train(CALL, samples=1024, steps=300).order == 1
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"kink near.*order=1"):
        train(CALL, order=2)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda g: g * [1, -1, 1], "'vol' looks to have its sign flipped"),
        (lambda g: -g, "sign flipped"),
        (lambda g: g[:, [2, 1, 0]], "'(spot|rate)' and '(spot|rate)' look swapped"),
        (
            lambda g: g * [1, 1, 1e-4],
            r"'rate' would match if multiplied by about (9|1).*e\+0[34]",
        ),
        (lambda g: g * [100, 1, 1], "'spot' would match"),
        (lambda g: g * [0, 1, 1], "'spot' is zero"),
        (lambda g: np.roll(g, 1, axis=0), "shuffled"),
        (lambda g: g.T.reshape(g.shape), "shuffled"),
    ],
)
def test_wrong_stored_gradients_name_the_cause(spoil, message, noise):
    (x, y, g), rng = table(2000), np.random.default_rng(1)
    y, g = (a + noise * rng.normal(size=a.shape) for a in (y, g))
    with pytest.raises(ValueError, match=message):
        train(sobolev.Dataset(x, y, spoil(g), names=NAMES))


@pytest.mark.filterwarnings("ignore:The function was not learnt")
@pytest.mark.parametrize("seed", range(5))
def test_noisy_but_right_gradients_pass(seed):
    (x, y, g), rng = table(600, seed), np.random.default_rng(seed)
    y, g = (a + seed * rng.normal(size=a.shape) / 2 for a in (y, g))
    assert train(sobolev.Dataset(x, y, g), steps=1).order == 1


def test_a_kink_at_the_far_end_of_an_ordered_sampler(key):
    class Grid:
        def sample(self, key, n):
            return jnp.linspace(0, 1, n)

    reference = sobolev.Reference(lambda x: jnp.maximum(x[0] - 0.8, 0), Grid())
    with pytest.warns(sobolev.SobolevWarning, match="kink"):
        assert sobolev.label(reference, key=key).order == 1
