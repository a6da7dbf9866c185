"""Neural surrogates trained on values and derivatives up to third order."""

import importlib
from types import ModuleType

from . import directions, problems
from ._evaluation.evaluate import evaluate
from ._evaluation.report import Errors, Report
from ._labels.audit import Audit, audit
from ._labels.label import label
from ._learning.balance import (
    AbstractBalance,
    LearntWeights,
    NoiseWeights,
    StaticWeights,
)
from ._learning.loss import loss
from ._learning.soap import soap
from ._sources.dataset import Dataset
from ._sources.directional import Directional
from ._sources.distributions import Empirical, Normal, Uniform
from ._sources.reference import Reference
from ._support.checks import SobolevWarning
from ._surrogate.surrogate import Surrogate, load
from ._training.coordinates import Coordinates
from ._training.fit import Fit, History
from ._training.train import train

__all__ = [
    "AbstractBalance",
    "Audit",
    "Coordinates",
    "Dataset",
    "Directional",
    "Empirical",
    "Errors",
    "Fit",
    "History",
    "LearntWeights",
    "NoiseWeights",
    "Normal",
    "Reference",
    "Report",
    "SobolevWarning",
    "StaticWeights",
    "Surrogate",
    "Uniform",
    "audit",
    "directions",
    "evaluate",
    "label",
    "load",
    "loss",
    "problems",
    "soap",
    "train",
]


def __getattr__(name: str) -> ModuleType:
    """`plot` and `export` need extras, so they are imported on first use."""
    if name in ("plot", "export"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
