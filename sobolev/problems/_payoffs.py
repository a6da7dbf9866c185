"""Payoffs with three continuous derivatives, so that pathwise labels are sound."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array


def smooth_relu(x: ArrayLike, width: ArrayLike = 0.2) -> Array:
    """`max(x, 0)`, exactly so outside `[-width, width]`, with little bias.

    Its second derivative is a kernel with no variance, so the bias in a price falls as
    `width^4`. In return it dips slightly below zero. `width` is in the units of `x`: up
    to one standard deviation of `x` at expiry biases a price by under 0.2%.
    """
    u = jnp.clip(jnp.asarray(x) / width, -1, 1)
    s = u * u
    bridge = (35 + 256 * u + s * (420 + s * (-350 + s * (196 - 45 * s)))) / 512
    return jnp.where(s < 1, width * bridge, jnp.where(u > 0, x, 0 * u))


def bridge_relu(x: ArrayLike, width: ArrayLike = 0.1) -> Array:
    """The thesis's `max(x, 0)`. It is convex, and its bias falls only as `width^2`."""
    u = jnp.clip(jnp.asarray(x) / width, -1, 1)
    s = u * u
    bridge = (5 + 16 * u + s * (15 + s * (s - 5))) / 32
    return jnp.where(s < 1, width * bridge, jnp.where(u > 0, x, 0 * u))


def smooth_step(x: ArrayLike, width: ArrayLike = 0.2) -> Array:
    """A step from 0 to 1 across `[-width, width]`, for digitals and barriers.

    Like `smooth_relu`, it has a bias of order `width^4`, and overshoots slightly.
    """
    u = jnp.clip(jnp.asarray(x) / width, -1, 1)
    s = u * u
    rise = u * (945 + s * (-2100 + s * (2646 + s * (-1620 + 385 * s)))) / 512
    return jnp.where(s < 1, 0.5 + rise, (1 + jnp.sign(u)) / 2)
