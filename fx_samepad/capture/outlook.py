"""How closely one attempt at a proof looks. `proof` tries the plainest outlook first."""

from __future__ import annotations

from dataclasses import dataclass

# Stands among the paths for the integer tensors that the code makes from numbers.
MADE_IN_CODE = ""


@dataclass(frozen=True)
class Outlook:
    # The integer tensors that turned out to be data, and not sizes. By their paths.
    as_data: frozenset[str] = frozenset()
    # The children whose code is run as part of the `forward`, where others are only called.
    entered: frozenset[str] = frozenset()
    # Follow a size through convolutions and elementwise ops, to compare it with an earlier one.
    traces_sizes: bool = False
    # Prove only what the code does when no tracer is running. Under one, the user's code runs.
    is_untraced: bool = False
