"""Move each BN along the graph until layers absorb it."""

from ..graph import channel_axis
from .driver import Folding, fold, fold_graph, hidden_outcomes, outcomes
from .report import Block, FoldReport, FoldResult, Outcome
from .rules.batch_norms import check_state, layer_state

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
    "outcomes",
]
