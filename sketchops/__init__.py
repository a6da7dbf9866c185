"""Matrix-free randomized linear algebra for the derivatives of JAX functions."""

from ._algorithms.oja import OjaSubspace
from ._algorithms.randsvd import randsvd, range_finder
from ._algorithms.results import SVD
from ._algorithms.tensor import TensorSketch, tensor_sketch
from ._blocks.dense import dominant_columns, orthonormalise
from ._blocks.products import contract, matmat, symmetric_pairs
from ._operators.hessian import Expansion, HessianOperator, SquaredHessianOperator
from ._operators.third import ThirdDerivativeOperator

__all__ = [
    "SVD",
    "Expansion",
    "HessianOperator",
    "OjaSubspace",
    "SquaredHessianOperator",
    "TensorSketch",
    "ThirdDerivativeOperator",
    "contract",
    "dominant_columns",
    "matmat",
    "orthonormalise",
    "randsvd",
    "range_finder",
    "symmetric_pairs",
    "tensor_sketch",
]
