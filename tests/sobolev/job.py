"""A training job for the tests that stop it, or spread it over devices and processes.

Usage: job.py FOLDER STOP DEVICES [PORT INDEX]. STOP is `never`, or a signal and the
start of the file name after whose checkpoint the job sends it to itself.
"""

import os
import pathlib
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

import sobolev

folder, stop, devices, *process = sys.argv[1:]
folder, counted = pathlib.Path(folder), []
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(devices))
if process:
    address = f"127.0.0.1:{process[0]}"
    jax.distributed.initialize(
        address,
        2,
        int(process[1]),
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=10,
    )


def watch(name, start):
    while not any(folder.glob(f"checkpoint/{start}*")):
        time.sleep(0.001)
    os.kill(os.getpid(), getattr(signal, name))


def slow(x):
    if jax.device_count() == 1:
        jax.debug.callback(lambda x: (counted.append(1), time.sleep(0.002)), x)


def f(x, key):
    slow(x)
    return jnp.sin(x[0] * x[1]) + x[2] ** 3 + 0.001 * x[0] * jax.random.normal(key)


if stop != "never":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=watch, args=stop.split(":"), daemon=True).start()
many = jax.device_count() > 1
fit = sobolev.train(
    sobolev.Reference(f, sobolev.Uniform(-np.ones(3), 1), stochastic=True),
    key=jax.random.key(0),
    samples=256,
    batch_size=32,
    directions=sobolev.directions.Streaming(2, oversample=0),
    steps=800 if many else None,
    audit=False,
    mesh=jax.make_mesh((jax.device_count(),), ("batch",)) if many else None,
    checkpoint=folder / "checkpoint",
)
np.savez(
    folder / f"result-{jax.process_index()}.npz",
    gradient=fit.surrogate.gradient(fit.dataset.x),
    labels=fit.dataset.hessian.products,
    x=fit.dataset.x,
    calls=len(counted),
)
