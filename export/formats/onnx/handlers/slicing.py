"""Ops that cut, pad or rearrange a tensor."""

import numpy as np

from .tensors import END, Builder, Call, Tensor, Unsupported, arange, op, op_outputs, vector, where


def _strided_slice(call: Call, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    """Each entry of a Python index is a range, one position, a new axis or an ellipsis."""
    steps = strides.fixed("step")

    def marked(mask: str) -> list[int]:
        return [i for i in range(len(steps)) if call.attribute(f"{mask}_mask") >> i & 1]

    new, single, ellipsis = marked("new_axis"), marked("shrink_axis"), marked("ellipsis")

    def axis(entry: int, without: list[int]) -> int:
        """Entries after an ellipsis count from the last axis."""
        entries = [i for i in range(len(steps)) if i not in without]
        return entries.index(entry) - (len(entries) if ellipsis and entry > ellipsis[0] else 0)

    cuts: list[tuple[Tensor | int, Tensor | int, int, int]] = []
    for entry, step in enumerate(steps):
        open_start, open_end = entry in marked("begin"), entry in marked("end")
        if entry in single:
            # A step that reaches past the end takes the first position only.
            cuts.append((begin.at(entry), END, axis(entry, new), 2**30))
        elif entry not in new + ellipsis and not (open_start and open_end and step == 1):
            first, last = (0, END) if step > 0 else (-1, -END)
            start, stop = (
                first if open_start else begin.at(entry),
                last if open_end else end.at(entry),
            )
            cuts.append((start, stop, axis(entry, new), step))
    if cuts:
        x = op("Slice", x, *(vector(x, *column) for column in zip(*cuts, strict=True)))
    if single:
        x = op("Squeeze", x, [axis(entry, new) for entry in single])
    return x.expanded(*(axis(entry, single) for entry in new)) if new else x


def _slice(_: Call, x: Tensor, begin: Tensor, size: Tensor) -> Tensor | None:
    """tf2onnx overflows on a size of -1, which means the rest, after a computed start."""
    if begin.value is not None and size.value is not None:
        return None
    begin, size = begin.cast("int64"), size.cast("int64")
    return op("Slice", x, begin, where(size < 0, END, begin + size))


def _split(call: Call, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    """A size of -1 means the rest, which tf2onnx gets wrong on a free axis."""
    along, sizes = axis.fixed("axis"), sizes.cast("int64")
    if sizes.value is None or -1 in sizes.value:
        rest = op("Shape", x).at(along) - (sizes.summed() + 1)
        sizes = where(sizes < 0, rest, sizes)
    return op_outputs("Split", len(call.node.output), x, sizes, axis=along)


def _reshape(_: Call, x: Tensor, shape: Tensor) -> Tensor | None:
    """To ONNX a size of 0 means "as before", unless it is told otherwise."""
    if shape.value is not None and shape.value.all():
        return None
    return op("Reshape", x, shape.cast("int64"), allowzero=1)


def _pads(paddings: Tensor) -> Tensor:
    """TensorFlow has a pair for each axis; ONNX has all the starts, and then all the ends."""
    return vector(paddings, paddings.at(0, axis=1), paddings.at(1, axis=1))


def _mirror_pad(call: Call, x: Tensor, paddings: Tensor) -> Tensor:
    if call.attribute("mode") == "REFLECT":
        return op("Pad", x, _pads(paddings), mode="reflect")
    for axis in range(x.rank):
        pair = paddings.cast("int64").at(axis)
        if pair.value is None or pair.value.any():
            ends = x.part(0, pair.at(0), axis), x.part(x.size(axis) - pair.at(1), END, axis)
            x = op("Concat", ends[0].reversed(axis), x, ends[1].reversed(axis), axis=axis)
    return x


def _reverse(_: Call, x: Tensor, axes: Tensor) -> Tensor:
    return x.reversed(*along) if (along := axes.fixed("axis")) else x


def _roll(_: Call, x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    shifts = vector(x, shifts)
    for index, axis in enumerate(np.ravel(axes.fixed("axis")).tolist()):
        cut = -shifts.at(index) % op("Max", x.size(axis), 1)
        x = op("Concat", x.part(cut, END, axis), x.part(0, cut, axis), axis=axis)
    return x


def _update_slice(_: Call, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A block that would stick out is moved back inside."""
    room = op("Shape", x) - op("Shape", update)
    before = starts.cast("int64").clipped(0, room)
    pads = vector(x, before, room - before)
    block = op("Pad", op("Expand", np.True_, op("Shape", update)), pads)
    return where(block, op("Pad", update, pads), x)


def _broadcast_shape(_: Call, first: Tensor, second: Tensor) -> Tensor:
    rank = op("Max", first.size(0), second.size(0))
    a, b = (op("Pad", x, vector(x, rank - x.size(0), 0), 1) for x in (first, second))
    return where(a.equals(1), b, a)


def _diagonals(x: Tensor) -> Tensor:
    """For each place in a matrix, how far it is above the main diagonal."""
    return arange(x.size(-1)) - arange(x.size(-2)).expanded(1)


def _set_diagonal(_: Call, x: Tensor, values: Tensor, k: Tensor) -> Tensor:
    if values.rank == x.rank:
        raise Unsupported("only one diagonal can be set at a time")
    places = op("Min", arange(x.size(-1)), arange(x.size(-2)).expanded(1), values.size(-1) - 1)
    return where(_diagonals(x).equals(vector(x, k).at(0)), values.at(places, axis=-1), x)


def _band_part(_: Call, x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """A negative limit keeps that whole side of the diagonal."""
    offset = _diagonals(x)
    below, above = below.cast("int64"), above.cast("int64")
    inside = ((below < 0) | (-offset <= below)) & ((above < 0) | (offset <= above))
    return where(inside, x, np.zeros((), x.dtype))


BUILDERS: dict[str, Builder] = {
    "BroadcastArgs": _broadcast_shape,
    "MatrixBandPart": _band_part,
    "MatrixSetDiagV3": _set_diagonal,
    "MirrorPad": _mirror_pad,
    # tf2onnx pads integers as float32.
    "Pad": lambda _, x, paddings: op("Pad", x, _pads(paddings)),
    "PadV2": lambda _, x, paddings, value: op("Pad", x, _pads(paddings), value),
    "Reshape": _reshape,
    "ReverseV2": _reverse,
    "Roll": _roll,
    "Slice": _slice,
    "SplitV": _split,
    "StridedSlice": _strided_slice,
    "XlaDynamicUpdateSlice": _update_slice,
}
