"""Each BN of a model, whether it folds, and what is wrong with it."""

from .inspector import InspectReport, inspect

__all__ = ["InspectReport", "inspect"]
