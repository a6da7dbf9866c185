"""Errors by order, output and input, as a table or a dict."""

import dataclasses
from typing import Any

import numpy as np
import tabulate

from .._support.checks import format_point

_LABELS = ("value", "first", "second", "third")
_TABLE_INPUTS = 20


@dataclasses.dataclass(frozen=True)
class Errors:
    """The errors of one order, over all inputs or along one.

    Along input `i`, a point's error is the root mean square over row `i` of that
    derivative. Over all inputs it is the root mean square over every entry.

    Attributes:
        order: 0 for the value, 1 for the gradient, and so on.
        output: The output's name.
        input: The input's name, or `None` for all of them.
        rmse: The root mean square over the points.
        standard_error: That of `rmse`, from the points and any probes and noise.
        relative: `rmse` over the truth's own: its deviation, for values.
        p99: The 99th percentile over the points.
        worst: The largest error.
        worst_point: Where that is.
        noise: One label's RMS noise, if the truth is a Monte Carlo estimate. It is
            taken out of `rmse` and `relative`, but not out of `p99` or `worst`.
        missing: How many labels were missing.
    """

    order: int
    output: str
    input: str | None
    rmse: float
    standard_error: float
    relative: float
    p99: float
    worst: float
    worst_point: tuple[float, ...]
    noise: float | None
    missing: int


@dataclasses.dataclass(frozen=True)
class Report:
    """What `evaluate` found. `report[2, "spot"]` is one row, and `report[2]` a total.

    Attributes:
        rows: Every `Errors`.
        points: The number of test points.
        outside: How many of them were not `in_domain`.
        captured_energy: The share of `mean |H|^2` on the test points that lies along
            the supervised directions, in standardised inputs, if that is known.
        learnt: False if the errors are too large for the surrogate to be of use.
        notes: What else bears on reading the figures.
    """

    rows: tuple[Errors, ...]
    points: int
    outside: int
    captured_energy: float | None
    learnt: bool
    notes: tuple[str, ...]

    @property
    def rmse(self) -> np.ndarray:
        """The error of each order: `(orders,)`, or `(orders, m)` for several outputs."""
        totals = [row.rmse for row in self.rows if row.input is None]
        table = np.reshape(totals, (-1, 1 + max(row.order for row in self.rows))).T
        return table[:, 0] if table.shape[1] == 1 else table

    def __getitem__(self, key: int | tuple) -> Errors:
        """The row of an order, then optionally an input, then an output."""
        wanted = (
            (*key, None)[: max(len(key), 2)] if isinstance(key, tuple) else (key, None)
        )
        for row in self.rows:
            if (row.order, row.input, row.output)[: len(wanted)] == wanted:
                return row
        raise KeyError(f"No row has the order, input and output {key}.")

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values. `pandas.DataFrame(d["rows"])` makes a table of them."""
        found = dataclasses.asdict(self)
        return found | {"rows": list(found["rows"]), "notes": list(self.notes)}

    def __str__(self) -> str:
        rows, notes = self.rows, list(self.notes)
        if len({row.input for row in rows}) > _TABLE_INPUTS + 1:
            ranked = sorted(rows, key=lambda row: -np.nan_to_num(row.relative))
            names = list(dict.fromkeys(row.input for row in ranked if row.input))
            rows = [row for row in rows if row.input in (None, *names[:5])]
            notes.append(
                f"Of {len(names)} inputs the worst 5 are shown. `rows` has all."
            )

        def numbers(name: str) -> list[str]:
            return [f"{getattr(row, name):.2e}".replace("nan", "-") for row in rows]

        table = {"order": [_LABELS[row.order] for row in rows]}
        if len({row.output for row in rows}) > 1:
            table["output"] = [row.output for row in rows]
        table["input"] = [row.input or "(all)" * (row.order > 0) for row in rows]
        table |= {"RMSE": numbers("rmse"), "+-": numbers("standard_error")}
        table |= {name: numbers(name) for name in ("relative", "p99", "worst")}
        if rows[0].noise is not None:
            table["label noise"] = numbers("noise")
        if any(row.missing for row in rows):
            table["missing"] = [str(row.missing) for row in rows]

        lines = [tabulate.tabulate(table, "keys", disable_numparse=True), ""]
        if not self.learnt:
            lines.append("The function was not learnt. Do not rely on this surrogate.")
        lines.append(
            f"{self.points:,} test points, {self.outside:,} outside the training domain."
        )
        worst = format_point(np.array(self.rows[0].worst_point))
        lines.append(f"The worst value is at {worst}.")
        if self.captured_energy is not None:
            lines.append(
                f"The directions capture {self.captured_energy:.1%} of the curvature energy."
            )
        return "\n".join(lines + notes)

    __repr__ = __str__
