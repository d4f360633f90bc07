"""Whether other code relies on what a conversion would change."""

from __future__ import annotations

import functools
import inspect
import itertools
import types
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from ..copies import plain_class
from .callers import Caller
from .reach import Reach, instructions, is_library, names_in

_HARMLESS = frozenset({"forward", "_conv_forward", "extra_repr", "__init__", "__repr__"})
_LAYERS = (nn.modules.conv._ConvNd, nn.modules.pooling._MaxPoolNd, nn.modules.pooling._AvgPoolNd)
_OPENS = ("BINARY_SUBSCR", "FOR_ITER", "UNPACK_SEQUENCE", "UNPACK_EX")
_BOOKKEEPING = frozenset(vars(type("Empty", (), {}))) | {"__annotations__", "__constants__"}


class Family:
    """Who holds each module of a tree. `lent` modules are also called from outside it."""

    def __init__(self, root: nn.Module, lent: Collection[nn.Module] = ()) -> None:
        self._holders: Counter[nn.Module] = Counter(lent)
        self._parents: dict[nn.Module, tuple[nn.Module, str]] = {}
        self._caller = functools.cache(Caller)
        for parent in root.modules():
            for name, child in parent._modules.items():
                if child is not None:
                    self._holders[child] += 1
                    self._parents.setdefault(child, (parent, name))

    def owns(self, reach: Reach, path: str) -> bool:
        """Whether only the `forward` of `reach.module` calls the child at `path`."""
        module, names = reach.module, path.split(".")
        parts = [module.get_submodule(".".join(names[: end + 1])) for end in range(len(names))]
        if any(self._holders[part] != 1 for part in parts):
            return False
        inner = {name for name in names if name.isidentifier()}
        others = [f for f in _methods(plain_class(module)) if f not in reach.functions]
        if inner and _mentions(others, inner, names[-1]):
            return False
        depth = 0
        while module in self._parents:
            module, name = self._parents[module]
            depth += 1
            if not inner and depth == 1 and self._caller(module).walks:
                return False
            if name.isidentifier():
                # A child with no name is reached by opening each container on the way.
                opens = 0 if inner or depth == 1 else depth
                functions = [*_methods(plain_class(module)), *self._caller(module).functions]
                if _takes_apart(functions, name, inner, opens):
                    return False
                if not inner:
                    break
                inner = inner | {name}
        return True

    def padding_readers(self, module: nn.Module) -> list[nn.Module]:
        """The ancestors whose `forward` may rely on the module's padding attributes."""
        return [a for a, caller, name in self._callers(module) if caller.reads_padding(name)]

    def is_rewired(self, module: nn.Module, names: Collection[str]) -> bool:
        """Whether an ancestor's `forward` may set one of these attributes of the module."""
        present = vars(module).keys() & set(names)
        return any(caller.writes(name, present) for _, caller, name in self._callers(module))

    def _callers(self, module: nn.Module) -> Iterator[tuple[nn.Module, Caller, str]]:
        name = None
        while module in self._parents:
            module, step = self._parents[module]
            name = name or step
            yield module, self._caller(module), name

    def _notices_class(self, module: nn.Module) -> bool:
        """Whether an ancestor tests the module's type, or passes its input by keyword."""
        parameters = inspect.signature(module.forward).parameters.keys() - {"input"}
        for _, caller, _ in self._callers(module):
            if parameters & caller.keywords:
                return True
            for kind in caller.tested_classes:
                loses = isinstance(module, kind) and not is_library(kind)
                if loses or (issubclass(kind, _LAYERS) and not isinstance(module, _LAYERS)):
                    return True
        return False

    def needs_class(self, module: nn.Module) -> bool:
        """Whether the module's class does more than `forward`, for torch or for an ancestor."""
        if self._notices_class(module):
            return True
        own = {
            name
            for kind in plain_class(module).__mro__
            if not is_library(kind)
            for name in vars(kind).keys() - _BOOKKEEPING - _HARMLESS
        }
        if any(hasattr(nn.Module, name) or name.startswith("__") for name in own):
            return True
        ancestor = module
        while own and ancestor in self._parents:
            ancestor = self._parents[ancestor][0]
            for function in _methods(plain_class(ancestor)):
                if any(not hasattr(ancestor, name) for name in own & names_in(function.__code__)):
                    return True
        return False


@functools.lru_cache(maxsize=1024)
def _methods(kind: type) -> tuple[types.FunctionType, ...]:
    """The functions of a user's class that can run after construction."""
    members: Iterable[Any] = (
        member
        for base in kind.__mro__
        if not is_library(base)
        for name, member in vars(base).items()
        if name not in ("__init__", "reset_parameters", "extra_repr", "__repr__")
    )
    functions = (getattr(m, "fget", None) or getattr(m, "__wrapped__", m) for m in members)
    return tuple(function for function in functions if isinstance(function, types.FunctionType))


def _mentions(functions: Sequence[types.FunctionType], names: set[str], last: str) -> bool:
    """Whether a function may call the child. Reading its weight is harmless."""
    for function in functions:
        steps = instructions(function.__code__)
        reads = [following for step, following in itertools.pairwise(steps) if step.argval == last]
        harmless = reads and all(step.argval in ("weight", "bias") for step in reads)
        if names <= names_in(function.__code__) and not harmless:
            return True
    return False


def _takes_apart(
    functions: Sequence[types.FunctionType], child: str, inner: set[str], opens: int
) -> bool:
    """Whether a function uses the attribute `child` other than by calling it."""
    return any(
        inner <= names_in(function.__code__)
        and sum(step.opname in _OPENS for step in instructions(function.__code__)) >= opens
        and any(
            step.opname == "LOAD_ATTR" and step.argval == child and "NULL" not in step.argrepr
            for step in instructions(function.__code__)
        )
        for function in functions
    )
