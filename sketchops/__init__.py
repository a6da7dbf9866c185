"""Matrix-free randomized linear algebra for the derivatives of JAX functions."""

from ._algorithms.dominant import eigh, svd
from ._algorithms.nystrom import nystrom
from ._algorithms.oja import OjaSubspace
from ._algorithms.randsvd import randsvd, range_finder
from ._algorithms.results import SVD, Eigh
from ._algorithms.single_pass import SinglePassSketch, single_pass
from ._algorithms.tensor import TensorSketch, tensor_sketch
from ._blocks.dense import dominant_columns, orthonormalise
from ._blocks.products import contract, matmat, symmetric_pairs, unpack_pairs
from ._blocks.scipy_view import as_scipy
from ._operators.gauss_newton import GaussNewtonOperator
from ._operators.hessian import Expansion, HessianOperator, SquaredHessianOperator
from ._operators.third import ThirdDerivativeOperator

__all__ = [
    "SVD",
    "Eigh",
    "Expansion",
    "GaussNewtonOperator",
    "HessianOperator",
    "OjaSubspace",
    "SinglePassSketch",
    "SquaredHessianOperator",
    "TensorSketch",
    "ThirdDerivativeOperator",
    "as_scipy",
    "contract",
    "dominant_columns",
    "eigh",
    "matmat",
    "nystrom",
    "orthonormalise",
    "randsvd",
    "range_finder",
    "single_pass",
    "svd",
    "symmetric_pairs",
    "tensor_sketch",
    "unpack_pairs",
]
