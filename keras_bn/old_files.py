"""Reading weight files of version 0.1, whose `BatchNorm` differed in two ways.

It had a last, scalar weight, `updates`. And Keras files the layers of a list under their class
names, numbered by class: `batch_norm`, `batch_norm_1`, ... beside Keras's `batch_normalization`,
... Now both classes have the second name, and share one numbering.

Keras settles paths and counts before it calls any method of a layer. So importing this module
wraps two of its private readers; they treat all other files as before.
"""

import collections
import itertools
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib

Store = Any  # Keras's view of a weights file, or of one layer's entry in it.
Array = np.ndarray[Any, Any]

_keras_load_list = saving_lib._load_container_state
_keras_read_h5_group = legacy_h5_format.load_subset_weights_from_hdf5_group


def without_count(store: Store, expected: int) -> dict[str, Array]:
    """A layer's entry in a `.keras` or `.weights.h5` file, less `updates` if that is there."""
    values = [store[str(i)] for i in range(len(store.keys()))]
    scalars = [i for i, value in enumerate(values) if np.ndim(value) == 0]
    if scalars and len(values) == expected + 1:
        del values[scalars[0]]
    return {str(i): value for i, value in enumerate(values)}


def _old_stem(layer: keras.Layer) -> str:
    ours = keras.saving.get_registered_name(type(layer)) == "keras_bn>BatchNorm"
    return "batch_norm" if ours else "batch_normalization"


def _paths(folder: str, stems: Iterable[str]) -> Iterator[str]:
    """Each stem in `folder`, numbered from its second use on."""
    used: collections.Counter[str] = collections.Counter()
    for stem in stems:
        yield posixpath.join(folder, f"{stem}_{used[stem]}" if used[stem] else stem)
        used[stem] += 1


def _load_list(members: Any, store: Store, assets: Store, inner_path: str, **state: Any) -> None:
    """Load a list or dict of layers; its BNs from their old paths, if more are found there."""
    listed = members.values() if isinstance(members, dict) else members
    layers = [layer for layer in listed if type(layer).__name__ == "BatchNormalization"]
    loaded = state["visited_saveables"]

    def found(stems: Iterable[str]) -> list[tuple[keras.Layer, str]]:
        pairs = zip(layers, _paths(inner_path, stems), strict=True)
        return [(bn, path) for bn, path in pairs if id(bn) not in loaded and store.get(path).keys()]

    if store is not None:
        old, new = found(map(_old_stem, layers)), found("batch_normalization" for _ in layers)
        if len(old) > len(new):
            options = {key: value for key, value in state.items() if key != "visited_containers"}
            for layer, path in old:
                saving_lib._load_state(layer, store, assets, path, **options)
                loaded.add(id(layer))
    _keras_load_list(members, store, assets, inner_path, **state)


def _read_h5_group(group: Any) -> list[Array]:
    """A layer's weights in an `.h5` file, less each `updates` that follows a BN's statistics."""
    names = legacy_h5_format.load_attributes_from_hdf5_group(group, "weight_names")
    counts = {
        name
        for before, name in itertools.pairwise(names)
        if before.endswith(("/moving_variance", "/renorm_stddev"))
        and name == posixpath.join(posixpath.dirname(before), "updates")
    }
    values = _keras_read_h5_group(group)
    return [value for name, value in zip(names, values, strict=True) if name not in counts]


saving_lib._load_container_state = _load_list
legacy_h5_format.load_subset_weights_from_hdf5_group = _read_h5_group
