"""Move each BN along the graph until layers absorb it."""

from .driver import Folding, fold, fold_graph, hidden_outcomes
from .report import Block, FoldReport, FoldResult, Outcome
from .rules.batch_norms import check_state, layer_state
from .rules.step import channel_axis

__all__ = [
    "Block",
    "FoldReport",
    "FoldResult",
    "Folding",
    "Outcome",
    "channel_axis",
    "check_state",
    "fold",
    "fold_graph",
    "hidden_outcomes",
    "layer_state",
]
