"""The kernel for PyTorch: its own batch normalization, with more accurate moments on a CPU.

Where channels come last, PyTorch's CPU kernel adds the rows one after another in float32. Over
100,000 ReLU outputs that puts the variance off by 3e-4, so there it gets `BLOCK` rows at a time.
"""

import functools
from typing import Any

import torch

from . import portable
from .portable import Constant, Moments, ReplicaSum, Tensor

BLOCK = 256
# With fewer channels than this in a row, the CPU kernel leaves the vector units idle.
_FEW_CHANNELS = 8


class QuickOps:
    """The part of `keras.ops` that each training step needs.

    PyTorch runs eagerly, and there `keras.ops` costs more than an operation on a small vector.
    """

    all, maximum, stack, where = torch.all, torch.maximum, torch.stack, torch.where
    stop_gradient = torch.detach

    @staticmethod
    def cast(x: Tensor, dtype: str | torch.dtype) -> Tensor:
        return x.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def constant(value: Constant, like: Tensor) -> Tensor:
    """See `portable.constant`. It is made once, since a GPU would wait for each copy."""
    make = _constant.__wrapped__ if torch.compiler.is_compiling() else _constant
    return make(value, like.dtype, like.device)


@functools.cache
def _constant(value: Constant, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=dtype, device=device)


def normalize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    axis: int,
    epsilon: float,
    mask: Tensor = None,
    across: ReplicaSum | None = None,
) -> tuple[Tensor, Moments]:
    """See `portable.normalize`."""
    channels, last = x.shape[axis], x.movedim(axis, -1)
    by_rows = x.ndim <= 2 or last.is_contiguous() or not x.movedim(axis, 1).is_contiguous()
    in_blocks = by_rows and x.is_cpu and x.numel() > BLOCK * channels
    few_channels = in_blocks and channels < _FEW_CHANNELS
    if (
        mask is not None
        or across is not None
        or few_channels
        or not _native_takes(x, axis, epsilon)
    ):
        return portable.normalize(
            x, gamma, beta, axis=axis, epsilon=epsilon, mask=mask, across=across
        )
    if not by_rows:
        y, batch = _native(x.movedim(axis, 1), gamma, beta, epsilon)
        return y.movedim(1, axis), batch
    matrix = last.reshape(-1, channels).contiguous()
    if in_blocks:
        y, mean, variance = _InBlocks.apply(matrix.to(gamma.dtype), gamma, beta, epsilon)
        batch = Moments(mean, variance, float(len(matrix)))
    else:
        y, batch = _native(matrix, gamma, beta, epsilon)
    return y.reshape(last.shape).movedim(-1, axis), batch


def _native_takes(x: Tensor, axis: int, epsilon: float) -> bool:
    """torch.compile fuses the definition by itself, and torch.func transforms only that."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return bool(x.is_floating_point() and x.numel() > x.shape[axis] and epsilon > 0)


def _native(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Moments]:
    """For channels on axis 1. Half precision stays as it is, which saves memory."""
    # With a momentum of 1 the running statistics become the batch's.
    mean, unbiased = gamma.new_zeros((2, len(gamma)))
    y = torch.nn.functional.batch_norm(x, mean, unbiased, gamma, beta, True, 1.0, epsilon)
    count = x.numel() / len(gamma)
    return y, Moments(mean, unbiased * (1 - 1 / count), count)


@functools.lru_cache(maxsize=256)
def _block_rows(count: int) -> int:
    return next(rows for rows in range(BLOCK, 0, -1) if count % rows == 0)


class _InBlocks(torch.autograd.Function):
    """Our moments of a matrix's columns, and PyTorch's gradient, which is differentiable too."""

    @staticmethod
    def forward(
        context: Any, matrix: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        count, channels = matrix.shape
        blocks = matrix.view(_block_rows(count), -1)
        means, variances = torch.batch_norm_update_stats(blocks, None, None, 0.0)
        between, mean = torch.var_mean(means.view(-1, channels), 0, correction=0)
        variance = variances.view(-1, channels).mean(0).add_(between)
        inverse = (variance + epsilon).rsqrt_()
        scale = gamma * inverse
        context.epsilon = epsilon
        context.save_for_backward(matrix, gamma, mean, inverse)
        context.mark_non_differentiable(mean, variance)
        context.set_materialize_grads(False)
        return torch.addcmul(beta.addcmul(mean, scale, value=-1), matrix, scale), mean, variance

    @staticmethod
    def backward(context: Any, dy: Tensor, *_: None) -> tuple[Tensor, ...]:
        matrix, gamma, mean, inverse = context.saved_tensors
        gradients = torch.ops.aten.native_batch_norm_backward.default(
            dy.contiguous(),
            matrix,
            gamma,
            None,
            None,
            mean,
            inverse,
            True,
            context.epsilon,
            [True] * 3,
        )
        return (*gradients, None)
