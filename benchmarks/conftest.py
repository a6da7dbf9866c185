"""A fixture that times rivals in turn, so that a busy machine slows them all alike."""

import time

import jax
import numpy as np
import pytest
import tabulate

from .studies import figures

_TABLES = {}


def seconds(f, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        result = f()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


@pytest.fixture
def report(request, benchmark):
    """Add a row to this benchmark's table, and to pytest-benchmark's JSON."""

    def add(**row):
        benchmark.extra_info.update(row)
        case = getattr(getattr(request.node, "callspec", None), "id", "")
        _TABLES.setdefault(request.node.originalname, []).append({"case": case} | row)

    return add


@pytest.fixture
def race(benchmark):
    """The cold seconds, and the median warm seconds, of `ours` and of each peer."""

    def run(ours, rounds=5, **peers):
        rivals = {"ours": ours} | peers
        jax.clear_caches()
        cold = {name: seconds(f) for name, f in rivals.items()}
        warm = {name: [seconds(f)] for name, f in rivals.items()}
        repeats = {name: int(0.05 / times[0]) + 1 for name, times in warm.items()}

        def turn(*names):
            for name in names:
                if repeats[name] > 1:  # Until the last rival's threads stop spinning.
                    seconds(rivals[name], 2 * repeats[name])
                warm[name].append(seconds(rivals[name], repeats[name]))

        benchmark.pedantic(
            lambda: seconds(ours), setup=lambda: turn(*rivals), rounds=rounds
        )
        return cold, {name: float(np.median(times)) for name, times in warm.items()}

    return run


def versus(cold, warm):
    """Our times, and each peer's as a multiple of ours."""
    row = {"warm ms": figures(warm["ours"], 1e3), "cold s": figures(cold["ours"])}
    for name in list(warm)[1:]:
        row[f"{name}, warm"] = f"{warm[name] / warm['ours']:.2f}x"
        row[f"{name}, cold"] = f"{cold[name] / cold['ours']:.2f}x"
    return row


def pytest_terminal_summary(terminalreporter):
    for name, rows in _TABLES.items():
        table = tabulate.tabulate(rows, "keys", "github", disable_numparse=True)
        terminalreporter.write_line(f"\n{name}\n\n{table}")
