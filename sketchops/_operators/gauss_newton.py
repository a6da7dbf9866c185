"""The Gauss-Newton part of a Hessian."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from .batch import Batch
from .calculus import linearise_outputs, nan_unless_finite
from .hessian import AbstractLinearisedOperator


class _WithSlope(eqx.Module):
    """The outputs and the loss's gradient in them, whose tangents are `Jv` and `HJv`."""

    f: Callable
    loss: Callable | None

    def __call__(self, x: PyTree, *args: Any) -> tuple[PyTree, PyTree]:
        outputs = self.f(x, *args)
        if self.loss is None:
            return outputs, outputs
        return outputs, jax.grad(self.loss)(outputs, *args)


class GaussNewtonOperator(AbstractLinearisedOperator):
    """The mean of `J^T H J`, where `J` is the Jacobian of `f` and `H` a loss's Hessian.

    It is tagged positive semidefinite. The arguments are those of `HessianOperator`,
    except that `f` returns any real outputs, such as logits or residuals.

    Args:
        loss: `loss(outputs, *args)`, a scalar that is convex in the outputs. The
            default is half of their squared norm.
    """

    batch: Batch
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(
        self,
        f: Callable,
        x: PyTree,
        *args: Any,
        loss: Callable | None = None,
        in_axes: Any = None,
        chunk_size: int | None = None,
    ) -> None:
        self.batch = Batch(_WithSlope(f, loss), (x, *args), in_axes, chunk_size)
        self.tags = frozenset([lx.symmetric_tag, lx.positive_semidefinite_tag])

    def linearise(self, chunk: PyTree, counted: Array) -> Callable[[PyTree], PyTree]:
        batch = self.batch
        primal, push = linearise_outputs(batch, chunk, len(counted))
        pull = jax.linear_transpose(push, batch.origin())
        total = jnp.sum(0 * ravel_pytree(primal)[0])

        def share(x: Array) -> Array:
            mask = jax.lax.broadcast_in_dim(counted, x.shape, [0])
            return jnp.where(mask, x, 0) / batch.size

        def product(v: PyTree) -> PyTree:
            bent = jax.tree.map(share, push(v)[1])
            (result,) = pull((bent, jax.tree.map(jnp.zeros_like, bent)))
            return nan_unless_finite(total, result)

        return product
