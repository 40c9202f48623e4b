"""Statistics across the replicas of a `tf.distribute` strategy.

JAX shards one logical batch and PyTorch has one replica: there is nothing to add up.
"""

import threading

import keras
from keras import ops

from .kernels.portable import Moments, ReplicaSum, at_least_one


def replica_sum() -> ReplicaSum | None:
    """A differentiable sum over the replicas, or None where there is only one."""
    if keras.config.backend() != "tensorflow":
        return None
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return None
    return lambda value: context.all_reduce(tf.distribute.ReduceOp.SUM, value)


def pooled(batch: Moments) -> Moments:
    """The moments of all replicas' batches together, or `batch` where the replicas cannot meet."""
    across = replica_sum()
    if across is None or _in_nested_graph():
        return batch
    own = ops.convert_to_tensor(batch.count, batch.mean.dtype)
    count = across(own)
    mean = across(own * batch.mean) / at_least_one(count)
    spread = batch.variance + ops.square(batch.mean - mean)
    return Moments(mean, across(own * spread) / at_least_one(count), count)


def _in_nested_graph() -> bool:
    """Whether this is a loop, a branch or a `tf.function` inside `strategy.run`.

    A mirrored strategy runs each replica in a thread, and they meet only in that thread's graph.
    """
    import tensorflow as tf

    graph = tf.compat.v1.get_default_graph()
    return getattr(threading.current_thread(), "graph", graph) is not graph
