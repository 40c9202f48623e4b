"""Folders of images, read as `keras.utils.image_dataset_from_directory` reads them."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from ..errors import InputError
from .fitting import Signature
from .sources import Indexed, Nest, PixelRange

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png")
_CHANNELS = (1, 3, 4)
# Keras's default, for a model that takes any size.
_FREE_SIZE = 256


@dataclass(frozen=True)
class _Form:
    """The images that a model takes."""

    size: tuple[int, int]
    channels: int
    channels_first: bool

    @staticmethod
    def of(signature: Signature) -> "_Form":
        shape = signature.inputs[0].shape or (None, None, None, 3)
        sizes = (*shape[1:], 1) if len(shape) == 3 else shape[1:]
        if len(signature.inputs) == 1 and len(sizes) == 3:
            first = sizes[2] not in _CHANNELS and sizes[0] in _CHANNELS
            height, width, channels = (*sizes[1:], sizes[0]) if first else sizes
            if channels in (*_CHANNELS, None):
                return _Form((height or _FREE_SIZE, width or _FREE_SIZE), channels or 3, first)
        shapes = ", ".join(str(wanted.shape) for wanted in signature.inputs)
        raise InputError(
            f"A folder is read as images with 1, 3 or 4 channels, but the model takes {shapes}. "
            "Pass arrays, or an .npy or .npz file."
        )


def open_images(folder: Path, signature: Signature, pixel_range: PixelRange) -> Indexed:
    """The labels are the names of the class folders, if there are such."""
    form, (low, high) = _Form.of(signature), pixel_range
    paths, labels = _index(folder)

    def read(rows: np.ndarray) -> Nest:
        pixels = np.stack([_image(paths[row], form) for row in rows])
        return signature.pack([pixels * np.float32((high - low) / 255) + np.float32(low)])

    return Indexed(len(paths), read, labels)


def _index(folder: Path) -> tuple[list[Path], np.ndarray | None]:
    paths = []
    for root, folders, files in os.walk(folder, followlinks=True):
        # A link to a folder above would be followed for ever.
        above = (Path(root).resolve(), *Path(root).resolve().parents)
        inside = [name for name in folders if Path(root, name).resolve() not in above]
        folders[:] = sorted(name for name in inside if not name.startswith("."))
        images = [name for name in files if name.lower().endswith(_SUFFIXES)]
        paths += [Path(root, name) for name in sorted(images) if not name.startswith(".")]
    if not paths:
        raise InputError(f"{folder} holds no images. Their names end in {', '.join(_SUFFIXES)}.")
    if len({path.parent for path in paths if path.parent.parent == folder}) < 2:
        return paths, None
    paths = [path for path in paths if path.parent != folder]
    return paths, np.array([path.relative_to(folder).parts[0] for path in paths], object)


def _image(path: Path, form: _Form) -> np.ndarray:
    try:
        image = tf.io.decode_image(path.read_bytes(), form.channels, expand_animations=False)
    except (OSError, tf.errors.OpError) as error:
        raise InputError(
            f"{path} cannot be read as an image with {form.channels} channel(s). "
            "Remove it, or save it again as PNG or JPEG."
        ) from error
    pixels = np.asarray(tf.image.resize(image, form.size))
    return pixels.transpose(2, 0, 1) if form.channels_first else pixels
