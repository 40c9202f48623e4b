"""Batch normalization and its gradients: in float64 NumPy, and through a layer on each backend."""

import keras
import numpy as np
from keras import ops


def reference(x, gamma=1.0, beta=0.0, axis=-1, dy=None, mask=None):
    """y, or y and its gradients, in float64."""
    x = np.moveaxis(x.astype("float64"), axis, -1)
    rows = x.reshape(-1, x.shape[-1]) if mask is None else x[mask]
    inverse = 1 / np.sqrt(rows.var(0) + 1e-3)
    xhat = (x - rows.mean(0)) * inverse
    y = np.moveaxis(gamma * xhat + beta, -1, axis)
    if dy is None:
        return y
    dy, others = np.moveaxis(dy.astype("float64"), axis, -1), tuple(range(x.ndim - 1))
    dx = gamma * inverse * (dy - dy.mean(others) - xhat * (dy * xhat).mean(others))
    return y, np.moveaxis(dx, -1, axis), (dy * xhat).sum(others), dy.sum(others)


def pull_back(function, inputs, cotangent):
    """function(*inputs), then the gradient of each input; it can be differentiated again."""
    if keras.config.backend() == "jax":
        import jax

        def both(inputs, cotangent):
            y, pull = jax.vjp(function, *inputs)
            return y, *pull(cotangent)

        return jax.jit(both)(inputs, cotangent)
    if keras.config.backend() == "torch":
        import torch

        inputs = [tensor.requires_grad_() for tensor in inputs]
        y = function(*inputs)
        return y, *torch.autograd.grad(y, inputs, cotangent, create_graph=True)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = function(*inputs)
    return y, *tape.gradient(y, inputs, cotangent)


def training_pass(layer, **options):
    """The layer in training, as a function of x, gamma and beta."""
    state = layer.non_trainable_variables
    return lambda x, *weights: layer.stateless_call(weights, state, x, training=True, **options)[0]


def with_gradients(layer, x, dy, wrap=lambda step, shape: step):
    """y, dx, dgamma and dbeta. `wrap` may trace the step."""

    def step(x, dy):
        weights = [v * 1 for v in layer.trainable_variables]
        return pull_back(training_pass(layer), [x, *weights], dy)

    return wrap(step, x.shape)(ops.convert_to_tensor(x), ops.convert_to_tensor(dy))
