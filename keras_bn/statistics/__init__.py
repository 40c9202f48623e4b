"""Population statistics: measure them, and store them in a model."""

from .batches import Batches, fitted_shape
from .population import Running, assign, measure, restoring
from .recalibration import Recalibrate, recalibrate

__all__ = [
    "Batches",
    "Recalibrate",
    "Running",
    "assign",
    "fitted_shape",
    "measure",
    "recalibrate",
    "restoring",
]
