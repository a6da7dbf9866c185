"""Scoring a surrogate at every order, in bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from .._labels.audit import Audit, audit_function
from .._labels.labeller import ORDER_NAMES
from .._sources.dataset import Dataset
from .._sources.derivatives import differentiate
from .._sources.distributions import draw
from .._sources.reference import Reference
from .._support import checks
from .._support.keys import draw_key, seed_of
from .._surrogate.surrogate import Surrogate, dispatcher
from . import truth
from .report import Errors, Report

# A relative error past the first means that a function was not learnt. Noise that
# cannot be taken out leaves a large residual even when it was, so it gets the second.
_CLEAN_LIMIT, _NOISY_LIMIT = 0.3, 0.85


def evaluate(
    surrogate: Surrogate,
    source: Reference | Dataset,
    *,
    key: PRNGKeyArray | None = None,
    order: int | None = None,
    samples: int = 1024,
    audit: bool = True,
) -> Report:
    """Measure a surrogate's errors by order and by named input, in the user's units.

    A derivative with more than 32 distinct columns is scored along 8 random probes at
    each point, so no Hessian or third derivative need be formed.

    Args:
        surrogate: What to score.
        source: A `Reference`, which is scored by its `exact` function on its
            `test_inputs` where it has them, or a `Dataset` of labels not trained on.
        key: Draws a reference's test points.
        order: The highest order to score. The default is all that a dataset has, and
            for a reference 2, or 3 if that was supervised.
        samples: The number of test points for a reference.
        audit: Whether to leave out the orders at which a reference is not sound.
    """
    examiner = Examiner(
        source, surrogate, key=key, order=order, samples=samples, audit=audit
    )
    return examiner.report(surrogate)


def was_learnt(errors: np.ndarray, clean: bool) -> bool:
    """The verdict on each order's relative error. Unknown noise hides the values'."""
    return bool(errors.max() < _CLEAN_LIMIT if clean else errors[:2][-1] < _NOISY_LIMIT)


class Examiner:
    """Holds the truth, so that surrogates can be scored without labelling again."""

    def __init__(
        self,
        source: Reference | Dataset,
        like: Surrogate,
        *,
        key: PRNGKeyArray | None,
        order: int | None = None,
        samples: int = 1024,
        audit: bool = True,
    ) -> None:
        _check_matches(like, source)
        order = order if order is None else checks.check_count("order", order, 0, 3)
        self.source, self.notes, self.kept = source, [], None
        if isinstance(source, Dataset):
            self.points = source.x
            self.order = source.order if order is None else min(order, source.order)
            self.notes.append("These errors include any noise in the labels.")
            return
        if key is None:
            raise ValueError("Pass `key`, to draw the reference's test points.")
        self.seed = [*seed_of(key), 6]
        key = draw_key(np.random.default_rng(self.seed))
        self.points = draw(
            source.test_inputs, key, checks.check_count("samples", samples, 2)
        )
        order = max(like.order, 2) if order is None else order
        found = (
            audit_function(source.truth, source.test_inputs, key, order)
            if audit
            else Audit(order)
        )
        self.order = found.order
        if found.order < order:
            self.notes.append(f"{found} Those orders are not scored.")
        if probed := [
            n for n in range(self.order + 1) if truth.is_probed(n, source.dim)
        ]:
            self.notes.append(
                f"From order {probed[0]}, errors are estimated by random probes."
            )

    def rmse(self, surrogate: Surrogate) -> np.ndarray:
        """The error of each order, over all outputs."""
        self.kept = self.kept or list(self._truths(surrogate))
        return np.sqrt([max(np.nanmean(x[0]), 0) for x in self._squares(surrogate)])

    def report(self, surrogate: Surrogate) -> Report:
        source, squares, rows = self.source, self._squares(surrogate), []
        is_noisy = isinstance(source, Reference) and source.truth.stochastic
        for j, output in enumerate(surrogate.output_names):
            for order, table in enumerate(squares):
                table = table[:, :, j]
                missing = np.isnan(table[0]).sum(0)
                known = np.maximum((~np.isnan(table)).sum(-1), 1)
                total = np.where(
                    np.isnan(table).all(-1), np.nan, np.nansum(table, -1) / known
                )
                columns: list[tuple] = [(None, total, missing.sum())]
                if order:
                    columns += zip(
                        surrogate.names, np.moveaxis(table, -1, 0), missing, strict=True
                    )
                rows += [
                    Errors(
                        order,
                        output,
                        name,
                        **self._summarise(column, is_noisy),
                        missing=int(count),
                    )
                    for name, column, count in columns
                ]

        notes, energy = list(self.notes), None
        if self.order > surrogate.order:
            notes.append(f"Only orders up to {surrogate.order} were supervised.")
        if surrogate.order > 1 and surrogate.directions is None:
            energy = 1.0
        elif (
            surrogate.directions is not None
            and self.order > 1
            and isinstance(source, Reference)
        ):
            scale = np.asarray(surrogate.core.frame.scale, float)
            directions = np.asarray(surrogate.directions)
            rng = np.random.default_rng(self.seed)
            energy = truth.captured_energy(
                source.truth, self.points, directions, scale, rng
            )

        # Two standard errors of doubt, so that noise alone does not condemn a fit.
        worst = np.zeros(min(self.order + 1, 2))
        for row in rows:
            if (
                row.input is None
                and row.order < 2
                and row.rmse > 0
                and row.relative < np.inf
            ):
                doubt = 2 * is_noisy * row.standard_error / row.rmse
                worst[row.order] = max(worst[row.order], row.relative * (1 - doubt))
        learnt = was_learnt(worst, clean=isinstance(source, Reference))
        outside = int(np.sum(~np.asarray(surrogate.in_domain(self.points))))
        return Report(
            tuple(rows), len(self.points), outside, energy, learnt, tuple(notes)
        )

    def _truths(self, surrogate: Surrogate) -> Iterator[truth.Truth]:
        source = self.source
        for start in range(0, len(self.points), truth.CHUNK):
            if isinstance(source, Dataset):
                yield truth.of_dataset(
                    source.up_to(self.order), start, surrogate.core.frame.scale.dtype
                )
                continue
            points = self.points[start : start + truth.CHUNK]
            rng = np.random.default_rng([*self.seed, start, 1])
            chunk = truth.of_function(source.truth, points, self.order, rng)
            for name, labels in zip(ORDER_NAMES, chunk.labels, strict=False):
                if (bad := ~np.isfinite(labels).all((1, 2, 3))).any():
                    point = checks.format_point(chunk.points[bad.argmax()])
                    raise ValueError(
                        f"The reference's {name} is not finite at the point {point}."
                    )
            yield chunk

    def predictions(self, surrogate: Surrogate) -> Iterator[tuple[truth.Truth, list]]:
        """Each chunk of the truth, with the surrogate's version of its labels."""
        for chunk in self.kept or self._truths(surrogate):
            centred = dispatcher(surrogate).centre(chunk.points)
            found = differentiate(
                surrogate.core.function, centred, None, self.order, *chunk.blocks
            )
            yield chunk, truth.with_four_axes(found)

    def _squares(self, surrogate: Surrogate) -> list[np.ndarray]:
        """For each order, `(4, n, m, d)` mean squares: see `_summarise`."""
        chunks, values = [], []
        for chunk, found in self.predictions(surrogate):
            tables, repeats = [], chunk.repeats or chunk.labels
            for ours, a, b, weights in zip(
                found,
                chunk.labels,
                repeats,
                chunk.weights,
                strict=True,
            ):
                ours = np.where(np.isfinite(ours), ours, np.inf).astype(float)
                a, b = a.astype(float), b.astype(float)
                terms = (
                    (ours - a) * (ours - b),
                    (ours - (a + b) / 2) ** 2,
                    a * b,
                    (a - b) ** 2 / 2,
                )
                tables.append(
                    np.sum(np.stack(terms) * weights, axis=-1)[:, : chunk.size]
                )
            chunks.append(tables)
            values.append(
                [
                    x[0][: chunk.size, :, 0].astype(float)
                    for x in (chunk.labels, repeats)
                ]
            )
        squares = [
            np.concatenate(tables, axis=1) for tables in zip(*chunks, strict=True)
        ]
        a, b = np.concatenate(values, axis=1)
        squares[0][2] = (a - a.mean(0)) * (b - b.mean(0))
        return squares

    def _summarise(self, squares: np.ndarray, is_noisy: bool) -> dict[str, Any]:
        """From each point's squared error without and with noise, truth, and noise.

        Errors against two independent labels multiply to the squared error against
        their expectation, on average.
        """
        known = ~np.isnan(squares[0])
        if not known.any():
            names = ("rmse", "standard_error", "relative", "p99", "worst")
            return dict.fromkeys(names, np.nan) | {"worst_point": (), "noise": None}
        clean, raw, size, noise = squares[:, known]
        square, doubt = max(clean.mean(), 0), clean.std() / len(clean) ** 0.5
        rmse, size = square**0.5, max(size.mean(), 0) ** 0.5
        return {
            "rmse": float(rmse),
            "standard_error": float((square + doubt) ** 0.5 - rmse),
            "relative": float(rmse / size if size else np.inf if rmse else 0),
            "p99": float(np.quantile(raw, 0.99) ** 0.5),
            "worst": float(raw.max() ** 0.5),
            "worst_point": tuple(
                self.points[np.flatnonzero(known)[raw.argmax()]].tolist()
            ),
            "noise": float(noise.mean() ** 0.5) if is_noisy else None,
        }


def _check_matches(surrogate: Surrogate, source: Reference | Dataset) -> None:
    if not isinstance(surrogate, Surrogate) or not isinstance(
        source, Reference | Dataset
    ):
        raise TypeError(
            "Pass a surrogate, such as `fit.surrogate`, then a `Reference` or a `Dataset`."
        )
    ours, theirs = surrogate.names, source.names
    unnamed = tuple(f"x{i}" for i in range(len(ours)))
    differ = ours != theirs and (
        len(ours) != len(theirs) or unnamed not in (ours, theirs)
    )
    if differ or len(surrogate.output_names) != len(source.output_names):
        raise ValueError(
            f"The surrogate maps {ours} to {surrogate.output_names}, but the source "
            f"maps {theirs} to {source.output_names}. Give the inputs in the same order."
        )
