"""onnxruntime sessions as this package opens them."""

import re
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

PRODUCER = "keras-bn"
# Where weights are kept in a file of their own, those of this size or more are.
OUTSIDE_BYTES = 2**16
Level = onnxruntime.GraphOptimizationLevel
# They have no common base class but Exception.
RUNTIME_ERRORS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)


def session(
    model: Path | bytes,
    level: Any = Level.ORT_ENABLE_ALL,
    save_to: Path | None = None,
    weights_to: str | None = None,
) -> onnxruntime.InferenceSession:
    """A quiet session on the CPU, which writes the graph it would run to `save_to`.

    `weights_to` names a file beside it, for the large weights.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = level
    # Spinning threads would take the cores from TensorFlow, which runs in between.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if save_to:
        options.optimized_model_filepath = str(save_to)
        options.add_session_config_entry("session.disable_prepacking", "1")
    if weights_to:
        key = "session.optimized_model_external_initializers"
        options.add_session_config_entry(f"{key}_file_name", weights_to)
        options.add_session_config_entry(f"{key}_min_size_in_bytes", str(OUTSIDE_BYTES))
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except (errors.InvalidProtobuf, *RUNTIME_ERRORS) as error:
        if save_to and re.search("serialization failed|Failed to write", str(error)):
            raise OSError("the file could not be written in full") from error
        raise
