"""Population statistics: measure them, and store them in a model."""

from .callback import Recalibrate
from .learning import learning_batch_norms, never_trained
from .population import Running, assign, measure
from .recalibration import recalibrate
from .scale import require_pixel_range, scale_advice, unfamiliar_scale
from .trials import restoring, trial

__all__ = [
    "Recalibrate",
    "Running",
    "assign",
    "learning_batch_norms",
    "measure",
    "never_trained",
    "recalibrate",
    "require_pixel_range",
    "restoring",
    "scale_advice",
    "trial",
    "unfamiliar_scale",
]
