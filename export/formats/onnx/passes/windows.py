"""Mend convolutions and pools that tf2onnx converts wrongly."""

import numpy as np
import onnx_ir as ir


def _set_groups(node: ir.Node) -> None:
    """tf2onnx leaves `group` at 1 for a 3D convolution."""
    x, kernel = (value.shape if value else None for value in node.inputs[:2])
    if x and kernel and isinstance(x[1], int) and isinstance(kernel[1], int):
        node.attributes["group"] = ir.AttrInt64("group", x[1] // kernel[1])


def _crop_unread_tail(node: ir.Node) -> None:
    """With a window under the stride, "same" padding can come out negative.

    TensorFlow then pads nothing, while onnxruntime shifts the windows or fails. Dropping the
    values after the last window makes the padding 0 in both.
    """
    options = node.attributes
    if options.get_string("auto_pad", "") != "SAME_UPPER" or "kernel_shape" not in options:
        return
    window = np.array(options.get_ints("kernel_shape"))
    window = (window - 1) * np.array(options.get_ints("dilations", [1])) + 1
    strides = np.array(options.get_ints("strides", [1]))
    if (window == 1).all():
        options["auto_pad"] = ir.AttrString("auto_pad", "VALID")
    elif (window < strides).any():
        tape = ir.tape.Tape()

        def constant(value: np.ndarray) -> ir.Value:
            return tape.op("Constant", [], {"value": ir.tensor(value.astype("int64"))})

        x, stride = node.inputs[0], constant(strides)
        last = tape.op("Sub", [tape.op("Shape", [x], {"start": 2}), constant(np.ones_like(window))])
        last_start = tape.op("Mul", [tape.op("Div", [last, stride]), stride])
        ends = tape.op("Add", [last_start, constant(window)])
        axes = constant(2 + np.arange(len(window)))
        node.replace_input_with(0, tape.op("Slice", [x, constant(0 * window), ends, axes]))
        node.prepend(tape.nodes)


def mend_windows(graph: ir.Graph) -> None:
    for node in list(ir.traversal.RecursiveGraphIterator(graph)):
        if node.op_type == "Conv":
            _set_groups(node)
        if node.op_type in ("Conv", "MaxPool", "AveragePool"):
            _crop_unread_tail(node)
