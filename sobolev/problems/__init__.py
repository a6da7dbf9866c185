"""Built-in references, and the smoothed payoffs that Monte Carlo pricers need."""

from ._analytic import ackley, cubic, ellipsoid, rosenbrock
from ._bachelier import bachelier
from ._cnn import cnn
from ._heston import heston, heston_call
from ._payoffs import bridge_relu, smooth_relu, smooth_step

__all__ = [
    "ackley",
    "bachelier",
    "bridge_relu",
    "cnn",
    "cubic",
    "ellipsoid",
    "heston",
    "heston_call",
    "rosenbrock",
    "smooth_relu",
    "smooth_step",
]
