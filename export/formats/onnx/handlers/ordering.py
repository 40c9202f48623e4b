"""Ops that rank values, or find their place among sorted ones."""

import math

import numpy as np

from .tensors import Builder, Call, Tensor, arange, op, op_outputs, vector, where


def _top_k(call: Call, x: Tensor, k: Tensor) -> list[Tensor]:
    """tf2onnx ranks every dtype as float32."""
    values, indices = op_outputs("TopK", 2, x, vector(x, k))
    return [values, indices.cast(call.output(1).dtype)]


def _arg_extreme(call: Call, x: Tensor, axis: Tensor) -> Tensor:
    """TensorFlow passes over NaN, while onnxruntime stops at one that comes first."""
    if x.is_float:
        x = where(op("IsNaN", x), -math.inf if call.kind == "ArgMax" else math.inf, x)
    return op(call.kind, x, axis=axis.fixed("axis"), keepdims=0).cast(call.output().dtype)


def _unique(call: Call, x: Tensor) -> list[Tensor]:
    values, _, places, counts = op_outputs("Unique", 4, x, sorted=0)
    dtype = call.output(1).dtype
    return [values, places.cast(dtype), counts.cast(dtype)][: len(call.node.output)]


def _greedy_ctc(call: Call, scores: Tensor, lengths: Tensor) -> list[Tensor]:
    """The best class of each step as a sparse matrix. tf2onnx takes the last class for blank."""
    scores, blank = scores.transposed(1, 0, 2), call.attribute("blank_index")
    best = op("ArgMax", scores, axis=2, keepdims=0)
    read = arange(scores.size(1)) < lengths.cast("int64").expanded(1)
    kept = read & ~best.equals(scores.size(2) + blank if blank < 0 else blank)
    if call.attribute("merge_repeated"):
        kept = kept & ~best.equals(op("Pad", best, [0, 1, 0, 0], -1).part(0, -1, 1))
    counts = op("CumSum", kept.cast("int64"), np.int64(1))
    steps = op("NonZero", kept).transposed(1, 0)
    columns = op("GatherND", counts, steps).expanded(1) - 1
    return [
        op("Concat", steps.part(0, 1, 1), columns, axis=1),
        op("GatherND", best, steps),
        vector(best, scores.size(0), op("ReduceMax", counts)),
        -where(read, op("ReduceMax", scores, [2], keepdims=0), 0).summed(keepdims=True),
    ]


def _in_top_k(_: Call, scores: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    """False for a target that is no class, and for a row with a score that is not finite."""
    targets = targets.cast("int64")
    classes = targets.clipped(0, scores.size(1) - 1)
    own = op("GatherElements", scores, classes.expanded(1), axis=1)
    better = (scores > own).cast("int64").summed()
    finite = (scores * 0).summed().equals(0)
    return targets.equals(classes) & finite & (better < k.cast("int64"))


def _bucketize(call: Call, x: Tensor) -> Tensor:
    """How many boundaries each value is not under. NaN lands in the last bucket."""
    x = x if x.is_float else x.cast("float32")
    boundaries = np.array(call.attribute("boundaries", []), x.dtype)
    return len(boundaries) - (x.expanded(-1) < boundaries).cast("int32").summed()


def _search_sorted(call: Call, ordered: Tensor, values: Tensor) -> Tensor:
    """A binary search in each row, which settles one bit of the answer a step."""
    length = ordered.size(1)
    count = op("Expand", np.int64(0), op("Shape", values))
    for step in reversed(doublings(ordered.shape[1])):
        trial = op("Min", count + step, length)
        last = op("GatherElements", ordered, trial - 1, axis=1)
        count = where(
            last < values if call.kind == "LowerBound" else ~(values < last), trial, count
        )
    return count.cast(call.output().dtype)


def doublings(length: int | None) -> list[int]:
    """1, 2, 4, ... up to the length of an axis. TensorFlow's own sizes are int32."""
    return [2**bit for bit in range(31 if length is None else length.bit_length())]


BUILDERS: dict[str, Builder] = {
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "Bucketize": _bucketize,
    "CTCGreedyDecoder": _greedy_ctc,
    "InTopKV2": _in_top_k,
    "LowerBound": _search_sorted,
    "TopKV2": _top_k,
    "Unique": _unique,
    "UniqueWithCounts": _unique,
    "UpperBound": _search_sorted,
}
