"""Blocks: pytrees whose leaves carry a column index as their last axis."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, PyTree

Structure = PyTree[jax.ShapeDtypeStruct]


def size_of(structure: Structure) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(structure))


def dtype_of(structure: PyTree) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(leaf.dtype for leaf in jax.tree.leaves(structure)))


def is_key(leaf: object) -> bool:
    """Whether a leaf is an array of typed random keys."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(
        leaf.dtype, jax.dtypes.prng_key
    )


def num_columns(block: PyTree) -> int:
    return jax.tree.leaves(block)[0].shape[-1]


def as_column(vector: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[..., None], vector)


def first_column(block: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[..., 0], block)


def flatten(block: PyTree) -> Inexact[Array, "size columns"]:
    """Stack the leaves of a block into one matrix, in the order lineax uses."""
    dtype, columns = dtype_of(block), num_columns(block)
    leaves = jax.tree.leaves(block)
    return jnp.concatenate([x.reshape(-1, columns).astype(dtype) for x in leaves])


def unflatten(matrix: Inexact[Array, "size columns"], structure: Structure) -> PyTree:
    """The inverse of `flatten`."""
    leaves, treedef = jax.tree.flatten(structure)
    ends = list(itertools.accumulate(math.prod(leaf.shape) for leaf in leaves))
    return treedef.unflatten(
        part.reshape(*leaf.shape, matrix.shape[1]).astype(leaf.dtype)
        for part, leaf in zip(jnp.split(matrix, ends[:-1]), leaves, strict=True)
    )


def extra_axes(tree: PyTree, structure: Structure) -> int:
    """How many more axes the leaves of `tree` have than those of `structure`."""
    return np.ndim(_leaves(tree, structure)[0]) - jax.tree.leaves(structure)[0].ndim


def conform(
    tree: PyTree,
    structure: Structure,
    *,
    columns: bool,
    leading: tuple[int, ...] = (),
) -> PyTree:
    """Check a vector or a block against a structure, and give it the same dtypes."""
    leaves = [jnp.asarray(leaf) for leaf in _leaves(tree, structure)]
    trailing = (leaves[0].shape[-1:] or (1,)) if columns else ()
    wanted, treedef = jax.tree.flatten(structure)
    for leaf, like in zip(leaves, wanted, strict=True):
        shape = (*leading, *like.shape)
        if leaf.shape != (*shape, *trailing):
            expected = f"{shape} plus a last axis of columns" if columns else shape
            raise ValueError(f"Expected shape {expected}, but got {leaf.shape}.")
    return treedef.unflatten(
        leaf if jnp.iscomplexobj(leaf) else leaf.astype(like.dtype)
        for leaf, like in zip(leaves, wanted, strict=True)
    )


def _leaves(tree: PyTree, structure: Structure) -> list:
    treedef = jax.tree.structure(structure)
    if jax.tree_util.treedef_is_leaf(treedef) and isinstance(tree, list | tuple):
        return [jnp.asarray(tree)]
    for candidate in (tree, eqx.filter(tree, eqx.is_inexact_array)):
        if jax.tree.structure(candidate) == treedef:
            return jax.tree.leaves(candidate)
    raise ValueError(
        f"The operator acts on pytrees like {treedef}, "
        f"but got {jax.tree.structure(tree)}."
    )
