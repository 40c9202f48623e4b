"""Stateless training-mode batch normalization: x, gamma, beta -> y and the batch's moments.

`portable` is the definition. Each backend's file replaces what it can compute faster.
"""

from collections.abc import Callable

import keras

from . import portable
from .portable import Moments, Tensor

normalize: Callable[..., tuple[Tensor, Moments]] = portable.normalize
moments: Callable[..., Moments] = portable.moments
constant, quick_ops = portable.constant, keras.ops

if keras.config.backend() == "tensorflow":
    from . import tensorflow

    normalize, moments = tensorflow.normalize, tensorflow.moments
    constant, quick_ops = tensorflow.constant, tensorflow.QuickOps
elif keras.config.backend() == "jax":
    from . import jax

    normalize = jax.normalize
elif keras.config.backend() == "torch":
    from . import torch

    normalize, constant, quick_ops = torch.normalize, torch.constant, torch.QuickOps

__all__ = ["Moments", "Tensor", "constant", "moments", "normalize", "quick_ops"]
