"""Nested inputs and outputs, as torch.export sees them. torch keeps that registry private."""

from torch.utils._pytree import tree_leaves as leaves_of
from torch.utils._pytree import tree_map as map_leaves

__all__ = ["leaves_of", "map_leaves"]
