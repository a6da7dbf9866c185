"""The mean Hessian, and the mean of squared Hessians."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PyTree

from .._blocks.operator import AbstractBlockOperator, as_tags
from .._blocks.trees import Structure, is_key, num_columns
from .batch import Batch
from .calculus import (
    check_scalar,
    linearise_at_many_points,
    linearise_gradient,
    over_columns,
)
from .chunks import sum_chunks


class AbstractCurvatureOperator(AbstractBlockOperator):
    """A real symmetric operator on the first argument of a batched function."""

    batch: eqx.AbstractVar[Batch]

    @property
    def num_points(self) -> int:
        return self.batch.size

    @property
    def is_heavy(self) -> bool:
        return self.batch.is_heavy

    def in_structure(self) -> Structure:
        return self.batch.structure()

    def out_structure(self) -> Structure:
        return self.batch.structure()

    def transpose(self) -> "AbstractCurvatureOperator":
        return self


class AbstractLinearisedOperator(AbstractCurvatureOperator):
    """A curvature operator whose products reuse one primal pass over each chunk."""

    @abc.abstractmethod
    def linearise(self, chunk: PyTree, counted: Array) -> Callable[[PyTree], PyTree]:
        """The product of one vector with a chunk's share of the operator."""

    def apply(self, block: PyTree) -> PyTree:
        batch = self.batch
        return batch.sum(
            lambda *chunk: over_columns(
                self.linearise(*chunk), block, in_turn=batch.is_heavy
            ),
            like=block,
            passes=_passes(batch, block),
        )

    def prepared(self) -> AbstractBlockOperator:
        batch = self.batch
        if batch.points_at_once(passes=1) < batch.size:
            return self
        product = self.linearise(batch.points, jnp.ones(batch.size, bool))
        return _Prepared(original=self, product=product, batch=batch, tags=self.tags)


class _Prepared(AbstractCurvatureOperator):
    """Keeps the primal pass of an operator whose whole batch fits in one chunk."""

    original: AbstractLinearisedOperator
    product: Callable[[PyTree], PyTree]
    batch: Batch
    tags: frozenset[object] = eqx.field(static=True)

    def matmat(self, block: PyTree) -> PyTree:  # Not compiled: `product` holds tracers.
        return self.apply(block)

    def apply(self, block: PyTree) -> PyTree:
        if self.batch.points_at_once(_passes(self.batch, block) - 1) < self.batch.size:
            return self.original.apply(block)
        return over_columns(self.product, block, in_turn=self.batch.is_heavy)


def _passes(batch: Batch, block: PyTree) -> int:
    return 2 if batch.is_heavy else 1 + num_columns(block)


class Expansion(eqx.Module):
    """Each point's value, gradient and Hessian products, with the batch axis first."""

    value: Float[Array, "*batch"]
    gradient: PyTree
    products: PyTree


class HessianOperator(AbstractLinearisedOperator):
    """The Hessian of `f` in its first argument, averaged over a batch.

    Args:
        f: A function that returns a real scalar, and is twice differentiable.
        x: An array or a pytree. Leaves that are not floating-point arrays are fixed.
        *args: The other arguments of `f`, such as data or Monte Carlo keys.
        in_axes: The batch axis of each argument, as in `jax.vmap`. With the default,
            `None`, there is one point and no mean.
        chunk_size: How many points to differentiate at once. The default is chosen
            from the size of the function's intermediate values.
        tags: lineax tags that you vouch for. `lineax.CG` needs
            `lineax.positive_semidefinite_tag`.
    """

    batch: Batch
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(
        self,
        f: Callable,
        x: PyTree,
        *args: Any,
        in_axes: Any = None,
        chunk_size: int | None = None,
        tags: object = (),
    ) -> None:
        self.batch = Batch(f, (x, *args), in_axes, chunk_size)
        self.tags = as_tags(tags) | {lx.symmetric_tag}
        check_scalar(self.batch)

    def linearise(self, chunk: PyTree, counted: Array) -> Callable[[PyTree], PyTree]:
        batch = self.batch
        if batch.mapped[0] and batch.is_heavy and not batch.profile.reverse_only:
            return linearise_at_many_points(batch, chunk, counted)
        share = batch.share_of_mean(chunk, counted)
        return linearise_gradient(batch, share, batch.origin())[2]

    @eqx.filter_jit
    def pointwise(self, block: PyTree) -> PyTree:
        """Each point's `H_b @ block`, with the batch axis first.

        The block is shared, `(d, k)`, or there is one for each point, `(n, d, k)`.
        """
        return self.expand(block).products

    @eqx.filter_jit
    def expand(self, block: PyTree = None) -> Expansion:
        """`pointwise`, with the values and gradients that it finds on the way.

        With no block there are no products, and `f` is differentiated only once.
        """
        batch = self.batch

        def first_order(point: PyTree) -> Expansion:
            return Expansion(*jax.value_and_grad(batch.at(point))(batch.origin()), None)

        def second_order(point: PyTree, block: PyTree) -> Expansion:
            f = batch.at(point)
            value, gradient, hvp = linearise_gradient(batch, f, batch.origin())
            products = over_columns(hvp, block, in_turn=batch.is_deep)
            return Expansion(value, gradient, products)

        if block is None:
            return batch.map(first_order, passes=1)
        return batch.map(second_order, block, passes=1 + num_columns(block))

    @eqx.filter_jit
    def values(self) -> Float[Array, "*batch"]:
        """`f` at each point, in the same chunks, with no differentiation."""
        batch = self.batch
        return batch.map(lambda point: batch.at(point)(batch.origin()), passes=1)


class SquaredHessianOperator(AbstractCurvatureOperator):
    """The mean of `H_b @ H_b`, in which curvatures of opposite sign do not cancel.

    The arguments are those of `HessianOperator`. If `args` holds random keys, the two
    factors get independent ones, since one set would square the Monte Carlo noise too.
    The operator is then the symmetric part of that product. It is unbiased, but not
    certain to be positive semidefinite.

    Args:
        second_args: What the second factor takes in place of `args`. By default this
            is `args` with a new key derived from each key. Pass it if the noise comes
            in another form, such as normal draws.
    """

    batch: Batch
    second: Batch | None
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(
        self,
        f: Callable,
        x: PyTree,
        *args: Any,
        in_axes: Any = None,
        chunk_size: int | None = None,
        second_args: tuple | None = None,
        tags: object = (),
    ) -> None:
        self.batch = batch = Batch(f, (x, *args), in_axes, chunk_size)
        check_scalar(batch)
        if second_args is not None:
            self.second = Batch(f, (x, *second_args), in_axes, chunk_size)
        else:
            self.second = _with_new_keys(batch)
        definite = {lx.positive_semidefinite_tag} if self.second is None else set()
        self.tags = as_tags(tags) | {lx.symmetric_tag} | definite

    def apply(self, block: PyTree) -> PyTree:
        def share(chunk: PyTree, counted: Array) -> PyTree:
            products = jax.vmap(
                lambda p: self._square(p, block), axis_size=len(counted)
            )
            return jax.tree.map(
                lambda x: (
                    jnp.tensordot(counted.astype(x.dtype), x, 1) / self.batch.size
                ),
                products(chunk),
            )

        chunk_size = self.batch.points_at_once(self._passes(block), separately=True)
        return sum_chunks(share, self._points(), self.batch.size, chunk_size, block)

    @eqx.filter_jit
    def pointwise(self, block: PyTree) -> PyTree:
        """Each point's `H_b @ H_b @ block`, as in `HessianOperator.pointwise`."""
        return self.batch.map(
            self._square, block, passes=self._passes(block), points=self._points()
        )

    def _batches(self) -> list[Batch]:
        return [self.batch] if self.second is None else [self.batch, self.second]

    def _points(self) -> list[PyTree]:
        return [batch.points for batch in self._batches()]

    def _passes(self, block: PyTree) -> int:
        return 2 * (1 + num_columns(block))

    def _square(self, points: list[PyTree], block: PyTree) -> PyTree:
        hvps = [
            linearise_gradient(batch, batch.at(point), batch.origin())[2]
            for batch, point in zip(self._batches(), points, strict=True)
        ]
        a, b = hvps[0], hvps[-1]

        def square(v: PyTree) -> PyTree:
            if a is b:
                return a(a(v))
            return jax.tree.map(lambda p, q: (p + q) / 2, a(b(v)), b(a(v)))

        return over_columns(square, block, in_turn=self.batch.is_heavy)


def _with_new_keys(batch: Batch) -> Batch | None:
    """The same batch with independent random keys, or `None` if it has no keys."""

    def is_raw(x: Any) -> bool:
        raw = eqx.is_array(x) and x.dtype == jnp.uint32 and x.shape[-1:] == (2,)
        return raw and batch.profile.wraps_keys

    def renew(x: Any) -> Any:
        if is_raw(x):
            return jax.random.key_data(renew(jax.random.wrap_key_data(x)))
        if not is_key(x):
            return x
        # An odd constant, to stay clear of the small counters that `f` may fold in.
        fold = jax.vmap(lambda key: jax.random.fold_in(key, 0x5EED5EED))
        return fold(x.ravel()).reshape(x.shape)

    if not any(is_key(x) or is_raw(x) for x in jax.tree.leaves(batch.args)):
        return None
    return eqx.tree_at(lambda b: b.args, batch, jax.tree.map(renew, batch.args))
