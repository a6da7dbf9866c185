"""A function's derivatives at a batch of points, taken through `sketchops`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

import sketchops as so

from .._support.devices import Stored
from .._support.keys import as_key
from .reference import Function


class _Shifted(eqx.Module):
    """One output, as a function of a scaled shift, so that points stay unrounded."""

    function: Function
    scale: Float[Array, " d"]
    output: Int[Array, ""] | int

    def __call__(self, shift: Array, x: Array, key: PRNGKeyArray | None) -> Array:
        return self.function(x + self.scale * shift, key)[self.output]


class Curvature(eqx.Module):
    """One output of a reference on one batch of points, in standardised inputs.

    A direction rule receives this. Its Monte Carlo keys are independent of those of
    the labels, which would otherwise be biased towards the chosen directions.
    """

    f: _Shifted
    points: Float[Array, "n d"]
    keys: PRNGKeyArray | None

    def __init__(
        self,
        function: Function,
        scale: Float[Array, " d"],
        output: Int[Array, ""] | int,
        points: Float[Stored, "n d"],
        key_data: UInt32[Stored, "n 2"] | None,
    ) -> None:
        self.f, self.points = _Shifted(function, scale, output), jnp.asarray(points)
        self.keys = None
        if function.stochastic and key_data is not None:
            self.keys = as_key(key_data)

    @property
    def dim(self) -> int:
        """The number of inputs."""
        return self.points.shape[1]

    @property
    def hessian(self) -> so.HessianOperator:
        """The mean Hessian."""
        return self._operator(so.HessianOperator)

    @property
    def squared_hessian(self) -> so.SquaredHessianOperator:
        """The mean squared Hessian, in which opposite curvatures do not cancel."""
        return self._operator(so.SquaredHessianOperator)

    @property
    def third(self) -> so.ThirdDerivativeOperator:
        """The mean third derivative."""
        return self._operator(so.ThirdDerivativeOperator)

    @property
    def gradients(self) -> Float[Array, "n d"]:
        """The gradient at each point."""
        return self.hessian.expand().gradient

    def derivatives(self, order: int, *blocks: Array) -> list[Array]:
        """Each point's value, gradient, `H @ v` and `T[:, u, w]`, up to an order.

        `blocks` are `v`, `u` and `w`, each shared or with one block for each point.
        """
        if order == 0:
            return [self.hessian.values()]
        found = self.hessian.expand(blocks[0] if order > 1 else None)
        third = [self.third.pointwise(*blocks[1:])] if order > 2 else []
        return [found.value, found.gradient, found.products, *third][: order + 1]

    def _operator(self, cls: Any) -> Any:
        origin = jnp.zeros(self.dim, self.points.dtype)
        return cls(self.f, origin, self.points, self.keys, in_axes=(None, 0, 0))


def over_outputs(fn: Callable, outputs: int, *args: Any) -> Any:
    """`fn(output, *args)` for each output. Arguments and results lead with that axis."""
    if outputs > 1:
        return jax.vmap(fn)(jnp.arange(outputs), *args)
    results = fn(0, *jax.tree.map(lambda x: x[0], args))
    return jax.tree.map(lambda x: x[None], results)


@eqx.filter_jit
def differentiate(
    function: Function,
    points: Float[Stored, "n d"],
    key_data: UInt32[Stored, "n 2"] | None,
    order: int,
    *blocks: Float[Stored, "#n #outputs d _"],
) -> list[Array]:
    """`Curvature.derivatives` in the user's units, with axes point, output, input."""
    scale, m = jnp.ones(points.shape[1], points.dtype), function.outputs

    def of_output(output: Array | int, *blocks: Array) -> list[Array]:
        blocks = tuple(b[0] if len(b) == 1 else b for b in blocks)
        curvature = Curvature(function, scale, output, points, key_data)
        return curvature.derivatives(order, *blocks)

    each = (
        jnp.broadcast_to(b, (len(b), m, *b.shape[2:])).swapaxes(0, 1) for b in blocks
    )
    return [x.swapaxes(0, 1) for x in over_outputs(of_output, m, *each)]
