"""Move each BN along the graph until layers absorb it."""

from .driver import Folding, fold, outcomes
from .report import Block, FoldReport, FoldResult, Outcome
from .rules.batch_norms import check_state, layer_state

__all__ = [
    "Block",
    "FoldReport",
    "FoldResult",
    "Folding",
    "Outcome",
    "check_state",
    "fold",
    "layer_state",
    "outcomes",
]
