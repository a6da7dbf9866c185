"""Methods that were tried against the defaults."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import sketchops as so
import sobolev
from sobolev import problems

from .catalogue import errors, standardised
from .studies import figures, main, timed


def levenberg_marquardt(fit, where, points, iterations):
    """Damped Gauss-Newton steps on `where(surrogate)`, solved in float64."""
    data, start = fit.dataset[:points], fit.surrogate
    params, static = eqx.partition(where(start), eqx.is_array)
    flat, unravel = ravel_pytree(params)
    labels = data.y, data.gradient, data.hessian.products

    def build(flat):
        return eqx.tree_at(where, start, eqx.combine(unravel(flat), static))

    def gaps(flat, x, *labels):
        value, gradient, hessian = build(flat).derivatives(x)
        ours = value, gradient, hessian @ data.hessian.directions[0]
        return [jnp.ravel(a - b) for a, b in zip(ours, labels, strict=True)]

    sizes = [
        g.std()
        for g in jax.jit(jax.vmap(gaps, (None, 0, 0, 0, 0)))(flat, data.x, *labels)
    ]

    def residual(*args):
        return jnp.concatenate(
            [g / size for g, size in zip(gaps(*args), sizes, strict=True)]
        )

    residuals, jacobians = (
        jax.jit(jax.vmap(f, (None, 0, 0, 0, 0)))
        for f in (residual, jax.jacrev(residual))
    )
    for _ in range(iterations):
        r = np.ravel(residuals(flat, data.x, *labels)).astype(float)
        j = np.asarray(jacobians(flat, data.x, *labels), float).reshape(len(r), -1)
        values, vectors = np.linalg.eigh(j.T @ j)
        slope = vectors.T @ (j.T @ r)
        steps = [
            vectors @ (slope / (values + values[-1] * 0.1**k)) for k in range(2, 13)
        ]
        flat = min(
            [flat, *(flat - step.astype(flat.dtype) for step in steps)],
            key=lambda p: float(jnp.sum(residuals(p, data.x, *labels) ** 2)),
        )
    return build(flat)


def polishing(study):
    """After a default fit of two Heston calls: second-order steps, or more SOAP."""
    reference = standardised(problems.heston(2))
    methods = {
        "nothing": lambda fit, key: fit.surrogate,
        "least squares on the last layer": lambda fit, key: levenberg_marquardt(
            fit, lambda s: s.core.model.layers[-1], 8192, 1
        ),
        "Levenberg-Marquardt, 3 steps": lambda fit, key: levenberg_marquardt(
            fit, lambda s: s.core.model, 1024, 3
        ),
        "50,000 more steps of SOAP": lambda fit, key: (
            sobolev.train(fit.dataset, key=key, start=fit, steps=50_000).surrogate
        ),
    }
    for name, method in methods.items():

        def measure(seed, method=method):
            key = jax.random.key(seed)
            surrogate, seconds = timed(method, sobolev.train(reference, key=key), key)
            return {"errors": errors(surrogate, reference, 2), "seconds": seconds}

        found = study.medians(name, measure)
        yield {
            "Then": name,
            "Errors": figures(found["errors"], 1e3),
            "Seconds": figures(found["seconds"]),
        }


def tracking(study):
    """The share of the best rank-5 energy after 64 noisy operators of mixed sign."""
    d, rank = 100, 5

    def signed_oja(state, matrix):
        basis, norm = state
        product = matrix @ basis
        norm = 0.9 * norm + 0.1 * jnp.linalg.norm(product, axis=0, keepdims=True)
        step = jnp.sign(jnp.sum(basis * product, 0, keepdims=True)) * product / norm
        return so.orthonormalise(basis + 0.3 * step), norm

    for noise in (0.0, 0.01, 0.03):

        def measure(seed, noise=noise):
            key, rng = jax.random.key(seed), np.random.default_rng(seed)
            values = (-0.8) ** np.arange(d)
            ours = so.OjaSubspace(d, rank, key=key)
            plain = ours.basis, jnp.zeros((1, rank))
            for step_key in jax.random.split(key, 64):
                draws = rng.normal(size=(d, d))
                matrix = jnp.asarray(
                    np.diag(values) + noise * (draws + draws.T) / 2**0.5
                )
                ours, plain = (
                    ours.update(matrix, key=step_key),
                    signed_oja(plain, matrix),
                )
            energies = [
                np.sum((values[:, None] * q) ** 2) for q in (ours.basis, plain[0])
            ]
            return {"shares": np.array(energies) / np.sum(values[:rank] ** 2)}

        shares = study.medians(str(noise), measure)["shares"]
        yield {
            "Noise": noise,
            "OjaSubspace": f"{shares[0]:.1%}",
            "Signed Oja": f"{shares[1]:.1%}",
        }


if __name__ == "__main__":
    main(polishing, tracking, description=__doc__)
