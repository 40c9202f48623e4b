"""Population statistics: what each BN's input is at inference, over a whole data set.

A BN's input depends on the statistics of the BNs before it, so exact values take one pass for
each depth. A pass runs only the layers that it needs, and starts from the activations that the
previous pass ended on, while those fit in `CACHE_BYTES`.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import kernels
from ..averages import WARM
from ..errors import InputError
from ..graph.copying import to_numpy
from ..graph.ir import Array, Node, Value
from ..graph.reading import read
from ..graph.stand_ins import standing_in
from ..graph.structure import has_graph
from ..layer import working_dtype
from .batches import Batches, input_tensors

CACHE_BYTES = 2**29
_MAX_ROUNDS = 50

Values = dict[Value, Any]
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
        **{"moving_variance": running.variance, "updates": WARM},
    }
    for weight in layer.non_trainable_weights:
        if weight.name in values:
            weight.assign(values[weight.name])


@contextlib.contextmanager
def restoring(model: keras.Model) -> Iterator[None]:
    """Put back, on leaving, all state that running the model or assigning statistics changes."""
    saved = [(v, ops.convert_to_numpy(v).copy()) for v in _state(model)]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)


def _state(model: keras.Model) -> list[keras.Variable]:
    # Frozen kernels are non-trainable too, but large, and nothing here changes them.
    return [v for v in model.non_trainable_variables if "kernel" not in v.name]


def measure(
    model: keras.Model, layers: dict[str, keras.Layer], data: Batches, *, exact: bool, watch: Watch
) -> dict[str, Running]:
    """The population statistics of each of `layers` that runs. The model is left as it was."""
    passes = _Passes(model, layers, data, watch)
    with restoring(model), _tapped(layers.values(), passes.observe), _without_gradients():
        if exact:
            passes.exact()
        else:
            passes.estimate()
    return {path: passes.found[id(bn)] for path, bn in layers.items() if id(bn) in passes.found}


def _without_gradients() -> Any:
    if keras.config.backend() != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.no_grad()


def _tapped(
    layers: Iterable[keras.Layer], observe: Callable[..., None]
) -> contextlib.AbstractContextManager[None]:
    """Show `observe` each call of the layers, wherever in a model it is made."""

    def tap(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        def tapped(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            observe(layer, inputs, kwargs.get("mask"))
            return call(inputs, *args, **kwargs)

        return tapped

    return standing_in((layer, {"call": tap(layer, layer.call)}) for layer in layers)


class _Passes:
    def __init__(
        self, model: keras.Model, layers: dict[str, keras.Layer], data: Batches, watch: Watch
    ) -> None:
        self.model, self.data, self.watch = model, data, watch
        self.layers = {id(layer): (path, layer) for path, layer in layers.items()}
        self.found: dict[int, Running] = {}
        self.active: dict[int, Running] = {}
        self.trace: list[int] | None = None
        self.eager_updates = False
        self.number = 0
        self.cache: list[Values] | None = None
        self.done: set[Node] = set()
        if has_graph(model):
            graph = read(model, open_time_distributed=False)
            self.inputs, self.nodes = graph.inputs, list(graph)
        else:
            self.inputs, self.nodes = [], []

    def observe(self, layer: keras.Layer, x: Any, mask: Any) -> None:
        if self.trace is not None:
            self.trace.append(id(layer))
        if running := self.active.get(id(layer)):
            x = ops.convert_to_tensor(x)
            axis = layer.axis % len(x.shape)
            running.add(kernels.moments(ops.cast(x, working_dtype(x)), axis, mask))
            if self.eager_updates and running.count > 1:
                assign(layer, running)

    def estimate(self) -> None:
        """One pass in which each BN normalizes with the statistics of the data so far."""
        self.eager_updates = True
        self.run_pass(set(self.layers), self.nodes, set())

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
            self.run_pass(ready, *self.schedule(calls, above, ready, pending))

    def calls(self) -> dict[Node, list[int]]:
        """The BNs that each node calls, in order: inside a custom layer only a run can tell."""
        whole = Node(self.model, "", 0, (), {}, [])
        calls: dict[Node, list[int]] = {}
        for batch in self.data:
            values = self.start(batch)
            for node in self.nodes or [whole]:
                self.trace = []
                self.step(node, values)
                # TimeDistributed calls its layers once per step; the steps are independent.
                stepped = type(node.operation) is keras.layers.TimeDistributed
                calls[node] = list(dict.fromkeys(self.trace)) if stepped else self.trace
            self.trace = None
            return calls
        raise InputError("`data` is empty.")

    def schedule(
        self,
        calls: dict[Node, list[int]],
        above: dict[Node | None, set[int]],
        ready: set[int],
        pending: set[int],
    ) -> tuple[list[Node], set[Node]]:
        """The nodes that this pass runs, and those whose outputs no later pass can change."""
        needed: set[Node] = set()
        for node in reversed(self.nodes):
            feeds = any(user in needed for value in node.outputs for user in value.uses)
            if node not in self.done and (feeds or ready.intersection(calls[node])):
                needed.add(node)
        final = {node for node in needed if not above[node]}
        return [node for node in self.nodes if node in needed], final if pending else set()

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

    def start(self, batch: Any) -> Values:
        if not self.nodes:
            return {None: batch}  # type: ignore[dict-item]
        return dict(zip(self.inputs, input_tensors(self.model, batch), strict=True))

    def step(self, node: Node, values: Values) -> None:
        if self.nodes:
            node.run(values)
        else:
            self.model(*values.values(), training=False)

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

        source = map(self.start, self.data) if self.cache is None else map(dict, self.cache)
        for values in self.watch(source, self.number):
            if not self.nodes:
                self.model(*values.values(), training=False)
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
            raise InputError("`data` is empty, or all of it is masked.")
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
