"""Loading a module of format 3 whose class only put off its pads.

That class ran the user's `forward` and added no state, so the user's own class takes its place.
"""

from __future__ import annotations

from torch import nn


def new_module(user_class: type[nn.Module], _uneven: str, _growth: int) -> nn.Module:
    """Make the empty module that pickle then fills. Stored models pass these arguments."""
    return object.__new__(user_class)
