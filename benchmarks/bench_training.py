"""The thesis's protocol, beside the loop of its appendix B."""

import jax
import numpy as np
import pytest

import sobolev
from sobolev import directions

from .baseline import BATCH_SIZE, STEPS, Baseline
from .catalogue import PROBLEMS
from .conftest import seconds, versus
from .studies import figures

CASES = [
    ("bachelier", 2), ("bachelier", 3), ("cubic", 2), ("cubic", 3),
    ("heston", 2), ("bachelier-50", 2),
]  # fmt: skip


def compare(problem, order, benchmark, **options):
    """Seconds of compilation and of a whole run: ours, and then the baseline's."""
    variant, reference = "third order" if order == 3 else "RandSVD", problem.reference

    baseline = Baseline(reference, problem.rank, problem.oversample, order)
    options |= {"model": baseline.initial, "audit": False}

    def ours():
        return problem.protocol(variant, **options).errors

    jax.clear_caches()
    cold = seconds(ours)
    jax.clear_caches()
    compiling, theirs = baseline.times(0.0)[0], []
    benchmark.pedantic(
        ours,
        setup=lambda: theirs.append(baseline.times(0.7)[1]),
        rounds=3 if cold < 10 else 1,
    )
    warm = benchmark.stats["median"]
    return cold - warm, warm, compiling, np.median(theirs)


@pytest.mark.parametrize("name, order", CASES)
def test_protocol(name, order, benchmark, report):
    problem = PROBLEMS[name]
    compiling, running, their_compiling, their_running = compare(
        problem, order, benchmark
    )
    rule = directions.RandSVD(problem.rank, problem.oversample)
    labelling = seconds(
        lambda: sobolev.label(
            problem.reference,
            key=jax.random.key(0),
            order=order,
            directions=rule,
            audit=False,
        )
    )
    report(**{
        "run s": figures([running, their_running]),
        "ratio": f"{their_running / running:.1f}x",
        "from labelling once": f"{(running + 99 * labelling) / running:.1f}x",
        "compile s": figures([compiling, their_compiling]),
    })  # fmt: skip


@pytest.mark.parametrize(
    "name, steps", [("bachelier", STEPS), ("cubic", STEPS), ("heston", 128)]
)
def test_fresh_samples(name, steps, benchmark, report):
    _, running, _, theirs = compare(
        PROBLEMS[name], 2, benchmark, resample=True, steps=steps
    )
    running *= STEPS / steps
    report(**{"run s": figures([running, theirs]), "ratio": f"{theirs / running:.1f}x"})


@pytest.mark.parametrize("dim", [50, 200, 1000])
def test_labelling(dim, race, report):
    """A soft maximum of 256 portfolios. The sketch takes 3 + 2 * 8 products at any d."""
    portfolios = jax.random.normal(jax.random.key(0), (256, dim)) / dim**0.5
    reference = sobolev.Reference(
        lambda x: jax.nn.logsumexp(portfolios @ x), sobolev.Normal(np.zeros(dim), 1)
    )

    def labels(rule):
        options = {"samples": BATCH_SIZE, "directions": rule, "audit": False}
        return lambda: sobolev.label(reference, key=jax.random.key(0), **options).y

    report(
        **versus(
            *race(
                labels(directions.RandSVD(3)), rounds=1, full=labels(directions.Full())
            )
        )
    )
