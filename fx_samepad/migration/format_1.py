"""Loading a module of format 1, which stored the code of a generated `forward`.

That code never runs. It only shows what the first release did to the module, which is undone:

    class Block:  self.conv(F.pad(x, same(x)))       the user's code
    stored:       self.conv(x)                       conv.padding == "same" has taken the pad in
    loaded:       self.conv(F.pad(x, same(x)))       conv.padding == 0 again, and converted anew
"""

from __future__ import annotations

from torch import Tensor, fx, nn

from ..core.sizes import Unprovable
from ..errors import SamePadError
from ..graph.nodes.dialects import fetch, module_calls
from ..graph.nodes.leaves import planner_of
from ..modules.conversion import Conversion
from ..modules.converted import install
from ..modules.scan import CodeScan
from ..nn.base import Padded
from .children import restore_children
from .loading import empty_module
from .outline import is_helper, outline_of


class Convolve(Padded):
    """A child in which format 1 kept a padded function. Loading reads it, and then drops it."""

    def replan(self, weight: Tensor | None = None) -> None:
        self.use(vars(self)["_planner"])


def revive(base: type[nn.Module], code: str) -> nn.Module:
    """Make the empty module that pickle then fills. Stored models pass these arguments."""

    def convert(module: nn.Module) -> None:
        try:
            install(module, _undo_conversion(module, code))
        except Unprovable as why:
            raise SamePadError(
                f"a {base.__name__} that an earlier fx_samepad converted cannot be restored: "
                f"{why}. Load the file with the release that wrote it and save its state_dict(). "
                "Then load that into the original model, and convert the model again."
            ) from None

    return empty_module(base, convert)


def _undo_conversion(module: nn.Module, code: str) -> Conversion:
    """Make `module` what it was before its conversion, and say how to convert it again."""
    if not _is_whole(module):
        raise Unprovable("it was saved as an attribute of its own child, which is not loaded yet")
    outline = outline_of(code, module)
    uneven = _uneven(module, outline)
    restore_children(module, outline)
    for name in list(filter(is_helper, module._modules)):
        delattr(module, name)
    return Conversion(uneven, CodeScan(module).pads)


def _is_whole(module: nn.Module) -> bool:
    return bool(vars(module)) and all(map(_is_whole, module.children()))


def _uneven(module: nn.Module, outline: fx.Graph) -> str | None:
    """The option that the module was converted with. Only the layers that it calls kept that."""
    planners = [planner_of(fetch(module, path)) for path in module_calls(outline)]
    return next(
        (planner.uneven for planner in planners if planner and planner.uneven != "pad"), None
    )
