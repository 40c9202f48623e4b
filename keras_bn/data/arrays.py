"""Arrays, tensors and DataFrames in memory."""

import numpy as np
from keras import tree

from ..errors import InputError
from . import tables
from .fitting import Signature, common_length
from .sources import Indexed, Nest
from .tensors import indexable, is_frame, take


def open_arrays(data: Nest, signature: Signature, label: str | None = None) -> Indexed:
    """`label` names the column or key that holds the labels."""
    inputs, labels = split(data, signature, label)
    leaves = [indexable(leaf) for leaf in tree.flatten(inputs)]

    def read(rows: np.ndarray) -> Nest:
        return tree.pack_sequence_as(inputs, [take(leaf, rows) for leaf in leaves])

    return Indexed(common_length(leaves), read, labels)


def split(data: Nest, signature: Signature, label: str | None) -> tuple[Nest, Nest]:
    """What the model takes of `data`, and the column or key named `label`."""
    if is_frame(data):
        return tables.split_frame(data, signature, label)
    if label is None:
        return signature.select(data), None
    if not isinstance(data, dict) or label not in data:
        has = f"the keys {list(data)}" if isinstance(data, dict) else "no named columns or keys"
        raise InputError(f"The labels are to be {label!r}, but the data has {has}.")
    return signature.select({key: x for key, x in data.items() if key != label}), data[label]
