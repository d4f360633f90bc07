"""Making a model round differently, to see how much of its output is rounding.

cuDNN rounds the operands of a float32 convolution to TF32 by default, and other devices have their
own short formats. torch's switches for that belong to the whole process and miss some backends, so
`verify` leaves them alone and measures.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..graph.nodes.dialects import WINDOW_OPS

# The first changes nothing. No two are a power of two apart, since those would round alike.
FACTORS = (1.0, 1.17, 1.43, 1.71)


class Rescaled(TorchFunctionMode):
    """Runs each float32 convolution on other numbers that have the same products.

    conv(x, weight)   ->   conv(x * factor, weight / factor)
    """

    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = WINDOW_OPS.get(func)
        if op and op.kind.has_weight and len(args) > 1 and args[0].dtype is torch.float32:
            args = args[0] * self._factor, args[1] / self._factor, *args[2:]
        return func(*args, **(kwargs or {}))
