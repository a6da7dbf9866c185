"""Surrogates as ONNX files, to run where JAX is not installed.

It needs the extra `onnx`.
"""

import json
from typing import Any

import jax
import numpy as np
import onnx
from jaxtyping import Array, Float

from .._support import files
from .._support.checks import check_count, check_size, resolves
from .._surrogate.mlp import layers_of
from .._surrogate.queries import Core, Query, answer
from .._surrogate.surrogate import Surrogate
from ._graph import Graph

__all__ = ["to_onnx"]

_OUTPUTS = ("value", "gradient", "hessian")
_OPSET, _IR_VERSION = 18, 8


def to_onnx(
    surrogate: Surrogate, path: files.PathLike, *, order: int = 2, double: bool = False
) -> None:
    """Write a model from `x` to `value`, `gradient`, `hessian` and `in_domain`.

    `x` is `(n, d)` for any `n`. Units and axes are the surrogate's, and the names of
    its inputs and outputs are in the model's metadata, as JSON.

    Args:
        surrogate: What to export. Its model may use matrix products, reshaping and
            elementwise functions. Anything else is refused by name.
        path: The file, which is replaced only once the new one is whole.
        order: The highest derivative to output, up to 2.
        double: Take and give float64, though the network keeps its own precision.
            This is always so if float32 cannot resolve an input, like 1e6 +- 0.01.
    """
    if not isinstance(surrogate, Surrogate):
        raise TypeError("Pass a surrogate, such as `fit.surrogate`.")
    core, order = surrogate.core, check_count("order", order, 0, 2)
    offset, scale = jax.device_get((core.frame.offset_high, core.frame.scale))
    check_size("One point's result", len(scale) ** order, "Pass `order=1`.")
    inner = scale.dtype
    is_fine = resolves(offset, scale, inner).all()
    outer = inner if is_fine and not double else np.dtype("float64")

    (n,) = jax.export.symbolic_shape("n")
    points = jax.ShapeDtypeStruct((n, len(scale)), inner)
    traced = jax.make_jaxpr(lambda x: _results(core, order, x))(points)
    graph = Graph("x", n)
    centred = graph.cast(graph.add("Sub", "x", offset.astype(outer)), inner)
    outputs = []
    for name, value, like in zip(
        (*_OUTPUTS[: order + 1], "in_domain"),
        graph.run(traced.jaxpr, traced.consts, [centred]),
        traced.out_avals,
        strict=True,
    ):
        dtype = like.dtype if name == "in_domain" else outer
        graph.add("Identity", graph.cast(value, dtype), output=name)
        outputs.append(_declare(name, dtype, like.shape))

    inputs = [_declare("x", outer, points.shape)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(
            graph.nodes, "surrogate", inputs, outputs, graph.constants
        ),
        producer_name="sobolev",
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    described = ("names", "output_names", "order")
    onnx.helper.set_model_props(
        model, {name: json.dumps(getattr(surrogate, name)) for name in described}
    )
    onnx.checker.check_model(model, full_check=True)
    files.replace(path, model.SerializeToString())


def _results(core: Core, order: int, centred: Float[Array, "n d"]) -> list[Array]:
    if layers_of(core.model) is not None:
        return answer(core, Query(tuple(range(order + 1)), inside=True), centred)

    # The chunked loops that serve other models need to know the batch size.
    def value(x: Array) -> Array:
        return (y := core(x)).reshape(() if y.size == 1 else -1)

    derivatives = (value, jax.jacrev(value), jax.hessian(value))[: order + 1]
    inside = answer(core, Query(inside=True), centred)
    return [jax.vmap(f)(centred) for f in derivatives] + inside


def _declare(name: str, dtype: Any, shape: tuple) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, element, ["n", *shape[1:]])
