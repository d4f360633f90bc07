"""A subclass whose `forward` is written from a proof. The module keeps its state and its children.

That `forward` is for tracers. It checks the proof's guards, and on a miss calls the user's own, as
an eager call always does.
"""

from __future__ import annotations

import contextlib
import math
import operator
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ..capture.guards.checks import define
from ..capture.introspection.library import is_library
from ..capture.introspection.user_code import USER_CLASS, forward_of
from ..capture.merge.graphs import conditions_in
from ..capture.proof import Proof, prove
from ..chunks.module import own_forwards
from ..core.combine import union
from ..core.decision import Decision, NoTable, Subject
from ..core.plan import Outcome
from ..core.sizes import Unprovable
from ..errors import SamePadError
from ..graph.emitting.steps import Context, Example
from ..graph.nodes.leaves import change_class, own_copy, plain_class, subclass
from ..nn.dynamo import keep_every_guard
from ..nn.hooks import are_all_observed
from ..options import in_graphs
from ..tracing.tracer import ONLY_NONE
from . import argument_guards
from .codegen import Writer
from .folds import Rewritten, rewrite_proved

# The shape of each tensor in one call of one graph, by the name of its node.
ExampleShapes = dict[str, tuple[int, ...]]

READS_TRAINING = "_samepad_reads_training"  # on a class: tracing it would freeze a mode
_CONVERSION = "_samepad_conversion"
_ONLY_SHORT = Decision(
    "", Subject.PAD, "computed pad", Outcome.SYMMETRIC, "only shorter inputs are padded"
)

_SCOPE = {
    "torch": torch,
    "math": math,
    "operator": operator,
    "Optional": typing.Optional,
    "samepad_all_observed": are_all_observed,
    "samepad_is_tensor": argument_guards.is_tensor,
    "samepad_holds_tensors": argument_guards.holds_tensors,
    "samepad_is_number": argument_guards.is_number,
    "samepad_is_empty": argument_guards.is_empty,
    "samepad_is_within": argument_guards.is_within,
    "samepad_is_traced": argument_guards.is_traced,
    "samepad_keep_every_guard": keep_every_guard,
    "samepad_is_eager_call": argument_guards.is_eager_call,
    "samepad_passes": argument_guards.passes,
}


@dataclass(frozen=True)
class Recipe:
    """How a module was converted. Stored models name this class: keep its path and its fields.

    No generated code is stored. Loading proves the module again, from the user's class.
    """

    user_class: type[nn.Module]
    uneven: str | None
    own_pads: bool  # it has padding code of its own, beyond a `padding_mode`
    own_forward: types.FunctionType | None = None  # one that was set on the instance
    path: str = ""  # which the checks of `specialize_for` name
    examples: dict[int, list[ExampleShapes]] = field(
        default_factory=dict
    )  # by the number of the graph


@dataclass(frozen=True)
class Conversion:
    """The decisions are named by their paths from the module."""

    recipe: Recipe
    proof: Proof
    spelled: list[fx.Graph]
    folded: list[fx.Graph]
    decisions: list[Decision]
    gains: bool

    @property
    def hides_from_tracing(self) -> bool:
        """Whether the user's code works its pads out from sizes, or else stops torch.fx."""
        usage, graphs = self.proof.usage, self.proof.graphs
        pads = [
            pad for graph in graphs for pad in graph.find_nodes(op="call_function", target=F.pad)
        ]
        # Then whatever stops torch.fx has nothing to do with them.
        only_fixed_modules = (
            pads and not usage.calls_pad and all(len(pad.all_input_nodes) == 1 for pad in pads)
        )
        untraceable = any(proved.untraceable for proved in self.proof.proved)
        if untraceable and (usage.crops or self.proof.config.propagates_sizes):
            return True
        return self.recipe.own_pads and (
            usage.computes_pads or (untraceable and not only_fixed_modules)
        )

    @property
    def has_least_size(self) -> bool:
        return any(sizes.least for proved in self.proof.proved for sizes in proved.bounds)

    @property
    def conditions(self) -> set[str]:
        """What the choice between its graphs depends on, as code."""
        return {text for proved in self.proof.proved for text in conditions_in(proved.choice)}

    @property
    def reads_training(self) -> bool:
        return any(condition.endswith(".training") for condition in self.conditions)

    @property
    def is_scriptable(self) -> bool:
        """A script cannot fall back, nor ask whether each other tracer is running."""
        if not self.proof.covers_all or self.proof.usage.reads_state_dict:
            return False
        return all(condition.endswith(".training") for condition in self.conditions)


def conversion_of(module: nn.Module) -> Conversion | None:
    return vars(plain_class(module)).get(_CONVERSION)


def plan_conversion(module: nn.Module, proof: Proof, recipe: Recipe) -> Conversion:
    """Nothing is changed yet. A site that cannot be written raises `Unprovable`."""

    def name(node: fx.Node) -> str:
        child = str(node.target) if node.op == "call_module" else ""
        path = ".".join(filter(None, (recipe.path, child)))
        return path or (recipe.user_class.__name__ if recipe.examples else "")

    rewritten = []
    for number, graph in enumerate(proof.graphs):
        examples = [_example(shapes) for shapes in recipe.examples.get(number, ())]
        context = Context(examples=examples, name=name)
        rewritten.append(
            rewrite_proved(module, graph, context, in_graphs(recipe.uneven), recipe.own_pads)
        )
    return Conversion(
        recipe,
        proof,
        spelled=[part.spelled for part in rewritten],
        folded=[part.folded for part in rewritten],
        decisions=_decisions(proof, rewritten),
        gains=any(part.gains for part in rewritten),
    )


def _decisions(proof: Proof, rewritten: list[Rewritten]) -> list[Decision]:
    """The graphs of one module mostly share their sites. The usual call speaks for those."""
    decisions: list[Decision] = []
    parts = iter(rewritten)
    for proved in proof.proved:
        of_call = union([next(parts).decisions for _ in proved.graphs])
        if proved.bounds and not of_call and proof.usage.feeds_window:
            of_call = [_ONLY_SHORT]
        known = {decision.name for decision in decisions}
        for decision in of_call:
            is_the_same_pad = decision.name in known or (
                known and decision.pads is NoTable.COMPUTED
            )
            if not is_the_same_pad or decision.is_refusal:
                decisions.append(replace(decision, bounds=proved.bounds))
    return decisions


def _example(shapes: ExampleShapes) -> Example:
    return lambda node: shapes[node.name]


def generate_class(conversion: Conversion, is_measuring: bool = False) -> type[nn.Module]:
    recipe, proof = conversion.recipe, conversion.proof
    writer = Writer(proof.proved, recipe.user_class.__name__)
    owner = (
        types.SimpleNamespace(forward=recipe.own_forward)
        if recipe.own_forward
        else recipe.user_class
    )
    code = writer.write(
        conversion.spelled,
        conversion.folded,
        is_specialized=bool(recipe.examples) or is_measuring,
    )
    scope = {
        **_SCOPE,
        **writer.constants.by_name,
        "samepad_original": owner,
        "samepad_holds": proof.holds,
        "samepad_checked": _final_check(proof),
    }
    forward = define(code, scope)["forward"]
    forward.__module__, forward.__doc__ = __name__, proof.forward.__doc__
    members = {
        "forward": forward,
        "_samepad_scripts": conversion.is_scriptable and writer.is_typed,
        ONLY_NONE: writer.only_none,
        USER_CLASS: recipe.user_class,
        READS_TRAINING: conversion.hides_from_tracing and conversion.reads_training,
        _CONVERSION: conversion,
    }
    return _subclass(_Generated, recipe.user_class, members)


def _final_check(proof: Proof) -> Callable[[nn.Module, object], object]:
    still_holds = proof.still_holds

    def checked(module: nn.Module, result: object) -> object:
        if still_holds is None or still_holds(module):
            return result
        raise SamePadError(
            f"a child of {type(module).__name__} changed an attribute or a global during the call, "
            "and the converted forward had already read it. Use the original module here."
        )

    return checked


def install(module: nn.Module, generated: type[nn.Module]) -> None:
    vars(module).pop("forward", None)
    change_class(module, generated)


def uninstall(module: nn.Module, recipe: Recipe) -> None:
    change_class(module, recipe.user_class)
    if recipe.own_forward:
        module.forward = types.MethodType(recipe.own_forward, module)


def _subclass(mixin: type, base: type[nn.Module], members: dict[str, object]) -> type[nn.Module]:
    # `save_pretrained` stores a class by these names. torch.fx would take one in torch for a leaf.
    home = __name__ if is_library(base) else base.__module__
    return subclass(base.__name__, (mixin, base), members | {"__module__": home})


class _Subclass(nn.Module):
    def __init_subclass__(cls) -> None:
        """A user's base class may register its subclasses, and this one is none of the user's."""


class _Generated(_Subclass):
    def __reduce_ex__(self: Any, _protocol: object) -> tuple[object, ...]:
        return new_module, (_ClassRef(plain_class(self)),), self.__getstate__()

    def __prepare_scriptable__(self: Any) -> nn.Module:
        """A script cannot fall back, so it gets the user's class wherever that might be needed."""
        conversion: Conversion = getattr(self, _CONVERSION)
        module = self
        if not (self._samepad_scripts and conversion.proof.holds(self)):
            module = own_copy(self)
            uninstall(module, conversion.recipe)
        own = getattr(conversion.recipe.user_class, "__prepare_scriptable__", None)
        return own(module) if own else module


@dataclass(frozen=True)
class _ClassRef:
    """A generated class on its way into a copy. `deepcopy` keeps it, and `pickle` its recipe."""

    generated: type[nn.Module]

    def __deepcopy__(self, _memo: object) -> _ClassRef:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        recipe: Recipe = getattr(self.generated, _CONVERSION).recipe
        return Recipe, tuple(vars(recipe).values())


def new_module(ref: _ClassRef | Recipe) -> nn.Module:
    """Stored models name this function. Keep its path and its argument."""
    if isinstance(ref, _ClassRef):
        return object.__new__(ref.generated)
    return object.__new__(_subclass(_Loading, ref.user_class, {"_samepad_recipe": ref}))


class _Loading(_Subclass):
    """The class of a stored module until its state has come, which the proof needs."""

    def __setstate__(self: Any, state: object) -> None:
        recipe: Recipe = self._samepad_recipe
        self.__class__ = recipe.user_class
        self.__setstate__(state)
        # It is right as it stands if its class has changed, or if a cycle leaves it half loaded.
        with contextlib.suppress(Unprovable, AttributeError), own_forwards([self]):
            uninstall(self, recipe)
            _convert_again(self, recipe)


def _convert_again(module: nn.Module, recipe: Recipe) -> None:
    forward = forward_of(module)
    proof = prove(module, forward, {}) if isinstance(forward, types.FunctionType) else None
    if proof is None or proof.refusal:
        raise Unprovable("its class has changed")
    try:
        conversion = plan_conversion(module, proof, recipe)
    except LookupError:  # the examples are those of other code
        conversion = plan_conversion(module, proof, replace(recipe, examples={}))
    install(module, generate_class(conversion))
