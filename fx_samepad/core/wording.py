"""Pad tables and sizes in words, for the report and for errors."""

from __future__ import annotations

from collections.abc import Iterable

from .expr import Var
from .geometry import AxisPad, PadTable

_MOST_RESIDUES_SHOWN = 4
_MOST_NAMES_SHOWN = 3


def by_cause(named_causes: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Each cause once, behind the layers that have it, as in `a, b, c and 58 more`."""
    groups: dict[str, dict[str, None]] = {}
    for name, cause in named_causes:
        groups.setdefault(cause, {})[name] = None
    return [(_some_of(list(names)), cause) for cause, names in groups.items()]


def _some_of(names: list[str]) -> str:
    shown, hidden = ", ".join(names[:_MOST_NAMES_SHOWN]), len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def describe_pads(table: PadTable) -> str:
    """A table as text, such as `n%2=0: (0,1), n%2=1: (1,1)`, once if all axes read alike."""
    if table.is_empty:
        return ""
    rank = len(table.axes)
    axes = [_describe_axis(axis, dim - rank) for dim, axis in enumerate(table.axes)]
    text = axes[0] if len(set(axes)) == 1 else " x ".join(axes)
    if table.mode != "constant":
        return f"{text} {table.mode}"
    return f"{text} fill {table.fill:g}" if table.fill else text


def describe_size(var: Var) -> str:
    owner = "x" if var.owner is None else var.owner
    if var.dim == "symbol":
        return str(owner)
    return f"{owner}.dim()" if var.dim == "rank" else f"{owner}.size({var.dim})"


def _describe_axis(axis: AxisPad, dim: int) -> str:
    def name(var: Var) -> str:
        return "n" if (var.owner, var.dim) == (None, dim) else describe_size(var)

    parts = []
    for sizes, (left, right) in axis.entries():
        when = " ".join(f"{name(var)}%{period}={sizes[var]}" for var, period in axis.cycles)
        parts.append(f"{when}: ({left},{right})" if when else f"({left},{right})")
    more = ", ..." if len(parts) > _MOST_RESIDUES_SHOWN else ""
    return ", ".join(parts[:_MOST_RESIDUES_SHOWN]) + more
