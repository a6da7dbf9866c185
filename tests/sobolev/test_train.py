import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import sobolev
from sobolev import directions, problems
from tests.helpers import compilations
from tests.sobolev.examples import WAVE, Gated, dense, relative, table, train

DATA = sobolev.Dataset(*table())
BASKET, ONE_PATH = problems.bachelier(), problems.bachelier(paths=1)


def errors(fit, reference, **options):
    return sobolev.evaluate(
        fit.surrogate, reference, key=jax.random.key(1), **options
    ).rmse


def test_the_default_call_nears_the_limit_of_the_dtype(dtype, key):
    fit = sobolev.train(BASKET, key=key)
    assert fit.order == 2 and fit.learnt and fit.surrogate.model.in_size == 1
    assert (errors(fit, BASKET) < {"float32": 1e-5, "float64": 1e-6}[dtype]).all()


def test_noisy_labels_are_averaged(key):
    assert (
        errors(sobolev.train(ONE_PATH, key=key), ONE_PATH) < [2.3e-3, 1.1e-3, 1.2e-3]
    ).all()


def test_the_thesis_protocol_and_a_second_call_that_compiles_nothing():
    def run(seed):
        key = jax.random.key(seed)
        return sobolev.train(
            BASKET, key=key, order=3, samples=8192, batch_size=128, steps=3000,
            validation=0.0,
            directions=directions.RandSVD(rank=1, oversample=1), optimizer=adam,
            model=eqx.nn.MLP(7, "scalar", 20, 3, jax.nn.silu, key=key),
        )  # fmt: skip

    adam = optax.adam(1e-3)
    fit = run(0)
    assert fit.history.step[-1] == 3000 and fit.history.loss.shape[1] == 4
    assert (errors(fit, BASKET) < 0.015).all()
    with compilations() as compiled:
        run(1)
    assert not compiled


def test_the_same_key_gives_the_same_result_as_labelling_first(key):
    direct = train(WAVE, samples=1024, steps=300).surrogate
    staged = train(sobolev.label(WAVE, key=key, samples=1024), steps=300).surrogate
    assert eqx.tree_equal(direct, staged)


@pytest.mark.parametrize("custom", [False, True])
def test_third_order_with_several_outputs(custom, key):
    def f(x):
        return jnp.stack([jnp.sin(x[0] * x[1]), 1e3 * jnp.exp(x[0] - x[1])])

    reference = sobolev.Reference(f, sobolev.Uniform([-1, -1], 1))
    fit = train(
        reference,
        order=3,
        samples=512,
        steps=2000,
        balance=sobolev.StaticWeights(),
        model=Gated(2, 2, key) if custom else None,
    )
    x = fit.dataset.x
    for j in range(2):
        assert relative(fit.surrogate.third(x)[:, j], dense(f, 3)(x)[:, j]) < 0.15


def test_fresh_samples_carry_the_streaming_state():
    seen = []

    class Counting(directions.Streaming):
        def init(self, curvature, key):
            return super().init(curvature, key), jnp.zeros((), int)

        def select(self, curvature, state, key):
            jax.debug.callback(lambda count: seen.append(int(count)), state[1])
            chosen, basis = super().select(curvature, state[0], key)
            return chosen, (basis, state[1] + 1)

    fit = train(ONE_PATH, samples=512, steps=400, resample=True, directions=Counting(1))
    assert sorted(seen) == list(range(404))
    replayed = train(ONE_PATH, samples=512, steps=400)
    assert errors(fit, ONE_PATH)[1] < errors(replayed, ONE_PATH)[1]


def test_a_fit_can_be_continued():
    first = train(DATA, steps=200)
    second = train(DATA, start=first)
    assert second.errors[1] < first.errors[1] / 2
    spoilt = train(DATA, start=second, steps=3)
    assert eqx.tree_equal(spoilt.surrogate, second.surrogate)


def test_a_time_budget_that_is_already_spent_ends_after_one_round():
    short, usual = (train(DATA, steps=None, time_budget=t) for t in (1e-3, None))
    assert short.learnt and short.history.step[-1] < usual.history.step[-1] / 4


def test_divergence_is_recovered_from_or_raised():
    with pytest.warns(sobolev.SobolevWarning, match="recovered"):
        assert train(DATA, optimizer=optax.sgd(30.0)).errors[0] < 0.2
    with pytest.raises(RuntimeError, match="diverged"):
        train(DATA, optimizer=optax.sgd(1e12))


def test_collapse_is_raised(key):
    model = eqx.nn.MLP(3, "scalar", 8, 2, jax.nn.relu, key=key)
    dead = eqx.tree_at(lambda m: m.layers[1].bias, model, jnp.full(8, -1e3))
    with pytest.raises(RuntimeError, match="collapsed"):
        train(DATA, model=dead, steps=300)


def test_an_unlearnt_function_is_reported(key):
    with pytest.warns(sobolev.SobolevWarning, match="not learnt"):
        fit = train(problems.ackley(), samples=1024, steps=300, order=1)
    assert not fit.learnt
    assert "not learnt" in str(
        sobolev.evaluate(fit.surrogate, problems.ackley(), key=key, order=1)
    )


@pytest.mark.parametrize(
    "source, options, message",
    [
        (DATA, {"order": 2}, "labels end at order 1"),
        (DATA, {"samples": 10}, "`samples` is for labelling"),
        (DATA, {"time_budget": 1.0}, "not both"),
        (DATA, {"steps": 0}, "`steps`"),
        (DATA, {"validation": 1.0}, "`validation`"),
        (DATA, {"batch_size": 0}, "`batch_size`"),
        (WAVE, {"model": eqx.nn.Linear(3, 1, key=jax.random.key(0))}, r"shape \(2,\)"),
        (WAVE, {"model": eqx.nn.Linear(2, 4, key=jax.random.key(0))}, "give 1 values"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(ValueError, match=message):
        train(source, **options)
