import os
import subprocess
import sys

SCRIPT = """
import jax, numpy as np, optax, sobolev
from jax.sharding import AxisType
jax.config.update("jax_disable_most_optimizations", True)

reference, sgd = sobolev.problems.bachelier(3, paths=2), optax.sgd(0.05)
def run(mesh):
    fit = sobolev.train(
        reference, key=jax.random.key(0), samples=250, steps=50, audit=False, mesh=mesh,
        directions=sobolev.directions.RandSVD(1, 1), optimizer=sgd,
    )
    labels = fit.dataset
    return labels.y, labels.hessian.products, *fit.surrogate.derivatives(labels.x)

single = run(None)
explicit = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
with jax.set_mesh(explicit):
    inside = run(explicit)
for spread in (run(jax.make_mesh((4,), ("data",), (AxisType.Auto,))), inside):
    for a, b in zip(single, spread):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(a).max())
"""


def test_four_devices_match_one():
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
