"""Finding the kinks and jumps that bias labels from automatic differentiation."""

import dataclasses
import warnings

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._sources.derivatives import differentiate
from .._sources.distributions import Distribution, Empirical, Normal, Uniform, draw
from .._sources.reference import Function, Reference
from .._support import checks
from .._support.keys import draw_key, draw_key_data, seed_of

DEFAULT_ORDER = 2
_POINTS, _SEGMENTS, _HALVINGS = 1024, 64, 12
_FAULTS = ("a jump", "a kink", "a jump in its second derivative")


@dataclasses.dataclass(frozen=True)
class Audit:
    """Which orders of a reference's derivatives can be trusted.

    Attributes:
        order: The highest sound order.
        point: Where the next order fails, or `None` if none was found to.
    """

    order: int
    point: np.ndarray | None = None

    @property
    def orders(self) -> tuple[int, ...]:
        """Every sound order."""
        return tuple(range(self.order + 1))

    def __str__(self) -> str:
        if self.point is None:
            return f"No kink or jump was found, up to order {self.order}."
        return (
            f"The reference has {_FAULTS[self.order]} near "
            f"{checks.format_point(self.point)}, so its derivatives of order "
            f"{self.order + 1} and above miss what happens there. Smooth it, for "
            "instance with `sobolev.problems.smooth_relu` or `smooth_step`."
        )


def audit(reference: Reference, *, key: PRNGKeyArray, order: int = 3) -> Audit:
    """Find the highest order at which a reference's derivatives are unbiased.

    Differentiating through a kink or a jump drops a term without any sign: a call's
    pathwise gamma is zero. This bisects segments between sample points towards the
    place where each derivative least matches the change in the one below it. It
    cannot see the bias of smoothing, or a kink that no segment crosses.

    Args:
        reference: The function and its inputs.
        key: Draws the segments.
        order: The highest order to try.
    """
    order = checks.check_count("order", order, 0, 3)
    return audit_function(reference.function, reference.inputs, key, order)


def sound_order(
    reference: Reference,
    key: PRNGKeyArray,
    order: int | None,
    samples: int,
    check: bool,
) -> int:
    """The order to label at. If it is not sound, warn, or raise if it was asked for."""
    wanted = (
        DEFAULT_ORDER if order is None else checks.check_count("order", order, 0, 3)
    )
    found = Audit(wanted)
    if check:
        # Drawing as many points as labelling will lets both use one compiled sampler.
        # A user's own may be ordered, so that its first points are no fair sample.
        is_ours = isinstance(reference.inputs, Uniform | Normal | Empirical)
        draws = samples if is_ours and _POINTS < samples <= 8 * _POINTS else _POINTS
        found = audit_function(reference.function, reference.inputs, key, wanted, draws)
    if found.order < wanted and order is not None:
        raise ValueError(
            f"{found} Or pass `order={found.order}`, or `audit=False` to use the "
            "labels as they are."
        )
    if found.order < wanted:
        message = f"{found} Until then, only orders up to {found.order} are supervised."
        warnings.warn(message, checks.SobolevWarning, stacklevel=3)
    return found.order


def audit_function(
    function: Function,
    inputs: Distribution,
    key: PRNGKeyArray,
    order: int,
    draws: int = _POINTS,
) -> Audit:
    if order == 0:
        return Audit(0)
    rng = np.random.default_rng([*seed_of(key), 3])
    start, step = _segments(draw(inputs, draw_key(rng), draws)[:_POINTS], rng)
    keys, dtype = draw_key_data(rng, _SEGMENTS), checks.float_dtype()
    blocks = [step[:, None, :, None].astype(dtype)] * (0, 0, 1, 3)[order]

    def along(t: np.ndarray) -> Float[np.ndarray, "orders segments outputs"]:
        """The derivatives of every order along each segment, with its one key."""
        points = (start + t[:, None] * step).astype(dtype)
        value, *rest = map(
            np.asarray, differentiate(function, points, keys, order, *blocks)
        )
        slopes = [(x.reshape(*value.shape, -1) * step[:, None]).sum(-1) for x in rest]
        found = np.stack([value, *slopes])
        return np.where(np.isfinite(found), found, np.nan)  # Labelling reports these.

    t, width = np.zeros(_SEGMENTS), 1.0
    low, high = along(t), along(t + 1)
    middle = along(t + 0.5)
    seen = np.nan_to_num(np.stack([low, middle, high]))
    # The typical slope of each order: by its own labels, or by the order below.
    slopes = np.concatenate([seen[:, 1:], np.diff(seen[:, :-1], axis=0)])
    typical = np.sqrt(np.mean(slopes**2, axis=(0, 2), keepdims=True))[0]
    size = np.abs(seen).max((0, 2), keepdims=True)[0]
    # Rounding blurs the function's values, and the points themselves.
    blur = np.median(np.abs(start) / np.where(step == 0, np.inf, np.abs(step)), 0).max()
    rounding = float(np.finfo(dtype).eps) * (32 * size[:-1] + 8 * blur * size[1:])

    for halving in range(_HALVINGS):
        width /= 2
        middle = along(t + width) if halving else middle
        left, right = (
            np.nan_to_num(_mismatch(a, b, width) / (typical + 1e-300)).max((0, 2))
            for a, b in ((low, middle), (middle, high))
        )
        t = np.where(right > left, t + width, t)
        goes_right = (right > left)[None, :, None]
        low = np.where(goes_right, middle, low)
        high = np.where(goes_right, high, middle)

    # By the mean value theorem a smooth function's secant lies between its slopes.
    secant, a, b = (high - low)[:-1] / width, low[1:], high[1:]
    excess = np.maximum(secant - np.maximum(a, b), np.minimum(a, b) - secant)
    allowed = 0.1 * (typical + np.maximum(np.abs(a), np.abs(b))) + rounding / width
    for below, failed in enumerate((excess > allowed).any(-1)):
        if failed.any():
            return Audit(
                below, (start + (t[:, None] + width / 2) * step)[failed.argmax()]
            )
    return Audit(order)


def _segments(points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Half join random points. Half join extremes, to cross kinks in the tails."""
    points, half = points.astype(float), _SEGMENTS // 2
    centred = points - points.mean(0)
    std = np.where(centred.std(0) > 0, centred.std(0), 1)
    axes = rng.normal(size=(points.shape[1], half))
    axes[:, 0] = 1  # A basket's direction.
    for column, i in enumerate(rng.permutation(len(axes))[: half // 2], start=1):
        axes[:, column] = np.arange(len(axes)) == i
    heights = centred / std @ axes
    start = np.vstack([points[:half], points[heights.argmin(0)]])
    return start, np.vstack([points[-half:], points[heights.argmax(0)]]) - start


def _mismatch(a: np.ndarray, b: np.ndarray, width: float) -> np.ndarray:
    """How far the trapezium rule on each order is from the change in the one below."""
    return np.abs((b - a)[:-1] - width * (a + b)[1:] / 2)
