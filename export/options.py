"""Names and defaults that the command line needs before any framework is loaded."""

FILE_NAMES = {"onnx": "model.onnx", "saved_model": "saved_model", "keras": "folded.keras"}
INT8_NAME = "model.int8.onnx"
DEFAULT_FORMATS = ("onnx", "saved_model")
