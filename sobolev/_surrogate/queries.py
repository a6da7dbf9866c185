"""What can be asked of a surrogate, on a batch of centred points, under a trace."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import sketchops as so

from .._sources.derivatives import differentiate
from .._sources.reference import Function
from . import mlp
from .frame import Domain, Frame

# Few enough that a chunk's tangents stay in a processor's cache.
_TANGENT_ENTRIES = 2**15


class Core(eqx.Module):
    """A surrogate's arrays. As a function, it maps one centred point to its outputs."""

    model: Callable
    frame: Frame
    domain: Domain

    def __call__(self, centred: Float[Array, " d"]) -> Float[Array, " m"]:
        u = self.frame.standardise(centred[None])
        value = self.model(self.frame.project(u)[0]).reshape(1, -1)
        return self.frame.restore(u, 0, value)[0]

    @property
    def function(self) -> Function:
        return Function(self, False, len(self.frame.value_scale))


class Query(NamedTuple):
    """Derivatives of the given orders, or one of the two other things to ask."""

    orders: tuple[int, ...] = ()
    product: bool = False
    inside: bool = False

    def entries(self, outputs: int, d: int) -> int:
        """The size of one point's largest result."""
        return outputs * d ** max(self.orders, default=1)


@jax.default_matmul_precision("highest")
def answer(core: Core, query: Query, centred: Float[Array, "n d"], *v: Array) -> list:
    """The results, with the axes point, output, inputs. One output has no axis."""
    found = _derivatives(core, query.orders, centred) if query.orders else []
    if query.product:
        found.append(_product(core, centred, *v))
    if len(core.frame.value_scale) == 1:
        found = [x.squeeze(1) for x in found]
    if query.inside:
        found.append(core.domain.contains(core.frame.standardise(centred)))
    return found


def _derivatives(core: Core, orders: tuple[int, ...], centred: Array) -> list[Array]:
    u = core.frame.standardise(centred)
    frame, parts = _network_derivatives(core, u, max(orders))
    return [frame.restore(u, order, parts[order]) for order in orders]


def _product(core: Core, centred: Array, v: Array) -> Float[Array, "n m d"]:
    if mlp.layers_of(core.model) is None:
        block = v[:, None, :, None]
        return differentiate(core.function, centred, None, 2, block)[2][..., 0]
    return jax.jvp(lambda x: _derivatives(core, (1,), x)[0], (centred,), (v,))[1]


def _network_derivatives(
    core: Core, u: Float[Array, "n d"], order: int
) -> tuple[Frame, list[Array]]:
    """The derivatives up to an order, and the frame that they are to be read in."""
    frame, layers = core.frame, mlp.layers_of(core.model)
    if layers is None or order == 3:
        return frame, _of_any_model(core, frame.project(u), order)
    (first, *rest), projection = layers.weights, jnp.asarray(frame.projection)
    folded = mlp.fold(first, projection)
    if order == 2 and len(first) < len(projection):
        # The first layer has fewer units than inputs, so differentiate in the units.
        first, projection = jnp.eye(len(first), dtype=u.dtype), folded
    elif len(projection) == u.shape[1]:
        # One weight matrix is cheaper to rotate than every point's Hessian.
        first, projection = folded, jnp.ones_like(frame.scale)
    frame = dataclasses.replace(frame, projection=projection)
    layers = layers._replace(weights=[first, *rest])

    z = frame.project(u)
    n, r = z.shape
    size = min(max(_TANGENT_ENTRIES // (len(layers.biases[0]) * r), 16), 1024)
    if not isinstance(n, int) or n <= size or order < 2:
        return frame, mlp.dense(layers, z, order)
    count = -(-n // size)
    size = -(-n // count)
    chunks = jnp.pad(z, ((0, count * size - n), (0, 0))).reshape(count, size, r)
    parts = jax.lax.map(lambda z: mlp.dense(layers, z, order), chunks)
    return frame, [x.reshape(-1, *x.shape[2:])[:n] for x in parts]


def _of_any_model(core: Core, z: Float[Array, "n r"], order: int) -> list[Array]:
    r = z.shape[1]
    i, j, _ = so.symmetric_pairs(r if order == 3 else 0)
    axes = jnp.eye(r if order > 1 else 0, dtype=z.dtype)[None, None]
    blocks = [axes, axes[..., i], axes[..., j]][: (0, 0, 1, 3)[order]]
    function = Function(core.model, False, len(core.frame.value_scale))
    parts = differentiate(function, z, None, order, *blocks)
    if order == 3:
        parts[3] = so.unpack_pairs(parts[3])
    return parts
