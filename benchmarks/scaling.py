"""Time and peak memory as inputs grow. Each run is a process of its own, from cold."""

import concurrent.futures
import multiprocessing
import os
import resource

import jax
import jax.numpy as jnp
import numpy as np

import sketchops as so
import sobolev
from sobolev import directions, problems

from .catalogue import PROBLEMS
from .studies import figures, main, timed


def ridges(dim):
    weights = (
        np.random.default_rng(0).normal(size=(4, dim)).astype("float32") / dim**0.5
    )
    return sobolev.Reference(
        lambda x: jnp.sin(jnp.dot(weights, x)).prod(), sobolev.Normal(np.zeros(dim), 1)
    )


def train(dim, samples, **options):
    return sobolev.train(ridges(dim), key=jax.random.key(0), samples=samples, **options)


def label(dim=50, rank=4, paths=100):
    reference, rule = problems.bachelier(dim, paths=paths), directions.RandSVD(rank)
    sobolev.label(reference, key=jax.random.key(0), directions=rule)


def eigh(points=2_000, dim=2_000, rank=5):
    key = jax.random.key(0)
    x, scales = jax.random.normal(key, (points, 32)), 1 / jnp.arange(1, dim // 32 + 1)

    def loss(w, x):
        return scales @ jax.nn.softplus(w @ (x / jnp.arange(1, 33)))

    w = jax.random.normal(key, (dim // 32, 32))
    so.eigh(so.HessianOperator(loss, w, x, in_axes=(None, 0)), rank, key=key)


def million_parameters():
    from .bench_sketchops import hessian_case

    so.eigh(hessian_case("a million parameters")[0](), 10, key=jax.random.key(0))


def protocol(name):
    PROBLEMS[name].protocol("RandSVD")


JOBS = {
    "train: d=100, 8,192 points": (train, {"dim": 100, "samples": 8192}),
    "train: d=100, 81,920 points": (train, {"dim": 100, "samples": 81_920}),
    "train: d=100, a million points": (train, {"dim": 100, "samples": 10**6}),
    "train: d=500, 8,192 points": (train, {"dim": 500, "samples": 8192}),
    "train: d=5,000, 8,192 points": (train, {"dim": 5000, "samples": 8192}),
    "label: d=50, rank 4, 100 paths": (label, {}),
    "label: rank 40": (label, {"rank": 40}),
    "label: 1,000 paths": (label, {"paths": 1000}),
    "eigh: 2,000 points, d=2,000, rank 5": (eigh, {}),
    "eigh: 20,000 points": (eigh, {"points": 20_000}),
    "eigh: d=20,000": (eigh, {"dim": 20_000}),
    "eigh: rank 50": (eigh, {"rank": 50}),
    "eigh: a million parameters": (million_parameters, {}),
    **{
        f"protocol: {name}": (protocol, {"name": name})
        for name in ("bachelier", "cubic", "heston", "bachelier-50")
    },
}


def _measure(job, options):
    seconds = timed(job, **options)[1]
    return {
        "seconds": seconds,
        "bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


def _label_on(cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    jax.config.update("jax_num_cpu_devices", cores)
    options = {
        "key": jax.random.key(0),
        "audit": False,
        "mesh": jax.make_mesh((cores,), ("points",)),
    }
    reference = problems.heston()
    sobolev.label(reference, **options)
    return {"seconds": timed(sobolev.label, reference, **options)[1]}


def in_new_process(f, *args):
    with concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn")
    ) as pool:
        return pool.submit(f, *args).result()


def growth(study):
    for i, (name, job) in enumerate(JOBS.items()):
        found = study.medians(
            str(i), lambda _, job=job: in_new_process(_measure, *job), seeds=1
        )
        yield {
            "Job": name,
            "Seconds": figures(found["seconds"]),
            "Peak GB": figures(found["bytes"], 1e-9),
        }


def cores(study):
    """Labelling the Heston basket, warm, with one device on each core."""
    for count in (1, 2):
        found = study.medians(
            str(count), lambda _, n=count: in_new_process(_label_on, n), seeds=2
        )
        yield {"Cores": count, "Seconds": figures(found["seconds"])}


if __name__ == "__main__":
    main(growth, cores, description=__doc__)
