"""Carry a BN's affine through the graph, and collect the edits that would absorb it.

Nothing is changed here. The caller commits a plan, which exists only if every branch absorbs.
"""

import contextlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from keras import layers

from ..graph.ir import Edit, Node, Value
from ..layer import BN_TYPES
from . import limits
from .affine import Affine
from .reasons import Reason, Refusal
from .rules import rule_for
from .rules.batch_norms import as_affine

Plan = dict[Node, Edit]


class Blocked(Exception):
    """A refusal, and the path of the layer that gave it."""

    def __init__(self, reason: Reason, path: str) -> None:
        super().__init__(reason, path)
        self.reason, self.path = reason, path


def runs_in_training_mode(node: Node) -> bool:
    """Whether the call has `training=True`, to which Dense and a frozen BN pay no heed."""
    kind = type(node.operation)
    deaf = kind in (layers.Dense, layers.EinsumDense) or (
        kind in BN_TYPES and not node.operation.trainable
    )
    return bool(node.kwargs.get("training")) and not deaf


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        if runs_in_training_mode(node):
            raise Refusal(Reason.TRAINING_MODE)
        yield
    except Refusal as refusal:
        raise Blocked(refusal.reason, node.path) from None


@dataclass
class _Search:
    """Visits nodes in topological order or its reverse, so that branches meet before a join."""

    sign: int
    plan: Plan = field(default_factory=dict)
    dtypes: set[str] = field(default_factory=set)
    queue: list[tuple[int, Node]] = field(default_factory=list)
    queued: set[Node] = field(default_factory=set)

    def push(self, node: Node) -> None:
        if node not in self.queued:
            self.queued.add(node)
            heapq.heappush(self.queue, (self.sign * node.order, node))

    def __iter__(self) -> Iterator[Node]:
        while self.queue:
            node = heapq.heappop(self.queue)[1]
            self.dtypes.update(value.dtype for value in node.outputs)
            yield node

    def absorb(self, node: Node, edit: Edit) -> None:
        limits.check_weights(node, edit)
        self.plan[node] = edit

    def finish(self, bns: list[Node]) -> Plan:
        for bn in bns:
            with _blaming(bn):
                limits.check_statistics(bn, self.dtypes, forward=self.sign > 0)
        return self.plan


def backward(bn: Node) -> Plan:
    """The edits that make the layers before `bn` produce its output."""
    search = _Search(sign=-1)
    wanted: dict[Value, list[Affine]] = {}

    def ask(value: Value, affine: Affine) -> None:
        if value.producer is None:
            raise Blocked(Reason.MODEL_INPUT, "input")
        wanted.setdefault(value, []).append(affine)
        search.push(value.producer)

    ask(bn.inputs[0], as_affine(bn))
    for node in search:
        with _blaming(node):
            if len(node.outputs) > 1:
                raise Refusal(Reason.NO_RULE)
            affine, *others = wanted[node.outputs[0]]
            result = rule_for(node.operation).backward(node, affine)
            if len(others) + 1 < len(node.outputs[0].readers) or not all(map(affine.same, others)):
                raise Refusal(Reason.SHARED_OUTPUT)
            if isinstance(result, Edit):
                search.absorb(node, result)
                continue
        # Inputs beyond the rule's answer are masks.
        for value, part in zip(node.inputs, result, strict=False):
            if part:
                ask(value, part)
    return search.finish([bn])


def forward(bns: list[Node]) -> Plan:
    """The edits that let the layers after `bns` take their inputs."""
    search = _Search(sign=1)
    carried: dict[Value, Affine] = {}

    def carry(value: Value, affine: Affine) -> None:
        carried[value] = affine
        for user in value.readers:
            search.push(user)

    for bn in bns:
        carry(bn.outputs[0], as_affine(bn))
    for node in search:
        if node.operation is None:
            raise Blocked(Reason.MODEL_OUTPUT, "output")
        with _blaming(node):
            if node in bns:
                raise Refusal(Reason.NO_RULE)
            result = rule_for(node.operation).forward(node, [carried.get(v) for v in node.inputs])
            if isinstance(result, Edit):
                search.absorb(node, result)
            else:
                carry(node.outputs[0], result)
    return search.finish(bns)
