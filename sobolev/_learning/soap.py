"""SOAP: Adam in the eigenbasis of Shampoo's factors (Vyas et al., 2024)."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

import sketchops as so


class _Side(NamedTuple):
    """The running Gram matrix of a gradient's rows or columns, and its eigenvectors."""

    gram: Float[Array, "n n"]
    basis: Float[Array, "n n"]


class _Block(NamedTuple):
    """Adam's moments for one matrix, in the rotated coordinates."""

    mean: Float[Array, "rows columns"]
    square: Float[Array, "rows columns"]
    left: _Side | None
    right: _Side | None


class SoapState(NamedTuple):
    steps: Int[Array, ""]
    blocks: list[_Block]


def soap(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: float = 0.95,
    b2: float = 0.99,
    refresh: int = 16,
    max_size: int = 512,
) -> optax.GradientTransformation:
    """The SOAP optimiser, for any pytree of real parameters.

    Each array is treated as a matrix with its first axis as the rows. The bias of an
    `equinox.nn.Linear` joins its weight as one more column.

    Args:
        learning_rate: A rate or an Optax schedule. A peak of 1e-2, with a short
            warm-up and a cosine decay, suits small networks.
        b1: The decay of the mean gradient.
        b2: The decay of the mean square, and of the factors.
        refresh: The number of steps between updates of the eigenbases.
        max_size: An axis longer than this is not rotated, to bound time and memory.
    """

    def init(params: PyTree) -> SoapState:
        def side(size: int, dtype: Any) -> _Side | None:
            if not 1 < size <= max_size:
                return None
            return _Side(jnp.zeros((size, size), dtype), jnp.eye(size, dtype=dtype))

        def block(x: Array) -> _Block:
            left, right = (side(size, x.dtype) for size in x.shape)
            return _Block(jnp.zeros_like(x), jnp.zeros_like(x), left, right)

        return SoapState(jnp.zeros((), "int32"), [block(x) for x in _matrices(params)])

    @jax.default_matmul_precision("highest")
    def update(
        grads: PyTree, state: SoapState, params: PyTree = None
    ) -> tuple[Any, Any]:
        matrices = _matrices(grads)
        blocks = [
            _observe(b, g, b2) for b, g in zip(state.blocks, matrices, strict=True)
        ]
        blocks = jax.lax.cond(
            state.steps % refresh == 0,
            lambda blocks: [_refresh(block) for block in blocks],
            lambda blocks: blocks,
            blocks,
        )
        steps, updates = state.steps + 1, []
        for i, (block, gradient) in enumerate(zip(blocks, matrices, strict=True)):
            left, right = (s and s.basis for s in (block.left, block.right))
            rotated = _sandwich(left, gradient, right)
            mean = b1 * block.mean + (1 - b1) * rotated
            square = b2 * block.square + (1 - b2) * rotated**2
            t, tiny = steps.astype(mean.dtype), jnp.finfo(mean.dtype).tiny
            step = (
                mean * jax.lax.rsqrt(square + tiny) * (1 - b2**t) ** 0.5 / (1 - b1**t)
            )
            back = (None if basis is None else basis.T for basis in (left, right))
            updates.append(_sandwich(next(back), step, next(back)))
            blocks[i] = block._replace(mean=mean, square=square)
        return _restore(updates, grads), SoapState(steps, blocks)

    return optax.chain(
        optax.GradientTransformation(init, update),  # pyright: ignore[reportArgumentType]
        optax.scale_by_learning_rate(learning_rate),
    )


def _observe(block: _Block, g: Array, decay: float) -> _Block:
    def add(side: _Side | None, g: Array) -> _Side | None:
        return side and side._replace(gram=decay * side.gram + (1 - decay) * g @ g.T)

    return block._replace(left=add(block.left, g), right=add(block.right, g.T))


def _refresh(block: _Block) -> _Block:
    """One step of orthogonal iteration on each side, carrying the moments across."""

    def iterate(side: _Side | None) -> tuple[_Side | None, Array | None, Array | None]:
        if side is None:
            return None, None, None
        # The shift keeps the basis steady where the factor is singular.
        limits = jnp.finfo(side.gram.dtype)
        gram = side.gram / (jnp.trace(side.gram) + limits.tiny)
        basis = so.orthonormalise(gram @ side.basis + limits.eps * side.basis)
        turn = side.basis.T @ basis
        return side._replace(basis=basis), turn, turn**2

    (left, a, a2), (right, b, b2) = iterate(block.left), iterate(block.right)
    return _Block(
        _sandwich(a, block.mean, b), _sandwich(a2, block.square, b2), left, right
    )


def _sandwich(left: Array | None, x: Array, right: Array | None) -> Array:
    x = x if left is None else left.T @ x
    return x if right is None else x @ right


def _is_affine(node: Any) -> bool:
    return isinstance(node, eqx.nn.Linear) and all(
        getattr(x, "ndim", None) == ndim
        for x, ndim in ((node.weight, 2), (node.bias, 1))
    )


def _matrices(tree: PyTree) -> list[Array]:
    def as_matrix(node: Any) -> Array:
        if _is_affine(node):
            return jnp.column_stack([node.weight, node.bias])
        return jnp.reshape(node, (len(node) if jnp.ndim(node) > 1 else 1, -1))

    return [as_matrix(node) for node in jax.tree.leaves(tree, is_leaf=_is_affine)]


def _restore(matrices: list[Array], like: PyTree) -> PyTree:
    def restore(x: Array, node: Any) -> Any:
        if _is_affine(node):
            return eqx.tree_at(
                lambda n: (n.weight, n.bias), node, (x[:, :-1], x[:, -1])
            )
        return x.reshape(jnp.shape(node))

    nodes, treedef = jax.tree.flatten(like, is_leaf=_is_affine)
    return treedef.unflatten(map(restore, matrices, nodes))
