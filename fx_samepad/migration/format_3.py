"""Loading the converted modules of formats 2 and 3. Their state is the user's own."""

from __future__ import annotations

import types
from dataclasses import dataclass

from torch import nn

from ..chunks.module import own_forwards
from ..modules.conversion import Conversion, ExampleShapes
from ..modules.converted import install
from .loading import empty_module


@dataclass(frozen=True)
class Recipe:
    """How a module was converted. Stored models pass these fields."""

    user_class: type[nn.Module]
    uneven: str | None
    own_pads: bool
    own_forward: types.FunctionType | None  # one that was set on the instance
    path: str
    examples: dict[int, list[ExampleShapes]]  # by the number of a graph

    def convert(self, module: nn.Module) -> None:
        examples = tuple(shapes for calls in self.examples.values() for shapes in calls)
        with own_forwards([module]):
            wrapper = vars(module).pop("forward", None)  # a hook's, which stays in front
            if self.own_forward:
                module.forward = types.MethodType(self.own_forward, module)
            install(
                module, Conversion(self.uneven, self.own_pads, path=self.path, examples=examples)
            )
            if wrapper:
                module.forward = wrapper


def new_converted(recipe: Recipe) -> nn.Module:
    """Make the empty module that pickle then fills."""
    return empty_module(recipe.user_class, recipe.convert)


def new_module(user_class: type[nn.Module], _uneven: str, _growth: int) -> nn.Module:
    """Make one whose class only put off its pads. The user's own class takes the place of that."""
    return object.__new__(user_class)
