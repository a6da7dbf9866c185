"""The two-sided sketch of Tropp, Yurtsever, Udell and Cevher (2017), for a stream."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .._blocks.basis import rescaled
from .._blocks.dense import orthonormalise
from .._blocks.noise import noise, seed_from
from .._blocks.products import (
    OperatorLike,
    as_operator,
    multiply,
    multiply_adjoint,
    num_points,
)
from .._blocks.trees import dtype_of, unflatten
from .checks import NOT_FINITE, all_finite, check_count, require
from .results import SVD, Eigh


class SinglePassSketch(eqx.Module):
    """A sketch of the weighted mean of operators, each of which is seen only once.

    It is a `lax.scan` carry. `single_pass` builds one from an iterable.

    Args:
        like: Any operator of the stream. Only its structure is read.
        rank: The rank of the result.
        key: Draws the test matrices.
        oversample: Extra columns for the range, by default `rank + 10`. The co-range
            gets twice as many as the range.
    """

    range: Inexact[Array, "rows k"]
    corange: Inexact[Array, "columns l"]
    weight: Float[Array, ""]
    key: PRNGKeyArray
    rank: int = eqx.field(static=True)
    structures: Any = eqx.field(static=True)

    def __init__(
        self,
        like: OperatorLike,
        rank: int,
        *,
        key: PRNGKeyArray,
        oversample: int | None = None,
    ) -> None:
        op = as_operator(like)
        rows, columns, dtype = op.out_size(), op.in_size(), dtype_of(op.in_structure())
        self.rank = check_count("rank", rank, 1, min(rows, columns))
        extra = rank + 10 if oversample is None else oversample
        width = min(rank + check_count("oversample", extra, 0), rows, columns)
        self.range = jnp.zeros((rows, width), dtype)
        self.corange = jnp.zeros((columns, 2 * width + 1), dtype)
        self.weight, self.key = jnp.zeros((), self.range.real.dtype), key
        self.structures = _structures(op)

    def update(
        self, op: OperatorLike, weight: ArrayLike | None = None, *, throw: bool = True
    ) -> "SinglePassSketch":
        """The sketch with one more operator.

        The default weight is the number of points that the operator is a mean over,
        so that unequal batches give the mean over all points. A matrix has weight 1.
        """
        op = as_operator(op)
        if _structures(op) != self.structures:
            raise ValueError(
                "Every operator must act on the same structures as the first, but this "
                f"one maps {op.in_structure()} to {op.out_structure()}."
            )
        weight = num_points(op) if weight is None else weight
        weight = weight if isinstance(weight, jax.Array) else np.asarray(weight)
        state, finite = self._update(op, weight)
        state = require(state, weight >= 0, "`weight` must not be negative.", throw)
        return require(state, finite, NOT_FINITE, throw)

    @eqx.filter_jit
    @jax.default_matmul_precision("highest")
    def svd(self) -> SVD:
        """The leading singular triplets of the mean."""
        basis, rows = self._factors()
        v, s, rotation = jnp.linalg.svd(rows.conj().T, full_matrices=False)
        k, (inputs, outputs) = self.rank, self._unflattened()
        u, v = basis @ rotation[:k].conj().T, v[:, :k]
        return SVD(unflatten(u, outputs), s[:k], unflatten(v, inputs), jnp.asarray(k))

    @eqx.filter_jit
    @jax.default_matmul_precision("highest")
    def eigh(self) -> Eigh:
        """The eigenpairs of largest magnitude, if the mean is Hermitian."""
        if len(self.range) != len(self.corange):
            raise ValueError("`eigh` needs square operators. Use `svd`.")
        basis, rows = self._factors()
        both = orthonormalise(jnp.hstack([basis, rescaled(rows)[0].conj().T]))
        values, vectors = jnp.linalg.eigh((both.conj().T @ basis) @ (rows @ both))
        order = jnp.argsort(-jnp.abs(values))[: self.rank]
        vectors = unflatten(both @ vectors[:, order], self._unflattened()[0])
        return Eigh(values[order], vectors, jnp.asarray(self.rank))

    @eqx.filter_jit
    @jax.default_matmul_precision("highest")
    def _update(
        self, op: lx.AbstractLinearOperator, weight: Array | np.ndarray
    ) -> tuple["SinglePassSketch", Array]:
        right, left = self._probes()
        if lx.is_symmetric(op) and not jnp.iscomplexobj(right):  # One pass serves both.
            new = jnp.split(
                multiply(op, jnp.hstack([right, left])), [right.shape[1]], 1
            )
        else:
            new = [multiply(op, right), multiply_adjoint(op, left)]
        weight = weight.astype(self.weight.dtype)
        total = self.weight + weight
        share = (weight / jnp.where(total > 0, total, 1)).astype(right.dtype)
        means = [
            a + share * (b - a)
            for a, b in zip((self.range, self.corange), new, strict=True)
        ]
        state = eqx.tree_at(
            lambda s: (s.range, s.corange, s.weight), self, (*means, total)
        )
        return state, all_finite(new)

    def _probes(self) -> tuple[Array, Array]:
        """Drawn again at each update, since keeping them would double the memory."""
        seed, y, w = seed_from(self.key), self.range, self.corange
        return (
            noise(seed, (len(w), y.shape[1]), y.dtype),
            noise(~seed, (len(y), w.shape[1]), y.dtype),
        )

    def _factors(self) -> tuple[Array, Array]:
        """Orthonormal `Q`, and the `X` for which `Q X` best matches the co-range."""
        basis = orthonormalise(self.range)
        inverse = jnp.linalg.pinv(self._probes()[1].conj().T @ basis)
        return basis, inverse @ self.corange.conj().T

    def _unflattened(self) -> tuple:
        return self.structures[1].unflatten(self.structures[0])


def single_pass(
    operators: Iterable,
    rank: int,
    *,
    key: PRNGKeyArray,
    oversample: int | None = None,
) -> SinglePassSketch:
    """Sketch the mean of a stream of operators, such as a Hessian for each data batch.

    An item is an operator, or a pair of an operator and its weight. The other
    arguments are those of `SinglePassSketch`. Call `svd()` or `eigh()` on the result.
    """
    sketch = None
    for item in operators:
        op, weight = item if isinstance(item, tuple) else (item, None)
        if sketch is None:
            sketch = SinglePassSketch(op, rank, key=key, oversample=oversample)
        sketch = sketch.update(op, weight)
    if sketch is None:
        raise ValueError("`operators` is empty. A generator can be read only once.")
    return sketch


def _structures(op: lx.AbstractLinearOperator) -> tuple:
    leaves, treedef = jax.tree.flatten((op.in_structure(), op.out_structure()))
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), treedef
