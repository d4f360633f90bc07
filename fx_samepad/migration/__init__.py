"""All that it takes to load the pickled models of earlier formats.

Formats 1 and 2 name modules that have moved, and keep a layer's planner under another key. Format 1
also stored the code of a generated `forward`, which `format_1` undoes. Formats 2 and 3 say
in another way that a module is converted, which `format_3` reads.
"""

from __future__ import annotations

import sys
import types

from ..nn import planner
from ..nn.base import STATE_UPGRADES, State
from ..nn.pad import Pad
from . import format_1, format_3

_FORMER_PATHS: dict[str, dict[str, object]] = {
    "fx_samepad.nn.helpers": {"Pad": Pad, "Convolve": format_1.Convolve},
    "fx_samepad.nn.layout": {"revive": planner.revive, "Custom": planner.Custom},
    "fx_samepad.wrappers": {},
    "fx_samepad.wrappers.rebuild": {"revive": format_1.revive},
    "fx_samepad.modules.generated": {
        "new_module": format_3.new_converted,
        "Recipe": format_3.Recipe,
    },
    "fx_samepad.modules.eager": {"new_module": format_3.new_module},
}
# Format 1 stored these beside the attributes that it derived them from.
_DERIVED = ("_script", "_windows", "_plans", "_pads", "_native", "_route")


def install() -> None:
    """Pickle imports the package first, and then finds the rest of a path in `sys.modules`."""
    for path, members in _FORMER_PATHS.items():
        sys.modules[path] = types.ModuleType(path)
        vars(sys.modules[path]).update(members)
    STATE_UPGRADES.append(_upgrade_layer)


def _upgrade_layer(stored: State) -> State:
    state = {name: value for name, value in stored.items() if name not in _DERIVED}
    if "_layout" in state:
        state["_planner"] = state.pop("_layout")
    if state.get("padding") == "custom":  # format 1 has the bare word
        state["padding"] = planner.Custom(state["_planner"])
    return state
