"""The thesis's eight variants on each of its problems, with tables and figures."""

import dataclasses
import functools

import jax
import matplotlib.pyplot as plt
import numpy as np

import sobolev
from sobolev import directions, plot

from .baseline import Baseline
from .catalogue import PROBLEMS, errors
from .studies import figures, main


def test_labels(reference):
    """A few exact labels, which are cheap enough to score throughout training."""
    exact = sobolev.Reference(reference.truth.f, reference.test_inputs)
    rule = directions.Random(min(reference.dim, 8))
    return sobolev.label(
        exact, key=jax.random.key(1), samples=256, directions=rule, audit=False
    )


def reproduce(problem, study):
    test = functools.cache(lambda seed: test_labels(problem.instance(seed)))

    def measure(variant, seed):
        fit = problem.protocol(variant, seed, audit=False, test=test(seed))
        found = errors(fit.surrogate, problem.instance(seed))
        return dataclasses.asdict(fit.history) | {"errors": found}

    histories = {}
    for variant in problem.variants():
        runs = study.runs(variant, functools.partial(measure, variant))
        mean = np.mean(runs.pop("errors"), axis=0) * 1e3
        histories[variant] = [
            sobolev.History(*map(np.array, fields))
            for fields in zip(*runs.values(), strict=True)
        ]
        published = problem.published.get(variant)
        yield {
            "Variant": variant,
            "Mean errors": figures(mean),
            "Published": figures(published, digits=3) if published else "",
            "Worst ratio": figures(max(mean / published)) if published else "",
        }
    for by in ("step", "seconds"):
        plot.errors(histories, by=by).savefig(study.folder / f"errors by {by}.png")
    plt.close("all")


def parity(study):
    """The errors of the fast protocol beside the baseline's, on the same test points."""
    for name, seeds in {
        "bachelier": 5,
        "cubic": 5,
        "heston": 1,
    }.items():
        problem = PROBLEMS[name]

        def measure(seed, problem=problem):
            reference = problem.instance(seed)
            x = reference.test_inputs.sample(jax.random.key(1), 1024)

            def derivatives(f):
                each = (f, jax.grad(f), jax.hessian(f))
                return jax.jit(
                    lambda x: jax.lax.map(
                        lambda x: [g(x) for g in each], x, batch_size=32
                    )
                )(x)

            truth = derivatives(reference.truth.f)
            found = {
                "ours": problem.protocol("RandSVD", seed).surrogate.derivatives(x),
                "baseline": derivatives(
                    Baseline(
                        reference, problem.rank, problem.oversample, seed=seed
                    ).run()
                ),
            }
            return {
                who: [
                    np.sqrt(np.mean((a - b) ** 2))
                    for a, b in zip(parts, truth, strict=True)
                ]
                for who, parts in found.items()
            }

        runs = study.runs(name, measure, seeds)
        yield {
            "Problem": name,
            "Seeds": seeds,
            "Ours": figures(np.median(runs["ours"], 0), 1e3),
            "Baseline": figures(np.median(runs["baseline"], 0), 1e3),
            "Baseline's worst": figures(np.max(runs["baseline"], 0), 1e3),
        }


def balancing(study):
    """Third order on one-path labels, under each way of weighting the orders."""
    problem = PROBLEMS["bachelier-1-path"]
    for balance in (
        sobolev.StaticWeights(),
        sobolev.LearntWeights(),
        sobolev.NoiseWeights(),
    ):

        def measure(seed, balance=balance):
            fit = problem.protocol("third order", seed, balance=balance, audit=False)
            plot.weights(fit).savefig(study.folder / f"{type(balance).__name__}.png")
            return {
                "errors": errors(fit.surrogate, problem.instance(seed)),
                "weights": fit.history.weights[-1],
            }

        found = study.medians(name := type(balance).__name__, measure)
        yield {
            "Balance": name,
            "Errors": figures(found["errors"], 1e3),
            "Last weights": figures(found["weights"]),
        }


def stability(study):
    """200,000 steps of learnt weights on a quadratic, whose third derivative is zero."""
    problem = PROBLEMS["ellipsoid"]

    def measure(seed):
        options = {"balance": sobolev.LearntWeights(), "steps": 200_000, "audit": False}
        fit = problem.protocol("third order", seed, **options)
        return {
            "errors": errors(fit.surrogate, problem.instance(seed)),
            "finite": np.isfinite(fit.history.loss).all(),
        }

    runs = study.runs("ellipsoid", measure)
    yield {
        "Always finite": all(runs["finite"]),
        "Worst errors": figures(np.max(runs["errors"], 0), 1e3),
    }


def power_steps(study):
    for name in ("bachelier-1-path", "cubic", "rosenbrock"):
        problem, row = PROBLEMS[name], {"Problem": name}
        for steps in (0, 2):
            rule = directions.RandSVD(problem.rank, problem.oversample, steps)

            def measure(seed, problem=problem, rule=rule):
                fit = problem.protocol("RandSVD", seed, directions=rule, audit=False)
                return {"errors": errors(fit.surrogate, problem.instance(seed), 2)}

            row[f"{steps} steps"] = figures(
                study.medians(f"{name} {steps}", measure)["errors"], 1e3
            )
        yield row


if __name__ == "__main__":
    studies = {
        name: functools.partial(reproduce, problem)
        for name, problem in PROBLEMS.items()
    }
    main(parity, balancing, stability, power_steps, description=__doc__, **studies)
