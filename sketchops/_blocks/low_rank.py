"""An operator that is held as its factors."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PyTree

from .operator import AbstractBlockOperator
from .trees import Structure, dtype_of, flatten, unflatten


class LowRankOperator(AbstractBlockOperator):
    """`left @ diag(values) @ right^H + shift * I`, where both factors are blocks."""

    left: PyTree
    values: Float[Array, " k"]
    right: PyTree
    shift: Float[Array, ""] | None = None
    tags: frozenset[object] = eqx.field(static=True, default=frozenset())

    @classmethod
    def hermitian(
        cls, vectors: PyTree, values: Array, shift: Array | None = None, *tags: object
    ) -> "LowRankOperator":
        if not jnp.issubdtype(dtype_of(vectors), jnp.complexfloating):
            tags += (lx.symmetric_tag,)
        return cls(
            left=vectors,
            values=values,
            right=vectors,
            shift=shift,
            tags=frozenset(tags),
        )

    def in_structure(self) -> Structure:
        return _one_column(self.right)

    def out_structure(self) -> Structure:
        return _one_column(self.left)

    def transpose(self) -> "LowRankOperator":
        left, right = jax.tree.map(jnp.conj, (self.right, self.left))
        return dataclasses.replace(self, left=left, right=right)

    def apply(self, block: PyTree) -> PyTree:
        x, left, right = (flatten(b) for b in (block, self.left, self.right))
        y = left @ (self.values[:, None].astype(x.dtype) * (x.T @ right.conj()).T)
        if self.shift is not None:
            y += self.shift.astype(x.dtype) * x
        return unflatten(y, self.out_structure())


def _one_column(block: PyTree) -> Structure:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), block)
