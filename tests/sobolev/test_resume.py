"""Real processes that are killed, and resume from their checkpoints."""

import pathlib
import shutil
import signal
import socket
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sobolev
from tests.sobolev.examples import WAVE, relative, table, train

JOB = pathlib.Path(__file__).with_name("job.py")


def start(folder, stop="never", devices=1, *process):
    return subprocess.Popen(
        [sys.executable, JOB, *map(str, (folder, stop, devices, *process))]
    )


def pair(folder, second_stop="never"):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    jobs = [
        start(folder, stop, 1, port, i) for i, stop in enumerate(["never", second_stop])
    ]
    try:
        return [job.wait(timeout=180) for job in jobs]
    finally:
        for job in jobs:
            job.kill()


def result(folder, process=0):
    return np.load(folder / f"result-{process}.npz")


def test_killed_in_labelling_and_in_training(tmp_path, capfd):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert start(whole).wait() == 0
    assert start(broken, "SIGKILL:labels").wait() == -signal.SIGKILL
    # JAX wraps the interrupt in its own error if it lands in the job's callback.
    assert start(broken, "SIGINT:labels-0000002").wait() != 0
    assert "KeyboardInterrupt" in capfd.readouterr().err
    assert start(broken, "SIGKILL:training").wait() == -signal.SIGKILL
    assert start(broken).wait() == 0
    for name in ("labels", "gradient"):
        np.testing.assert_array_equal(result(broken)[name], result(whole)[name])
    assert (
        result(broken)["calls"] <= 32 < result(whole)["calls"]
    )  # Only the fingerprint.


def test_two_processes_fail_together_and_resume(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert pair(whole) == [0, 0]
    first, second = pair(broken, "SIGKILL:training")
    assert first != 0 and second == -signal.SIGKILL
    assert pair(broken) == [0, 0]
    for process in (0, 1):
        np.testing.assert_array_equal(
            result(broken, process)["gradient"], result(whole)["gradient"]
        )
    a, b, c = result(whole)["x"].T
    exact = np.stack([b * np.cos(a * b), a * np.cos(a * b), 3 * c**2], axis=1)
    assert relative(result(whole)["gradient"], exact) < 0.01


def test_a_version_1_checkpoint_resumes(tmp_path):
    """The folder was stopped after 400 of its 1,000 steps."""
    shutil.copytree(JOB.parent / "fixtures/checkpoint-v1", tmp_path, dirs_exist_ok=True)
    labels = {path: path.stat().st_mtime_ns for path in tmp_path.glob("labels*")}
    reference = sobolev.Reference(
        lambda x: jnp.sin(x[0] - x[1]), sobolev.Uniform([0, 0], 2)
    )
    fit = train(reference, samples=64, checkpoint=tmp_path)
    assert labels == {
        path: path.stat().st_mtime_ns for path in tmp_path.glob("labels*")
    }
    assert fit.history.seconds[0] == pytest.approx(3.361494)
    x = fit.dataset.x
    assert relative(fit.surrogate.gradient(x)[:, 0], np.cos(x[:, 0] - x[:, 1])) < 0.01


def test_resuming_where_eigenvectors_have_other_signs(tmp_path, monkeypatch):
    data, eigh = sobolev.Dataset(*table()), np.linalg.eigh
    first = train(data, checkpoint=tmp_path).surrogate
    monkeypatch.setattr(np.linalg, "eigh", lambda a: (eigh(a)[0], -eigh(a)[1]))
    second = train(data, checkpoint=tmp_path).surrogate
    np.testing.assert_array_equal(second.gradient(data.x), first.gradient(data.x))
    (tmp_path / "frame.safetensors").unlink()
    with pytest.raises(ValueError, match="machine that wrote it"):
        train(data, checkpoint=tmp_path)
    monkeypatch.undo()
    assert eqx.tree_equal(train(data, checkpoint=tmp_path).surrogate, first)


def test_other_settings_are_refused_and_nothing_is_overwritten(tmp_path):
    data = sobolev.Dataset(*table())
    train(data, checkpoint=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for source, options, name in [
        (data, {"key": jax.random.key(1)}, "key"),
        (data, {"steps": 999}, "steps"),
        (data, {"optimizer": optax.sgd(0.1)}, "optimizer"),
        (data[1:], {}, "dataset"),
        (WAVE, {}, "function"),
    ]:
        with pytest.raises(ValueError, match=f"different settings:.*{name}"):
            train(source, checkpoint=tmp_path, **options)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="holds other files"):
        train(data, checkpoint=JOB.parent)
