"""A model's data, from memory, files or streams, as rows that fit its inputs."""

from .reading import Data
from .rows import Rows, by_shape
from .sources import Nest, PixelRange
from .tensors import to_array

__all__ = ["Data", "Nest", "PixelRange", "Rows", "by_shape", "to_array"]
