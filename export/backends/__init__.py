"""Work on a JAX or PyTorch model in a second process, whose Keras runs on TensorFlow."""

from .parent import on_any_backend

__all__ = ["on_any_backend"]
