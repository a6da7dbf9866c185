"""Small dense steps on tall matrices."""

import jax.numpy as jnp
from jaxtyping import Array, Inexact


def orthonormalise(block: Inexact[Array, "n k"]) -> Inexact[Array, "n m"]:
    """Orthonormal columns that span the block's, even if it is rank-deficient."""
    return jnp.linalg.qr(block)[0]


def dominant_columns(block: Inexact[Array, "n k"], rank: int) -> Inexact[Array, "n m"]:
    """The leading left singular vectors."""
    return jnp.linalg.svd(block, full_matrices=False)[0][:, :rank]
