"""An MLP's derivatives, written out layer by layer with the points as columns.

Automatic differentiation gives the same numbers. These forms are faster, since each
layer is one wide matrix product, and they are several times quicker to compile.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

ACTIVATIONS: dict[str, Callable] = {
    name: getattr(jax.nn, name)
    for name in (
        *("silu", "tanh", "softplus", "sigmoid", "gelu", "mish", "squareplus", "elu"),
        *("celu", "selu", "soft_sign", "log_sigmoid", "relu", "relu6", "leaky_relu"),
        *("hard_sigmoid", "hard_silu", "hard_tanh", "sparse_plus", "sparse_sigmoid"),
        "identity",
    )
}
_NARROW = 24
_NO_ACTIVATION = inspect.signature(eqx.nn.MLP.__init__).parameters["final_activation"]


class Layers(NamedTuple):
    weights: list[Array]
    biases: list[Array]
    activation: str


def activation_name(activation: Any) -> str | None:
    if activation is _NO_ACTIVATION.default:
        return "identity"
    return next((k for k, known in ACTIVATIONS.items() if known is activation), None)


def layers_of(model: Any, projection: Array | None = None) -> Layers | None:
    """A plain MLP's layers, with any projection folded into the first. Else `None`."""
    if type(model) is not eqx.nn.MLP or model.depth == 0:
        return None
    name = activation_name(model.activation)
    plain = all(type(layer) is eqx.nn.Linear for layer in model.layers)
    if not (plain and name and activation_name(model.final_activation) == "identity"):
        return None
    first, *rest = (layer.weight for layer in model.layers)
    first = first if projection is None else fold(first, projection)
    biases = [
        jnp.zeros_like(layer.weight[:, 0]) if layer.bias is None else layer.bias
        for layer in model.layers
    ]
    return Layers([first, *rest], biases, name)


def fold(weight: Array, projection: Array) -> Array:
    return weight * projection[None] if projection.ndim == 1 else weight @ projection


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def activate(name: str, order: int, a: Array) -> Array:
    """An activation's derivative of any order."""
    if name != "silu" or order > 4:
        f = ACTIVATIONS[name]
        for _ in range(order):
            f = functools.partial(
                lambda f, a: jax.jvp(f, (a,), (jnp.ones_like(a),))[1], f
            )
        return f(a)
    # Every derivative of the sigmoid is a polynomial in one tanh.
    t = jnp.tanh(a / 2)
    bell = (1 - t * t) / 4
    sigmoid = [
        lambda: (1 + t) / 2,
        lambda: bell,
        lambda: -t * bell,
        lambda: bell * (1.5 * t * t - 0.5),
        lambda: bell * t * (2 - 3 * t * t),
    ]
    return (
        a * sigmoid[order]() + order * sigmoid[order - 1]()
        if order
        else a * sigmoid[0]()
    )


@activate.defjvp
def _(name: str, order: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return activate(name, order, *primals), activate(
        name, order + 1, *primals
    ) * tangents[0]


def products(
    layers: Layers,
    x: Float[Array, "d n"],
    output: Float[Array, "m n"] | None,
    order: int,
    tangents: list[Float[Array, "d n"]],
) -> list[Array]:
    """Each column's value, gradient, `H v` and `T[:, u, w]`, up to an order.

    `output` picks each column's output, one-hot. `tangents` is `[v]` at order 2. At
    order 3 it is `[v, u, w]`, or `[v, u]` if `w` is `u`.
    """
    *hidden, last = layers.weights
    transposes = jax.lax.optimization_barrier([weight.T for weight in hidden])
    count, u, w = len(tangents), 1, -1  # Where `u` and `w` are among the tangents.

    h, dh, ddh, tape = x, tangents, [], []
    for weight, transpose, bias in zip(hidden, transposes, layers.biases, strict=False):
        a, *rest = _side_by_side(weight, transpose, [h, *dh, *ddh])
        da, dda = rest[:count], sum(rest[count:])
        s = [
            activate(layers.activation, n, a + bias[:, None]) for n in range(order + 1)
        ]
        h, dh = s[0], [s[1] * t for t in da]
        ddh = [s[1] * dda + s[2] * da[u] * da[w]] if order == 3 else []
        tape.append((weight, transpose, s, da, dda))

    values = last @ h + layers.biases[-1][:, None]
    value = values[0] if output is None else jnp.sum(values * output, axis=0)
    if order == 0:
        return [value]

    g, dg, ddg = last.T if output is None else last.T @ output, [0.0] * count, 0.0
    for depth, (weight, transpose, s, da, dda) in reversed(list(enumerate(tape))):
        back = [
            g * s[1],
            *(t * s[1] + g * s[2] * a for t, a in zip(dg, da, strict=True)),
        ]
        if depth == 0:
            back = back[:2]  # The Hessian products with `u` and `w` are not wanted.
        if order == 3:
            mixed = dg[u] * da[w] + dg[w] * da[u] + g * dda
            back.append(ddg * s[1] + mixed * s[2] + g * s[3] * da[u] * da[w])
        g, *rest = _side_by_side(transpose, weight, back)
        dg, ddg = (rest[:-1], rest[-1]) if order == 3 else (rest, 0.0)
    return [value, g, *dg, ddg][: order + 1]


def _side_by_side(weight: Array, transpose: Array, blocks: list[Array]) -> list[Array]:
    return jnp.split(_multiply(weight, transpose, jnp.hstack(blocks)), len(blocks), 1)


@jax.custom_vjp
def _multiply(weight: Array, transpose: Array, x: Array) -> Array:
    """`weight @ x`. XLA's CPU kernels are slow if the left factor is transposed."""
    return weight @ x


_multiply.defvjp(
    lambda weight, transpose, x: (weight @ x, (transpose, x)),
    lambda saved, cotangent: (cotangent @ saved[1].T, None, saved[0] @ cotangent),
)


def dense(layers: Layers, x: Float[Array, "n r"], order: int) -> list[Array]:
    """Values `(n, m)`, gradients `(n, m, r)` and Hessians `(n, m, r, r)`, to an order.

    The Hessian is the sum over units of `g s'' J J^T`, where `J` is the gradient of
    the unit's input and `g` the output's sensitivity to it. So only the forward pass
    carries `r` tangents, and in the first layer `J` is the same for every point.
    """
    *hidden, last = layers.weights
    (n, r), first = x.shape, hidden[0]
    # Axes are points, tangents, units. A narrow network is faster with them reversed.
    is_reversed = len(first) <= _NARROW

    def arrange(a: Array) -> Array:
        return a.T if is_reversed else a

    def times(weight: Array, a: Array) -> Array:
        if is_reversed:
            return jnp.tensordot(jax.lax.optimization_barrier(weight), a, 1)
        return a @ jax.lax.optimization_barrier(weight.T)

    def gram(a: Array, b: Array) -> Array:
        if is_reversed:
            return jnp.sum(a[:, :, None] * b[:, None], axis=0).T
        return jnp.einsum("nai,nbi->nab", a, b)

    h, tape = arrange(x), []
    for weight, bias in zip(hidden, layers.biases, strict=False):
        a = times(weight, h) + arrange(bias[None])
        h, *slopes = (activate(layers.activation, k, a) for k in range(order + 1))
        tape.append(slopes)
    value = arrange(times(last, h)) + layers.biases[-1][None]
    if order == 0:
        return [value]

    def of_output(row: Array) -> list[Array]:
        g, bends = arrange(row[None]), []
        for weight, slopes in zip(hidden[::-1], tape[::-1], strict=True):
            bends.insert(0, g * slopes[-1])
            g = times(weight.T, g * slopes[0])
        if order == 1:
            return [arrange(g)]
        outer = (first.T[:, None] * first.T[None]).reshape(r * r, -1)
        hessian = arrange(times(outer, bends[0])).reshape(n, r, r)
        jacobian = arrange(first.T[None])
        for weight, slopes, bend in zip(hidden[1:], tape, bends[1:], strict=False):
            jacobian = times(weight, jacobian * slopes[0][:, None])
            hessian += gram(jacobian * bend[:, None], jacobian)
        return [arrange(g), hessian]

    if len(last) > 1:
        return [value, *jax.vmap(of_output, out_axes=1)(last)]
    return [value, *(jnp.expand_dims(part, 1) for part in of_output(last[0]))]
