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
_FEW_CHANNELS = 16
_SHORTEST_BLOCK = 16


class QuickOps:
    """The part of `keras.ops` that each training step needs.

    PyTorch runs eagerly, and there `keras.ops` costs more than an operation on a small vector.
    """

    all, minimum, where = torch.all, torch.minimum, torch.where
    stack, unstack = torch.stack, torch.unbind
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
    """See `portable.normalize`. PyTorch has one replica, so there is never an `across`."""
    if not _native_takes(x, axis, epsilon):
        return portable.normalize(x, gamma, beta, axis=axis, epsilon=epsilon, mask=mask)
    last = _moved(x, axis, x.ndim - 1)
    by_planes = x.ndim > 2 and not last.is_contiguous() and _moved(x, axis, 1).is_contiguous()
    if by_planes and mask is None:
        y, batch = _native(_moved(x, axis, 1), gamma, beta, epsilon)
        return _moved(y, 1, axis), batch
    if mask is None:
        y, batch = _by_rows(last.contiguous(), gamma, beta, epsilon)
    else:
        y, batch = _masked(last.to(gamma.dtype), gamma, beta, epsilon, mask)
    return _moved(y, x.ndim - 1, axis), batch


def _by_rows(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Moments]:
    """For channels last."""
    channels = len(gamma)
    count = x.numel() / channels
    if not x.is_cpu or count <= BLOCK:
        y, batch = _native(x.view(-1, channels), gamma, beta, epsilon)
        return y.view(x.shape), batch
    if channels < _FEW_CHANNELS:
        y, batch = _native(x.view(1, -1, channels).mT.contiguous(), gamma, beta, epsilon)
        return y.mT.contiguous().view(x.shape), batch
    y, mean, variance = _InBlocks.apply(x.to(gamma.dtype), gamma, beta, epsilon)
    return y, Moments(mean, variance, count)


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    """`movedim`, which costs both passes a step even where nothing moves."""
    return x if source == destination else x.movedim(source, destination)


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


def _masked(
    x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, mask: Tensor
) -> tuple[Tensor, Moments]:
    """For channels last: the definition, with no centred copy of x in the backward pass."""
    # `portable.positions`, without the cost of `keras.ops`.
    kept = torch.as_tensor(mask, device=x.device).bool().expand(x.shape[:-1]).unsqueeze(-1)
    kept = kept.to(x.dtype)
    count = kept.sum()
    mean, variance = _MaskedMoments.apply(x, kept, count.clamp(min=1))
    scale = gamma * (variance + epsilon).rsqrt()
    return torch.addcmul(beta - mean * scale, x, scale), Moments(mean, variance, count)


class _MaskedMoments(torch.autograd.Function):
    """Mean and variance where `kept` is 1. The backward pass is differentiable, by `mean` too."""

    @staticmethod
    def forward(context: Any, x: Tensor, kept: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        others = tuple(range(x.ndim - 1))
        values = torch.where(kept.bool(), x, 0)
        mean = values.sum(others) / count
        variance = values.sub_(mean).mul_(kept).square_().sum(others) / count
        context.save_for_backward(x, kept, count, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, dmean: Tensor, dvariance: Tensor) -> tuple[Tensor, None, None]:
        x, kept, count, mean = context.saved_tensors
        slope = 2 * dvariance / count
        return torch.addcmul(dmean / count - mean * slope, x, slope).mul_(kept), None, None


@functools.lru_cache(maxsize=256)
def _block_rows(count: int) -> int:
    return next(rows for rows in range(BLOCK, 0, -1) if count % rows == 0)


def _column_moments(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance from those of blocks of rows, or else by `mean`, which sums as a tree."""
    count, channels = matrix.shape
    if count <= BLOCK:
        mean, variance = torch.batch_norm_update_stats(matrix, None, None, 0.0)
        return mean, variance
    rows = _block_rows(count)
    if rows < _SHORTEST_BLOCK:
        mean = matrix.mean(0)
        return mean, (matrix - mean).square_().mean(0)
    means, variances = _column_moments(matrix.view(rows, -1))
    mean, between = _column_moments(means.view(-1, channels))
    return mean, between.add_(_column_moments(variances.view(-1, channels))[0])


class _InBlocks(torch.autograd.Function):
    """For channels last: our moments, and PyTorch's gradient, which is differentiable too."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance = _column_moments(x.view(-1, len(gamma)))
        inverse = (variance + epsilon).rsqrt_()
        scale = gamma * inverse
        context.epsilon = epsilon
        context.save_for_backward(x, gamma, mean, inverse)
        context.mark_non_differentiable(mean, variance)
        context.set_materialize_grads(False)
        return torch.addcmul(beta.addcmul(mean, scale, value=-1), x, scale), mean, variance

    @staticmethod
    def backward(context: Any, dy: Tensor, *_: None) -> tuple[Tensor, ...]:
        x, gamma, mean, inverse = context.saved_tensors
        dy, matrix = (tensor.contiguous().view(-1, len(gamma)) for tensor in (dy, x))
        dx, dgamma, dbeta = torch.ops.aten.native_batch_norm_backward.default(
            dy, matrix, gamma, None, None, mean, inverse, True, context.epsilon, [True] * 3
        )
        return dx.view(x.shape), dgamma, dbeta, None
