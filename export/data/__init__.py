"""The user's example data: read it, fit it to the model, and cut it into batches."""

from .cutting import batches, predict
from .rows import load, load_many
from .scale import measure, never_trained, require_familiar_scale

__all__ = [
    "batches",
    "load",
    "load_many",
    "measure",
    "never_trained",
    "predict",
    "require_familiar_scale",
]
