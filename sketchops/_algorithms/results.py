"""What the decompositions return."""

import equinox as eqx
import jax
from jaxtyping import Array, Float, Inexact, Int, PyTree


class SVD(eqx.Module):
    """A truncated singular value decomposition, `op ~ u @ diag(s) @ vt`.

    Attributes:
        u: Orthonormal left vectors, as a block of the operator's outputs.
        s: Singular values, largest first.
        v: Orthonormal right vectors, as a block of its inputs.
        rank: How many values were kept. Shapes are static, so any others are zero.
    """

    u: PyTree
    s: Float[Array, " k"]
    v: PyTree
    rank: Int[Array, ""]

    @property
    def vt(self) -> Inexact[Array, "*batch k n"]:
        """The conjugate transpose of `v`, for an operator on one-axis arrays."""
        if not isinstance(self.v, jax.Array) or self.v.ndim != self.s.ndim + 1:
            raise TypeError("`vt` needs an operator on flat arrays. Use `v` instead.")
        return self.v.conj().mT
