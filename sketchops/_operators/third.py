"""The mean third derivative, as its `d x d^2` unfolding."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._blocks.operator import AbstractBlockOperator
from .._blocks.products import check_paired, contract, on_pairs
from .._blocks.trees import (
    Structure,
    as_column,
    conform,
    dtype_of,
    extra_axes,
    first_column,
    flatten,
    num_columns,
    unflatten,
)
from .batch import Batch
from .calculus import check_scalar, third_products

MAX_UNFOLDED_DIMENSION = 2048


class ThirdDerivativeOperator(AbstractBlockOperator):
    """The third derivative of `f` in its first argument, averaged over a batch.

    The arguments are those of `HessianOperator`. As an operator it maps a row-major
    `(d * d,)` vector `z` to `sum_jk T[:, j, k] z[j * d + k]`. That costs `d` products,
    as does its transpose, so both are refused past `d = 2048`. `contract`, `pointwise`
    and `tensor_sketch` work at any size.
    """

    batch: Batch
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(
        self,
        f: Callable,
        x: PyTree,
        *args: Any,
        in_axes: Any = None,
        chunk_size: int | None = None,
    ) -> None:
        self.batch = Batch(f, (x, *args), in_axes, chunk_size)
        self.tags = frozenset()
        check_scalar(self.batch)

    @property
    def num_points(self) -> int:
        return self.batch.size

    def in_structure(self) -> Structure:
        dtype = dtype_of(self.out_structure())
        return jax.ShapeDtypeStruct((self.out_size() ** 2,), dtype)

    def out_structure(self) -> Structure:
        return self.batch.structure()

    def transpose(self) -> AbstractBlockOperator:
        return _Transposed(original=self, tags=self.tags)

    def apply(self, block: PyTree) -> PyTree:
        d = self.out_size()
        rows = jax.lax.map(
            lambda z: self.against_axes(z.reshape(d, d).T).sum(1), block.T
        )
        return unflatten(rows.T, self.out_structure())

    def against_axes(self, v: Float[Array, "d d"]) -> Float[Array, "d d"]:
        """The matrix whose column `j` is `T[:, e_j, v[:, j]]`."""
        d, structure = self.out_size(), self.out_structure()
        if d > MAX_UNFOLDED_DIMENSION:
            raise ValueError(
                f"A product with the unfolded third derivative costs d = {d:,} passes, "
                f"past the limit of {MAX_UNFOLDED_DIMENSION:,}. Use `contract` or "
                "`tensor_sketch`."
            )
        axes = unflatten(jnp.eye(d, dtype=v.dtype), structure)
        return flatten(contract(self, axes, unflatten(v, structure)))

    @eqx.filter_jit
    def pointwise(self, u: PyTree, v: PyTree) -> PyTree:
        """Each point's `T_b[:, u, v]`, with the batch axis first.

        `u` and `v` are shared vectors, `(d,)`; shared blocks of paired columns,
        `(d, k)`; or blocks for each point, `(n, d, k)`.
        """
        batch = self.batch
        if extra_axes(u, batch.structure()) == 0:
            u, v = (conform(w, batch.structure(), columns=False) for w in (u, v))
            return first_column(self.pointwise(as_column(u), as_column(v)))
        check_paired(u, v)
        return batch.map(
            lambda point, u, v: third_products(
                batch, batch.at(point), u, v, batch.is_deep
            ),
            u,
            v,
            passes=1 + 3 * num_columns(u),
        )


@contract.register(ThirdDerivativeOperator)
@eqx.filter_jit
def _(op: ThirdDerivativeOperator, u: PyTree, v: PyTree) -> PyTree:
    batch = op.batch

    def contract_blocks(u: PyTree, v: PyTree) -> PyTree:
        return batch.sum(
            lambda *chunk: third_products(
                batch, batch.share_of_mean(*chunk), u, v, batch.is_heavy
            ),
            like=u,
            passes=1 + 3 * num_columns(u),
        )

    return on_pairs(contract_blocks, u, v, batch.structure())


class _Transposed(AbstractBlockOperator):
    """Maps `y` to the Jacobian of `H(x) y`, flattened."""

    original: ThirdDerivativeOperator
    tags: frozenset[object] = eqx.field(static=True)

    def in_structure(self) -> Structure:
        return self.original.out_structure()

    def out_structure(self) -> Structure:
        return self.original.in_structure()

    def transpose(self) -> ThirdDerivativeOperator:
        return self.original

    def apply(self, block: PyTree) -> PyTree:
        def jacobian(y: Array) -> Array:
            repeated = jnp.broadcast_to(y[:, None], (len(y), len(y)))
            return self.original.against_axes(repeated).ravel()

        return jax.lax.map(jacobian, flatten(block).T).T
