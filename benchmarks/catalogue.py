"""The thesis's problems, its protocol, and the errors that it published."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
import optax

import sobolev
from sobolev import directions, problems

from .baseline import BATCH_SIZE, BATCHES, network

ADAM = optax.adam(1e-3)


class _Standardised(eqx.Module):
    f: Callable
    units: tuple

    def __call__(self, z):
        mean, std, y_mean, y_std = self.units
        return (self.f(mean + std * z) - y_mean) / y_std


def standardised(reference):
    """The same function of uniform inputs, with every variable of unit variance."""
    values = jax.jit(jax.vmap(reference.f))(
        reference.inputs.sample(jax.random.key(0), 8192)
    )
    units = (*reference.inputs.moments(), np.mean(values), np.std(values))
    f = _Standardised(reference.f, tuple(np.asarray(u, "float32") for u in units))
    return sobolev.Reference(
        f, sobolev.Uniform(np.full(reference.dim, -(3**0.5)), 3**0.5)
    )


@dataclasses.dataclass
class Problem:
    """`published` holds the value, first, second and third order errors, times 1e-3."""

    build: Callable
    rank: int
    oversample: int
    epochs: int = 100
    published: dict = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def reference(self):
        return self.build()

    def instance(self, seed):
        """Errors vary tenfold from one random basket to another, so each seed has its own."""
        is_basket = getattr(self.build, "func", self.build) is problems.bachelier
        return self.build(seed=seed) if is_basket and seed else self.reference

    def variants(self):
        k, p = self.rank, self.oversample
        return {
            "values": (0, None),
            "first order": (1, None),
            "random": (2, directions.Random(k)),
            "gradient PCA": (2, directions.GradientPCA(k)),
            "RandSVD": (2, directions.RandSVD(k, p)),
            "streaming": (2, directions.Streaming(k, p)),
            "full Hessian": (2, directions.Full()),
            "third order": (3, directions.RandSVD(k, p)),
        }

    def protocol(self, variant, seed=0, **options):
        """Train one variant as the thesis does."""
        reference, key = self.instance(seed), jax.random.key(seed)
        order, rule = self.variants()[variant]
        settings = {
            "order": order,
            "directions": rule,
            "samples": BATCHES * BATCH_SIZE,
            "batch_size": BATCH_SIZE,
            "steps": BATCHES * self.epochs,
            "validation": 0.0,
            "model": options.get("model") or _network(reference.dim, key),
            "optimizer": ADAM,
            "balance": sobolev.StaticWeights(),
            "progress": False,
        }
        return sobolev.train(reference, key=key, **settings | options)


_network = eqx.filter_jit(network)


def _published(values, first, randsvd, best):
    return {"values": values, "first order": first, "RandSVD": randsvd, "best": best}


PROBLEMS = {
    "bachelier": Problem(
        problems.bachelier, 1, 1,
        published=_published(
            (9.4, 7.9, 6.8, 7.0), (2.4, 1.9, 1.7, 2.0), (1.6, 1.2, 1.1, 1.3),
            (1.23, 0.98, 0.78, 0.73),
        ),
    ),
    "bachelier-1-path": Problem(
        functools.partial(problems.bachelier, paths=1), 1, 1,
        published=_published(
            (17.6, 12.7, 9.8, 9.4), (8.1, 4.5, 3.7, 3.9), (8.7, 4.4, 3.4, 3.4),
            (7.15, 3.44, 2.62, 2.84),
        ),
    ),
    "bachelier-1000-paths": Problem(
        functools.partial(problems.bachelier, paths=1000), 1, 1,
        published=_published(
            (9.7, 8.1, 7.0, 7.2), (3.2, 2.1, 1.9, 2.2), (2.2, 1.5, 1.3, 1.5),
            (2.07, 1.28, 1.16, 1.38),
        ),
    ),
    "bachelier-50": Problem(
        functools.partial(problems.bachelier, 50, paths=1000), 1, 1,
        published=_published(
            (3.5, 0.39, 0.070, 0.015), (1.5, 0.16, 0.029, 0.007),
            (1.3, 0.15, 0.028, 0.007), (1.28, 0.152, 0.025, 0.005),
        ),
    ),
    # The thesis's own Heston pricer was faulty. These are its protocol on a right one.
    "heston": Problem(
        lambda: standardised(problems.heston()), 2, 2,
        published=dict.fromkeys(["RandSVD", "best"], (8.4, 5.8, 5.2, 7.6)),
    ),
    "cubic": Problem(
        lambda: standardised(problems.cubic()), 3, 5,
        published=_published(
            (21, 19, 28, 28), (12, 4.9, 4.6, 6.9), (17, 5.7, 2.2, 2.3),
            (10.1, 3.2, 0.85, 0.27),
        ),
    ),
    "rosenbrock": Problem(
        lambda: standardised(problems.rosenbrock()), 3, 5,
        published=_published(
            (500, 359, 191, 67), (276, 182, 116, 50), (270, 165, 103, 45),
            (263, 157, 97, 42),
        ),
    ),
    "ellipsoid": Problem(
        lambda: standardised(problems.ellipsoid()), 3, 5, epochs=300,
        published=_published(
            (67, 31, 13, 4.8), (53, 19, 6.5, 2.1), (56, 17, 4.7, 1.4),
            (53, 16.6, 3.9, 1.06),
        ),
    ),
    "rotated-ellipsoid": Problem(
        lambda: standardised(problems.ellipsoid(rotated=True)), 3, 5, epochs=300
    ),
    "ackley": Problem(
        lambda: standardised(problems.ackley()), 3, 5,
        published=_published(*[(364, 962, 3931, 16359)] * 4),
    ),
    "cnn": Problem(problems.cnn, 10, 20, epochs=150),
}  # fmt: skip


def errors(surrogate, reference, order=3):
    """The RMSE of each order on the same 1,024 test points for every run."""
    key = jax.random.key(12345)
    return sobolev.evaluate(
        surrogate, reference, key=key, order=order, audit=False
    ).rmse
