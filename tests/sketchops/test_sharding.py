import os
import subprocess
import sys

SCRIPT = """
import re
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
import sketchops as so

def f(x, y):
    return jnp.sum(jnp.tanh(x * y) ** 3)

rng = np.random.default_rng(0)
xs, ys = rng.normal(size=(2, 4 * 23, 3)).astype("float32")
block = np.eye(3, dtype="float32")
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    shard = lambda a: jax.device_put(a, NamedSharding(mesh, P("data")))
    for x, axis in ((xs, 0), (xs[0], None)):
        dense = np.asarray(jax.vmap(jax.hessian(f), (axis, 0))(x, ys))
        options = dict(in_axes=(axis, 0), chunk_size=16)
        with jax.set_mesh(mesh):
            args = (x if axis is None else shard(x), shard(ys))
            def product(*args):
                return so.matmat(so.HessianOperator(f, *args, **options), block)
            text = jax.jit(product).lower(*args).compile().as_text()
            assert "all-gather" not in text
            assert len(re.findall(r" all-reduce(-start)?\\(", text)) == 1
            np.testing.assert_allclose(product(*args), dense.mean(0), atol=1e-5)
            op = so.HessianOperator(f, *args, **options)
            np.testing.assert_allclose(op.pointwise(block), dense, atol=1e-4)
            values = so.randsvd(op, 3, key=jax.random.key(0)).s
        np.testing.assert_allclose(values, np.linalg.svdvals(dense.mean(0)), atol=1e-5)

    points, scales = rng.normal(size=(32, 60)).astype("float32"), 0.7 ** np.arange(60)
    with jax.set_mesh(mesh):
        op = so.HessianOperator(lambda x: scales @ x**4, shard(points), in_axes=0)
        found = so.eigh(op, 3, key=jax.random.key(0), block_size=1).values
    expected = np.sort(12 * scales * np.mean(points**2, 0))[:-4:-1]
    np.testing.assert_allclose(found, expected, rtol=1e-3)
"""


def test_a_sharded_batch_stays_sharded():
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
