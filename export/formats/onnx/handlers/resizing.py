"""Resizing images, with the very pixels and weights that TensorFlow uses.

ONNX's Resize has few kernels, and rounds its coordinates differently, so that a nearest pixel can
be another one. It serves for whole-number enlargement, which networks do in their inner layers.
Anything else is computed from the sizes; for fixed sizes the weights become constants.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from .tensors import Builder, Call, Tensor, arange, op, vector, where

# For each new pixel on one axis, the old pixels that it reads and their weights.
Taps = tuple[Tensor, Tensor]


def _resampled(images: Tensor, taps: Callable[[int, Tensor], Taps]) -> Tensor:
    """Apply `taps(axis, length)` to the height, then to the width. The result is float32."""
    lengths = images.size(1), images.size(2)
    rows, channels = images.size(0), images.size(3)
    images = images.cast("float32")
    for axis, length in enumerate(lengths):
        pixels, weights = taps(axis, length.cast("float32"))
        across = images.size(2)
        lines = images.reshaped(rows, length, across * channels)
        read = lines.at(pixels.cast("int64").clipped(0, length - 1), axis=1)
        mixed = op("MatMul", weights.expanded(1), read)
        images = mixed.reshaped(rows, pixels.size(0), across, channels).transposed(0, 2, 1, 3)
    return images


def _normalised(pixels: Tensor, weights: Tensor, length: Tensor) -> Taps:
    """Leave out the pixels beyond the edges, and let the others' weights sum to 1."""
    weights = where((pixels >= 0) & (pixels < length), weights, 0)
    total = weights.summed(keepdims=True)
    return pixels, weights / where(total.equals(0), 1, total)


def _cubic(distance: Tensor, b: float, c: float) -> Tensor:
    """Mitchell and Netravali's family of cubics. Keys's are those with b = 0."""
    near = distance.polynomial(12 - 9 * b - 6 * c, 12 * b + 6 * c - 18, 0, 6 - 2 * b)
    far = distance.polynomial(-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c)
    return where(distance < 1, near, far) / 6


def _lanczos(distance: Tensor, radius: int) -> Tensor:
    angle = distance * math.pi
    waves = op("Sin", angle) * op("Sin", angle / radius) * radius
    return where(distance <= 1e-3, 1, waves / (angle * angle))


# Each kernel's radius, and its weight at a distance under that.
_KERNELS: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {
    "box": (1, lambda distance: (op("Sign", 0.5 - distance) + 1) / 2),
    "gaussian": (1.5, lambda distance: op("Exp", distance * distance * -2)),
    "keyscubic": (2, functools.partial(_cubic, b=0, c=0.5)),
    "mitchellcubic": (2, functools.partial(_cubic, b=1 / 3, c=1 / 3)),
    "triangle": (1, lambda distance: 1 - distance),
    **{f"lanczos{r}": (r, functools.partial(_lanczos, radius=r)) for r in (1, 3, 5)},
}


def _scale_and_translate(
    call: Call, images: Tensor, size: Tensor, scale: Tensor, translation: Tensor
) -> Tensor:
    """Against aliasing, the kernel widens as much as the image shrinks."""
    radius, kernel = _KERNELS[call.attribute("kernel_type").lower()]

    def taps(axis: int, length: Tensor) -> Taps:
        step = op("Reciprocal", scale.at(axis))
        width = op("Max", step, 1) if call.attribute("antialias") else step.constant(1)
        centres = (_counting(size, axis) + 0.5) * step - step * translation.at(axis)
        reach = width * radius
        pixels = op("Ceil", centres - reach - 0.5) + arange(op("Floor", reach * 2) + 1)
        distance = abs((pixels + 0.5 - centres) * op("Reciprocal", width))
        counts = (distance < radius) & (centres >= 0) & (centres <= length)
        return _normalised(pixels, where(counts, kernel(distance), 0), length)

    return _resampled(images, taps)


def _counting(size: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis of the new image, as a float32 column."""
    return arange(size.at(axis).cast("float32")).expanded(1)


def _step(call: Call, length: Tensor, size: Tensor, axis: int) -> Tensor:
    """The distance between new pixels, in old ones."""
    count = size.at(axis).cast("float32")
    if call.attribute("align_corners"):
        return where(count > 1, (length - 1) / (count - 1), length / count)
    return length / count


def _centres(call: Call, length: Tensor, size: Tensor, axis: int) -> Tensor:
    """Where each new pixel lies in the old image."""
    step, counting = _step(call, length, size, axis), _counting(size, axis)
    return (
        (counting + 0.5) * step - 0.5 if call.attribute("half_pixel_centers") else counting * step
    )


def _factors(images: Tensor, size: Tensor) -> list[float] | None:
    """How much each axis grows, if that is known and a whole number."""
    if size.value is None or None in images.shape[1:3]:
        return None
    factors = size.value / np.array(images.shape[1:3])
    return None if (factors % 1).any() else list(factors)


def _enlarged(images: Tensor, size: Tensor, mode: str, coordinates: str) -> Tensor:
    planes = images.transposed(0, 3, 1, 2)
    unused = np.zeros(0, "float32")
    factors = _factors(images, size)
    target = (
        [np.array([1, 1, *factors], "float32")]
        if factors
        else [unused, vector(size, op("Shape", planes, end=2), size)]
    )
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return op("Resize", planes, unused, *target, **options).transposed(0, 2, 3, 1)


def _bilinear(call: Call, images: Tensor, size: Tensor) -> Tensor:
    # A computed size is that of an upsampling layer, or of another tensor in the network.
    enlarges = size.value is None or _factors(images, size)
    if enlarges and images.is_float and call.attribute("half_pixel_centers"):
        return _enlarged(images.cast("float32"), size, "linear", "half_pixel")

    def neighbours(axis: int) -> tuple[list[Tensor], Tensor]:
        length = images.size(axis + 1)
        centres = _centres(call, length.cast("float32"), size, axis)
        before, after = op("Floor", centres), op("Ceil", centres)
        pixels = [x.cast("int64").clipped(0, length - 1).reshaped(-1) for x in (before, after)]
        return pixels, centres - before

    def between(pair: list[Tensor], share: Tensor) -> Tensor:
        """In TensorFlow's order, so that an image cast back to integers keeps every value."""
        return pair[0] + (pair[1] - pair[0]) * share

    (rows, down), (columns, across) = neighbours(0), neighbours(1)
    lines = [images.at(row, 1).cast("float32") for row in rows]
    mixed = [between([line.at(column, 2) for column in columns], across) for line in lines]
    return between(mixed, down.expanded(1))


def _bicubic(call: Call, images: Tensor, size: Tensor) -> Tensor:
    """TensorFlow reads its weights from a table with 1,024 steps to a pixel."""

    def taps(axis: int, length: Tensor) -> Taps:
        centres = _centres(call, length, size, axis)
        before, around = op("Floor", centres), np.arange(-1, 3, dtype="float32")
        distance = abs(op("Round", (centres - before) * 1024) / 1024 - around)
        if call.attribute("half_pixel_centers"):
            return _normalised(before + around, _cubic(distance, 0, 0.5), length)
        return before + around, _cubic(distance, 0, 0.75)

    return _resampled(images, taps)


def _area(call: Call, images: Tensor, size: Tensor) -> Tensor:
    """Each old pixel weighs as much as the new one covers of it. tf2onnx takes the nearest."""

    def taps(axis: int, length: Tensor) -> Taps:
        step, counting = _step(call, length, size, axis), _counting(size, axis)
        start, end = counting * step, (counting + 1) * step
        pixels = op("Floor", start) + arange(op("Ceil", step) + 1)
        covered = op("Min", pixels + 1, end) - op("Max", pixels, start)
        return pixels, op("Max", covered, 0) / step

    return _resampled(images, taps)


def _nearest(call: Call, images: Tensor, size: Tensor) -> Tensor:
    corners = call.attribute("align_corners")
    if images.dtype == "float32" and _factors(images, size) and not corners:
        return _enlarged(images, size, "nearest", "asymmetric")
    for axis in (1, 0):
        length = images.size(axis + 1)
        counting = _counting(size, axis) + (0.5 if call.attribute("half_pixel_centers") else 0)
        centres = counting * _step(call, length.cast("float32"), size, axis)
        pixels = (centres + 0.5 if corners else centres).cast("int64").reshaped(-1)
        images = images.at(op("Min", pixels, length - 1), axis + 1)
    return images


def _crop_and_resize(call: Call, images: Tensor, *_: Tensor) -> None:
    """The result is float32, where tf2onnx would keep the dtype of the images."""
    call.graph.replace_input(call.node, images.name, images.cast("float32").name)


BUILDERS: dict[str, Builder] = {
    "CropAndResize": _crop_and_resize,
    "ResizeArea": _area,
    "ResizeBicubic": _bicubic,
    "ResizeBilinear": _bilinear,
    "ResizeNearestNeighbor": _nearest,
    "ScaleAndTranslate": _scale_and_translate,
}
