"""The maps between the user's units and the network's."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._support.devices import Stored


class Frame(eqx.Module):
    """`y = value_offset + value_scale * net(projection @ u) + trend(u)`.

    Here `u = (x - offset) / scale` is the standardised input. The offset is the sum of
    two parts, since one float32 cannot hold 1e6 to within 0.01. A projection with one
    axis is diagonal. The trend is `linear @ u + u @ quadratic @ u / 2`, if any.
    """

    offset_high: Float[Stored, " d"]
    offset_low: Float[Stored, " d"]
    scale: Float[Stored, " d"]
    projection: Float[Stored, "*r d"]
    value_offset: Float[Stored, " m"]
    value_scale: Float[Stored, " m"]
    linear: Float[Stored, "m d"] | None = None
    quadratic: Float[Stored, "m d d"] | None = None

    def standardise(self, centred: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """`u`, from points that have had `offset_high` subtracted."""
        # In this form XLA cannot fold the two parts of the offset back into one.
        return centred / self.scale[None] - (self.offset_low / self.scale)[None]

    def project(self, u: Float[Array, "n d"]) -> Float[Array, "n r"]:
        if self.projection.ndim == 1:
            return u * self.projection[None]
        return u @ self.projection.T

    def restore(self, u: Float[Array, "n d"], order: int, part: Array) -> Array:
        """A derivative of the network, `(n, m, r, ...)`, in the user's units."""
        jacobian = jnp.asarray(
            self.projection / self.scale.reshape(_last(self.projection))
        )
        part = part * self.value_scale.reshape(1, -1, *[1] * order)
        if jacobian.ndim == 1:
            for axis in range(2, 2 + order):
                part *= jnp.expand_dims(
                    jacobian, [i for i in range(part.ndim) if i != axis]
                )
        elif order == 2 and len(jacobian) <= 2:  # One product, with no transposes.
            part = jnp.tensordot(
                part, jacobian[:, None, :, None] * jacobian[None, :, None]
            )
        else:
            for _ in range(order):
                part = jnp.tensordot(part, jacobian, (2, 0))
        if order == 0:
            return part + self._trend(u, 0) + self.value_offset[None]
        return part + self._trend(u, order)

    def _trend(self, u: Array, order: int) -> Array | float:
        if self.linear is None or self.quadratic is None or order > 2:
            return 0.0
        if order == 2:
            return jnp.asarray(
                self.quadratic / self.scale[None, :, None] / self.scale[None, None]
            )[None]
        bend = jnp.einsum("mij,nj->nmi", self.quadratic, u)
        if order == 1:
            return (bend + self.linear[None]) / self.scale[None, None]
        return jnp.sum((self.linear[None] + bend / 2) * u[:, None], axis=-1)


class Domain(eqx.Module):
    """Where the training inputs lay, in standardised coordinates.

    It is a box, cut by a ball and by slabs across `axes`: the directions in which the
    inputs were thin, and those to which the function was reduced.
    """

    axes: Float[Stored, "q d"]
    low: Float[Stored, " d+q"]
    high: Float[Stored, " d+q"]
    radius: Float[Stored, ""]

    def contains(self, u: Float[Array, "n d"]) -> Bool[Array, " n"]:
        heights = jnp.hstack([u, u @ self.axes.T]) if len(self.axes) else u
        inside = (heights >= self.low[None]) & (heights <= self.high[None])
        return inside.all(1) & (jnp.sum(u * u, axis=1) <= self.radius**2)


def _last(array: Stored) -> tuple[int, ...]:
    """The shape that lays a vector along an array's last axis."""
    return (1,) * (array.ndim - 1) + (-1,)
