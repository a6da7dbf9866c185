"""Checking stored gradients against the values that they should be the slopes of.

Each partial is smoothed by a regression on the inputs, which removes its noise. Its
integral along segments between points is then that input's part of the change in
value. Regressing the changes on those parts gives each column a factor, which is 1
if the column is right.
"""

import itertools

import numpy as np

from .._sources.dataset import Dataset

_ROWS, _FEATURES, _MAX_COLUMNS = 4096, 192, 256
_SIGNIFICANT = 6.0


def check_gradients(dataset: Dataset) -> None:
    """Raise if the values contradict the gradients, beyond noise and roughness."""
    n, m, d = dataset.shape
    if dataset.gradient is None or d > _MAX_COLUMNS or n < 8 * d + 32:
        return
    rng = np.random.default_rng(0)
    rows = rng.permutation(n)[:_ROWS]
    x = dataset.x[rows].astype(float)
    x -= x[0]
    varying = x.std(0) > 0
    scale = x.std(0)[varying]
    z = (x - x.mean(0))[:, varying] / scale
    names = list(itertools.compress(dataset.names, varying))
    values = dataset.y[rows].reshape(-1, m).astype(float)
    gradients = dataset.gradient[rows].reshape(-1, m, d)[..., varying] * scale
    for j, y in enumerate((values - values[0]).T):
        if y.std() == 0 or not names:
            continue
        y, g = (y - y.mean()) / y.std(), gradients[:, j] / y.std()
        if fault := _find_fault(z, y, g, names, rng):
            output = f" of {dataset.output_names[j]!r}" if m > 1 else ""
            raise ValueError(
                f"The gradients{output} do not match the values. {fault} If the labels "
                "are right as they stand, pass `audit=False`."
            )


def _find_fault(
    z: np.ndarray,
    y: np.ndarray,
    g: np.ndarray,
    names: list[str],
    rng: np.random.Generator,
) -> str | None:
    n, known = len(z), ~np.isnan(g)
    usable = known.mean(0) > 0.25
    g = np.where(known & usable, g, 0)
    size = np.sqrt((g**2).sum(0) / np.maximum(known.sum(0), 1))
    partner = _partners(z, rng)
    step, change = z[partner] - z, y[partner] - y
    features, between = _features(z, g / np.where(size > 0, size, 1), z + step / 2, rng)

    halves = [_fit(features[h], g[h], known[h]) for h in (np.s_[::2], np.s_[1::2])]
    first, second = (features @ weights for weights in halves)
    smooth, middle = (first + second) / 2, between @ sum(halves) / 2
    ends = (smooth + smooth[partner]) / 2
    slopes = (ends + 2 * middle) / 3  # Simpson's rule.
    # Where the labels say nothing, or say zero, the values may show a slope.
    blank = ~usable | (size == 0)
    slopes[:, blank] = ends[:, blank] = 1
    factor, error, residual = _regress(slopes * step, change)

    ghost = blank & usable & (np.abs(factor) > 0.3 + _SIGNIFICANT * error)
    if ghost.any():
        return (
            f"Column {names[ghost.argmax()]!r} is zero, but the values change with that "
            "input. Mark unknown partials as NaN. Derivatives taken through a jump are "
            "zero too, and must be left out."
        )

    # The halves' noise is independent, so their product holds only what is real.
    real = np.mean(first * second, 0)
    unexplained = np.clip(1 - real / np.where(blank, 1, size**2), 0, 1)
    testable = ~blank & (real > 0.8 * np.mean(smooth**2, 0))
    slack = (
        1.2
        + 3 * unexplained
        + np.abs(factor - _regress(ends * step, change)[0]).clip(0, 2)
    )
    miss = np.maximum(factor - slack, 1 / slack - factor) / error
    wrong = np.flatnonzero(testable & (miss > _SIGNIFICANT))

    varies = np.mean((first - first.mean(0)) * (second - second.mean(0)), 0).sum()
    spread = np.sum(size**2 - smooth.mean(0) ** 2)
    doubt = _SIGNIFICANT * spread * (4 * features.shape[1]) ** 0.5 / n
    if (
        usable.all()
        and varies < doubt
        and varies + doubt / 3 < _bend(z, y, features) / 2
    ):
        column = names[np.argmax(size**2 - smooth.mean(0) ** 2)]
        return (
            f"The values curve, but no column follows the inputs, not even {column!r}. "
            "The rows look shuffled or misaligned, or the array transposed."
        )
    if not wrong.size:
        return None

    worst = int(wrong[np.argmax(miss[wrong])])
    for i, j in _likely_swaps(slopes, step, change, worst, blank):
        swapped = slopes.copy()
        swapped[:, [i, j]] = slopes[:, [j, i]]
        new, _, new_residual = _regress(swapped * step, change)
        # Unequal input scales turn a swap into factors whose product is 1.
        if (
            new_residual < (1.02 if j in wrong else 0.98) * residual
            and 0.7 < new[i] * new[j] < 1.4
            and new[i] > 0
        ):
            return f"Columns {names[i]!r} and {names[j]!r} look swapped."
    return _describe(names, wrong, worst, factor, error)


def _describe(
    names: list[str],
    wrong: np.ndarray,
    worst: int,
    factor: np.ndarray,
    error: np.ndarray,
) -> str:
    others = ", ".join(repr(names[i]) for i in wrong[:8] if i != worst)
    also = f" Also suspect: {others}." if others else ""
    column, c = f"Column {names[worst]!r}", factor[worst]
    if abs(c) < _SIGNIFICANT * error[worst]:
        return (
            f"{column} is unrelated: look for swapped columns or shuffled rows.{also}"
        )
    if -2 < c < -0.5:
        return f"{column} looks to have its sign flipped.{also}"
    return (
        f"{column} would match if multiplied by about {c:.3g}. Check its scale and "
        f"units, such as per cent or per basis point, and the column order.{also}"
    )


def _likely_swaps(
    slopes: np.ndarray, step: np.ndarray, change: np.ndarray, i: int, blank: np.ndarray
) -> list[tuple[int, int]]:
    """The few columns that best explain the changes along input `i`."""
    terms = slopes * step[:, [i]]
    match = np.abs(change @ terms) / (np.linalg.norm(terms, axis=0) + 1e-300)
    return [(i, int(j)) for j in np.argsort(-match)[:24] if j != i and not blank[j]]


def _partners(z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each point, the nearest of a few others: near, yet clear of the noise."""
    offsets = rng.integers(1, len(z), size=8)
    distances = [np.sum((np.roll(z, -k, 0) - z) ** 2, 1) for k in offsets]
    return (np.arange(len(z)) + offsets[np.argmin(distances, 0)]) % len(z)


def _features(
    z: np.ndarray, g: np.ndarray, elsewhere: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Powers of each input, and ridges along the gradients, at two sets of points."""
    n, d = z.shape
    room = min(n // 16 - d, _FEATURES)
    powers = int(np.clip(room // (2 * d), 0, 3))
    count = max(room - powers * d, 0)
    axes = g[rng.integers(n, size=count)].T + 0.1 * rng.normal(size=(d, count))
    axes *= rng.uniform(0.5, 2, count) / ((z @ axes).std(0) + 1e-300)
    shifts = rng.normal(size=count)

    def at(x: np.ndarray) -> np.ndarray:
        bounded = np.tanh(x / 3) * 3
        curved = [bounded ** (p + 2) / 2**p for p in range(powers)]
        return np.hstack([np.ones((n, 1)), x, *curved, np.tanh(x @ axes + shifts)])

    return [at(z), at(elsewhere)]


def _fit(features: np.ndarray, targets: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Lightly damped least squares for each column, on the rows where it is known."""
    if not known.all() and targets.shape[1] > 1:
        columns = zip(targets.T, known.T, strict=True)
        return np.hstack([_fit(features[k], t[k, None], k[k]) for t, k in columns])
    damping = 1e-4 * (len(features) + 1) * np.eye(features.shape[1])
    return np.linalg.solve(features.T @ features + damping, features.T @ targets)


def _regress(terms: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Coefficients, their robust standard errors, and the mean squared residual."""
    norms = np.linalg.norm(terms, axis=0) + 1e-300
    unit = terms / norms
    solver = np.linalg.solve(unit.T @ unit + 1e-10 * np.eye(len(norms)), unit.T)
    coefficients = solver @ y
    residual = y - unit @ coefficients
    # Each point is in two pairs. Columns that duplicate others cannot be told apart.
    error = np.sqrt(2 * solver**2 @ residual**2)
    inflation = np.diag(np.linalg.inv(unit.T @ unit + 1e-10 * np.eye(len(norms))))
    error += 0.003 * np.sqrt(inflation * (residual @ residual)) + 1e-12
    error = np.where(inflation > 1e6, np.inf, error)
    return coefficients / norms, error / norms, float(np.mean(residual**2))


def _bend(z: np.ndarray, y: np.ndarray, features: np.ndarray) -> float:
    """The variance of the values that is nonlinear and predictable.

    By Poincare's inequality, right gradients vary about as much or more.
    """
    linear, everywhere = features[:, : 1 + z.shape[1]], np.ones(len(y), bool)
    rest = y[:, None] - linear @ _fit(linear, y[:, None], everywhere)
    fitted = features[1::2] @ _fit(features[::2], rest[::2], everywhere)
    return float(np.mean(rest[1::2] ** 2) - np.mean((rest[1::2] - fitted) ** 2))
