"""Choosing the network's coordinates from the labels, in float64."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

import sketchops as so

from .._sources.dataset import Dataset
from .._support.checks import float_dtype
from .._support.keys import draw_key
from .._surrogate.frame import Domain, Frame

_SAMPLE_ROWS, _CHUNK_ENTRIES = 8192, 2**22
_MAX_DENSE, _MAX_SKETCHED_RANK = 512, 64
_NEGLIGIBLE = 1e-4


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """What is done to inputs and values, after each is standardised.

    Args:
        reduce: Drop the directions in which no gradient has a part, if every row that
            was held out from that choice agrees.
        whiten: Decorrelate the inputs, up to 512 of them.
        trend: Subtract a quadratic, if it explains 99% of the gradients.
    """

    reduce: bool = True
    whiten: bool = True
    trend: bool = True


STANDARDISED = Coordinates(reduce=False, whiten=False, trend=False)


def chunks(dataset: Dataset) -> Iterator[slice]:
    """Slices of rows, small enough to work on in float64."""
    n, m, d = dataset.shape
    columns = 1 + sum(labels.products.shape[-1] for labels in dataset.higher.values())
    size = max(_CHUNK_ENTRIES // (m * d * columns), 1)
    return (slice(start, start + size) for start in range(0, n, size))


def standardised(frame: Frame, x: np.ndarray) -> np.ndarray:
    high, low, scale = (
        np.asarray(a, float)[None]
        for a in (frame.offset_high, frame.offset_low, frame.scale)
    )
    return (x - high - low) / scale


def fit_frame(dataset: Dataset, options: Coordinates) -> Frame:
    (n, m, d), dtype = dataset.shape, float_dtype()
    offset, spread = _moments(dataset.x, dataset)
    level, height = _moments(dataset.y.reshape(n, m), dataset)
    rows = np.random.default_rng(0).permutation(n)[
        : max(min(_SAMPLE_ROWS, 2**24 // d), 256)
    ]
    slopes = np.full((len(rows), m, d), np.nan)
    if dataset.gradient is not None:
        slopes = dataset.gradient[rows].reshape(-1, m, d).astype(float)

    # What does not vary takes its scale from its gradient, if it has one.
    size = _rms(slopes)
    height = np.where(
        height > 0, height, (size * np.where(spread > 0, spread, 1)).max(1)
    )
    unit = np.where(height > 0, height, 1)[:, None]
    steepest = (size / unit).max(0)
    scale = np.where(spread > 0, spread, 1 / np.where(steepest > 0, steepest, 1))
    scale = scale.astype(dtype).astype(float)
    u, g = (dataset.x[rows] - offset) / scale, slopes * scale / unit

    sloped, unknown = _column_kinds(dataset)
    used = sloped | (unknown & (spread > 0))
    basis = None
    if options.reduce and dataset.gradient is not None:
        basis = _active_subspace(dataset, g, scale / unit, sloped, used & ~sloped)
    if basis is None and (d > _MAX_DENSE or not options.whiten or not used.any()):
        # A network that is given only standardised inputs gets all that are labelled.
        projection = (used if options.reduce else sloped | (spread > 0)).astype(float)
    else:
        projection = np.eye(d)[used] if basis is None else basis
        if options.whiten:
            projection = _whiten(projection, u, g, unknown)

    trend = (None, None)
    if options.trend and (found := _trend(u, g, projection)):
        trend = (
            (found[0] * unit).astype(dtype),
            (found[1] * unit[..., None]).astype(dtype),
        )
        slope = trend[0] + np.einsum("mij,nj->nmi", trend[1], u) / 2
        rest = dataset.y[rows].reshape(-1, m) - np.einsum("nmi,ni->nm", slope, u)
        level, height = rest.mean(0), np.maximum(rest.std(0), 1e-7 * height)
    high = offset.astype(dtype)
    arrays = (high, offset - high, scale, projection, level, height)
    return Frame(
        *(a.astype(dtype) for a in arrays), linear=trend[0], quadratic=trend[1]
    )


def fit_domain(dataset: Dataset, frame: Frame) -> Domain:
    """The extent of the inputs, with a margin for the gaps at the edge of a sample."""
    n, _, d = dataset.shape
    projection, axes = np.asarray(frame.projection, float), np.empty((0, d))
    if projection.ndim == 2 and len(projection) < d:
        axes = projection
    if d <= _MAX_DENSE and n > 4 * d:
        u = standardised(frame, dataset.x[:: max(n // _SAMPLE_ROWS, 1)])
        variances, vectors = np.linalg.eigh(np.atleast_2d(np.cov(u.T)))
        axes = np.vstack([axes, vectors.T[variances < 0.05]])
    low, high, radius = np.inf, -np.inf, 0.0
    for rows in chunks(dataset):
        u = standardised(frame, dataset.x[rows])
        heights = np.hstack([u, u @ axes.T])
        low, high = np.minimum(low, heights.min(0)), np.maximum(high, heights.max(0))
        radius = max(radius, np.linalg.norm(u, axis=1).max())
    blur = np.abs(np.asarray(frame.offset_high) / np.asarray(frame.scale))
    blur = np.minimum(4 * np.finfo(frame.scale.dtype).eps * blur, 0.01) + 1e-5
    blur = np.append(blur, np.abs(axes) @ blur)
    margin = np.where(np.arange(len(blur)) < d, 0.02, 0.1) + 2 / n
    margin = margin * (high - low) + blur
    arrays = (axes, low - margin, high + margin, np.array(1.5 * radius + 1e-3))
    return Domain(*(a.astype(frame.scale.dtype) for a in arrays))


def _moments(table: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation. That of a constant is exactly zero."""
    first = table[0].astype(float)
    mean = first + sum((table[r] - first).sum(0) for r in chunks(dataset)) / len(table)
    std = np.sqrt(
        sum(((table[r] - mean) ** 2).sum(0) for r in chunks(dataset)) / len(table)
    )
    return mean, np.where(std > 4 * np.finfo(float).eps * np.abs(mean), std, 0)


def _rms(x: np.ndarray) -> np.ndarray:
    """The root mean square down the first axis, leaving out what is missing."""
    return np.sqrt(np.nansum(x**2, 0) / np.maximum((~np.isnan(x)).sum(0), 1))


def _column_kinds(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Which inputs have a nonzero partial anywhere, and which have a missing one."""
    d = dataset.shape[2]
    if dataset.gradient is None:
        return np.zeros(d, bool), np.ones(d, bool)
    g = dataset.gradient.reshape(-1, d)
    sloped = (g > 0).any(0) | (g < 0).any(0)
    if dataset.hessian is not None:  # At a stationary point, only curvature shows.
        sloped |= dataset.higher[2].products[:_SAMPLE_ROWS].any((0, 1, 3))
    return sloped, np.isnan(g).any(0)


def _active_subspace(
    dataset: Dataset,
    g: np.ndarray,
    units: np.ndarray,
    sloped: np.ndarray,
    extra: np.ndarray,
) -> np.ndarray | None:
    """Orthonormal rows that span every gradient and the `extra` axes, if few do.

    Each partial is scaled to the same size first, so that a weak input counts as much
    as a strong one.
    """
    size = _rms(g.reshape(-1, len(sloped)))[sloped]
    if not size.size or not size.all():
        return None
    sample = g[: len(g) // 2 + 1, :, sloped].reshape(-1, len(size)) / size
    sample = sample[~np.isnan(sample).any(1)][:2048].T.astype(float_dtype())
    if sample.shape[1] < 8:
        return None
    if len(size) <= _MAX_DENSE:
        vectors = so.dominant_columns(jax.device_put(sample), len(size))
    else:
        rank = min(_MAX_SKETCHED_RANK, sample.shape[1])
        key = draw_key(np.random.default_rng(0))
        vectors = so.randsvd(sample, rank, key=key, power_iters=1).u
    vectors = np.asarray(vectors, float)
    values = np.linalg.norm(vectors.T @ sample, axis=1) / sample.shape[1] ** 0.5
    # A faint direction is real if it stands clear of rounding, and of those below it.
    floor = 100 * np.maximum(
        np.append(values[1:], values[-1]), np.finfo(sample.dtype).eps
    )
    real = np.flatnonzero((values > _NEGLIGIBLE) | (values > floor))
    if not real.size or real[-1] + 1 >= min(vectors.shape[1], sample.shape[1] // 2):
        return None
    vectors = vectors[:, : real[-1] + 1]

    lost, n, m = 0.0, *dataset.shape[:2]
    for rows in chunks(dataset):
        held = (dataset.gradient[rows].reshape(-1, *units.shape) * units)[
            ..., sloped
        ] / size
        lost += np.nansum((held - held @ vectors @ vectors.T) ** 2, axis=(0, 1))
    if np.max(lost) > n * m * (2 * _NEGLIGIBLE) ** 2:
        return None
    span = np.zeros((len(sloped), vectors.shape[1] + extra.sum()))
    span[sloped, : vectors.shape[1]] = size[:, None] * vectors
    span[extra, vectors.shape[1] :] = np.eye(extra.sum())
    # Combining the columns from the right keeps the row of an unused input at zero.
    return (span @ np.linalg.inv(np.linalg.qr(span, "r"))).T


def _whiten(
    basis: np.ndarray, u: np.ndarray, g: np.ndarray, unknown: np.ndarray
) -> np.ndarray:
    """Rotate to principal axes, and stretch thin ones as far as the function needs."""
    variances, vectors = np.linalg.eigh((basis @ u.T) @ (u @ basis.T) / len(u))
    axes, deviations = vectors.T @ basis, np.sqrt(np.maximum(variances, 0))
    steepness = _rms(np.nan_to_num(g) @ axes.T).max(0)
    flat = deviations < 1e-5
    needed = np.where(
        np.abs(axes[:, unknown]).sum(1) > 0.1, np.inf, np.maximum(steepness, 1)
    )
    stretch = np.where(flat, 1, np.minimum(needed, 1 / np.maximum(deviations, 1e-5)))
    # Along an axis with no spread and no slope, any sensitivity would be invented.
    kept = ~flat | (steepness > _NEGLIGIBLE * steepness.max())
    return (stretch[:, None] * axes)[kept] if kept.any() else 0 * axes[:1]


def _trend(u: np.ndarray, g: np.ndarray, projection: np.ndarray) -> tuple | None:
    """The quadratic whose gradient is nearest the labels, if it explains nearly all."""
    (n, m, _), r = g.shape, len(projection)
    if projection.ndim == 1 or n < 8 * (r + 1) or r > 128 or np.isnan(g).any():
        return None
    design = np.column_stack([np.ones(n), u @ projection.T])
    slopes = (g @ np.linalg.pinv(projection)).reshape(n, -1)
    fitted = np.linalg.lstsq(design, slopes, rcond=1e-5)[0].reshape(r + 1, m, r)
    bend = fitted[1:].swapaxes(0, 1)
    linear = fitted[0] @ projection
    quadratic = projection.T @ (bend + bend.mT) @ projection / 2
    rest = g - linear - (u @ quadratic).swapaxes(0, 1)
    explained = np.sum(rest**2, (0, 2)) < 0.01 * np.sum(g**2, (0, 2))
    if not explained.any():
        return None
    return linear * explained[:, None], quadratic * explained[:, None, None]
