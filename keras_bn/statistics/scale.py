"""Whether data has the scale that a model's first BNs were trained on."""

import math

import keras
import numpy as np

from ..data import Data, PixelRange, Rows
from ..errors import InputError
from ..graph import Node, batch_norms, descendants, has_graph, read, to_numpy
from .learning import never_trained
from .population import Running, measure

_PIXEL_RANGES = ((0.0, 255.0), (0.0, 1.0), (-1.0, 1.0))
_IMAGES, _BATCH_SIZE = 32, 32
# 0-255 for 0-1 is a factor of 255; another data set of the same kind stays well under 10.
_PLAINLY_OFF = 10.0
# A misfit that a sample of the training data stays under. A factor of 2 in scale is 0.69.
_CLOSE = 0.5


def scale_advice(data: Data) -> str | None:
    """For a folder of images, a sentence on the usual pixel range that fits the model better."""
    layers = _first_batch_norms(data.model) if data.is_folder else {}
    if not layers:
        return None
    (images,) = data.sample(_IMAGES)
    own = low, high = data.pixel_range or _PIXEL_RANGES[0]
    unit = (images.arrays[0].astype("float32") - low) / (high - low)

    def misfit(pixel_range: PixelRange) -> float:
        pixels = unit * (pixel_range[1] - pixel_range[0]) + pixel_range[0]
        found = _inputs(data, layers, [Rows([pixels.astype(images.arrays[0].dtype)])])
        return max((_misfit(layers[path], found[path]) for path in found), default=0.0)

    misfits = {each: misfit(each) for each in dict.fromkeys((own, *_PIXEL_RANGES))}
    best = min(misfits, key=misfits.__getitem__)
    # Images of another kind fit no range well. Then only a gross difference means anything.
    margin = _CLOSE if misfits[best] < _CLOSE else math.log(_PLAINLY_OFF)
    if misfits[own] - misfits[best] < margin:
        return None
    return (
        f"The images were read with values from {low:g} to {high:g}, but the model's first BNs "
        f"expect {best[0]:g} to {best[1]:g}. Pass --pixel-range {best[0]:g} {best[1]:g} "
        f"(pixel_range=({best[0]:g}, {best[1]:g}))."
    )


def require_pixel_range(data: Data) -> None:
    """Refuse a folder of images whose pixel range was not given, if the default does not fit."""
    if data.pixel_range is None and (advice := scale_advice(data)):
        raise InputError(f"{advice} If 0 to 255 is right, pass that.")


def unfamiliar_scale(data: Data, parts: list[Rows]) -> str | None:
    """A sentence on the first BN whose stored spread is plainly not that of `parts`, if any."""
    layers = _first_batch_norms(data.model)
    for path, running in _inputs(data, layers, parts).items():
        ratio = _spread_ratio(layers[path], running)
        if not 1 / _PLAINLY_OFF < ratio < _PLAINLY_OFF:
            return f"At BN {path!r} the data's spread is {ratio:.3g} times the stored one."
    return None


def _inputs(data: Data, layers: dict[str, keras.Layer], parts: list[Rows]) -> dict[str, Running]:
    batches = [batch for part in parts for batch in part.cut(data.fixed_batch or _BATCH_SIZE)]
    return measure(data, layers, lambda: batches, method="as_stored")


def _alive(layer: keras.Layer) -> np.ndarray:
    """The channels that varied in training. Adding epsilon would hide data that is too small."""
    return np.asarray(to_numpy(layer.moving_variance) > layer.epsilon * 1e-6)


def _spread_ratio(layer: keras.Layer, running: Running) -> float:
    alive = _alive(layer)
    return float(
        np.sqrt(np.median(running.variance[alive] / to_numpy(layer.moving_variance)[alive]))
    )


def _misfit(layer: keras.Layer, running: Running) -> float:
    """The error of the mean in standard deviations, plus the log of the spread's ratio."""
    alive = _alive(layer)
    spread = np.sqrt(np.maximum(running.variance, to_numpy(layer.moving_variance)))
    shift = np.abs(running.mean - to_numpy(layer.moving_mean))[alive] / spread[alive]
    return float(np.median(shift) + abs(math.log(_spread_ratio(layer, running) or 1e-30)))


def _first_batch_norms(model: keras.Model) -> dict[str, keras.Layer]:
    """The BNs that no other comes before, if they have learnt anything."""
    layers = batch_norms(model)
    first = _graph_fronts(model) if has_graph(model) else list(layers.values())[:1]
    return {
        path: layer
        for path, layer in layers.items()
        if layer in first and not never_trained(layer) and _alive(layer).any()
    }


def _graph_fronts(model: keras.Model) -> list[keras.Layer]:
    def inside(node: Node) -> list[keras.Layer]:
        layer = node.operation
        return list(batch_norms(layer).values()) if isinstance(layer, keras.Layer) else []

    holders = [node for node in read(model) if inside(node)]
    behind = set(descendants(value for node in holders for value in node.outputs))
    return [inside(node)[0] for node in holders if node not in behind]
