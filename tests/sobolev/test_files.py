import json
import pathlib
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import sobolev
from tests.sobolev.examples import Gated, relative, table, train

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
NEW_PROCESS = """
import jax, numpy, sobolev
jax.config.update("jax_disable_most_optimizations", True)  # As in this process.
s = sobolev.load("fit.safetensors")
numpy.savez("results.npz", *s.derivatives(numpy.load("x.npy")), names=s.names)
"""


def test_a_new_process_gives_identical_outputs(fit, points, tmp_path):
    fit.surrogate.save(tmp_path / "fit.safetensors")
    np.save(tmp_path / "x.npy", points)
    subprocess.run([sys.executable, "-c", NEW_PROCESS], cwd=tmp_path, check=True)
    results = np.load(tmp_path / "results.npz")
    assert results["names"].tolist() == ["spot", "vol"]
    for i, ours in enumerate(fit.surrogate.derivatives(points)):
        np.testing.assert_array_equal(results[f"arr_{i}"], ours)


def test_version_1_files_open():
    s, data = (
        sobolev.load(FIXTURES / f"{kind}-v1.safetensors")
        for kind in ("surrogate", "dataset")
    )
    expected = json.loads((FIXTURES / "surrogate-v1.json").read_text())
    assert s.names == data.names == ("spot", "vol") and s.output_names == (
        "call",
        "put",
    )
    assert (s.order, data.order, len(data)) == (3, 3, 4)
    for ours, stored in zip(s.derivatives(data.x, 3), expected, strict=True):
        assert relative(ours, stored) < 1e-4
    assert (
        s.in_domain(data.x).all() and relative(s.gradient(data.x), data.gradient) < 0.01
    )


def test_a_dataset_comes_back_whole(fit, tmp_path):
    x, y, g = table(9)
    g[0, 0] = np.nan
    stored = sobolev.Dataset(x, y, g, weights=y**2, names=["σ", 'a"b', "=1"])  # noqa: RUF001
    for data in (fit.dataset, stored):
        data.save(tmp_path / "data")
        loaded = sobolev.load(tmp_path / "data")
        assert jax.tree.structure(loaded) == jax.tree.structure(data)
        for a, b in zip(jax.tree.leaves(loaded), jax.tree.leaves(data), strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.filterwarnings("ignore:The function was not learnt")
def test_supplied_models(key, tmp_path):
    data, path = sobolev.Dataset(*table()), tmp_path / "fit"
    s = train(
        data, model=eqx.nn.MLP(3, "scalar", 5, 2, jax.nn.gelu, key=key), steps=5
    ).surrogate
    s.save(path)
    np.testing.assert_array_equal(sobolev.load(path)(data.x), s(data.x))
    s = train(data, model=Gated(3, 1, key), steps=5).surrogate
    s.save(path)
    np.testing.assert_array_equal(
        sobolev.load(path, like=Gated(3, 1, key))(data.x), s(data.x)
    )
    with pytest.raises(ValueError, match=r"Gated.*like="):
        sobolev.load(path)
    with pytest.raises(ValueError, match="does not match"):
        sobolev.load(path, like=Gated(4, 1, key))


def test_bad_files_say_which_they_are(tmp_path):
    good, zeros = (
        (FIXTURES / "surrogate-v1.safetensors").read_bytes(),
        {"x": np.zeros(1)},
    )
    newer = {"format": "sobolev.surrogate", "version": "2"}
    for content, message in [
        (good[:-10], "truncated"),
        (good[:100], "truncated"),
        (b"", "truncated"),
        (b"PK\x03\x04 a zip archive", "another program"),
        (safetensors.numpy.save(zeros), "another program"),
        (safetensors.numpy.save(zeros, newer), "newer format version 2"),
    ]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            sobolev.load(tmp_path / "file")


def test_a_failed_save_keeps_the_old_file(fit, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "fit").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit.surrogate.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
