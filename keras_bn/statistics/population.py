"""Population statistics: what each BN's input is at inference, over a whole data set.

A BN's input depends on the statistics of the BNs before it, so exact values take one pass for
each depth. A pass runs only the layers that it needs, and starts from the activations that the
previous pass ended on, while those fit in `CACHE_BYTES`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from .. import kernels
from ..data import Data, Rows
from ..errors import InputError
from ..graph.copying import to_numpy
from ..graph.ir import Array, Node, Value
from ..graph.reading import read
from ..graph.structure import has_graph
from ..layer import working_dtype
from .trials import call, tapped, to_tensor, trial

CACHE_BYTES = 2**29
_MAX_ROUNDS = 50

Method = Literal["exact", "estimate", "as_stored"]
Values = dict[Value, Any]
# Starts a pass over the data.
Batches = Callable[[], Iterable[Rows]]
# Wraps the batches of one pass, given the pass's number; for progress bars.
Watch = Callable[[Iterable[Any], int], Iterable[Any]]


@dataclass
class Running:
    """Count, mean and sum of squared deviations, merged as Chan et al. (1979) do, in float64."""

    count: float = 0.0
    mean: Any = 0.0
    squares: Any = 0.0

    def add(self, batch: kernels.Moments) -> None:
        count = float(batch.count)
        if count:
            step, total = to_numpy(batch.mean) - self.mean, self.count + count
            self.squares += to_numpy(batch.variance) * count + step**2 * self.count * count / total
            self.mean += step * count / total
            self.count = total

    @property
    def variance(self) -> Array:
        return np.asarray(self.squares / max(self.count - 1, 1))


def assign(layer: keras.Layer, running: Running) -> None:
    """Store the statistics, and everything else that training derives them from."""
    stddev = np.sqrt(running.variance + layer.epsilon)
    values = {
        **dict.fromkeys(("moving_mean", "renorm_mean"), running.mean),
        **dict.fromkeys(("moving_stddev", "renorm_stddev"), stddev),
        "moving_variance": running.variance,
    }
    for weight in layer.non_trainable_weights:
        if weight.name in values:
            weight.assign(values[weight.name])


def measure(
    data: Data,
    layers: dict[str, keras.Layer],
    batches: Batches,
    *,
    method: Method,
    watch: Watch = lambda batches, _: batches,
) -> dict[str, Running]:
    """The statistics of the input of each of `layers` that runs. The model is left as it was.

    Args:
        data: The data, opened for the model.
        layers: The BNs to measure, by path. All others keep their stored statistics.
        batches: Gives the rows of `data` to measure on, once for each pass.
        method: What the `layers` normalize with meanwhile. "exact": their final statistics.
            "estimate": those of the data so far. "as_stored": their stored ones. The last two
            take one pass.
        watch: Wraps the batches of each pass.

    Raises:
        InputError: If the data is too little, or makes a BN's input NaN.
    """
    if not layers:
        return {}
    passes = _Passes(data, layers, batches, watch)
    with trial(), tapped(layers.values(), passes.observe):
        if method == "exact":
            passes.exact()
        else:
            passes.one_pass(assigning=method == "estimate")
    return {path: passes.found[id(bn)] for path, bn in layers.items() if id(bn) in passes.found}


class _Whole(Node):
    """A model without a graph, as one node. Its `operation` is the `Data`."""

    def run(self, values: Values) -> None:
        call(self.operation, [values[value] for value in self.inputs], training=False)


class _Passes:
    def __init__(
        self, data: Data, layers: dict[str, keras.Layer], batches: Batches, watch: Watch
    ) -> None:
        self.data, self.batches, self.watch = data, batches, watch
        self.layers = {id(layer): (path, layer) for path, layer in layers.items()}
        self.found: dict[int, Running] = {}
        self.active: dict[int, Running] = {}
        self.trace: list[int] | None = None
        self.assigning = False
        self.number = 0
        self.cache: list[Values] | None = None
        self.done: set[Node] = set()
        if has_graph(data.model):
            graph = read(data.model, open_time_distributed=False)
            self.inputs, self.nodes = graph.inputs, list(graph)
        else:
            self.inputs = [Value(x.shape, str(x.dtype)) for x in data.first.arrays]
            self.nodes = [_Whole(data, "", 0, (), {}, self.inputs)]
            for value in self.inputs:
                value.uses += self.nodes

    def observe(
        self, layer: keras.Layer, own_call: Callable[..., Any], x: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.trace is not None:
            self.trace.append(id(layer))
        if running := self.active.get(id(layer)):
            tensor = ops.convert_to_tensor(x)
            tensor = ops.cast(tensor, working_dtype(tensor))
            running.add(kernels.moments(tensor, layer.axis % tensor.ndim, kwargs.get("mask")))
            if self.assigning and running.count > 1:
                assign(layer, running)
        return own_call(x, *args, **kwargs)

    def one_pass(self, *, assigning: bool) -> None:
        calls = self.calls()
        self.assigning = assigning
        if keys := {key for keys in calls.values() for key in keys}:
            self.run_pass(keys, self.needed(calls, keys), set())

    def exact(self) -> None:
        calls = self.calls()
        pending = {key for keys in calls.values() for key in keys}
        while pending:
            # For each BN, the pending BNs that come before one of its calls.
            before: dict[int, set[int]] = {key: set() for key in pending}
            above: dict[Node | None, set[int]] = {}
            for node, keys in calls.items():
                seen = set().union(*(above.get(v.producer, ()) for v in node.inputs if v.producer))
                for key in filter(pending.__contains__, keys):
                    before[key] |= seen
                    seen = seen | {key}
                above[node] = seen
            ready = {key for key in pending if not before[key]}
            if not ready:
                self.settle(pending)
                return
            pending -= ready
            nodes = self.needed(calls, ready)
            # No later pass can change the outputs of a node with no pending BN above it.
            self.run_pass(ready, nodes, {node for node in nodes if pending and not above[node]})

    def calls(self) -> dict[Node, list[int]]:
        """The BNs that each node calls, in order: inside a custom layer only a run can tell."""
        calls: dict[Node, list[int]] = {}
        values = self.start(self.data.first)
        for node in self.nodes:
            self.trace = []
            node.run(values)
            # TimeDistributed calls its layers once per step; the steps are independent.
            stepped = type(node.operation) is keras.layers.TimeDistributed
            calls[node] = list(dict.fromkeys(self.trace)) if stepped else self.trace
        self.trace = None
        return calls

    def needed(self, calls: dict[Node, list[int]], keys: set[int]) -> list[Node]:
        """The nodes that have to run for the BNs `keys` to be called."""
        needed: set[Node] = set()
        for node in reversed(self.nodes):
            feeds = any(user in needed for value in node.outputs for user in value.uses)
            if node not in self.done and (feeds or keys.intersection(calls[node])):
                needed.add(node)
        return [node for node in self.nodes if node in needed]

    def settle(self, keys: set[int]) -> None:
        """A shared BN feeds itself: repeat until its statistics stand still."""
        nodes = [node for node in self.nodes if node not in self.done]
        for _ in range(_MAX_ROUNDS + len(keys)):
            old = dict(self.found)
            self.run_pass(keys, nodes, set())
            if all(key in old and _close(old[key], self.found[key]) for key in keys):
                return
        names = sorted(self.layers[key][0] for key in keys)
        raise InputError(
            f"The statistics of {names} do not settle: a shared BN feeds itself. Use exact=False."
        )

    def start(self, rows: Rows) -> Values:
        return dict(zip(self.inputs, map(to_tensor, rows.arrays), strict=True))

    def run_pass(self, keys: set[int], nodes: list[Node], final: set[Node]) -> None:
        self.number += 1
        self.active = {key: Running() for key in keys}
        done = self.done | final
        last_use = {value: node for node in nodes for value in node.inputs}
        cache: list[Values] | None = [] if final else None
        size = 0

        def kept(value: Value) -> bool:
            settled = value.producer is None or value.producer in done
            return cache is not None and settled and any(u not in done for u in value.uses)

        source = map(self.start, self.batches()) if self.cache is None else map(dict, self.cache)
        for values in self.watch(source, self.number):
            for node in nodes:
                node.run(values)
                for value in node.inputs:
                    if last_use[value] is node and not kept(value):
                        values.pop(value, None)
            if cache is not None:
                cache.append({value: x for value, x in values.items() if kept(value)})
                size += sum(4 * math.prod(getattr(x, "shape", ())) for x in cache[-1].values())
                cache = cache if size <= CACHE_BYTES else None
        if cache is not None:
            self.cache, self.done = cache, done
        self.store()

    def store(self) -> None:
        measured, self.active = self.active, {}
        if not any(running.count for running in measured.values()):
            raise InputError("The data is empty, or all of it is masked.")
        for key, running in measured.items():
            path, layer = self.layers[key]
            if running.count == 0:
                continue
            if running.count < 2:
                raise InputError(f"BN {path!r} saw one value per channel. Pass more data.")
            if not np.isfinite(running.variance).all():
                raise InputError(
                    f"The input of BN {path!r} has NaN or infinite values. "
                    "Check the data, and the weights before that layer."
                )
            assign(layer, running)
            self.found[key] = running


def _close(a: Running, b: Running) -> bool:
    spread = np.sqrt(b.variance) + np.abs(b.mean)
    moved = np.abs(a.mean - b.mean) + np.abs(np.sqrt(a.variance) - np.sqrt(b.variance))
    return bool((moved <= 1e-5 * spread).all())
