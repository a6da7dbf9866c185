import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sobolev
from sobolev import directions
from tests.sobolev.examples import WAVE, dense, train, wave


def test_every_figure_against_numpy(fit, points, key):
    s, fixed = (
        fit.surrogate,
        sobolev.Reference(wave, sobolev.Empirical(points), names=WAVE.names),
    )
    report = sobolev.evaluate(s, fixed, key=key, order=3, samples=20)
    for order, ours in enumerate(s.derivatives(points, 3)):
        truth = np.asarray(dense(wave, order)(points), float)
        gap = np.asarray(ours) - truth
        np.testing.assert_allclose(
            report.rmse[order], np.sqrt(np.mean(gap**2)), rtol=0.02
        )
        if order:
            each, row = (
                np.sqrt(np.mean(gap[:, 1].reshape(20, -1) ** 2, 1)),
                report[order, "vol"],
            )
            size = np.sqrt(np.mean(truth[:, 1] ** 2))
            expected = [
                np.sqrt(np.mean(each**2)) / size,
                np.quantile(each**2, 0.99) ** 0.5,
                each.max(),
            ]
            np.testing.assert_allclose(
                [row.relative, row.p99, row.worst], expected, rtol=0.02
            )
            assert row.worst_point == tuple(points[each.argmax()])
    assert json.loads(json.dumps(report.to_dict()))["rows"][2]["input"] == "spot"
    assert "vol" in str(report) and "Only orders up to 2 were supervised" in str(report)


def test_label_noise_is_separated_from_the_error(fit, key):
    def noisy(x, key):
        return wave(x) + 1 + 3 * jax.random.normal(key)

    reference = sobolev.Reference(noisy, WAVE.inputs, stochastic=True)
    row = sobolev.evaluate(fit.surrogate, reference, key=key, order=0, samples=8192)[0]
    assert abs(row.rmse - 1) < 3 * row.standard_error < 0.3
    assert abs(row.noise - 3) < 0.1


@pytest.mark.filterwarnings("ignore:The function was not learnt")
def test_probes_and_captured_energy_in_many_dimensions(key):
    def f(x):
        return jnp.sum(jnp.sin(2 * x[:2]))

    points = np.random.default_rng(0).uniform(-1, 1, (256, 36)).astype("float32")
    reference = sobolev.Reference(f, sobolev.Empirical(points))
    s = train(
        reference,
        samples=256,
        steps=100,
        directions=directions.GradientPCA(1),
        audit=False,
    ).surrogate
    report = sobolev.evaluate(s, reference, key=key, order=3, samples=256, audit=False)
    for order, ours in enumerate(s.derivatives(points, 3)[2:], 2):
        exact = np.sqrt(np.mean((ours - dense(f, order)(points)) ** 2))
        assert (
            abs(report[order].rmse - exact)
            < 3 * report[order].standard_error
            < exact / 3
        )
    assert 0.4 < report.captured_energy < 0.6


def test_unsound_orders_are_not_scored(fit, key):
    kinked = sobolev.Reference(lambda x: jnp.maximum(x[0] - 100, 0), WAVE.inputs)
    report = sobolev.evaluate(fit.surrogate, kinked, key=key)
    assert len(report.rmse) == 2 and "kink" in str(report)


def test_inputs_in_another_order_are_refused(fit, key):
    swapped = dataclasses.replace(fit.surrogate, names=("vol", "spot"))
    with pytest.raises(ValueError, match="same order"):
        sobolev.evaluate(swapped, WAVE, key=key)


def test_history_has_test_errors(fit):
    history = fit.history
    assert history.test.shape == history.loss.shape == (len(history.step), 3)
    assert (history.test[-1] < history.test[0] / 10).all() and (
        np.diff(history.seconds) > 0
    ).all()
