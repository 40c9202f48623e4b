"""Named data sets of tensorflow-datasets: tfds:NAME[:VERSION][:SPLIT]."""

import re
import textwrap

from keras import tree

from ..errors import InputError
from .fitting import Signature
from .sources import Stream
from .streams import open_stream

PREFIX = "tfds:"
_PARTS = re.compile(r"(?P<name>[^:]*(?::[\d*]+\.[\d*]+\.[\d*]+)?):?(?P<split>.*)", re.DOTALL)
_BATCH_SIZE = 64


def open_tfds(source: str, signature: Signature, label: str | None) -> Stream:
    """With a `label` or several inputs, features go by name; else by the set's own pairing."""
    name, split = _PARTS.findall(source.removeprefix(PREFIX))[0]
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(
            f"{source} needs {error.name}. In the checkout, run: pip install '.[datasets]'"
        ) from error
    try:
        paired = label is None and len(signature.inputs) == 1
        dataset = tfds.load(name, split=split or "train", as_supervised=paired)
    except Exception as error:
        # A failed download surfaces as an error of requests, urllib, TensorFlow or tfds itself.
        raise InputError(
            f"{source} could not be loaded: {textwrap.shorten(str(error), 240)}\n"
            "Check the name and the network, or save some inputs as a .npy file."
        ) from error
    alike = all(spec.shape.is_fully_defined() for spec in tree.flatten(dataset.element_spec))
    return open_stream(dataset.batch(_BATCH_SIZE if alike else 1))
