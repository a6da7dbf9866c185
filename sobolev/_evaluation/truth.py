"""Test points with their true derivatives, along every axis or along random probes."""

from typing import NamedTuple

import numpy as np

import sketchops as so

from .._sources.dataset import Dataset
from .._sources.derivatives import differentiate
from .._sources.reference import Function
from .._support.devices import padded
from .._support.keys import draw_key_data

CHUNK = 128
_MAX_EXACT_COLUMNS, _PROBES = 32, 8


class Truth(NamedTuple):
    """One chunk of test points, padded to full size. Only the first `size` count.

    `labels` and `repeats` list each order as `(n, m, d, k)`, for two independent keys.
    An order's `weights` turn its `k` squared errors into a mean over entries.
    """

    size: int
    points: np.ndarray
    blocks: list[np.ndarray]
    weights: list[np.ndarray]
    labels: list[np.ndarray]
    repeats: list[np.ndarray] | None


def is_probed(order: int, d: int) -> bool:
    return (0, 0, d, d * (d + 1) // 2)[order] > _MAX_EXACT_COLUMNS


def of_function(
    function: Function, points: np.ndarray, order: int, rng: np.random.Generator
) -> Truth:
    size, d = points.shape
    points = padded(points, CHUNK)
    blocks, weights = [], [np.ones(1)] * min(order + 1, 2)
    for n in range(2, order + 1):
        if is_probed(n, d):
            # With independent signs, E |T[u, w]|^2 is the sum of squares of the entries.
            blocks += list(
                rng.choice(np.array([-1, 1], np.int8), (n - 1, CHUNK, 1, d, _PROBES))
            )
            copies = np.full(_PROBES, 1 / _PROBES)
        elif n == 2:
            blocks, copies = [np.eye(d)[None, None]], np.ones(d)
        else:
            i, j, roots = so.symmetric_pairs(d)
            blocks += [np.eye(d)[None, None, :, index] for index in (i, j)]
            copies = roots**2
        weights.append(copies / d ** (n - 1))
    blocks = [block.astype(points.dtype) for block in blocks]

    def labels() -> list[np.ndarray]:
        keys = draw_key_data(rng, CHUNK)
        return with_four_axes(differentiate(function, points, keys, order, *blocks))

    return Truth(
        size,
        points,
        blocks,
        weights,
        labels(),
        labels() if function.stochastic else None,
    )


def of_dataset(dataset: Dataset, start: int, dtype: np.dtype) -> Truth:
    rows = np.arange(start, min(start + CHUNK, len(dataset)))
    part, (_, m, d) = dataset[padded(rows, CHUNK)], dataset.shape
    labels = [part.y.reshape(CHUNK, m)]
    labels += [part.gradient.reshape(CHUNK, m, d)] if part.order else []
    blocks, weights = [], [np.ones(1)] * len(labels)
    for order, higher in part.higher.items():
        vectors, copies = higher.blocks(order)
        blocks += [v.astype(dtype) for v in vectors]
        lengths = np.prod(
            [np.sum(v**2, axis=2, keepdims=True) for v in vectors], axis=0
        )
        total = np.sum(lengths * copies, axis=-1, keepdims=True)
        weights.append(copies / np.where(total > 0, total, 1))
        labels.append(higher.products)
    return Truth(len(rows), part.x, blocks, weights, with_four_axes(labels), None)


def with_four_axes(parts: list) -> list[np.ndarray]:
    return [np.asarray(x).reshape(*x.shape, *[1] * (4 - x.ndim)) for x in parts]


def captured_energy(
    function: Function,
    points: np.ndarray,
    directions: np.ndarray,
    scale: np.ndarray,
    rng: np.random.Generator,
) -> float | None:
    """`mean |H U|^2 / mean |H|^2` in standardised inputs, for the worst output.

    Each point takes one of the sets of directions. Probes outside them estimate the
    energy that is missed, and two keys keep Monte Carlo noise out of the squares.
    """
    points, (groups, m, d, k) = padded(points, CHUNK), directions.shape
    basis = directions[np.arange(CHUNK) % groups] / scale[:, None]
    basis, strength, _ = np.linalg.svd(basis, full_matrices=False)
    basis *= strength[:, :, None] > 1e-6 * strength.max()
    probes = rng.choice([-0.5, 0.5], (CHUNK, m, d, 4))
    block = np.concatenate([basis, probes - basis @ (basis.mT @ probes)], axis=-1)
    block = (block * scale[:, None]).astype(points.dtype)

    def products() -> np.ndarray:
        found = differentiate(function, points, draw_key_data(rng, CHUNK), 2, block)
        return np.asarray(found[2], float) * scale[:, None]

    first = products()
    energy = np.sum(first * (products() if function.stochastic else first), axis=(0, 2))
    total = energy.sum(1)
    if not (total > 0).any():
        return None
    return float(np.clip(energy[total > 0, :k].sum(1) / total[total > 0], 0, 1).min())
