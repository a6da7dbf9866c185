"""What the decompositions return."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Inexact, Int, PyTree

from .._blocks.low_rank import LowRankOperator
from .._blocks.trees import flatten


class SVD(eqx.Module):
    """A truncated singular value decomposition, `op ~ u @ diag(s) @ vt`.

    The last four attributes come from `svd` alone, and are otherwise `None`.

    Attributes:
        u: Orthonormal left vectors, as a block of the operator's outputs.
        s: Singular values, largest first.
        v: Orthonormal right vectors, as a block of its inputs.
        rank: How many values were kept. Shapes are static, so any others are zero.
        residuals: The norm of each triplet's residual.
        converged: Whether the tolerance was met.
        num_products: How many columns were multiplied by the operator or its adjoint.
        error: If the rank was adaptive, an estimate of `|op - u s vt| / |op|` in the
            spectral norm, from the residuals and the first value left out.
    """

    u: PyTree
    s: Float[Array, " k"]
    v: PyTree
    rank: Int[Array, ""]
    residuals: Float[Array, " k"] | None = None
    converged: Bool[Array, ""] | None = None
    num_products: Int[Array, ""] | None = None
    error: Float[Array, ""] | None = None

    @property
    def vt(self) -> Inexact[Array, "*batch k n"]:
        """The conjugate transpose of `v`, for an operator on one-axis arrays."""
        if not isinstance(self.v, jax.Array) or self.v.ndim != self.s.ndim + 1:
            raise TypeError("`vt` needs an operator on flat arrays. Use `v` instead.")
        return self.v.conj().mT

    def as_operator(self) -> lx.AbstractLinearOperator:
        """The low-rank approximation, to apply, add or compose."""
        return LowRankOperator(left=self.u, values=self.s, right=self.v)


class Eigh(eqx.Module):
    """Some eigenpairs of a Hermitian operator. The other attributes are as in `SVD`.

    Attributes:
        values: Signed eigenvalues.
        vectors: Orthonormal eigenvectors, as a block of the operator's inputs.
    """

    values: Float[Array, " k"]
    vectors: PyTree
    rank: Int[Array, ""]
    residuals: Float[Array, " k"] | None = None
    converged: Bool[Array, ""] | None = None
    num_products: Int[Array, ""] | None = None
    error: Float[Array, ""] | None = None

    def as_operator(self) -> lx.AbstractLinearOperator:
        """The low-rank approximation, to apply, add or compose."""
        return LowRankOperator.hermitian(self.vectors, self.values)

    def preconditioner(self, damping: ArrayLike = 0.0) -> lx.AbstractLinearOperator:
        """For `op + damping * I` in `lineax.CG`, as `options={"preconditioner": ...}`.

        It lowers each known eigenvalue to the least of them, and leaves the rest, as
        in Frangella, Tropp and Udell (2023).
        """
        kept = jnp.arange(len(self.values)) < self.rank
        damped = jnp.abs(self.values) + damping
        # Shrinking a direction to rounding level would leave the result singular.
        floor = jnp.finfo(damped.dtype).eps * 16 * damped.max()
        level = jnp.maximum(jnp.min(jnp.where(kept, damped, damped.max())), floor)
        shrink = jnp.where(damped > level, level / damped, 1)
        # CG is blind to this factor, except that lineax gives NaN if an eigenvalue of
        # the preconditioned system is below 200 roundings times the dimension.
        least = jnp.maximum(damping, floor)
        gain = jnp.where(least > 0, (1 + 1e-4 * len(flatten(self.vectors))) / least, 1)
        return LowRankOperator.hermitian(
            self.vectors, gain * (shrink - 1), gain, lx.positive_semidefinite_tag
        )
