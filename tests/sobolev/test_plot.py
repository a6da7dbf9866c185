import matplotlib.pyplot as plt
import numpy as np
import pytest

import sobolev
from sobolev import plot, problems
from sobolev.__main__ import main
from tests.sobolev.examples import WAVE


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_error_curves_and_names_that_stay_text(fit):
    name = r"_cost in $\US$"
    figure = plot.errors({name: [fit, fit.history]}, by="seconds")
    figure.canvas.draw()
    np.testing.assert_allclose(
        figure.axes[2].lines[0].get_ydata(), fit.history.test[:, 2]
    )
    assert figure.legends[0].get_texts()[0].get_text() == name


def test_weights(fit):
    lines = plot.weights(fit).axes[0].lines
    np.testing.assert_allclose(sum(line.get_ydata() for line in lines), 1, rtol=1e-5)


def test_derivatives(fit, key):
    true, ours = (
        plot.derivatives(fit.surrogate, WAVE, key=key)
        .axes[1]
        .collections[0]
        .get_offsets()
        .T
    )
    assert np.corrcoef(true, ours)[0, 1] > 0.999


def test_spectrum(key):
    unit = sobolev.Reference(problems.ellipsoid(4).f, sobolev.Normal(np.zeros(4), 1))
    curve = plot.spectrum(unit, key=key, samples=4096).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(curve, [8, 6, 4, 2], rtol=0.1)


def test_the_command(tmp_path, capsys):
    path = tmp_path / "fit.png"
    main(
        ["cubic", "--order=2", "--directions=randsvd", "--steps=500", f"--plot={path}"]
    )
    assert "second" in capsys.readouterr().out and path.read_bytes().startswith(
        b"\x89PNG"
    )


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--plot=fit.txt"], "fit.png"),
        (["--directions=pca", "--rank=9"], "from 1 to 7"),
    ],
)
def test_the_command_names_a_bad_argument(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
