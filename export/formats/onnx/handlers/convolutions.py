"""Ops that slide a window over an image."""

import numpy as np
from onnx import TensorProto

from .tensors import Builder, Call, Tensor, Unsupported, arange, op, vector


def _conv_transpose(call: Call, sizes: Tensor, kernel: Tensor, x: Tensor, *bias: Tensor) -> Tensor:
    """The full transposed convolution, cropped or zero-extended to the size TensorFlow gives.

    tf2onnx leaves that to `auto_pad`, which goes wrong where the kernel is under the stride.
    """
    window = np.array(kernel.shape[:-2])
    rank = len(window)
    last = call.attribute("data_format").endswith("C")
    spatial = slice(1, -1) if last else slice(2, None)
    strides, dilations = (np.array(call.attribute(k)[spatial]) for k in ("strides", "dilations"))
    same = call.attribute("padding") == "SAME"
    shapes = [call.graph.get_shape(t.name) or [-1] * (rank + 2) for t in (x, call.output())]
    known = np.array(shapes)[:, spatial]
    if last:
        x = x.transposed(0, rank + 1, *range(1, rank + 1))
    kernel = kernel.transposed(rank + 1, rank, *range(rank))
    options = {"strides": strides.tolist(), "dilations": dilations.tolist()}
    excess = (known[0] - 1) * strides + (window - 1) * dilations + 1 - known[1]
    if (known > 0).all() and (excess >= 0).all():
        before = excess // 2 * same
        pads = [*before.tolist(), *(excess - before).tolist()]
        y = op("ConvTranspose", x, kernel, pads=pads, **options)
    else:
        y = op("ConvTranspose", x, kernel, **options)
        wanted = sizes.cast("int64").at(list(range(rank + 2))[spatial])
        extra = op("Shape", y, start=2) - wanted
        start = op("Max", extra, 0) / 2 * int(same)
        # Negative pads crop.
        y = op("Pad", y, vector(y, 0, 0, -start, 0, 0, start - extra))
    for shift in bias:
        y = y + op("Reshape", shift, [-1] + [1] * rank)
    return y.transposed(0, *range(2, rank + 2), 1) if last else y


def _patches(call: Call, images: Tensor) -> Tensor:
    """Gathered rather than convolved, which keeps every dtype exact and NaN in its own place."""
    rows, channels = images.size(0), images.size(3)
    sizes, strides, rates = (call.attribute(name) for name in ("ksizes", "strides", "rates"))
    counts = {}
    # The width goes first, as each step turns one axis into two.
    for axis in (2, 1):
        length, stride = images.size(axis), strides[axis]
        offsets = [rates[axis] * tap for tap in range(sizes[axis])]
        if call.attribute("padding") == "SAME":
            counts[axis] = (length + (stride - 1)) / stride
            missing = op("Max", (counts[axis] - 1) * stride + (offsets[-1] + 1) - length, 0)
            pads = vector(images, missing / 2, missing - missing / 2)
            images = op("Pad", images, pads, images.constant(0), [axis])
        else:
            counts[axis] = op("Max", length + (stride - offsets[-1] - 1), 0) / stride
        images = images.at((arange(counts[axis]) * stride).expanded(1) + offsets, axis)
    depth = channels * (sizes[1] * sizes[2])
    return images.transposed(0, 1, 3, 2, 4, 5).reshaped(rows, counts[1], counts[2], depth)


def _max_pool(call: Call, x: Tensor) -> None:
    """tf2onnx pools integers as float32, and hands every other reader of `x` those floats too."""
    if x.is_float:
        return
    if x.dtype.itemsize > 4:
        raise Unsupported("onnxruntime cannot pool 64-bit integers")
    graph, result = call.graph, call.output().name
    graph.replace_input(call.node, x.name, x.cast("float64").name)
    graph.insert_new_node_on_output("Cast", result, to=graph.get_dtype(result))
    graph.set_dtype(result, TensorProto.DOUBLE)


BUILDERS: dict[str, Builder] = {
    "Conv2DBackpropInput": _conv_transpose,
    "Conv3DBackpropInputV2": _conv_transpose,
    "ExtractImagePatches": _patches,
    "MaxPool": _max_pool,
}
