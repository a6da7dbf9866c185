"""A dominant subspace, tracked through a stream of operators."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .._blocks.dense import orthonormalise
from .._blocks.products import OperatorLike, as_operator, multiply
from .checks import NOT_FINITE, all_finite, check_count, check_fraction, require
from .derivatives import frozen


class OjaSubspace(eqx.Module):
    """Tracks the eigenvectors of largest magnitude of a stream of symmetric operators.

    Each update exploits the basis, explores one new direction, and orthonormalises.
    It is Oja's rule applied to the squared operator, with the step of each column
    divided by that column's running value, so neither the sign nor the scale of the
    operators matters. It costs `rank + 1` products. The state is a `lax.scan` carry.

    Args:
        dim: The operators' dimension. Pytrees are flattened.
        rank: The number of directions, from 1 to `dim`.
        key: Draws the first basis.
        step_size: The weight of each new operator. Smaller steps average out more
            noise, and follow a drift more slowly.
        dtype: That of the basis.

    Attributes:
        basis: Orthonormal columns, the most dominant first.
        values: The running root mean square of each column's eigenvalue, which rises
            from zero over the first `1 / step_size` updates.
    """

    basis: Inexact[Array, "dim rank"]
    values: Float[Array, " rank"]
    step_size: float = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        rank: int,
        *,
        key: PRNGKeyArray,
        step_size: float = 0.1,
        dtype: DTypeLike = float,
    ) -> None:
        rank = check_count("rank", rank, 1, check_count("dim", dim, 1))
        check_fraction("step_size", step_size)
        self.basis = orthonormalise(jax.random.normal(key, (dim, rank), dtype))
        self.values = jnp.zeros(rank, self.basis.real.dtype)
        self.step_size = step_size

    def update(
        self, op: OperatorLike, *, key: PRNGKeyArray, throw: bool = True
    ) -> "OjaSubspace":
        """The state after one more operator, or matrix."""
        state, finite = self._update(op, key)
        return require(state, finite, NOT_FINITE, throw)

    @eqx.filter_jit
    @jax.default_matmul_precision("highest")
    def _update(
        self, op: OperatorLike, key: PRNGKeyArray
    ) -> tuple["OjaSubspace", Array]:
        op = frozen(as_operator(op))
        (dim, rank), dtype = self.basis.shape, self.basis.dtype
        if (op.out_size(), op.in_size()) != (dim, dim):
            raise ValueError(
                f"This subspace tracks {dim} x {dim} operators, but got one of "
                f"{op.out_size()} x {op.in_size()}."
            )
        probe = jax.random.normal(key, (dim, 1), dtype)
        products = multiply(op, orthonormalise(jnp.hstack([self.basis, probe])))
        past = (
            (1 - self.step_size) ** 0.5 * self.basis * self.values[None].astype(dtype)
        )
        blend = jnp.hstack([past, self.step_size**0.5 * products.astype(dtype)])
        basis, values, _ = jnp.linalg.svd(blend, full_matrices=False)
        state = eqx.tree_at(
            lambda s: (s.basis, s.values), self, (basis[:, :rank], values[:rank])
        )
        return state, all_finite(products)
