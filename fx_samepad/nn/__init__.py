"""torch.nn's convolutions and pools, with more padding choices.

`padding` takes what torch takes and, at any stride, "same", "same_lower", "same_fixed", "valid",
"causal", or one (before, after) pair for each axis.
"""

# The layers:      conv, pool, transposed, pad and functional, on base and arguments
# Running a plan:  planner, flat_plan, ops, adjoint, and fold for a proved graph
# About torch:     state, hooks, values, dynamo, provenance

from . import functional
from .conv import Conv1d, Conv2d, Conv3d
from .pool import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from .transposed import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "functional",
]
