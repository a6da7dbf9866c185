"""The audit's false alarms and misses, on functions that it was not tuned on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

import sobolev
from sobolev import problems

from .studies import figures, main, timed
from .unseen import FUNCTIONS


def on_cube(f, low=-1.0, high=1.0):
    return sobolev.Reference(f, sobolev.Uniform(np.full(4, low), high))


def on_path(payoff):
    def price(x, key):
        steps = x[1] * jax.random.normal(key, (4, 16)) / 4 - x[1] ** 2 / 32
        return jax.vmap(payoff)(x[0] * jnp.exp(jnp.cumsum(steps, axis=1))).mean()

    return sobolev.Reference(
        price, sobolev.Uniform([80, 0.1], [120, 0.4]), stochastic=True
    )


KNOTS = jnp.linspace(-1, 1, 9)
SMOOTH = FUNCTIONS | {
    "Gaussian peak": on_cube(lambda x: jnp.exp(-30 * x @ x)),
    "Runge": on_cube(lambda x: 1 / (1 + 25 * x @ x)),
    "steep tanh": on_cube(lambda x: jnp.tanh(50 * x.sum())),
    "log-gamma": on_cube(lambda x: special.gammaln(x).sum(), 0.1, 20.0),
    "chirp": on_cube(lambda x: jnp.sin(30 * x @ x)),
    "huge exponential": on_cube(lambda x: jnp.exp(10 * x.sum())),
    "log-determinant": on_cube(
        lambda x: jnp.linalg.slogdet(jnp.outer(x, x) + jnp.diag(2 + x))[1]
    ),
    "cancellation": on_cube(lambda x: (1e3 + x[0] * x[1]) - 1e3),
    "constant": on_cube(lambda x: 0 * x[0] + 3),
    "softplus call": on_path(lambda s: jax.nn.softplus(s[-1] - 100)),
    "smoothed digital": on_path(lambda s: problems.smooth_step(s[-1] - 100, 3.0)),
    "variance swap": on_path(lambda s: jnp.mean(jnp.diff(jnp.log(s)) ** 2)),
}
ROUGH = {
    "put": (on_path(lambda s: jnp.maximum(90 - s[-1], 0)), 1),
    "arithmetic Asian": (on_path(lambda s: jnp.maximum(s.mean() - 100, 0)), 1),
    "lookback": (on_path(lambda s: s.max() - s[-1]), 1),
    "cliquet": (on_path(lambda s: jnp.clip(s[1:] / s[:-1] - 1, -0.02, 0.03).sum()), 1),
    "range accrual": (
        on_path(lambda s: jnp.mean(jnp.where(abs(s - 100) < 10, 1.0, 0))),
        0,
    ),
    "down-and-in put": (
        on_path(lambda s: jnp.where(s.min() < 75, jnp.maximum(100 - s[-1], 0), 0)),
        0,
    ),
    "autocall": (
        on_path(lambda s: jnp.where(s[7] > 105, 106, jnp.minimum(s[-1], 100))),
        0,
    ),
    "power call": (on_path(lambda s: jnp.maximum(s[-1] - 100, 0) ** 2), 2),
    "far digital": (on_path(lambda s: jnp.where(s[-1] > 170, 1.0, 0)), 0),
    "worst-of": (on_cube(jnp.min), 1),
    "median": (on_cube(jnp.median), 1),
    "linear table": (
        on_cube(lambda x: jnp.interp(x[0], KNOTS, jnp.exp(KNOTS)) * x[1]),
        1,
    ),
    "rounding": (on_cube(lambda x: jnp.round(10 * x[0]) / 10 + x[1]), 0),
    "Huber loss": (
        on_cube(lambda x: jnp.where(abs(x) < 0.5, x**2, abs(x) - 0.25).sum()),
        2,
    ),
    "ELU": (on_cube(lambda x: jax.nn.elu(x.sum())), 2),
    "small kink": (on_cube(lambda x: jnp.sin(3 * x).sum() + 0.01 * abs(x[0])), 1),
    "small jump": (on_cube(lambda x: jnp.sin(3 * x).sum() + 0.01 * jnp.sign(x[0])), 0),
    "corner": (on_cube(lambda x: x @ x + jax.nn.relu(x.sum() - 3.6)), 1),
}


def verdicts(study):
    for name, (reference, truth) in (
        {k: (f, 3) for k, f in SMOOTH.items()} | ROUGH
    ).items():

        def measure(seed, reference=reference):
            return {"order": sobolev.audit(reference, key=jax.random.key(seed)).order}

        found = np.array(study.runs(name, measure)["order"])
        yield {
            "Function": name,
            "Sound order": truth,
            "False alarms": sum(found < truth),
            "Misses": sum(found > truth),
        }


def cost(study):
    """The audit as a share of a default run."""
    for name, reference in {
        "bachelier": problems.bachelier(),
        "heston": problems.heston(),
    }.items():

        def measure(seed, reference=reference):
            key = jax.random.key(seed)
            jax.clear_caches()
            sobolev.label(reference, key=key, samples=1024, order=0)  # Shared in a run.
            cold = timed(sobolev.audit, reference, key=key, order=2)[1]
            warm = timed(sobolev.audit, reference, key=key, order=2)[1]
            jax.clear_caches()
            cold /= timed(sobolev.train, reference, key=key)[1]
            return {
                "shares": [cold, warm / timed(sobolev.train, reference, key=key)[1]]
            }

        yield {
            "Problem": name,
            "Per cent, cold / warm": figures(
                study.medians(name, measure)["shares"], 100
            ),
        }


if __name__ == "__main__":
    main(verdicts, cost, description=__doc__)
