"""`fold`: try each BN backward, then forward, until none moves."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import keras

from ..graph.copying import Copier
from ..graph.ir import Graph, Node, Obstacle, descendants
from ..graph.reading import cast_layer
from ..graph.rebuild import rebuild
from ..graph.structure import (
    batch_norms,
    call_parameters,
    has_graph,
    is_standard,
    require_built,
)
from ..graph.subclasses import read_whole
from ..graph.tracing import Unreadable
from ..layer import BN_TYPES
from . import search
from .branches import merge_branches
from .lifting import lift
from .reasons import REMEDIES, Reason
from .report import Block, FoldReport, FoldResult, Outcome
from .rules.batch_norms import check_state

# These read their inputs' masks without having a `mask` parameter.
_MASKED_MERGES = (keras.layers.Multiply, keras.layers.Maximum, keras.layers.Minimum)


def fold(model: keras.Model, inputs: Any = None) -> FoldResult:
    """A copy of `model` for inference, without the BNs that other layers can absorb exactly.

    Args:
        model: A built model of any kind. It is not changed.
        inputs: What a subclassed model will be called on: a `keras.Input`, or anything else
            with a `shape` and a `dtype`, nested as the model takes them. By default they follow
            from its first call. A model that declares its inputs ignores this.

    Returns:
        The new `model`, and a `report` on each BN. One that stays is a result, not an error.

    Raises:
        InputError: If `model` is not a built Keras model, a BN's weights are not finite, or
            `inputs` have no shape and dtype.
    """
    return Folding(model, inputs).result()


def outcomes(model: keras.Model, inputs: Any = None) -> tuple[Outcome, ...]:
    """What `fold(model, inputs)` would report of each BN, sound or not, without a new model."""
    return _read_and_fold(model, inputs)[1]


class Folding:
    """A model with its BNs folded, whose graph can be rewritten further. See `fold`."""

    def __init__(self, model: keras.Model, inputs: Any = None) -> None:
        require_built(model)
        for path, layer in batch_norms(model).items():
            check_state(path, layer)
        self.source = model
        self.graph, self.outcomes = _read_and_fold(model, inputs)

    def rewrite(self, rewrites: Iterable[Callable[[Graph], None]]) -> None:
        """Apply each of `rewrites` in turn. A failure names the one that caused it."""
        if self.graph is None:
            return
        for rewrite in rewrites:
            try:
                rewrite(self.graph)
                self.graph.validate()
            except Exception as error:
                error.add_note(f"In the rewrite {rewrite.__name__}.")
                raise

    def result(self) -> FoldResult:
        """A new model from the graph as it stands."""
        if self.graph is None:
            copier = Copier()
            folded, shared = copier.model(self.source), copier.shared(self.source)
        else:
            folded, shared = rebuild(self.graph)
        return FoldResult(folded, FoldReport(self.outcomes, tuple(shared)))


def _read_and_fold(model: keras.Model, inputs: Any) -> tuple[Graph | None, tuple[Outcome, ...]]:
    """The graph is None for a subclassed model that has no BN or cannot be read."""
    if not has_graph(model) and not batch_norms(model):
        return None, ()
    try:
        graph = read_whole(model, inputs)
    except Unreadable as unreadable:
        return None, tuple(_hidden_outcomes(model, model.name, "", unreadable.obstacle))
    return graph, _fold_graph(graph)


def _hidden_outcomes(
    layer: Any, path: str, prefix: str, obstacle: Obstacle | None
) -> list[Outcome]:
    """The BNs inside a layer or model whose `call` was not read."""
    if not isinstance(layer, keras.Layer):
        return []
    block = _block("both", Reason(obstacle or Obstacle.OPAQUE), path)
    return [
        Outcome(path if bn is layer else prefix + name, False, blocks=(block,))
        for name, bn in batch_norms(layer).items()
    ]


def _block(direction: str, reason: Reason, path: str) -> Block:
    return Block(direction, reason.value, path, REMEDIES[reason])


def _fold_graph(graph: Graph) -> tuple[Outcome, ...]:
    """Fold in place, and say what became of each BN."""
    nodes = list(graph)
    for node in nodes:
        lift(node)
    folder = _Folder(graph)
    before = None
    while before != folder.progress():
        before = folder.progress()
        folder.sweep("backward", search.backward)
        folder.sweep("forward", lambda bn: search.forward([bn]))
        folder.sweep_shared()
        folder.merge_branches()
    found: list[Outcome] = []
    for node in nodes:
        if node in folder.blocks:
            found.append(folder.outcome(node))
        else:
            found += _hidden_outcomes(node.operation, node.path, f"{node.path}/", node.obstacle)
    return tuple(found)


class _Folder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.blocks: dict[Node, dict[str, Block]] = {
            node: {} for node in graph if type(node.operation) in BN_TYPES
        }
        self.moves: dict[Node, tuple[str, list[Node]]] = {}
        self.fixed = {bn for bn in self.blocks if self.pin(bn)}

    def pin(self, bn: Node) -> bool:
        """Record it, if this call does more than apply an affine."""
        if search.runs_in_training_mode(bn):
            self.blocks[bn]["both"] = _block("both", Reason.TRAINING_MODE, bn.path)
        elif len(bn.inputs) > 1 and (reader := _mask_reader(bn)):
            self.blocks[bn]["both"] = _block("both", Reason.MASK, reader.path)
        elif bn.inputs[0].masked and not bn.operation.supports_masking:
            self.blocks[bn]["both"] = _block("both", Reason.MASK, bn.path)
        return bool(self.blocks[bn])

    def progress(self) -> tuple[int, int]:
        """Changes with each fold, and with each merge, even one that only drops a sum's term."""
        return len(self.moves), sum(len(node.inputs) for node in self.graph)

    def open(self) -> list[Node]:
        return [bn for bn in self.blocks if bn not in self.moves and bn not in self.fixed]

    def sweep(self, direction: str, find: Callable[[Node], search.Plan]) -> None:
        for bn in self.open():
            try:
                self.commit([bn], direction, find(bn))
            except search.Blocked as blocked:
                self.blocks[bn][direction] = _block(direction, blocked.reason, blocked.path)

    def sweep_shared(self) -> None:
        """The calls of one BN carry the same scale, so together they can pass a sum."""
        calls: dict[int, list[Node]] = {}
        for bn in self.open():
            if self.blocks[bn]["forward"].reason == Reason.UNEQUAL_SCALES:
                calls.setdefault(id(bn.operation), []).append(bn)
        for bns in calls.values():
            try:
                self.commit(bns, "forward", search.forward(bns))
            except search.Blocked:
                continue

    def merge_branches(self) -> None:
        for node, host in merge_branches(self.graph).items():
            self.moves[node] = "forward", [host]

    def commit(self, bns: list[Node], direction: str, plan: search.Plan) -> None:
        for node, edit in plan.items():
            node.edit = edit
        for bn in bns:
            self.moves[bn] = direction, sorted(plan, key=lambda node: node.order)
            if bn.inputs[0].dtype == bn.outputs[0].dtype:
                self.graph.bypass(bn)
            else:
                cast = cast_layer(bn.inputs[0], bn.operation.dtype_policy, bn.operation.name)
                self.graph.replace(bn, replace(bn, operation=cast, kwargs={}, edit=None))

    def outcome(self, bn: Node) -> Outcome:
        if bn not in self.moves:
            return Outcome(bn.path, False, blocks=tuple(self.blocks[bn].values()))
        direction, targets = self.moves[bn]
        # A layer that merged into another took its BNs along.
        into: dict[str, None] = {}
        stack = targets[::-1]
        while stack:
            node = stack.pop()
            if node in self.moves:
                stack += self.moves[node][1][::-1]
            else:
                into[node.path] = None
        return Outcome(bn.path, True, direction, tuple(into))


def _mask_reader(bn: Node) -> Node | None:
    """A later layer that may read the mask which this call was given and hands on."""

    def takes_ours(node: Node) -> bool:
        return node.kwargs.get("mask") is None

    for node in filter(takes_ours, descendants(bn.outputs, past=takes_ours)):
        layer = node.operation
        if isinstance(layer, keras.Layer) and type(layer) not in BN_TYPES:
            takes_mask = any(name.endswith("mask") for name in call_parameters(layer))
            if takes_mask or isinstance(layer, _MASKED_MERGES) or not is_standard(layer):
                return node
    return None
