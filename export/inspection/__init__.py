"""Each BN of a model, whether it folds, and what is wrong with it."""

from ..check.changes import Score
from .drift import Drift
from .effect import Effect, Scores
from .flags import Flag
from .inspector import Inspected, InspectReport, inspect

__all__ = ["Drift", "Effect", "Flag", "InspectReport", "Inspected", "Score", "Scores", "inspect"]
