"""The compiled optimisation loop. It sees arrays, and never the reference."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from .._learning.balance import AbstractBalance
from .._sources.derivatives import differentiate
from .._sources.reference import Function
from .._support.devices import AXIS, Devices, Stored
from .._surrogate import mlp
from .rows import Batch, Rows


class Carry(NamedTuple):
    params: PyTree
    optimizer: PyTree
    balance: PyTree


class Learner(eqx.Module):
    """All that stays the same from step to step."""

    static: PyTree
    projection: Float[Stored, "*r d"]
    optimizer: optax.GradientTransformation
    balance: AbstractBalance
    devices: Devices = eqx.field(static=True)

    def squared_errors(self, params: PyTree, batch: Batch) -> tuple[Array, Array]:
        """Each row's loss of each order, and its predicted value."""
        model, order = eqx.combine(params, self.static), len(batch.labels) - 1
        projection = jnp.asarray(self.projection)
        if (layers := mlp.layers_of(model, projection)) is None:
            found = _products(model, projection, batch)
        else:
            found = mlp.products(layers, batch.x, batch.output, order, batch.tangents)
        errors = [p - label for p, label in zip(found, batch.labels, strict=True)]
        if order:
            errors[1] = jnp.where(jnp.isnan(batch.labels[1]), 0, errors[1])
        if batch.emphasis is not None:
            errors[1:] = [e * batch.emphasis for e in errors[1:]]
        losses = jnp.stack([jnp.atleast_2d(e**2).mean(0) for e in errors])
        return losses if batch.weights is None else losses * batch.weights[None], found[
            0
        ]

    @jax.numpy_dtype_promotion("standard")  # Optax needs it.
    def step(
        self, carry: Carry, batch: Batch, rate: Array
    ) -> tuple[Carry, Array, Array]:
        losses, pullback, values = jax.vjp(
            lambda params: self.squared_errors(params, batch),
            carry.params,
            has_aux=True,
        )
        weights, balance = self.balance.update(
            self._mean(losses.mean(1)), carry.balance
        )
        weights = weights.astype(losses.dtype)
        seed = jnp.broadcast_to(weights[:, None] / losses.shape[1], losses.shape)
        updates, state = self.optimizer.update(
            self._mean(pullback(seed)[0]), carry.optimizer, carry.params
        )
        params = jax.tree.map(
            lambda p, u: p + (rate.astype(u.dtype) * u).astype(p.dtype),
            carry.params,
            updates,
        )
        return Carry(params, state, balance), jnp.vstack([losses, values]), weights

    def _mean(self, tree: PyTree) -> PyTree:
        if self.devices.mesh is None:
            return tree
        flat, restore = ravel_pytree(tree)  # One message, not one for each leaf.
        return restore(jax.lax.pmean(flat, AXIS))


@eqx.filter_jit
@jax.default_matmul_precision("highest")
def advance(
    learner: Learner,
    carry: Carry,
    rows: Rows,
    rates: Float[Array, " steps"],
    count: Int[Array, ""],
    indices: Int[Array, "steps batch"],
    luck: Int[Array, "steps batch"],
) -> tuple[Carry, Float[Array, "steps columns batch"], Float[Array, " orders"]]:
    """Take the first `count` steps, so that one compilation serves any number.

    Also gives each row's losses followed by its value, and the last step's weights.
    With rates of zero this scores held-out rows, again without a compilation.
    """
    arrays, static = eqx.partition((learner, carry), eqx.is_array)
    orders = 1 + rows.order

    def run(shared: Any, indices: Array, luck: Array) -> Any:
        arrays, rows, rates, count = shared
        learner, carry = eqx.combine(arrays, static)

        def step(i: Array, state: Any) -> Any:
            batch = rows.draw(indices[i], luck[i])
            carry, record, weights = learner.step(state[0], batch, rates[i])
            return carry, state[1].at[i].set(record), weights

        records = jnp.zeros((len(rates), orders + 1, indices.shape[1]), rows.x.dtype)
        start = (carry, records, jnp.zeros(orders, rows.x.dtype))
        return jax.lax.fori_loop(jnp.zeros_like(count), count, step, start)

    if (mesh := learner.devices.mesh) is not None:
        whole, split = PartitionSpec(), PartitionSpec(None, AXIS)
        outputs = (whole, PartitionSpec(None, None, AXIS), whole)
        run = jax.shard_map(
            run,
            mesh=mesh,
            in_specs=(whole, split, split),
            out_specs=outputs,
            check_vma=False,
        )
    return learner.devices.replicate(run((arrays, rows, rates, count), indices, luck))


class _Projected(eqx.Module):
    model: Any
    projection: Array

    def __call__(self, u: Array) -> Array:
        diagonal = self.projection.ndim == 1
        return self.model(self.projection * u if diagonal else self.projection @ u)


def _products(model: Any, projection: Array, batch: Batch) -> list[Array]:
    """`mlp.products`, for any other model."""
    m, order = 1 if batch.output is None else len(batch.output), len(batch.labels) - 1
    blocks = [t.T[:, None, :, None] for t in batch.tangents]
    blocks += blocks[1:] if len(blocks) == 2 else []
    function = Function(_Projected(model, projection), False, m)
    found = differentiate(function, batch.x.T, None, order, *blocks)
    output = jnp.ones_like(found[0].T) if batch.output is None else batch.output
    picked = [
        jnp.einsum("nmd,mn->dn", x.reshape(*x.shape[:2], -1), output) for x in found
    ]
    return [picked[0][0], *picked[1:]]
