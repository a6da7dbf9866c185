"""A base for lineax operators that can multiply many columns in one pass."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact, PyTree

from .trees import as_column, conform, dtype_of, first_column, flatten, unflatten

MAX_DENSE_ENTRIES = 2**28
_COLUMNS_AT_ONCE = 256


class AbstractBlockOperator(lx.AbstractLinearOperator):
    """Subclasses give `apply`, `transpose` and the two structures."""

    tags: eqx.AbstractVar[frozenset[object]]

    @abc.abstractmethod
    def apply(self, block: PyTree) -> PyTree:
        """Multiply a block that is known to match `in_structure`."""

    @property
    def num_points(self) -> int:
        """How many points the operator is a mean over."""
        return 1

    @property
    def is_heavy(self) -> bool:
        """Whether one column keeps the device busy, so that a block saves nothing."""
        return False

    def prepared(self) -> "AbstractBlockOperator":
        """The same operator, having done the work that repeated products share."""
        return self

    @eqx.filter_jit
    def matmat(self, block: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):
            return self.apply(conform(block, self.in_structure(), columns=True))

    @eqx.filter_jit
    def mv(self, vector: PyTree) -> PyTree:
        vector = conform(vector, self.in_structure(), columns=False)
        return first_column(self.matmat(as_column(vector)))

    @eqx.filter_jit
    def as_matrix(self) -> Inexact[Array, "rows columns"]:
        rows, columns = self.out_size(), self.in_size()
        if rows * columns > MAX_DENSE_ENTRIES:
            raise ValueError(
                f"A {rows:,} x {columns:,} matrix is past the limit of "
                f"{MAX_DENSE_ENTRIES:,} entries. Use `matmat` or a sketch, and give "
                "`lineax.linear_solve` an iterative solver such as CG or GMRES."
            )
        if columns > rows:
            return self.transpose().as_matrix().T
        structure = self.in_structure()

        def select(indices: Array) -> Array:
            block = jax.nn.one_hot(indices, columns, dtype=dtype_of(structure)).T
            return flatten(self.matmat(unflatten(block, structure))).T

        groups = -(-columns // _COLUMNS_AT_ONCE)
        width = -(-columns // groups)
        indices = jnp.arange(groups * width).reshape(groups, width)
        return jax.lax.map(select, indices).reshape(-1, rows)[:columns].T


def as_tags(tags: object) -> frozenset[object]:
    """Read one lineax tag, or several."""
    several = isinstance(tags, tuple | list | set | frozenset)
    return frozenset(tags if several else [tags])


def _dense(operator: AbstractBlockOperator) -> lx.MatrixLinearOperator:
    return lx.MatrixLinearOperator(operator.as_matrix())


for _query, _tag in {
    lx.is_symmetric: lx.symmetric_tag,
    lx.is_diagonal: lx.diagonal_tag,
    lx.is_tridiagonal: lx.tridiagonal_tag,
    lx.has_unit_diagonal: lx.unit_diagonal_tag,
    lx.is_lower_triangular: lx.lower_triangular_tag,
    lx.is_upper_triangular: lx.upper_triangular_tag,
    lx.is_positive_semidefinite: lx.positive_semidefinite_tag,
    lx.is_negative_semidefinite: lx.negative_semidefinite_tag,
}.items():
    _query.register(AbstractBlockOperator, lambda op, tag=_tag: tag in op.tags)

# Iterative solvers call `linearise`. Caching residuals there would defeat chunking.
lx.linearise.register(AbstractBlockOperator, lambda op: op)
lx.diagonal.register(AbstractBlockOperator, lambda op: jnp.diag(op.as_matrix()))
lx.tridiagonal.register(AbstractBlockOperator, lambda op: lx.tridiagonal(_dense(op)))


@lx.materialise.register(AbstractBlockOperator)
def _(op: AbstractBlockOperator) -> lx.AbstractLinearOperator:
    matrix, inputs, outputs = op.as_matrix(), op.in_structure(), op.out_structure()

    def split_columns(rows: Array, like: jax.ShapeDtypeStruct) -> PyTree:
        parts = unflatten(rows.reshape(-1, matrix.shape[1]).T, inputs)
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, -1, 0).reshape(like.shape + x.shape[:-1]), parts
        )

    pytree = jax.tree.map(split_columns, unflatten(matrix, outputs), outputs)
    return lx.PyTreeLinearOperator(pytree, outputs, op.tags)


@lx.conj.register(AbstractBlockOperator)
def _(op: AbstractBlockOperator) -> AbstractBlockOperator:
    if not jnp.issubdtype(dtype_of(op.in_structure()), jnp.complexfloating):
        return op
    return jax.tree.map(lambda x: x.conj() if eqx.is_inexact_array(x) else x, op)
