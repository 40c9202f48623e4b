"""Pooling in the forms that onnxruntime runs in its blocked layout, and runs correctly."""

from typing import Any

import numpy as np
from onnxscript.rewriter.pattern import RewriteRule

from .constants import array, is_float32, rank


def _mean(op: Any, x: Any, axes: Any) -> Any:
    return op.ReduceMean(x, axes, _outputs=["mean"])


def _over_the_image(_: Any, x: Any, axes: Any, **__: Any) -> bool:
    found = array(axes)
    return rank(x) == 4 and is_float32(x) and found is not None and sorted(found % 4) == [1, 2]


def _global_pool(op: Any, x: Any, mean: Any, **_: Any) -> Any:
    pooled = op.GlobalAveragePool(op.Transpose(x, perm=[0, 3, 1, 2]))
    if mean.producer().attributes.get_int("keepdims", 1):
        return op.Transpose(pooled, perm=[0, 2, 3, 1])
    return op.Flatten(pooled)


def _padded_max_pool(op: Any, x: Any, pads: Any) -> Any:
    return op.MaxPool(
        op.Pad(op.Relu(x, _outputs=["relu"]), pads, _outputs=["padded"]), _outputs=["pooled"]
    )


def _pads_the_window(_: Any, pads: Any, padded: Any, pooled: Any, **__: Any) -> bool:
    found, options = array(pads), pooled.producer().attributes
    if found is None or padded.producer().attributes.get_string("mode", "constant") != "constant":
        return False
    sides = found.reshape(2, -1)
    unpadded = options.get_string("auto_pad", "NOTSET") == "NOTSET" and not any(
        options.get_ints("pads", ())
    )
    inside = (sides[:, 2:] >= 0) & (sides[:, 2:] < np.array(options.get_ints("kernel_shape")))
    return bool(unpadded and not sides[:, :2].any() and inside.all())


def _max_pool_with_pads(op: Any, x: Any, pads: Any, pooled: Any, **_: Any) -> Any:
    """After a ReLU, a padded zero wins no more often than the pool's own minus infinity."""
    sides = np.asarray(array(pads)).reshape(2, -1)[:, 2:]
    options = {**pooled.producer().attributes, "pads": sides.ravel().tolist()}
    return op.MaxPool(op.Relu(x), **options)


EARLY_RULES = [RewriteRule(_mean, _global_pool, _over_the_image)]
RULES = [RewriteRule(_padded_max_pool, _max_pool_with_pads, _pads_the_window)]
