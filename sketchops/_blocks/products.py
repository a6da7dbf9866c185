"""`matmat` and `contract`: the two ways in which algorithms touch an operator."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Inexact, PyTree

from .operator import AbstractBlockOperator
from .trees import (
    Structure,
    as_column,
    conform,
    extra_axes,
    first_column,
    flatten,
    num_columns,
    unflatten,
)

OperatorLike = lx.AbstractLinearOperator | Array | np.ndarray


def as_operator(op: OperatorLike) -> lx.AbstractLinearOperator:
    if isinstance(op, lx.AbstractLinearOperator):
        return op
    if not isinstance(op, jax.Array | np.ndarray):
        raise TypeError(
            f"Expected a lineax operator or a matrix, but got {type(op).__name__}. "
            "Wrap a linear function in `lineax.FunctionLinearOperator`."
        )
    if op.ndim != 2:
        raise ValueError(f"A matrix has two axes, but got shape {op.shape}.")
    return lx.MatrixLinearOperator(jnp.asarray(op))


def as_unfolding(tensor: OperatorLike) -> lx.AbstractLinearOperator:
    """Read a `(d, d, d)` array, or its `d x d^2` unfolding, as an operator."""
    if isinstance(tensor, jax.Array | np.ndarray) and tensor.ndim == 3:
        if len(set(tensor.shape)) != 1:
            raise ValueError(f"Expected a (d, d, d) array, but got {tensor.shape}.")
        tensor = tensor.reshape(len(tensor), -1)
    op = as_operator(tensor)
    if op.in_size() != op.out_size() ** 2:
        raise ValueError(
            "Expected a (d, d, d) array or its d x d^2 unfolding, but got a "
            f"{op.out_size()} x {op.in_size()} operator."
        )
    return op


@functools.singledispatch
def matmat(op: OperatorLike, block: PyTree) -> PyTree:
    """Multiply every column of a block by an operator, in one pass over its data.

    This is a `functools.singledispatch` function. It sees through lineax's sums,
    scalings, compositions and tags, and falls back on `jax.vmap` of `op.mv`.

    Args:
        op: A lineax operator, or a matrix.
        block: A pytree like the operator's input, with a last axis of columns on
            each leaf. For a matrix, this is an `(n, k)` array.

    Returns:
        The products, as a block of the operator's outputs.
    """
    op = as_operator(op)
    block = conform(block, op.in_structure(), columns=True)
    with jax.default_matmul_precision("highest"):
        return jax.vmap(op.mv, in_axes=-1, out_axes=-1)(block)


@functools.singledispatch
def contract(op: OperatorLike, u: PyTree, v: PyTree) -> PyTree:
    """Compute `T[:, u, v]` for a third-order tensor or a third derivative.

    Args:
        op: A `ThirdDerivativeOperator`, any other `d x d^2` operator or matrix in
            row-major order, or a `(d, d, d)` array.
        u: A vector, or a block of columns.
        v: The same shape as `u`. Columns are paired: the result's column `j` is
            `T[:, u[:, j], v[:, j]]`.
    """
    op = as_unfolding(op)

    def contract_blocks(u: PyTree, v: PyTree) -> PyTree:
        outer = (flatten(u)[:, None] * flatten(v)[None]).reshape(op.in_size(), -1)
        return matmat(op, unflatten(outer, op.in_structure()))

    return on_pairs(contract_blocks, u, v, op.out_structure())


def on_pairs(
    fn: Callable[[PyTree, PyTree], PyTree], u: PyTree, v: PyTree, structure: Structure
) -> PyTree:
    """Apply a function of two paired blocks to two blocks, or to two vectors."""
    is_block = extra_axes(u, structure) > 0
    u, v = (conform(w, structure, columns=is_block) for w in (u, v))
    if not is_block:
        return first_column(on_pairs(fn, as_column(u), as_column(v), structure))
    check_paired(u, v)
    with jax.default_matmul_precision("highest"):
        return fn(u, v)


def check_paired(u: PyTree, v: PyTree) -> None:
    if num_columns(u) != num_columns(v):
        raise ValueError(
            "The columns of `u` and `v` are paired, so there must be as many of each, "
            f"but got {num_columns(u)} and {num_columns(v)}."
        )


def _see_through_wrappers(product: Any) -> None:
    """Let a product reach the operators inside lineax's linear combinations."""

    def scaled(scalar: Array | float, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf * scalar, tree)

    rules = {
        lx.AddLinearOperator: lambda op, *xs: jax.tree.map(
            jnp.add, product(op.operator1, *xs), product(op.operator2, *xs)
        ),
        lx.MulLinearOperator: lambda op, *xs: scaled(
            op.scalar, product(op.operator, *xs)
        ),
        lx.DivLinearOperator: lambda op, *xs: scaled(
            1 / op.scalar, product(op.operator, *xs)
        ),
        lx.NegLinearOperator: lambda op, *xs: scaled(-1.0, product(op.operator, *xs)),
        lx.TaggedLinearOperator: lambda op, *xs: product(op.operator, *xs),
    }
    for wrapper, rule in rules.items():
        product.register(wrapper, rule)


_see_through_wrappers(matmat)
_see_through_wrappers(contract)
matmat.register(
    lx.ComposedLinearOperator,
    lambda op, block: matmat(op.operator1, matmat(op.operator2, block)),
)


@matmat.register(AbstractBlockOperator)
def _(op: AbstractBlockOperator, block: PyTree) -> PyTree:
    return type(op).matmat(op, block)  # Equinox takes 50 microseconds to bind a method.


@matmat.register(lx.MatrixLinearOperator)
def _(op: lx.MatrixLinearOperator, block: PyTree) -> PyTree:
    block = conform(block, op.in_structure(), columns=True)
    # If a caller transposes the result, XLA would transpose the whole matrix instead.
    return jax.lax.optimization_barrier(
        jnp.matmul(op.matrix, block, precision="highest")
    )


def prepare(op: lx.AbstractLinearOperator) -> lx.AbstractLinearOperator:
    """Do once whatever work repeated products with `op` would share."""

    return jax.tree.map(
        lambda x: x.prepared() if _is_ours(x) else x, op, is_leaf=_is_ours
    )


def num_points(op: lx.AbstractLinearOperator) -> int:
    """The size of the largest batch that any part of `op` is a mean over."""
    return max((part.num_points for part in _our_parts(op)), default=1)


def is_heavy(op: lx.AbstractLinearOperator) -> bool:
    """Whether a block of columns costs `op` as much as the same columns one by one."""
    return any(part.is_heavy for part in _our_parts(op))


def _our_parts(op: lx.AbstractLinearOperator) -> list[AbstractBlockOperator]:
    return list(filter(_is_ours, jax.tree.leaves(op, is_leaf=_is_ours)))


def _is_ours(node: object) -> bool:
    return isinstance(node, AbstractBlockOperator)


def multiply(
    op: lx.AbstractLinearOperator, block: Inexact[Array, "columns k"]
) -> Inexact[Array, "rows k"]:
    """`op @ block`, with pytrees flattened on both sides."""
    return flatten(matmat(op, unflatten(block, op.in_structure())))


def multiply_adjoint(
    op: lx.AbstractLinearOperator, block: Inexact[Array, "rows k"]
) -> Inexact[Array, "columns k"]:
    """`op^H @ block`, with pytrees flattened on both sides."""
    if isinstance(op, lx.MatrixLinearOperator):
        # Transposing the thin factor saves a copy of the whole matrix.
        return (block.conj().T @ op.matrix).conj().T
    return multiply(op.transpose(), block.conj()).conj()


def symmetric_pairs(k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The index pairs `i <= j`, and weights whose squares count each pair's copies.

    `T[:, u_i, u_j]` is symmetric in `i` and `j`, so these `k (k + 1) / 2` products,
    scaled by the weights, have the same Gram matrix as all `k^2`.
    """
    i, j = np.triu_indices(k)
    return i, j, np.where(i == j, 1.0, math.sqrt(2))


def unpack_pairs(packed: Inexact[Array, "*rest pairs"]) -> Inexact[Array, "*rest k k"]:
    """The symmetric matrices whose entries at `symmetric_pairs` are the last axis."""
    k = math.isqrt(2 * packed.shape[-1])
    (i, j, _), index = symmetric_pairs(k), np.zeros((k, k), int)
    index[i, j] = index[j, i] = np.arange(len(i))
    return packed[..., index]
