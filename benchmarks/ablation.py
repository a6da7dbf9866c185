"""What each order, direction rule and mechanism of the default call is worth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sobolev
from sobolev import Coordinates, directions

from .catalogue import PROBLEMS, Problem, errors
from .studies import figures, main
from .unseen import FUNCTIONS

CASES = {name: PROBLEMS[name] for name in ("bachelier-1-path", "heston", "cubic")}
CASES["soft best-of"] = Problem(lambda: FUNCTIONS["soft best-of"], 5, 5)
SECONDS, PASSES = 2.0, 2**16


def variants(problem):
    """Each one's options, and the passes over the reference that a point costs.

    A value is one pass, a gradient two more, a Hessian product four, and a third-order
    product eight.
    """
    d, k, p = problem.reference.dim, problem.rank, problem.oversample
    sketch = directions.RandSVD(k, p)
    second = 3 + 4 * (k + 2 * (k + p))
    return {
        "values": ({"order": 0}, 1),
        "first order": ({"order": 1}, 3),
        "random": ({"directions": directions.Random(k)}, 3 + 4 * k),
        "RandSVD": ({"directions": sketch}, second),
        "default": ({}, None),
        "full Hessian": ({"directions": directions.Full()}, 3 + 4 * d),
        "default, order 3": ({"order": 3}, None),
    }


def measure(problem, options, seed):
    reference = problem.instance(seed)
    train = functools.partial(
        sobolev.train, reference, key=jax.random.key(seed), audit=False, **options
    )
    if "time_budget" in options and seed == 0:
        train()  # Compilation is not counted.
    return {"errors": errors(train().surrogate, reference, 2)}


def compare(study, options_of):
    rows = {}
    for name, problem in CASES.items():
        for variant, options in options_of(problem).items():
            found = study.medians(
                f"{name} {variant}", functools.partial(measure, problem, options)
            )
            rows.setdefault(variant, {"Variant": variant})[name] = figures(
                found["errors"], 1e3
            )
    return rows.values()


def equal_time(study):
    """8,192 points, and two seconds for labelling and training."""
    return compare(
        study,
        lambda p: {
            v: options | {"time_budget": SECONDS}
            for v, (options, _) in variants(p).items()
        },
    )


def equal_cost(study):
    """As many points as 65,536 passes over the reference can label."""

    def options_of(problem):
        found = {}
        for variant, (options, cost) in variants(problem).items():
            if cost is None:
                pilot = sobolev.label(
                    problem.reference,
                    key=jax.random.key(0),
                    samples=256,
                    audit=False,
                    **options,
                )
                cost = 3 + sum(
                    2**n * x.products.shape[-1] for n, x in pilot.higher.items()
                )
            found[variant] = options | {
                "samples": max(PASSES // cost, 1),
                "steps": 4000,
            }
        return found

    return compare(study, options_of)


def mechanisms(study):
    """The default call, with one part at a time taken out."""
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, 200, 6400))
    without = {
        "default": {},
        "Adam for SOAP": {"optimizer": adam, "steps": 6400},
        "static weights": {"balance": sobolev.StaticWeights()},
        "no reduction": {"coordinates": Coordinates(reduce=False)},
        "one long round": {"steps": 12800},
    }
    return compare(study, lambda problem: without)


def special(study):
    """Mechanisms that only some problems call on."""
    cov = 0.999 + 0.001 * np.eye(4)
    spreads = sobolev.Reference(
        lambda x: jnp.sin(20 * (x[:-1] - x[1:])).sum() * jnp.cos(x[0]),
        sobolev.Normal(np.zeros(4), cov),
    )
    noisy = sobolev.Reference(
        lambda x, key: jnp.sum(jnp.sin(x) + x * jax.random.normal(key, x.shape)),
        sobolev.Uniform(-np.ones(10), 1),
        stochastic=True,
        exact=lambda x: jnp.sin(x).sum(),
    )
    for name, problem, off in [
        (
            "whitening, on spreads",
            Problem(lambda: spreads, 1, 1),
            {"coordinates": Coordinates(whiten=False)},
        ),
        (
            "trend, on the ellipsoid",
            PROBLEMS["ellipsoid"],
            {"coordinates": Coordinates(trend=False)},
        ),
        ("rounds, on noisy sines", Problem(lambda: noisy, 1, 1), {"steps": 6400}),
    ]:
        row = {"Mechanism": name}
        for label, options in ("With", {}), ("Without", off):
            found = study.medians(
                f"{name} {label}", functools.partial(measure, problem, options)
            )
            row[label] = figures(found["errors"], 1e3)
        yield row


if __name__ == "__main__":
    main(equal_time, equal_cost, mechanisms, special, description=__doc__)
