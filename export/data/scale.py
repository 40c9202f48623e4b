"""Whether data has the scale that a model's BNs were trained on."""

import keras
import numpy as np

from keras_bn import InputError, statistics
from keras_bn.graph import Node, batch_norms, descendants, has_graph, read, to_numpy
from keras_bn.statistics import Batches

from ..model import Arrays, Inputs

# 0-255 for 0-1 is a factor of 255; another data set of the same kind stays well under 10.
_PLAINLY_OFF = 10.0


def never_trained(layer: keras.Layer) -> bool:
    mean, variance = to_numpy(layer.moving_mean), to_numpy(layer.moving_variance)
    return bool(not mean.any() and (variance == 1).all())


def measure(
    model: keras.Model, layers: dict[str, keras.Layer], inputs: Inputs, rows: Arrays
) -> dict[str, statistics.Running]:
    """Exact population statistics of `layers` over `rows`. The model is left as it was."""
    size = inputs.ports[0].shape[0] or 64
    data = Batches(model, inputs.pack(rows), size)
    return statistics.measure(model, layers, data, exact=True, watch=lambda items, _: items)


def require_familiar_scale(model: keras.Model, inputs: Inputs, rows: Arrays) -> None:
    """Refuse data that the model's first BNs have plainly never seen the like of."""
    layers = {path: bn for path, bn in _first_batch_norms(model).items() if not never_trained(bn)}
    for path, running in (measure(model, layers, inputs, rows) if layers else {}).items():
        # Without epsilon, which would hide data that is too small.
        stored = to_numpy(layers[path].moving_variance)
        alive = stored > layers[path].epsilon * 1e-6
        ratio = (
            float(np.sqrt(np.median(running.variance[alive] / stored[alive]))) if alive.any() else 1
        )
        if not 1 / _PLAINLY_OFF < ratio < _PLAINLY_OFF:
            raise InputError(
                f"The data is scaled differently from the training data: at BN {path!r} its spread "
                f"is {ratio:.3g} times the stored one. Preprocess it as in training "
                "(0-1 or 0-255?), or run `keras-bn inspect --data` if it already is."
            )


def _first_batch_norms(model: keras.Model) -> dict[str, keras.Layer]:
    layers = batch_norms(model)
    if not has_graph(model):
        return dict(list(layers.items())[:1])
    graph = read(model)

    def inside(node: Node) -> list[keras.Layer]:
        layer = node.operation
        return list(batch_norms(layer).values()) if isinstance(layer, keras.Layer) else []

    holders = [node for node in graph if inside(node)]
    behind = set(descendants(value for node in holders for value in node.outputs))
    first = {id(inside(node)[0]) for node in holders if node not in behind}
    return {path: layer for path, layer in layers.items() if id(layer) in first}
