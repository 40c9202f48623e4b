"""Labels as numbers, one array for each output of the model."""

import keras
import numpy as np
from keras import tree

from ..errors import InputError
from ..graph import output_names
from .sources import Nest
from .tensors import ArrayLike, indexable, is_text, take, to_array, with_arrays


def of_all_rows(labels: Nest, model: keras.Model, count: int) -> list[ArrayLike]:
    """Labels for `count` rows. Class names become their index in sorted order."""
    found = [indexable(leaf) for leaf in _by_output(with_arrays(labels), model)]
    for leaf in found:
        if leaf.shape[0] != count:
            raise InputError(
                f"The data has {count} rows, but the labels have {leaf.shape[0]}. "
                "Give each row one label."
            )
    widths = [y.shape[-1] for y in getattr(model, "outputs", None) or ()]
    return [
        _numbered(leaf, width) if is_text(take(leaf, np.arange(1))) else leaf
        for leaf, width in zip(found, [*widths, *[None] * len(found)], strict=False)
    ]


def of_batch(labels: Nest, model: keras.Model, count: int) -> list[np.ndarray]:
    """A batch's own labels, or none unless they are numbers for each of its `count` rows.

    A custom `train_step` may take anything as its labels, and the inputs are still good.
    """
    try:
        found = [to_array(leaf) for leaf in _by_output(labels, model)]
    except InputError:
        return []
    return found if all(y.shape[:1] == (count,) and not is_text(y) for y in found) else []


def _by_output(labels: Nest, model: keras.Model) -> list[ArrayLike]:
    if labels is None:
        return []
    if isinstance(labels, dict) and getattr(model, "outputs", None):
        # As in `fit`: by the keys of the outputs if they have keys, else by their layers' names.
        keyed = not isinstance(model, keras.Sequential) and isinstance(model.output, dict)
        names = list(model.output) if keyed else output_names(model)
        if not labels.keys() >= set(names):
            raise InputError(f"The model has the outputs {names}, but the labels {list(labels)}.")
        labels = [labels[name] for name in (sorted(names) if keyed else names)]
    return list(tree.flatten(labels))


def _numbered(names: ArrayLike, width: int | None) -> np.ndarray:
    text = to_array(names)
    classes, numbers = np.unique(text, return_inverse=True)
    if width is not None and len(classes) != max(width, 2):
        raise ClassCountError(
            f"The labels were not used: they name {len(classes)} classes, {classes[:10].tolist()}, "
            f"but the model tells {max(width, 2)} apart. Mend the names, or pass class numbers."
        )
    return numbers.reshape(text.shape)


class ClassCountError(Exception):
    """Names can be numbered as in training only if all the classes are there."""
