"""An operator as SciPy sees it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .products import OperatorLike, as_operator, multiply, multiply_adjoint
from .trees import dtype_of

_FORWARD, _ADJOINT = (
    eqx.filter_jit(jax.default_matmul_precision("highest")(product))
    for product in (multiply, multiply_adjoint)
)


def as_scipy(op: OperatorLike) -> Any:
    """View an operator as a `scipy.sparse.linalg.LinearOperator` on flat vectors.

    Pytrees are flattened as by `jax.flatten_util.ravel_pytree`. Products are compiled,
    and have the operator's own precision.
    """
    from scipy.sparse.linalg import LinearOperator  # It is slow to import.

    op = as_operator(op)
    dtype = dtype_of(op.in_structure())

    def on_host(product: Callable) -> Callable:
        def apply(x: Any) -> np.ndarray:
            if np.iscomplexobj(x) and dtype.kind != "c":
                return apply(np.real(x)) + 1j * apply(np.imag(x))
            return np.array(product(op, np.asarray(x, dtype).reshape(len(x), -1)))

        return apply

    forward, adjoint = on_host(_FORWARD), on_host(_ADJOINT)
    products = {
        "matvec": forward,
        "matmat": forward,
        "rmatvec": adjoint,
        "rmatmat": adjoint,
    }
    return LinearOperator(dtype=dtype, shape=(op.out_size(), op.in_size()), **products)
