"""What one abstract evaluation tells us about a user's function."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as jex
from jax.core import Tracer
from jaxtyping import PyTree


@dataclasses.dataclass(frozen=True)
class Profile:
    output: Any
    point_bytes: int
    """The intermediate values that one more point adds."""
    shared_bytes: int
    """The inputs and intermediate values that all points share."""
    reverse_only: bool
    """A `custom_vjp` is inside, which may refuse forward mode."""
    wraps_keys: bool
    """Raw `uint32` arrays are used as random keys."""


class ClosedOverTracerError(Exception):
    """Raised, not returned, so that the cache never keeps a tracer alive."""


def profile(f: Callable, args: tuple, mapped: tuple[bool, ...]) -> Profile:
    """Trace `f(*args)`, once for each function and set of shapes.

    `mapped` says which leaves of `args` have a leading batch axis.
    """
    leaves, treedef = jax.tree.flatten((f, args))
    mapped = (False,) * (len(leaves) - len(mapped)) + mapped
    abstract = tuple(
        jax.ShapeDtypeStruct(x.shape[m:], jax.typeof(x).dtype) if eqx.is_array(x) else x
        for x, m in zip(leaves, mapped, strict=True)
    )
    return _profile(treedef, abstract, mapped)


@functools.lru_cache(maxsize=64)
def _profile(treedef: Any, leaves: tuple, mapped: tuple[bool, ...]) -> Profile:
    def call(*leaves: Any) -> PyTree:
        f, args = treedef.unflatten(leaves)
        return f(*args)

    def trace(size: int) -> tuple[Any, PyTree]:
        batched = eqx.filter_vmap(
            call, in_axes=tuple(0 if m else None for m in mapped), axis_size=size
        )
        return eqx.filter_make_jaxpr(batched)(
            *(
                jax.ShapeDtypeStruct((size, *x.shape), x.dtype) if m else x
                for x, m in zip(leaves, mapped, strict=True)
            )
        )[:2]

    one, output = trace(1)
    if any(isinstance(const, Tracer) for const in one.consts):
        raise ClosedOverTracerError
    total = _bytes(one.jaxpr)
    point_bytes = _bytes(trace(2)[0].jaxpr) - total if any(mapped) else total
    primitives = {eqn.primitive.name for eqn, _ in _equations(one.jaxpr)}
    return Profile(
        output=jax.tree.map(
            lambda y: jax.ShapeDtypeStruct(y.shape[1:], y.dtype), output
        ),
        point_bytes=max(point_bytes, 1),
        shared_bytes=total - point_bytes,
        reverse_only=any(name.startswith("custom_vjp") for name in primitives),
        wraps_keys="random_wrap" in primitives,
    )


def _equations(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Every equation, with the number of times that enclosing scans run it."""
    for eqn in jaxpr.eqns:
        yield eqn, repeats
        length = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for inner in jex.jaxprs_in_params(eqn.params):
            yield from _equations(inner, repeats * length)


def _bytes(jaxpr: Any) -> int:
    def size(variables: list) -> int:
        arrays = (v.aval for v in variables if hasattr(v.aval, "dtype"))
        return sum(math.prod(a.shape) * a.dtype.itemsize for a in arrays)

    inner = sum(size(eqn.outvars) * repeats for eqn, repeats in _equations(jaxpr))
    return size(jaxpr.invars) + inner
