"""The rule table. It matches exact types, because a subclass may compute anything."""

from typing import Any

from keras import layers

from ...graph.ir import EnterTime, LeaveTime
from ...graph.structure import is_standard
from ...layer import BN_TYPES
from ..reasons import Reason
from . import batch_norms, convolutions, layouts, merges, projections, windows
from .step import Rule, refuse

_NONLINEAR = Rule(refuse(Reason.ACTIVATION), refuse(Reason.ACTIVATION))

# Names in `keras.layers`; {} stands for each of 1D, 2D and 3D that exists.
_LAYERS = {
    "Dense": projections.DENSE,
    "EinsumDense": projections.EINSUM,
    "Embedding": projections.EMBEDDING,
    "LSTM GRU SimpleRNN Bidirectional": projections.RECURRENT,
    "MultiHeadAttention GroupQueryAttention": projections.ATTENTION,
    "Conv{}": convolutions.CONV,
    "DepthwiseConv{}": convolutions.DEPTHWISE,
    "SeparableConv{}": convolutions.SEPARABLE,
    "Conv{}Transpose": convolutions.TRANSPOSED,
    "Identity Dropout SpatialDropout{} AlphaDropout GaussianDropout": windows.IDENTITY,
    "GaussianNoise ActivityRegularization": windows.IDENTITY,
    "Activation": windows.ACTIVATION,
    "ReLU LeakyReLU PReLU ELU Softmax": _NONLINEAR,
    "AveragePooling{} AdaptiveAveragePooling{} Cropping{} UpSampling{} Resizing": windows.SPATIAL,
    "MaxPooling{} AdaptiveMaxPooling{}": windows.MAX_POOL,
    "GlobalAveragePooling{}": windows.MEAN,
    "GlobalMaxPooling{}": windows.EXTREME,
    "ZeroPadding{}": windows.ZERO_PADDING,
    "Flatten Reshape": layouts.RESHAPE,
    "Permute": layouts.PERMUTE,
    "RepeatVector": layouts.ADD_TIME,
    "Concatenate": merges.CONCATENATE,
    "Add": merges.ADD,
    "Subtract": merges.SUBTRACT,
    "Average": merges.AVERAGE,
    "Rescaling": merges.RESCALING,
}

# Keras does not export the classes behind `keras.ops`, so these go by class name.
_OPERATIONS = {
    "Cast Copy ConvertToTensor StopGradient": windows.IDENTITY,
    "Relu Relu6 LeakyRelu Elu Selu Gelu Silu HardSilu Sigmoid HardSigmoid Tanh Softmax": _NONLINEAR,
    "AveragePool AdaptiveAveragePool Resize CropImages": windows.SPATIAL,
    "MaxPool AdaptiveMaxPool": windows.MAX_POOL,
    "Mean Average": windows.MEAN,
    "Max Amax Min Amin": windows.EXTREME,
    "Repeat": windows.REPEAT,
    "Reshape": layouts.RESHAPE,
    "Transpose": layouts.TRANSPOSE,
    "Moveaxis": layouts.MOVE_AXIS,
    "Swapaxes": layouts.SWAP_AXES,
    "ExpandDims": layouts.EXPAND_DIMS,
    "Squeeze": layouts.SQUEEZE,
    "GetItem": layouts.SLICE,
    "Concatenate": merges.CONCATENATE,
    "Add": merges.ADD,
    "Subtract": merges.SUBTRACT,
    "Negative": merges.NEGATIVE,
    "Multiply": merges.MULTIPLY,
    "Divide TrueDivide": merges.DIVIDE,
}

BY_TYPE: dict[type, Rule] = {
    getattr(layers, name.format(rank)): rule
    for names, rule in _LAYERS.items()
    for name in names.split()
    for rank in ("1D", "2D", "3D")
    if hasattr(layers, name.format(rank))
}
BY_TYPE |= dict.fromkeys(BN_TYPES, batch_norms.BATCH_NORM)
BY_TYPE |= {EnterTime: layouts.DROP_TIME, LeaveTime: layouts.ADD_TIME}
_BY_NAME = {name: rule for names, rule in _OPERATIONS.items() for name in names.split()}


def rule_for(operation: Any) -> Rule:
    if is_standard(operation) and not isinstance(operation, layers.Layer):
        return _BY_NAME.get(type(operation).__name__, Rule())
    return BY_TYPE.get(type(operation), Rule())
