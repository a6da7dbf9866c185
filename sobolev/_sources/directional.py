"""Second- and third-order labels, which are products with a few directions."""

from typing import Any

import equinox as eqx
import numpy as np

import sketchops as so

from .tables import as_numbers, check_finite


class Directional(eqx.Module):
    """Products of each point's Hessian, or third derivative, with given directions.

    With several outputs, `directions` and `products` have an axis for them after
    their first. Everything is in the user's units.

    Args:
        directions: Columns `v_j`: `(d, k)` for all points, or `(g, d, k)` for groups.
        products: For a Hessian, `H @ v_j`, as `(n, d, k)`. For a third derivative,
            `T[:, v_i, v_j]` over the pairs of `numpy.triu_indices(k)`, as
            `(n, d, k * (k + 1) // 2)`.
        group: Each point's group, `(n,)`. It is not needed if there is one group, or
            one for each point.
    """

    directions: Any
    products: Any
    group: Any = None

    @property
    def rank(self) -> int:
        """The number of directions at each point."""
        return self.directions.shape[-1]

    def with_output_axis(self) -> "Directional":
        if self.products.ndim == 4:
            return self
        return Directional(self.directions[:, None], self.products[:, None], self.group)

    def blocks(self, order: int, rows: Any = slice(None)) -> tuple[list, np.ndarray]:
        """Each point's directions, paired for a third derivative, and their counts."""
        v = self.with_output_axis().directions[self.group[rows]]
        if order == 2:
            return [v], np.ones(self.rank)
        i, j, weights = so.symmetric_pairs(self.rank)
        return [v[..., i], v[..., j]], weights**2


def read_directional(name: str, labels: Any, shape: tuple[int, ...]) -> Directional:
    """Check `hessian` or `third` labels, dense or not, against the gradient's shape."""
    n, d, order = shape[0], shape[-1], 2 if name == "hessian" else 3
    if not isinstance(labels, Directional):
        labels = _from_dense(name, as_numbers(name, labels), shape, order)
    directions = as_numbers(f"{name}.directions", labels.directions)
    products = as_numbers(f"{name}.products", labels.products)
    if directions.ndim == 2:
        lead = (1, *shape[1:-1])
        directions = np.broadcast_to(directions, lead + directions.shape)
    k = directions.shape[-1]
    wanted = (*shape, k if order == 2 else k * (k + 1) // 2)
    if directions.shape[1:-1] != shape[1:] or products.shape != wanted:
        raise ValueError(
            f"`{name}` needs directions of shape ({d}, k), or one such set for each "
            f"group, and products of shape {wanted}, but got "
            f"{np.shape(labels.directions)} and {products.shape}."
        )
    check_finite(f"{name}.directions", directions)
    check_finite(name, products)
    groups = len(directions)
    if labels.group is None and groups in (1, n):
        return Directional(directions, products, np.arange(n, dtype=np.int32) % groups)
    group = np.asarray(labels.group)
    if group.shape != (n,) or not np.isin(group, np.arange(groups)).all():
        raise ValueError(
            f"`{name}.group` must give each of the {n} points a group from 0 to "
            f"{groups - 1}."
        )
    return Directional(directions, products, group.astype(np.int32))


def _from_dense(name: str, dense: np.ndarray, shape: tuple, order: int) -> Directional:
    d = shape[-1]
    wanted = shape + (d,) * (order - 1)
    if d == 1 and dense.size == np.prod(wanted):
        dense = dense.reshape(wanted)
    if dense.shape != wanted:
        raise ValueError(f"`{name}` must have shape {wanted}, but got {dense.shape}.")
    i, j, _ = so.symmetric_pairs(d)
    return Directional(np.eye(d), dense if order == 2 else dense[..., i, j])
