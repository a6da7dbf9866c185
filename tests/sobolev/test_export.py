import json
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import sobolev
from sobolev.export import to_onnx
from tests.sobolev.examples import Gated, relative, table, train

WITHOUT_JAX = """
import sys
sys.modules["jax"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
names = [output.name for output in session.get_outputs()]
results = session.run(None, {"x": numpy.load("x.npy")})
numpy.savez("results.npz", **dict(zip(names, results)))
"""


def check(surrogate, path, x, **options):
    to_onnx(surrogate, path, **options)
    session = onnxruntime.InferenceSession(path)
    for rows in (x[:1], x):
        *found, inside = session.run(None, {"x": rows})
        for ours, theirs in zip(found, surrogate.derivatives(rows), strict=False):
            assert relative(ours, theirs) < 1e-4
        np.testing.assert_array_equal(inside, surrogate.in_domain(rows))
    return session


def test_in_a_process_without_jax(fit, points, tmp_path):
    points = np.vstack([points, np.float32([[300, 0.2]])])
    to_onnx(fit.surrogate, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", points)
    subprocess.run([sys.executable, "-c", WITHOUT_JAX], cwd=tmp_path, check=True)
    results = np.load(tmp_path / "results.npz")
    expected = fit.surrogate.derivatives(points)
    for name, ours in zip(("value", "gradient", "hessian"), expected, strict=True):
        assert relative(results[name], ours) < 1e-4
    assert results["in_domain"].tolist() == [True] * 20 + [False]


def test_options_and_metadata(fit, points, tmp_path):
    session = check(
        fit.surrogate, tmp_path / "m.onnx", points.astype(float), order=1, double=True
    )
    assert [x.name for x in session.get_outputs()] == ["value", "gradient", "in_domain"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == [
        "spot",
        "vol",
    ]


@pytest.mark.filterwarnings("ignore::sobolev.SobolevWarning")
@pytest.mark.parametrize("kind", ["default", "gated", "gelu"])
def test_several_outputs_and_a_huge_offset(kind, key, tmp_path):
    x, y, g = table()
    data = sobolev.Dataset(
        1e6 + x / 100,
        np.stack([y, x[:, 0] ** 2], 1),
        100 * np.stack([g, 2 * x * [1, 0, 0]], 1),
    )
    models = {
        "gated": Gated(3, 2, key),
        "gelu": eqx.nn.MLP(3, 2, 8, 2, jax.nn.gelu, key=key),
    }
    surrogate = train(data, model=models.get(kind), steps=50).surrogate
    check(surrogate, tmp_path / "m.onnx", 1e6 + table(7, seed=1)[0] / 100)


def test_an_unknown_operation_is_named_and_nothing_is_lost(fit, tmp_path):
    odd = eqx.tree_at(
        lambda s: s.core.model, fit.surrogate, lambda z: jnp.cumprod(z)[-1]
    )
    (path := tmp_path / "m.onnx").write_text("old")
    with pytest.raises(ValueError, match="`cumprod`"):
        to_onnx(odd, path)
    assert path.read_text() == "old"
