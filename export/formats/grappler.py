"""Run a graph as it was traced, without Grappler, TensorFlow's graph optimiser."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

_SWITCH = "disable_meta_optimizer"


@contextlib.contextmanager
def unoptimised() -> Iterator[None]:
    """For graphs that run once or a few times, optimising takes longer than it saves."""
    before = tf.config.optimizer.get_experimental_options().get(_SWITCH, False)
    tf.config.optimizer.set_experimental_options({_SWITCH: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({_SWITCH: before})
