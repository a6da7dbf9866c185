"""Translating a jaxpr with a symbolic batch size into ONNX nodes."""

import string
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
import onnx

# A value is the name of a node's output, or an array that is known now.
Value = Any

_SAME = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "neg", "abs")},
    **{name: name.title() for name in ("max", "min", "pow", "sign", "sqrt", "exp")},
    **{name: name.title() for name in ("log", "sin", "cos", "tanh", "erf")},
    **{name: name.title() for name in ("and", "or", "not")},
    **{"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"eq": "Equal", "logistic": "Sigmoid", "add_any": "Add"},
    **{"copy": "Identity", "stop_gradient": "Identity"},
}
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


class Graph:
    """Collects nodes. `points` names the input whose first axis has length `n`."""

    def __init__(self, points: str, n: Any) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.n, self.size = n, self.add("Shape", points, end=1)

    def add(self, op: str, *inputs: Value, output: str = "", **attributes: Any) -> str:
        names, output = map(self._name, inputs), output or f"v{len(self.nodes)}"
        self.nodes.append(
            onnx.helper.make_node(op, list(names), [output], **attributes)
        )
        return output

    def cast(self, x: Value, dtype: Any) -> str:
        return self.add(
            "Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def reshape(self, x: Value, shape: Any) -> str:
        return self.add("Reshape", x, self.shape(shape), allowzero=1)

    def shape(self, sizes: Any) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return _integers(sizes)
        parts = [
            _integers([size])
            if isinstance(size, int)
            else self.add("Mul", self.size, _integers([int(size // self.n)]))
            for size in sizes
        ]
        return self.add("Concat", *parts, axis=0)

    def run(self, jaxpr: Any, consts: Any, arguments: list[Value]) -> list[Value]:
        variables = (*jaxpr.constvars, *jaxpr.invars)
        known = dict(zip(variables, (*consts, *arguments), strict=True))

        def read(v: Any) -> Value:
            return _literal(v) if isinstance(v, jex.Literal) else known[v]

        for eqn in jaxpr.eqns:
            results = self._translate(eqn, [read(v) for v in eqn.invars])
            results = results if isinstance(results, list | tuple) else [results]
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def _translate(self, eqn: Any, inputs: list[Value]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            inner = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
            return self.run(
                getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), inputs
            )
        sizes = [size for v in eqn.outvars for size in v.aval.shape]
        if all(isinstance(x, int) for x in sizes) and str not in map(type, inputs):
            return jax.device_get(eqn.primitive.bind(*inputs, **params))
        if name in _SAME:
            return self.add(_SAME[name], *inputs)
        if name not in _RULES:
            raise ValueError(
                f"The model uses the JAX operation `{name}`, which cannot be exported. "
                "Train the default network or an `equinox.nn.MLP`."
            )
        return _RULES[name](self, eqn, *inputs)

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name = f"c{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def _literal(v: Any) -> np.ndarray:
    return np.asarray(v.val, v.aval.dtype)


def _integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def _like(eqn: Any, value: int) -> np.ndarray:
    return np.array(value, eqn.outvars[0].aval.dtype)


def _dot(g: Graph, eqn: Any, a: Value, b: Value) -> str:
    (summed_a, summed_b), (batch_a, batch_b) = eqn.params["dimension_numbers"]
    letters = iter(string.ascii_lowercase)
    left, right = ([next(letters) for _ in v.aval.shape] for v in eqn.invars)
    for i, j in zip((*summed_a, *batch_a), (*summed_b, *batch_b), strict=True):
        right[j] = left[i]
    free = [x for x in left + right if (x in left) != (x in right)]
    result = "".join([left[i] for i in batch_a] + free)
    return g.add("Einsum", a, b, equation=f"{''.join(left)},{''.join(right)}->{result}")


def _broadcast(g: Graph, eqn: Any, x: Value) -> str:
    shape, kept = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    new = [axis for axis in range(len(shape)) if axis not in kept]
    x = g.add("Unsqueeze", x, _integers(new)) if new else x
    return g.add("Expand", x, g.shape(shape))


def _reshape(g: Graph, eqn: Any, x: Value) -> str:
    if (axes := eqn.params.get("dimensions")) and eqn.primitive.name == "reshape":
        x = g.add("Transpose", x, perm=axes)
    return g.reshape(x, eqn.outvars[0].aval.shape)


def _slice(g: Graph, eqn: Any, x: Value) -> str:
    starts, ends = (g.shape(eqn.params[f"{k}_indices"]) for k in ("start", "limit"))
    axes = range(len(eqn.params["start_indices"]))
    strides = eqn.params["strides"] or [1] * len(axes)
    return g.add("Slice", x, starts, ends, _integers(axes), _integers(strides))


def _split(g: Graph, eqn: Any, x: Value) -> list[str]:
    sizes, axis = [int(s) for s in eqn.params["sizes"]], _integers([eqn.params["axis"]])
    return [
        g.add("Slice", x, _integers([end - size]), _integers([end]), axis)
        for size, end in zip(sizes, np.cumsum(sizes), strict=True)
    ]


def _pad(g: Graph, eqn: Any, x: Value, fill: Value) -> str:
    low, high, between = zip(*eqn.params["padding_config"], strict=True)
    if any(between):
        raise ValueError("The model takes a strided slice, which cannot be exported.")
    return g.add("Pad", x, _integers(low + high), fill)


def _stack(g: Graph, eqn: Any, *xs: Value) -> str:
    axis = eqn.params["axis"]
    return g.add(
        "Concat", *(g.add("Unsqueeze", x, _integers([axis])) for x in xs), axis=axis
    )


def _reduction(op: str) -> Callable:
    return lambda g, eqn, x: g.add(
        op, x, _integers(eqn.params["axes"]), keepdims=0, noop_with_empty_axes=1
    )


_RULES: dict[str, Callable] = {
    "dot_general": _dot,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "split": _split,
    "pad": _pad,
    "stack": _stack,
    "concatenate": lambda g, eqn, *xs: g.add(
        "Concat", *xs, axis=eqn.params["dimension"]
    ),
    "transpose": lambda g, eqn, x: g.add(
        "Transpose", x, perm=eqn.params["permutation"]
    ),
    "convert_element_type": lambda g, eqn, x: g.cast(x, eqn.params["new_dtype"]),
    "select_n": lambda g, _, which, no, yes: g.add("Where", which, yes, no),
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_and": lambda g, eqn, x: g.cast(
        _reduction("ReduceMin")(g, eqn, g.cast(x, "int32")), bool
    ),
    "ne": lambda g, _, a, b: g.add("Not", g.add("Equal", a, b)),
    "one_minus_square": lambda g, eqn, x: g.add(
        "Sub", _like(eqn, 1), g.add("Mul", x, x)
    ),
    "square": lambda g, _, x: g.add("Mul", x, x),
    "integer_pow": lambda g, eqn, x: g.add("Pow", x, _like(eqn, eqn.params["y"])),
    "rsqrt": lambda g, _, x: g.add("Reciprocal", g.add("Sqrt", x)),
    "log1p": lambda g, eqn, x: g.add("Log", g.add("Add", x, _like(eqn, 1))),
    "expm1": lambda g, eqn, x: g.add("Sub", g.add("Exp", x), _like(eqn, 1)),
    "erfc": lambda g, eqn, x: g.add("Sub", _like(eqn, 1), g.add("Erf", x)),
}
