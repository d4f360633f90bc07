"""The settings of one attempt at a proof. `proof` tries the defaults first."""

from __future__ import annotations

from dataclasses import dataclass

# The path that is given to the integer tensors that the code makes from numbers.
MADE_IN_CODE = ""


@dataclass(frozen=True)
class CaptureConfig:
    # The integer tensors that turned out to be data, and not sizes. By their paths.
    as_data: frozenset[str] = frozenset()
    # The children whose code is run as part of the `forward`, where others are only called.
    inlined: frozenset[str] = frozenset()
    # Follow a size through convolutions and elementwise ops, to compare it with an earlier one.
    propagates_sizes: bool = False
    # Tell the code the dtype and the device of the module's tensors.
    is_exact: bool = False
