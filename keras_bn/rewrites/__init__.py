"""Exact changes to a folded graph that skip work, for every runtime at once."""

from .earlier_pools import earlier_pools
from .earlier_strides import earlier_strides

# In the order in which they run.
REWRITES = (earlier_pools, earlier_strides)

__all__ = ["REWRITES"]
