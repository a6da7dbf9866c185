"""The accuracy of the default call, against the thesis and against peers."""

import functools
import importlib.resources

import jax
import jax.numpy as jnp
import jenn
import numpy as np

import sobolev
from sobolev import problems

from .baseline import Baseline
from .catalogue import PROBLEMS, Problem, errors
from .studies import figures, main, timed
from .unseen import FUNCTIONS, engine_deck

TARGETS = {
    "bachelier": 50, "bachelier-1-path": 3, "bachelier-1000-paths": 5, "bachelier-50": 5,
    "heston": 10, "cubic": 10, "rosenbrock": 10, "ellipsoid": 10, "ackley": 1,
}  # fmt: skip


# On one-path labels the error varies several times over from seed to seed.
NOISY_SEEDS = 30


def _seeds(name):
    return NOISY_SEEDS if name.endswith("1-path") else None


def default_fit(problem, seed, **options):
    reference = problem.instance(seed)
    fit, seconds = timed(sobolev.train, reference, key=jax.random.key(seed), **options)
    found = errors(fit.surrogate, reference, max(fit.order, 2))
    return {"errors": found, "seconds": seconds, "learnt": fit.learnt}


def default(study):
    """Errors, and the time from cold beside that of the baseline's whole run."""
    for name, target in TARGETS.items():
        problem = PROBLEMS[name]

        def race(seed, problem=problem):
            reference = problem.reference
            jax.clear_caches()
            ours = timed(sobolev.train, reference, key=jax.random.key(seed))[1]
            jax.clear_caches()
            baseline = Baseline(reference, problem.rank, problem.oversample)
            compiling, running = baseline.times(1.0)
            return {
                "ours": ours,
                "baseline": compiling + running * problem.epochs / 100,
            }

        times = study.medians(f"{name} times", race, seeds=1)
        fit = functools.partial(default_fit, problem)
        second = study.medians(name, fit, _seeds(name))["errors"]
        best = np.array(problem.published["best"]) / 1e3
        yield {
            "Problem": name,
            "Errors": figures(second, 1e3),
            "Times below the best variant": figures(best[:3] / second),
            "Target": target,
            "Seconds": figures(times["ours"]),
            "Baseline's": figures(times["baseline"]),
        }


def third(study):
    for name in TARGETS:
        problem = PROBLEMS[name]
        fit = functools.partial(default_fit, problem, order=3)
        found = study.medians(name, fit, _seeds(name))["errors"][3]
        gain = problem.published["best"][3] / 1e3 / found
        yield {
            "Problem": name,
            "Error": figures(found, 1e3),
            "Times below": figures(gain),
        }


def one_path_labels(dim, samples, seed):
    """Huge and Savine's data: one antithetic pair, and an unsmoothed payoff."""
    reference = problems.bachelier(dim, paths=1, payoff=_relu, seed=seed)
    data = sobolev.label(reference, key=jax.random.key(seed), samples=samples, order=1)
    fit, seconds = timed(sobolev.train, data, key=jax.random.key(seed))
    return {
        "error": errors(fit.surrogate, reference, 0)[0],
        "seconds": seconds,
        "learnt": fit.learnt,
    }


def _relu(x):
    return jnp.maximum(x, 0)


def stored(study):
    for dim, samples, peer in ((7, 8192, 1.0), (20, 8192, 1.3), (50, 16384, 2.1)):
        found = study.medians(
            f"basket {dim}",
            functools.partial(one_path_labels, dim, samples),
            NOISY_SEEDS,
        )
        yield {
            "Assets": dim,
            "Labels": f"{samples:,}",
            "Value error": figures(found["error"], 1e3),
            "Huge and Savine": peer,
        }


def soundness(study):
    """Twenty seeds of the run that collapsed to a constant for Huge and Savine."""
    found = study.runs(
        "basket", functools.partial(one_path_labels, 50, 131_072), seeds=20
    )
    yield {
        "Learnt": f"{sum(found['learnt'])} of 20",
        "Value error: least / median / most": figures(
            np.quantile(found["error"], [0, 0.5, 1]), 1e3
        ),
    }


def split(data, seed):
    rows = np.random.default_rng(seed).permutation(len(data))
    return data[rows[: len(data) * 4 // 5]], data[rows[len(data) * 4 // 5 :]]


def ours_on(data, seed):
    train, test = split(data, seed)
    jax.clear_caches()
    fit, seconds = timed(sobolev.train, train, key=jax.random.key(seed))
    return {"errors": sobolev.evaluate(fit.surrogate, test).rmse, "seconds": seconds}


def jenn_on(data, seed):
    """With the settings of the airfoil example that comes with `smt`."""
    train, test = split(data, seed)
    net = jenn.NeuralNet([train.x.shape[1], 6, 6, 1])
    _, seconds = timed(
        net.fit, train.x.T, train.y[None], train.gradient.T[None], is_normalize=True,
        alpha=0.1, lambd=0.1, batch_size=256, epochs=5, max_iter=10,
        is_backtracking=True, random_state=seed,
    )  # fmt: skip
    gaps = (
        net.predict(test.x.T)[0] - test.y,
        net.predict_partials(test.x.T)[0].T - test.gradient,
    )
    return {"errors": [np.sqrt(np.mean(gap**2)) for gap in gaps], "seconds": seconds}


def airfoil(study):
    """CFD drag with adjoint gradients, by Bouhlel, He and Martins, as `smt` ships it."""
    folder = importlib.resources.files("smt") / "examples/airfoil_parameters"
    table, gradient = (
        np.loadtxt(folder / f"cd_{n}.csv", delimiter=";") for n in ("x_y", "dy")
    )
    data = sobolev.Dataset(table[:, :-1], table[:, -1], gradient)
    for name, method in (("sobolev", ours_on), ("JENN", jenn_on)):
        found = study.medians(name, functools.partial(method, data))
        yield {
            "Method": name,
            "Errors": figures(found["errors"], 1e3),
            "Seconds": figures(found["seconds"]),
        }


def unseen(study):
    """Problems on which no default was tuned. Errors are relative."""

    def relative(surrogate, source):
        report = sobolev.evaluate(
            surrogate, source, key=jax.random.key(12345), audit=False
        )
        return {"errors": [report[n].relative for n in range(len(report.rmse))]}

    for name, reference in FUNCTIONS.items():
        problem = Problem(lambda reference=reference: reference, 3, 5)

        def ours(seed, reference=reference):
            return relative(
                sobolev.train(reference, key=jax.random.key(seed)).surrogate, reference
            )

        def thesis(seed, problem=problem):
            return relative(
                problem.protocol("RandSVD", seed).surrogate, problem.reference
            )

        found = [
            study.medians(f"{name} {f.__name__}", f)["errors"] for f in (ours, thesis)
        ]
        yield _comparison(name, reference.dim, *found)

    for name, data in engine_deck().items():
        found = [
            study.medians(f"{name} {f.__name__}", functools.partial(f, data))["errors"]
            / [data.y.std(), np.sqrt(np.mean(data.gradient**2))]
            for f in (ours_on, jenn_on)
        ]
        yield _comparison(name, data.x.shape[1], *found)


def _comparison(name, dim, ours, peer):
    return {
        "Problem": name,
        "Inputs": dim,
        "Default": figures(ours, 1e3),
        "Times below the peer": figures(peer / ours),
    }


if __name__ == "__main__":
    main(default, third, stored, soundness, airfoil, unseen, description=__doc__)
