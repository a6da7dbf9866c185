"""Building the default network, and describing any model in a file."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._support.checks import float_dtype
from .mlp import ACTIVATIONS, activation_name

_SIZES = ("in_size", "out_size", "width_size", "depth", "use_bias", "use_final_bias")
_FUNCTIONS = ("activation", "final_activation")


def default_network(inputs: int, outputs: int, rng: np.random.Generator) -> eqx.nn.MLP:
    """An MLP as wide as the number of inputs, after any reduction, calls for."""
    width = 16 if inputs == 1 else 32 if inputs < 8 else 64
    shapes = _mlp_shapes(
        in_size=inputs,
        out_size="scalar" if outputs == 1 else outputs,
        width_size=max(width, min(8 * outputs, 128)),
        depth=3,
        activation=jax.nn.silu,
    )

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        spread = leaf.shape[1] ** -0.5 if leaf.ndim == 2 else 0.3
        return (spread * rng.normal(size=leaf.shape)).astype(float_dtype())

    return jax.tree.map(fill, shapes)


def model_arrays(model: Any) -> dict[str, Any]:
    """Each array, under its path in the model, such as `model.layers.0.weight`."""
    leaves = jax.tree.leaves_with_path(eqx.filter(model, eqx.is_array))
    return {f"model.{_name(path)}": leaf for path, leaf in leaves}


def describe_model(model: Any) -> dict[str, Any]:
    """The arguments of a plain MLP. Of another model, enough to tell a wrong `like`."""
    outline = {"model": type(model).__name__, "constants": _constants(model)}
    if type(model) is not eqx.nn.MLP:
        return outline
    functions = {k: activation_name(getattr(model, k)) for k in _FUNCTIONS}
    if None in functions.values() or any(
        type(x) is not eqx.nn.Linear for x in model.layers
    ):
        return outline
    return {"mlp": {k: getattr(model, k) for k in _SIZES} | functions}


def restore_model(settings: dict, arrays: dict[str, Any], like: Any) -> Callable:
    if "mlp" in settings:
        options = settings["mlp"]
        like = _mlp_shapes(**options | {k: ACTIVATIONS[options[k]] for k in _FUNCTIONS})
    elif like is None:
        raise ValueError(
            f"This surrogate's model is a {settings['model']}, whose code is not in the "
            "file. Pass `like=`, a model of the same structure."
        )
    elif _constants(like) != settings["constants"]:
        raise ValueError(
            f"`like` has the constants {_constants(like)}, but the saved model had "
            f"{settings['constants']}."
        )
    dynamic, static = eqx.partition(like, lambda x: hasattr(x, "shape"))
    wanted = {_name(p): x.shape for p, x in jax.tree.leaves_with_path(dynamic)}
    found = {name: x.shape for name, x in arrays.items()}
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise ValueError(
                f"`like` does not match the saved model: `{name}` has shape "
                f"{wanted.get(name)} in it, and {found.get(name)} in the file."
            )
    return eqx.combine(
        jax.tree.map_with_path(lambda p, _: arrays[_name(p)], dynamic), static
    )


def _mlp_shapes(**options: Any) -> eqx.nn.MLP:
    return eqx.filter_eval_shape(lambda: eqx.nn.MLP(**options, key=jax.random.key(0)))


def _constants(model: Any) -> dict[str, str]:
    """The leaves that are not arrays: numbers, and the names of functions."""
    return {
        _name(path): getattr(x, "__name__", type(x).__name__) if callable(x) else str(x)
        for path, x in jax.tree.leaves_with_path(model)
        if not hasattr(x, "shape") and (callable(x) or isinstance(x, int | float | str))
    }


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
