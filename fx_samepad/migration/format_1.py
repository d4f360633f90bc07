"""Loading a module of format 1, which stored the code of a generated `forward`.

That code never runs. It only shows what the first release did to the module, which is undone:

    class Block:  self.conv(F.pad(x, same(x)))       the user's code
    stored:       self.conv(x)                       conv.padding == "same" has taken the pad in
    loaded:       self.conv(F.pad(x, same(x)))       conv.padding == 0 again, and converted anew
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx, nn

from ..core.sizes import Unprovable
from ..errors import SamePadError
from ..graph.nodes.dialects import fetch, module_calls
from ..graph.nodes.leaves import planner_of, subclass
from ..modules.generated import Recipe, new_module
from ..modules.scan import CodeScan
from ..nn.base import Padded
from .children import restore_children
from .outline import is_helper, outline_of


class Convolve(Padded):
    """A child in which format 1 kept a padded function. Loading reads it, and then drops it."""

    def replan(self, weight: Tensor | None = None) -> None:
        self.use(vars(self)["_planner"])


def revive(base: type[nn.Module], code: str) -> nn.Module:
    """Stored models call this function. Keep its arguments."""
    members = {"_samepad_stored": (base, code), "__module__": __name__}
    return object.__new__(subclass(base.__name__, (_Loading, base), members))


class _Loading(nn.Module):
    """The class of a stored module until its state has come."""

    def __init_subclass__(cls) -> None:
        """A user's base class may register its subclasses, and this one is none of the user's."""

    def __setstate__(self: Any, state: object) -> None:
        base, code = self._samepad_stored
        self.__class__ = base
        self.__setstate__(state)
        try:
            recipe = _undo_conversion(self, code)
        except Unprovable as why:
            raise SamePadError(
                f"a {base.__name__} that an earlier fx_samepad converted cannot be restored: "
                f"{why}. Load the file with the release that wrote it and save its state_dict(). "
                "Then load that into the original model, and convert the model again."
            ) from None
        # From here on it loads as a module of the present format does.
        state = self.__getstate__()
        self.__class__ = type(new_module(recipe))
        self.__setstate__(state)


def _undo_conversion(module: nn.Module, code: str) -> Recipe:
    """Make `module` what it was before its conversion, and say how to convert it again."""
    if not _is_whole(module):
        raise Unprovable("it was saved as an attribute of its own child, which is not loaded yet")
    outline = outline_of(code, module)
    uneven = _uneven(module, outline)
    restore_children(module, outline)
    for name in list(filter(is_helper, module._modules)):
        delattr(module, name)
    return Recipe(type(module), uneven, CodeScan(module).pads)


def _is_whole(module: nn.Module) -> bool:
    return bool(vars(module)) and all(map(_is_whole, module.children()))


def _uneven(module: nn.Module, outline: fx.Graph) -> str | None:
    """The option that the module was converted with. Only the layers that it calls kept that."""
    planners = [planner_of(fetch(module, path)) for path in module_calls(outline)]
    return next(
        (planner.uneven for planner in planners if planner and planner.uneven != "pad"), None
    )
