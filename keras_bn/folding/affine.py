"""What a BN is at inference: x -> scale * x + shift."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from ..graph.ir import Array
from .reasons import Reason, Refusal


@dataclass(frozen=True, eq=False)
class Affine:
    """`scale` and `shift` have the tensor's rank, and size 1 on axes where both are constant."""

    scale: Array
    shift: Array

    @staticmethod
    def of(scale: Array, shift: Array) -> "Affine":
        """Broadcast the two together, and drop the axes along which nothing changes."""
        both = np.stack(np.broadcast_arrays(scale, shift))
        for axis in range(1, both.ndim):
            first = both.take([0], axis)
            if (both == first).all():
                both = first
        return Affine(both[0], both[1])

    @staticmethod
    def identity(rank: int) -> "Affine":
        return Affine(np.ones((1,) * rank), np.zeros((1,) * rank))

    @property
    def axes(self) -> list[int]:
        """The axes along which it varies."""
        return [axis for axis, size in enumerate(self.scale.shape) if size != 1]

    def map(self, function: Callable[[Array], Array]) -> "Affine":
        """Rearrange scale and shift alike."""
        return Affine.of(function(self.scale), function(self.shift))

    def then(self, other: "Affine") -> "Affine":
        return Affine.of(other.scale * self.scale, other.scale * self.shift + other.shift)

    def same(self, other: "Affine") -> bool:
        return bool((self.scale == other.scale).all() and (self.shift == other.shift).all())

    def require_only(self, axes: Collection[int]) -> None:
        """Refuse if it varies along any other axis."""
        if not set(self.axes) <= {axis % self.scale.ndim for axis in axes}:
            raise Refusal(Reason.WRONG_AXIS)

    def vectors(self, axis: int, size: int | None) -> tuple[Array, Array]:
        """Scale and shift for each of the `size` channels on `axis`."""
        self.require_only([axis])
        shape = (size or self.scale.size,)
        return np.broadcast_to(self.scale.ravel(), shape), np.broadcast_to(
            self.shift.ravel(), shape
        )
