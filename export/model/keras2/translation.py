"""A Keras 2 model as a Keras 3 model, call by call."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
import tensorflow as tf
import tf_keras
from keras import KerasTensor

from keras_bn import InputError
from keras_bn.graph import building, walk

from .guests import Keras2Call, one_or_all
from .layers import OldLayer, Twin, Untranslatable, new_name, twin_of
from .masks import RECURRENT, as_argument, hand_on, mask_of
from .operations import OPERATIONS

# tf-keras exports neither class: a symbolic tensor, and one call of a layer.
OldTensor: TypeAlias = Any
OldCall: TypeAlias = Any


def translate(old: tf_keras.Model) -> tuple[keras.Model, tuple[str, ...]]:
    """The translation, and a note on the layers that it still runs in tf-keras, if any."""
    with building(len(old.submodules)):
        model = _Translator().model(old if _has_graph(old) else _in_a_graph(old))
    guests = [path for path, layer in walk(model) if isinstance(layer, Keras2Call)]
    if not guests:
        return model, ()
    names = ", ".join(guests[:5]) + (f" and {len(guests) - 5} more" if guests[5:] else "")
    return model, (
        f"Exported as tf-keras runs them, with no BN folded in or across them: {names}.",
    )


def answers(old: tf_keras.Model) -> Callable[..., Any]:
    """The model, in a form that runs on a CPU."""
    first = any(getattr(part, "data_format", "") == "channels_first" for part in old.submodules)
    # On most CPUs, only XLA has channels-first convolutions and pools.
    run: Callable[..., Any] = tf.function(old, jit_compile=True) if first else old
    return run


def _has_graph(layer: OldLayer) -> bool:
    """Whether this is a model that computes what its graph of layers says, and no subclass."""
    stock = type(layer).call.__module__.startswith("tf_keras.")
    return isinstance(layer, tf_keras.Model) and stock and bool(layer.inputs)


def _in_a_graph(old: tf_keras.Model) -> tf_keras.Model:
    """A subclassed model as the one layer of another, with the inputs that it was saved for."""
    if not (saved := old.save_spec()):
        raise InputError(f"{old.name!r} has no weights yet. Call it on data, and save it again.")
    inputs = tf.nest.map_structure(
        lambda spec: tf_keras.Input(type_spec=spec, name=spec.name), saved[0][0]
    )
    return tf_keras.Model(inputs, old(inputs), name=old.name)


def _calls(old: tf_keras.Model) -> Iterator[OldCall]:
    """The calls between a model's inputs and outputs, each after those that it reads."""
    makers = {
        id(y): call
        for layer in old.layers
        for call in layer.inbound_nodes
        for y in tf.nest.flatten(call.outputs)
    }
    done, wanted = {id(x) for x in old.inputs}, list(old.outputs)
    while wanted:
        if id(wanted[-1]) in done:
            wanted.pop()
            continue
        call = makers[id(wanted[-1])]
        if missing := [x for x in call.keras_inputs if id(x) not in done]:
            wanted += missing
        else:
            done.update(map(id, tf.nest.flatten(call.outputs)))
            yield call


def _arguments(call: OldCall, tensors: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments, with `tensors` in the place of its own."""
    given = dict(zip(map(id, call.keras_inputs), tensors, strict=True))
    args, kwargs = tf.nest.map_structure(
        lambda leaf: given.get(id(leaf), leaf), (call.call_args, call.call_kwargs)
    )
    return list(args), kwargs


def _input(x: OldTensor, name: str | None = None) -> KerasTensor:
    if not isinstance(x.type_spec, tf.TensorSpec):
        raise InputError("Sparse and ragged tensors cannot be exported. Make them dense.")
    return keras.Input(batch_shape=tuple(x.shape), dtype=x.dtype.name, name=name)


class _Translator:
    def __init__(self) -> None:
        # A layer that is called twice stays one layer.
        self.twins: dict[int, Twin] = {}

    def model(self, old: tf_keras.Model, *, shares_masks: bool = False) -> keras.Model:
        """A nested model `shares_masks` if they enter or leave it, unseen by its graph."""
        tensors = {
            id(x): _input(x, name.replace("/", "."))
            for x, name in zip(old.inputs, old.input_names, strict=True)
        }
        names: set[str] = set()
        for call in _calls(old):
            given = [tensors[id(x)] for x in call.keras_inputs]
            try:
                results = self.translated(call, given, shares_masks)
            except (Untranslatable, TypeError, ValueError, NotImplementedError):
                results = _as_guest(call, given, names)
            names.add(new_name(call.layer))
            tensors.update(zip(map(id, tf.nest.flatten(call.outputs)), results, strict=True))
        inputs, outputs = (
            tf.nest.map_structure(lambda x: tensors[id(x)], ends)
            for ends in (old.input, old.output)
        )
        return keras.Model(inputs, outputs, name=new_name(old))

    def twin(self, old: OldLayer, *, masked: bool = False) -> Twin:
        if id(old) in self.twins:
            return self.twins[id(old)]
        if _has_graph(old):
            twin = Twin(self.model(old, shares_masks=masked or _any_mask(old.outputs)))
        else:
            twin = twin_of(old, self.twin)
        return self.twins.setdefault(id(old), twin)

    def translated(
        self, call: OldCall, given: list[KerasTensor], shares_masks: bool
    ) -> list[KerasTensor]:
        """The call's outputs in Keras 3."""
        old, masked = call.layer, shares_masks or _any_mask(call.keras_inputs)
        if symbol := getattr(old, "symbol", None):
            results: list[KerasTensor] = keras.tree.flatten(_operation(symbol, call)(given))
        else:
            args, kwargs = _arguments(call, given)
            kwargs = {key: value for key, value in kwargs.items() if value is not None}
            if isinstance(old, RECURRENT) and isinstance(args[0], list):
                args[0], *kwargs["initial_state"] = args[0]
            if masked:
                as_argument(old, kwargs, mask_of(given[0]))
            twin = self.twin(old, masked=masked)
            results = keras.tree.flatten(twin.layer(*args, **kwargs))
            twin.set_weights()
            if masked and not _has_graph(old):
                hand_on(old, twin.layer, None if shares_masks else mask_of(given[0]), results[0])
        pairs = zip(results, tf.nest.flatten(call.outputs), strict=True)
        return [_like(y, wanted, new_name(old)) for y, wanted in pairs]


def _like(y: KerasTensor, wanted: OldTensor, name: str) -> KerasTensor:
    """`y` in the dtype that it had in Keras 2, where counts were floats, for one."""
    if not wanted.shape.is_compatible_with(y.shape):
        raise Untranslatable
    if y.dtype == wanted.dtype.name:
        return y
    x = keras.Input(batch_shape=y.shape, dtype=y.dtype)
    return keras.Model(x, keras.ops.cast(x, wanted.dtype.name), name=f"{name}.cast")(y)


def _any_mask(tensors: list[OldTensor | KerasTensor]) -> bool:
    return any(mask_of(x) is not None for x in tensors)


def _operation(symbol: str, call: OldCall) -> keras.Model:
    """A model of one operation, since an operation cannot be given a name."""
    if symbol not in OPERATIONS:
        raise Untranslatable
    inputs = [_input(x) for x in call.keras_inputs]
    args, kwargs = _arguments(call, inputs)
    kwargs.pop("name", None)
    return keras.Model(inputs, OPERATIONS[symbol](*args, **kwargs), name=new_name(call.layer))


def _as_guest(call: OldCall, given: list[KerasTensor], taken: set[str]) -> list[KerasTensor]:
    def run(tensors: list[tf.Tensor]) -> Any:
        args, kwargs = _arguments(call, tensors)
        return call.layer(*args, **kwargs)

    takes, gives = (
        [x.type_spec for x in tf.nest.flatten(side)] for side in (call.keras_inputs, call.outputs)
    )
    name = new_name(call.layer)
    if name in taken:
        name += f".{call.layer.inbound_nodes.index(call)}"
    parts = tf.train.TrackableView(call.layer).descendants()
    tables = [x for x in parts if isinstance(x, tf.saved_model.experimental.TrackableResource)]
    guest = Keras2Call(run, takes, gives, tables, name)
    masks = [mask_of(x) for x in given]
    options = {"mask": one_or_all(masks)} if _any_mask(given) else {}
    results: list[KerasTensor] = keras.tree.flatten(guest(one_or_all(given), **options))
    return results
