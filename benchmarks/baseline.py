"""The thesis's training loop, written plainly from its appendix B.

One jitted step, called from Python, samples a batch, labels it, sketches its Hessian
and updates the network. The batch keys repeat in every epoch. It has the same reference
functions, network, optimiser, weights and coordinates as the runs it is compared with,
and uses neither `sketchops` nor the training code of `sobolev`.
"""

import time

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

BATCH_SIZE, BATCHES, STEPS = 128, 64, 6400


def network(d, key):
    """Three hidden layers of 20, with truncated normal weights over sqrt(fan-in)."""
    model = eqx.nn.MLP(d, "scalar", 20, 3, jax.nn.silu, key=key)
    shapes = [layer.weight.shape for layer in model.layers]
    weights = [
        jax.random.truncated_normal(k, -2, 2, shape) / shape[1] ** 0.5
        for k, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]
    return eqx.tree_at(lambda m: [layer.weight for layer in m.layers], model, weights)


def hvp(f, x, v, key):
    return jax.jvp(lambda x: jax.grad(f)(x, key), (x,), (v,))[1]


def hvps(f, xs, vs, key):
    """Shape (batch, directions, d)."""
    each = jax.vmap(lambda x, k: jax.vmap(lambda v: hvp(f, x, v, k))(vs))
    return each(xs, jax.random.split(key, len(xs)))


def tvvps(f, xs, us, vs, key):
    def product(x, u, v, k):
        return jax.jvp(lambda x: hvp(f, x, u, k), (x,), (v,))[1]

    each = jax.vmap(lambda x, k: jax.vmap(lambda u, v: product(x, u, v, k))(us, vs))
    return each(xs, jax.random.split(key, len(xs)))


def all_pairs(vs):
    return jnp.repeat(vs, len(vs), 0), jnp.tile(vs, (len(vs), 1))


def hessian_directions(f, xs, k, p, key):
    """Algorithm 3, without power steps."""
    keys = jax.random.split(key, 3)
    probes = jax.random.normal(keys[0], (k + p, xs.shape[1]))
    q = jnp.linalg.qr(hvps(f, xs, probes, keys[1]).mean(0).T)[0]
    u = jnp.linalg.svd(hvps(f, xs, q.T, keys[2]).mean(0), full_matrices=False)[0]
    return (q @ u).T[:k]


def third_directions(f, xs, seeds, p, key):
    """Algorithm 5."""
    keys = jax.random.split(key, 3)
    probes = jnp.vstack([seeds, jax.random.normal(keys[0], (p, xs.shape[1]))])
    q = jnp.linalg.qr(tvvps(f, xs, *all_pairs(probes), keys[1]).mean(0).T)[0].T
    strength = jnp.sum(tvvps(f, xs, q, q, keys[2]) ** 2, axis=(0, 2))
    return q[jnp.argsort(-strength)[: len(seeds)]]


class Baseline:
    def __init__(self, reference, k, p, order=2, seed=0):
        keys = jax.random.split(jax.random.key(seed), 4)
        call = reference.f if reference.stochastic else lambda x, _: reference.f(x)
        pilot = reference.inputs.sample(keys[0], 1024)
        values = jax.lax.map(
            lambda item: call(*item),
            (pilot, jax.random.split(keys[1], len(pilot))),
            batch_size=BATCH_SIZE,
        )
        d = pilot.shape[1]
        self.units = mean, std, y_mean, y_std = (
            pilot.mean(0), pilot.std(0), values.mean(), values.std()
        )  # fmt: skip
        self.initial = network(d, keys[2])
        self.keys = list(jax.random.split(keys[3], BATCHES))
        self.optimizer = optimizer = optax.adam(1e-3)
        weights = jnp.array([1, d, 2 * k, 6 * k * k][: order + 1], float)

        def f(z, key):
            return (call(mean + std * z, key) - y_mean) / y_std

        def loss(model, key):
            keys = jax.random.split(key, 6)
            xs = (reference.inputs.sample(keys[0], BATCH_SIZE) - mean[None]) / std[None]
            y, g = jax.vmap(jax.value_and_grad(f))(
                xs, jax.random.split(keys[1], BATCH_SIZE)
            )
            y_hat, g_hat = jax.vmap(jax.value_and_grad(model))(xs)
            vs = hessian_directions(f, xs, k, p, keys[2])

            def surrogate(x, _):
                return model(x)

            errors = [y_hat - y, g_hat - g]
            errors.append(hvps(surrogate, xs, vs, key) - hvps(f, xs, vs, keys[3]))
            if order == 3:
                pairs = all_pairs(third_directions(f, xs, vs, p, keys[4]))
                target = tvvps(f, xs, *pairs, keys[5])
                errors.append(tvvps(surrogate, xs, *pairs, key) - target)
            return weights @ jnp.stack([jnp.mean(e**2) for e in errors]) / weights.sum()

        @eqx.filter_jit
        def step(model, state, key):
            updates, state = optimizer.update(eqx.filter_grad(loss)(model, key), state)
            return eqx.apply_updates(model, updates), state

        self.step = step

    def run(self, steps=STEPS):
        """Train from the initial weights, and return the surrogate in user units."""
        model = self.initial
        state = self.optimizer.init(eqx.filter(model, eqx.is_array))
        for i in range(steps):
            model, state = self.step(model, state, self.keys[i % BATCHES])
        jax.block_until_ready(state)
        mean, std, y_mean, y_std = self.units
        return lambda x: y_mean + y_std * model((x - mean) / std)

    def times(self, seconds=3.0):
        """Seconds of compilation, and of a whole run, scaled from a part of it."""
        cold, warm = self._time(1), self._time(4) / 4
        steps = min(max(int(seconds / warm), 8), STEPS)
        return cold - warm, self._time(steps) * STEPS / steps

    def _time(self, steps):
        start = time.perf_counter()
        self.run(steps)
        return time.perf_counter() - start
