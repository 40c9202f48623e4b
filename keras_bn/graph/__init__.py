"""A model as a flat list of calls: read it, edit it, rebuild it."""

from ..layer import BN_TYPES
from .copying import to_numpy
from .ir import Graph, Node, Value, channel_axis, descendants
from .reading import read
from .remaking import known_classes
from .stand_ins import standing_in
from .structure import (
    batch_norms,
    building,
    call_parameters,
    has_graph,
    input_layers,
    input_structure,
    is_standard,
    output_names,
    require_built,
    walk,
)

__all__ = [
    "BN_TYPES",
    "Graph",
    "Node",
    "Value",
    "batch_norms",
    "building",
    "call_parameters",
    "channel_axis",
    "descendants",
    "has_graph",
    "input_layers",
    "input_structure",
    "is_standard",
    "known_classes",
    "output_names",
    "read",
    "require_built",
    "standing_in",
    "to_numpy",
    "walk",
]
