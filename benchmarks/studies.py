"""Running a study from the command line, so that it resumes if it is stopped."""

import argparse
import json
import pathlib
import time
import warnings

import numpy as np
import tabulate

import sobolev

RESULTS = pathlib.Path(__file__).parent / "results"


class Study:
    """Keeps each finished run in a file of its own. Delete the folder to start afresh."""

    def __init__(self, name, seeds):
        self.folder, self.seeds = RESULTS / name, seeds
        self.folder.mkdir(parents=True, exist_ok=True)

    def runs(self, name, measure, seeds=None):
        """`measure(seed)` gives a dict. Each of its entries is stacked over the seeds."""
        found = []
        for seed in range(seeds or self.seeds):
            path = self.folder / f"{name} {seed}.json"
            if not path.exists():
                result = {k: np.asarray(v).tolist() for k, v in measure(seed).items()}
                path.with_suffix(".partial").write_text(json.dumps(result))
                path.with_suffix(".partial").replace(path)
            found.append(json.loads(path.read_text()))
        return {k: [run[k] for run in found] for k in found[0]}

    def medians(self, *args, **kwargs):
        return {k: np.median(v, axis=0) for k, v in self.runs(*args, **kwargs).items()}

    def write(self, rows):
        """Print each row as it comes, and then the table, which is also saved."""
        rows = [print(*row.values(), sep=" | ", flush=True) or row for row in rows]
        table = tabulate.tabulate(rows, "keys", "github", disable_numparse=True)
        (self.folder / "table.md").write_text(table + "\n")
        print(f"\n{table}\n")


def main(*studies, description, **named):
    """Each study is a function from a `Study` to the rows of its table."""
    named |= {study.__name__: study for study in studies}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("study", nargs="*", help=f"any of {', '.join(named)}, or all")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore", sobolev.SobolevWarning)
    for name in args.study or named:
        study = Study(name, args.seeds)
        study.write(named[name](study))


def timed(f, *args, **kwargs):
    start = time.perf_counter()
    return f(*args, **kwargs), time.perf_counter() - start


def figures(values, scale=1.0, digits=2):
    """Numbers to a few significant digits, with slashes between."""
    rounded = (float(f"{x * scale:.{digits}g}") for x in np.atleast_1d(values))
    return " / ".join(f"{x:,.0f}" if abs(x) >= 100 else f"{x:g}" for x in rounded)
