"""The expensive function that a surrogate stands in for."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._support.checks import float_dtype, resolves
from .._support.keys import draw_key
from .distributions import Distribution, Empirical, Normal, Uniform
from .tables import as_numbers, check_names


class Function(eqx.Module):
    """A function with or without a key, as `f(x, key)` with an axis of outputs."""

    f: Callable
    stochastic: bool = eqx.field(static=True)
    outputs: int = eqx.field(static=True)

    def __call__(
        self, x: Float[Array, " d"], key: PRNGKeyArray | None
    ) -> Float[Array, " outputs"]:
        y = self.f(x, key) if self.stochastic else self.f(x)
        return jnp.asarray(y).astype(x.dtype).reshape(self.outputs)


class Reference(eqx.Module):
    """A differentiable JAX function, with the inputs on which it matters.

    Args:
        f: `f(x)`, or `f(x, key)` if `stochastic`. `x` is `(d,)`, and the result is a
            scalar or `(m,)`.
        inputs: `Uniform`, `Normal`, `Empirical`, or any object with `sample(key, n)`.
        stochastic: Whether `f` is a Monte Carlo estimate. The surrogate then learns
            its expectation.
        names: The inputs' names, for reports and errors.
        output_names: The outputs' names.
        exact: A noise-free `f(x)`, for `evaluate` to score against.
        test_inputs: Where `evaluate` draws its points, if not from `inputs`.
    """

    f: Callable
    inputs: Any
    exact: Callable | None
    test_inputs: Any
    stochastic: bool = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    output_names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        f: Callable,
        inputs: Any,
        *,
        stochastic: bool = False,
        names: Iterable | None = None,
        output_names: Iterable | None = None,
        exact: Callable | None = None,
        test_inputs: Any = None,
    ) -> None:
        self.f, self.exact, self.stochastic = f, exact, bool(stochastic)
        self.inputs = inputs
        self.test_inputs = inputs if test_inputs is None else test_inputs
        mean, std = _moments(inputs)
        if test_inputs is not None and len(_moments(test_inputs)[0]) != len(mean):
            raise ValueError("`test_inputs` and `inputs` differ in dimension.")
        if names is None and isinstance(inputs, Empirical):
            names = inputs.names
        self.names = check_names(names, len(mean), "x")
        _check_resolution(mean, std, self.names)
        outputs = _count_outputs(f, len(mean), self.stochastic)
        if exact is not None and _count_outputs(exact, len(mean), False) != outputs:
            raise ValueError("`exact` and `f` must return as many outputs.")
        self.output_names = check_names(output_names, outputs, "y")

    @property
    def dim(self) -> int:
        """The number of inputs."""
        return len(self.names)

    @property
    def function(self) -> Function:
        return Function(self.f, self.stochastic, len(self.output_names))

    @property
    def truth(self) -> Function:
        """`exact` if there is one, or else `f`."""
        if self.exact is None:
            return self.function
        return Function(self.exact, False, len(self.output_names))


def _moments(inputs: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(inputs, Uniform | Normal | Empirical):
        return inputs.moments()
    if not isinstance(inputs, Distribution):
        raise TypeError(
            f"`inputs` needs a method `sample(key, n)`, but got {type(inputs).__name__}"
            ". Use `sobolev.Uniform`, `sobolev.Normal` or `sobolev.Empirical`."
        )
    points = inputs.sample(draw_key(np.random.default_rng(0)), 128)
    return Empirical(as_numbers("inputs.sample", points)).moments()


def _check_resolution(mean: np.ndarray, std: np.ndarray, names: tuple) -> None:
    dtype = float_dtype()
    coarse = ~resolves(mean, std, dtype)
    if coarse.any():
        i = coarse.argmax()
        raise ValueError(
            f"Input {names[i]!r} is {mean[i]:g} +- {std[i]:g}, which {dtype} cannot "
            "resolve. Turn on `jax_enable_x64`, or let `f` take the offset from "
            f"{mean[i]:g}."
        )


def _count_outputs(f: Callable, d: int, stochastic: bool) -> int:
    def call(x: Array) -> Array:
        return jnp.asarray(f(x, jax.random.key(0)) if stochastic else f(x))

    try:
        y = jax.eval_shape(call, jax.ShapeDtypeStruct((d,), float_dtype()))
    except Exception as error:
        error.add_note(
            f"sobolev traced the function as `{'f(x, key)' if stochastic else 'f(x)'}`"
            f" with x of shape ({d},). It must be written in JAX. One that takes a "
            "key needs `stochastic=True`."
        )
        raise
    if y.ndim > 1 or y.size == 0 or jnp.issubdtype(y.dtype, jnp.complexfloating):
        raise ValueError(
            "The function must return a real scalar or vector for one point, but it "
            f"returns {y.dtype} of shape {y.shape}."
        )
    return y.size
