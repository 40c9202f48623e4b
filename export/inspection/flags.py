"""What is wrong with a BN, as far as its weights and its place in the model show."""

from dataclasses import dataclass

import keras
import numpy as np

from keras_bn import InputError
from keras_bn.folding import check_state, layer_state
from keras_bn.graph import BN_TYPES, Node, channel_axis, has_graph, is_standard, read
from keras_bn.statistics import never_trained

REMEDIES = {
    "not_finite": "go back to an earlier checkpoint; if only the statistics of a BN that trains "
    "are lost, keras_bn.recalibrate(model, data) mends them",
    "never_trained": "training never updated these; with labelled --data, inspect tells whether "
    "recalibrating helps",
    "dead_channels": "these output a constant; try a lower learning rate or fewer channels",
    "cancelled_bias": "the BN subtracts this bias again; pass use_bias=False when you next train "
    "from scratch",
}
# A channel is dead if its output varies by no more than this share of the largest gamma.
_DEAD = 1e-2


@dataclass(frozen=True)
class Flag:
    """One finding about a BN.

    Attributes:
        code: "not_finite", "never_trained", "dead_channels" or "cancelled_bias".
        detail: The count of channels, or the layer with the bias.
    """

    code: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.code} ({self.detail})" if self.detail else self.code


def flags_of(model: keras.Model, layers: dict[str, keras.Layer]) -> dict[str, tuple[Flag, ...]]:
    """The flags of each of the model's BNs `layers`, by path."""
    nodes = list(read(model)) if has_graph(model) else []
    biases = {id(node.operation): path for node in nodes if (path := _cancelled_bias(node))}
    return {path: _flags(path, layer, biases.get(id(layer))) for path, layer in layers.items()}


def _flags(path: str, layer: keras.Layer, bias_of: str | None) -> tuple[Flag, ...]:
    try:
        check_state(path, layer)
    except InputError:
        return (Flag("not_finite"),)
    found = []
    if never_trained(layer):
        found.append(Flag("never_trained"))
    gamma, _, _, variance = layer_state(layer).values()
    # The standard deviation of each output channel, which is about |gamma| in a healthy one.
    spread = np.abs(gamma) * np.sqrt(variance / (variance + layer.epsilon))
    if dead := int((spread <= _DEAD * np.abs(gamma).max()).sum()):
        found.append(Flag("dead_channels", f"{dead} of {len(gamma)}"))
    if bias_of:
        found.append(Flag("cancelled_bias", bias_of))
    return tuple(found)


def _cancelled_bias(node: Node) -> str | None:
    """If `node` is a BN that trains, the layer right before it whose bias has no effect."""
    if type(node.operation) not in BN_TYPES or not node.operation.trainable:
        return None
    x = node.inputs[0]
    if x.producer is None or len(x.uses) > 1 or not is_standard(layer := x.producer.operation):
        return None
    has_bias = hasattr(layer, "bias") and getattr(layer, "use_bias", False)
    linear = getattr(layer, "activation", None) is keras.activations.linear
    same_axis = channel_axis(x.producer) % len(x.shape) == node.operation.axis % len(x.shape)
    return x.producer.path if has_bias and linear and same_axis else None
