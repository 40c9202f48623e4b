"""Independent copies of layers and models, made from their attributes.

A config would not do: many custom layers have none, and stock ones forget settings.
"""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from .structure import building, functional_type, input_structure, new_inputs, replay, walk

_STATE = (keras.Layer, keras.Variable, keras.Metric, keras.Optimizer)
_CONTAINERS = (list, tuple, set, dict)
# A copy starts uncompiled and unfitted.
_TRAINING_STATE = {
    *("optimizer", "history", "_compile_config", "_compiled_trainable_state"),
    *("_eval_epoch_iterator", "_jax_state"),
}
# How many objects deep a layer or variable is looked for in an attribute of an unknown kind.
_SEARCH_DEPTH = 8


def to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    """A tensor or variable of any backend as float64."""
    return np.asarray(ops.convert_to_numpy(tensor), np.float64)


@functools.cache
def keras_attributes() -> dict[str, object]:
    """The attributes that Keras itself gives every layer, with their first values."""
    return dict(vars(keras.Layer(name="probe")))


class Copier:
    """Copies each layer and variable once, so that what the sources share, the copies share."""

    def __init__(self) -> None:
        # Holding each source keeps its id from being used again.
        self._known: dict[int, tuple[Any, Any]] = {}

    def substitute(self, old: object, new: Any) -> Any:
        """Put `new` wherever `old` occurs from now on."""
        self._known[id(old)] = old, new
        return new

    def shared(self, root: keras.Layer) -> list[str]:
        """The paths of the layers in `root` that have weights and could not be copied."""

        def failed(layer: keras.Layer) -> bool:
            return id(layer) in self._known and self._known[id(layer)][1] is layer

        parts = walk(root, into=lambda layer: not failed(layer))
        return [path for path, layer in parts if failed(layer) and layer.weights]

    def model(self, old: keras.Model) -> keras.Model:
        """A copy of a model, however deep."""
        with building(sum(1 + len(getattr(part, "operations", ())) for _, part in walk(old))):
            return self.copy(old)

    def copy(self, old: Any) -> Any:
        """A copy of anything. What holds no state, and a layer that defies copying, is itself."""
        if id(old) in self._known:
            return self._known[id(old)][1]
        if isinstance(old, keras.Layer):
            try:
                return self._layer(old)
            except Exception:
                # The user's attributes may be anything.
                return self.substitute(old, old)
        if isinstance(old, keras.Variable):
            return self._variable(old)
        if isinstance(old, keras.Metric | keras.Optimizer):
            return self.substitute(old, type(old).from_config(old.get_config()))
        if isinstance(old, _CONTAINERS):
            return self._container(old)
        if _is_native_variable(old):
            return self.substitute(old, copy.deepcopy(old))
        return self._holder(old) if self._holds_state(old) else old

    def _layer(self, old: keras.Layer) -> keras.Layer:
        kind: Any = type(old)
        new = self.substitute(old, kind.__new__(kind))
        if isinstance(old, keras.Sequential):
            keras.Sequential.__init__(new, name=old.name)
            self._fill(old, new)
            self._stack(old, new)
            return new
        if isinstance(old, functional_type()):
            inputs = new_inputs(old.input)
            outputs = replay(old, keras.tree.flatten(inputs), self._call)
            functional_type().__init__(new, inputs, outputs, name=old.name)
        else:
            base = keras.Model if isinstance(old, keras.Model) else keras.Layer
            base.__init__(new, name=old.name)
        self._fill(old, new)
        return new

    def _call(self, operation: keras.Operation, /, *args: Any, **kwargs: Any) -> Any:
        return self.copy(operation)(*self.copy(args), **self.copy(kwargs))

    def _stack(self, old: keras.Sequential, new: keras.Sequential) -> None:
        inputs = [new_inputs(input_structure(old))] if hasattr(old, "inputs") else []
        for layer in (*inputs, *map(self.copy, old.layers)):
            keras.Sequential.add(new, layer, rebuild=False)
        if inputs:
            new.build(inputs[0].shape)
        new.built = old.built

    def _fill(self, old: keras.Layer, new: keras.Layer) -> None:
        """Give a layer that only Keras has initialized the attributes of `old`."""
        fresh = set(vars(new))
        with self._tracking_like(old, new):
            # PyTorch keeps the attributes that are layers apart.
            for name, value in (vars(old) | vars(old).get("_modules", {})).items():
                if name in fresh or name.startswith(("_self_", "_torch_params")):
                    continue
                if not (name in _TRAINING_STATE and getattr(old, "compiled", False)):
                    setattr(new, name, self.copy(value))
        # Past the setters, since that of `trainable` would reach the layers inside.
        for name, first in keras_attributes().items():
            if isinstance(first, bool | str | keras.DTypePolicy | None) and name in vars(old):
                vars(new)[name] = vars(old)[name]

    @contextlib.contextmanager
    def _tracking_like(self, old: keras.Layer, new: keras.Layer) -> Iterator[None]:
        """Make `new` list the variables and layers that `old` lists, in the same order."""
        tracker = new._tracker
        for kind, (_, items) in old._tracker.config.items():
            for item in items:
                if isinstance(item, keras.layers.InputLayer):
                    continue
                if not tracker.is_in_store(kind, self.copy(item)):
                    tracker.add_to_store(kind, self.copy(item))
        listed = [(items, len(items)) for _, items in tracker.config.values()]
        yield
        for items, count in listed:
            for item in items[count:]:
                tracker.untrack(item)

    def _variable(self, old: keras.Variable) -> keras.Variable:
        new = keras.Variable(
            # JAX would share the array, and training one model frees it.
            lambda *_, **__: ops.copy(old.value),
            shape=old.shape,
            dtype=old.dtype,
            trainable=old.trainable,
            aggregation=old.aggregation,
            synchronization=old.synchronization,
            name=old.name,
        )
        # Its path, regularizer, constraint and so on.
        for name, value in list(vars(new).items()):
            if isinstance(value, bool | str | None):
                vars(new)[name] = vars(old).get(name, value)
        self.substitute(old.value, new.value)
        return self.substitute(old, new)

    def _container(self, old: Any) -> Any:
        if isinstance(old, dict):
            items = {key: self.copy(value) for key, value in old.items()}
            if isinstance(old, collections.defaultdict):
                return collections.defaultdict(old.default_factory, items)
            kind = _plain_type(old, collections.OrderedDict, dict)
            return kind(items)
        copies = list(map(self.copy, old))
        if hasattr(old, "_fields"):
            return type(old)(*copies)
        return _plain_type(old, *_CONTAINERS)(copies)

    def _holder(self, old: Any) -> Any:
        """A function or other object that refers to a layer or variable."""
        if isinstance(old, types.MethodType):
            return types.MethodType(self.copy(old.__func__), self.copy(old.__self__))
        if isinstance(old, functools.partial):
            return functools.partial(*self.copy((old.func, *old.args)), **self.copy(old.keywords))
        if isinstance(old, types.FunctionType):
            return self._function(old)
        if type(old).__module__.startswith("tensorflow."):
            raise TypeError("A traced function would go on reading the source's variables.")
        new = self.substitute(old, copy.copy(old))
        vars(new).update(self.copy(vars(old)))
        return new

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType() for _ in old.__closure__ or ())
        new = types.FunctionType(old.__code__, old.__globals__, old.__name__, closure=cells)
        self.substitute(old, new)
        for cell, source in zip(cells, old.__closure__ or (), strict=True):
            cell.cell_contents = self.copy(source.cell_contents)
        new.__defaults__, new.__kwdefaults__ = self.copy((old.__defaults__, old.__kwdefaults__))
        return new

    def _holds_state(self, root: object) -> bool:
        level = {id(root): root}
        for _ in range(_SEARCH_DEPTH):
            level = {id(part): part for item in level.values() for part in _parts(item)}
            for key, part in level.items():
                if isinstance(part, _STATE) or _is_native_variable(part) or key in self._known:
                    return True
        return False


def _plain_type(container: object, *bases: type) -> type:
    """The container's type, or its base if it is a wrapper that reports to the source layer."""
    if type(container).__module__.startswith(("keras.", "tensorflow.")):
        return next(base for base in bases if isinstance(container, base))
    return type(container)


def _is_native_variable(item: object) -> bool:
    """Whether it is a `tf.Variable`, which a layer may make without Keras."""
    return ops.is_tensor(item) and hasattr(item, "assign")


def _parts(item: Any) -> Iterable[object]:
    """What an object refers to, leaving out modules, classes and graphs of tensors."""
    if isinstance(item, _CONTAINERS):
        return item.values() if isinstance(item, dict) else item
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.FunctionType):
        cells = (cell for cell in item.__closure__ or () if cell != types.CellType())
        return *(cell.cell_contents for cell in cells), item.__defaults__, item.__kwdefaults__
    closed = isinstance(item, types.ModuleType | type | keras.KerasTensor | keras.Operation)
    return () if closed or ops.is_tensor(item) else getattr(item, "__dict__", {}).values()
