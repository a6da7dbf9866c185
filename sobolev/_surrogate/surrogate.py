"""A trained surrogate, and its file."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float

from .._sources.dataset import restore_dataset
from .._support import files
from .._support.checks import check_count
from .._support.devices import Stored
from .dispatch import Dispatcher
from .frame import Domain, Frame
from .models import describe_model, model_arrays, restore_model
from .queries import Core, Query

_VALUE, _GRADIENT, _HESSIAN, _THIRD = (Query((order,)) for order in range(4))
_UP_TO = [Query(tuple(range(order + 1))) for order in range(4)]
_dispatchers: dict[int, Dispatcher] = {}


class _Method:
    """Binds as a pytree, as Equinox does, but in a twentieth of the time."""

    def __init__(self, function: Callable) -> None:
        self.function = function

    def __get__(self, instance: Any, owner: Any = None) -> Callable:
        if instance is None:
            return self.function
        bound = jax.tree_util.Partial(self.function, instance)
        bound.__doc__ = self.function.__doc__
        return bound


class Surrogate(eqx.Module):
    """A network that stands in for a function, in the user's own units.

    Every method takes one point, `(d,)`, or a batch, `(n, d)`: an array, a list, or a
    data frame or dict, which is matched by name. With one input, `(n,)` is a batch,
    except `(1,)`. Results have the axes batch, output, inputs, and a single output has
    no axis. Inputs are never clipped, so check `in_domain`.

    Attributes:
        names: The inputs' names.
        output_names: The outputs' names.
        order: The highest order that was supervised. Those above it were not checked.
        directions: A sample of the supervised directions, unless they were all.
    """

    core: Core
    directions: Float[Stored, "groups m d k"] | None
    names: tuple[str, ...] = eqx.field(static=True)
    output_names: tuple[str, ...] = eqx.field(static=True)
    order: int = eqx.field(static=True)

    @property
    def model(self) -> Callable:
        """The network alone, which works in its own coordinates."""
        return self.core.model

    def __call__(self, x: Any) -> Array:
        """The value."""
        return dispatcher(self)(_VALUE, x)[0]

    @_Method
    def gradient(self, x: Any) -> Array:
        """The first derivatives."""
        return dispatcher(self)(_GRADIENT, x)[0]

    @_Method
    def hessian(self, x: Any) -> Array:
        """The second derivatives."""
        return dispatcher(self)(_HESSIAN, x)[0]

    @_Method
    def third(self, x: Any) -> Array:
        """The third derivatives."""
        return dispatcher(self)(_THIRD, x)[0]

    @_Method
    def derivatives(self, x: Any, order: int = 2) -> list[Array]:
        """The value, the gradient, the Hessian and so on up to `order`, in one pass."""
        return dispatcher(self)(_UP_TO[check_count("order", order, 0, 3)], x)

    @_Method
    def hvp(self, x: Any, v: Any) -> Array:
        """`hessian(x) @ v` without the Hessian, for one `v` or one for each point."""
        return dispatcher(self)(Query(product=True), x, v)[0]

    @_Method
    def in_domain(self, x: Any) -> Array:
        """Whether a point lies among the training inputs, or just outside them."""
        return dispatcher(self)(Query(inside=True), x)[0]

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, which `sobolev.load` reads."""
        arrays = model_arrays(self.model) | {"directions": self.directions}
        for name, part in ("frame", self.core.frame), ("domain", self.core.domain):
            fields = dataclasses.fields(part)
            arrays |= {f"{name}.{f.name}": getattr(part, f.name) for f in fields}
        settings = {k: getattr(self, k) for k in ("names", "output_names", "order")}
        files.write(path, "surrogate", arrays, settings | describe_model(self.model))


def dispatcher(surrogate: Surrogate) -> Dispatcher:
    """Modules are frozen, so each one's dispatcher is kept here while it lives."""
    found = _dispatchers.get(key := id(surrogate))
    if found is None:
        found = Dispatcher(surrogate.core, surrogate.names)
        if not found.is_traced:
            _dispatchers[key] = found
            weakref.finalize(surrogate, _dispatchers.pop, key, None)
    return found


def load(path: files.PathLike, *, like: Any = None) -> Any:
    """Read a `Surrogate` or a `Dataset`. No code in the file is run.

    Args:
        path: A file that `save` wrote.
        like: A model of the same structure, if the surrogate's is not the default
            network or an `equinox.nn.MLP` with a `jax.nn` activation.
    """
    kind, arrays, settings = files.read(path, "surrogate", "dataset")
    if kind == "dataset":
        return restore_dataset(arrays, settings)
    if any(x.dtype != jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays.values()):
        raise ValueError(f"{path} is a float64 surrogate. Turn on `jax_enable_x64`.")

    def part(name: str) -> dict[str, Array]:
        items = ((*key.partition("."), x) for key, x in arrays.items())
        return {key: jax.device_put(x) for head, _, key, x in items if head == name}

    model = restore_model(settings, part("model"), like)
    return Surrogate(
        core=Core(model, Frame(**part("frame")), Domain(**part("domain"))),
        directions=jax.device_put(arrays.get("directions")),
        names=tuple(settings["names"]),
        output_names=tuple(settings["output_names"]),
        order=settings["order"],
    )
