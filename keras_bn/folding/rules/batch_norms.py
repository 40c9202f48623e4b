"""A BN as an affine, and the rule that merges one BN into another."""

import keras
import numpy as np

from ...errors import InputError
from ...graph.copying import to_numpy
from ...graph.ir import Edit, Group, Node
from ..affine import Affine
from .step import Carried, Rule, first, only_group

_NAMES = ("gamma", "beta", "moving_mean", "moving_variance")


def layer_state(layer: keras.Layer) -> Group:
    """Gamma, beta, mean and variance in float64, with defaults for those that are switched off."""
    ones = np.ones(tuple(layer.moving_mean.shape))
    weights = {name: getattr(layer, name) for name in _NAMES}
    found = {name: to_numpy(weight) for name, weight in weights.items() if weight is not None}
    return {"gamma": ones, "beta": 0 * ones} | found


def check_state(path: str, layer: keras.Layer) -> None:
    """Raise if the layer's output at inference is NaN or infinite whatever its input."""
    state = layer_state(layer)
    faults = [f"NaN or infinite {name}" for name in _NAMES if not np.isfinite(state[name]).all()]
    if (state["moving_variance"] < 0).any():
        faults.append("negative moving_variance")
    elif (state["moving_variance"] + layer.epsilon == 0).any():
        faults.append("zero moving_variance and zero epsilon")
    if faults:
        raise InputError(
            f"BN {path!r} has {' and '.join(faults)}. Mend the statistics with "
            "keras_bn.recalibrate(model, data), or go back to a checkpoint from before the fault."
        )


def state(node: Node) -> Group:
    return only_group(node.edit) if node.edit else layer_state(node.operation)


def as_affine(node: Node) -> Affine:
    gamma, beta, mean, variance = state(node).values()
    scale = gamma / np.sqrt(variance + node.operation.epsilon)
    shape = [1] * len(node.inputs[0].shape)
    shape[node.operation.axis] = -1
    return Affine.of(scale.reshape(shape), (beta - mean * scale).reshape(shape))


def _merged(node: Node, affine: Affine) -> Edit:
    """The BN with its own statistics, and gamma and beta such that it computes `affine`."""
    _, _, mean, variance = state(node).values()
    scale, shift = affine.vectors(node.operation.axis, len(mean))
    gamma = scale * np.sqrt(variance + node.operation.epsilon)
    group = dict(zip(_NAMES, (gamma, shift + mean * scale, mean, variance), strict=True))
    plain = {"renorm": False} if getattr(node.operation, "renorm", False) else {}
    return Edit({"center": True, "scale": True, **plain}, {"": group})


def _forward(node: Node, carried: Carried) -> Edit:
    return _merged(node, first(carried).then(as_affine(node)))


BATCH_NORM = Rule(lambda node, affine: _merged(node, as_affine(node).then(affine)), _forward)
