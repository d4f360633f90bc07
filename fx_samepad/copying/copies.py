"""Copies of a model that can be edited or run while the model itself stays untouched.

`copy.deepcopy` does not serve. It fails under the old `weight_norm`, it clones the lists that the
user's hooks report to, and it leaves a closure over `self` pointing at the original.

A copy has its own modules, its own containers in their attributes, and its own parameters and
buffers over the same memory. Whatever refers to one of those, by any path, is copied too.
Everything else is shared.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import fx, nn

from ..errors import NotCopied, SamePadError, describe
from ..graph.nodes.leaves import change_class, plain_class
from ..introspection.library import home_of, is_library
from ..introspection.mentions import mentions_of
from ..introspection.references import globals_named, methods_in, own_attributes, referents, walk
from .aliases import alias_of, script_around, stored_in

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_CONTAINERS = (*_MAPPINGS, list, set, collections.deque)


def shared_copy(module: M) -> M:
    """New modules and tensors over the same memory. It raises if something cannot follow."""
    return _Copier(module, own_state=False, strict=True).copy(module)


def lenient_copy(module: M) -> M:
    """The same for a copy that is only looked at. It shares what cannot be taken along."""
    return _Copier(module, own_state=False, strict=False).copy(module)


def sandbox(value: T) -> T:
    """A copy of a model or of inputs with state of its own, so that running it changes nothing."""
    return _Copier(value, own_state=True, strict=False).copy(value)


def check_convertible(module: object) -> None:
    if not isinstance(module, nn.Module):
        kind = type(module).__name__
        raise TypeError(f"expected an nn.Module, a GraphModule or an ExportedProgram, not {kind}")
    if is_compiled(module):
        raise TypeError("this model is scripted or compiled already; convert the original first")


@contextlib.contextmanager
def blaming_depth(model: object) -> Iterator[None]:
    """Copies, proofs and traces all recurse through the tree, with several frames to a level."""
    try:
        yield
    except RecursionError:
        raise SamePadError(
            f"{type(model).__name__} is nested too deeply: its modules, or the objects that they "
            f"hold, pass Python's recursion limit of {sys.getrecursionlimit()}. Flatten it, or "
            "raise that limit with sys.setrecursionlimit."
        ) from None


def is_compiled(module: nn.Module) -> bool:
    """Whether the module is scripted or compiled. Its code is then left as it is."""
    return isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """Copy the nodes under their own names; `deepcopy` renames those that shadow a builtin."""
    new = copy.deepcopy(graph)
    for old_node, new_node in zip(graph.nodes, new.nodes, strict=True):
        new_node.name = old_node.name
    return new


class _Copier:
    def __init__(self, root: object, own_state: bool, strict: bool) -> None:
        self._own_state, self._strict = own_state, strict
        self._copies: dict[int, Any] = {}
        self._names: dict[int, str] = {}  # of the modules
        self._holder = ""  # the module that is being filled, for a refusal to name
        stored: list[torch.Tensor] = []
        if isinstance(root, nn.Module):
            self._names = {id(part): path for path, part in root.named_modules()}
            stored = [tensor for part in root.modules() for tensor in stored_in(part).values()]

        # A copy of an optimizer would miss its scheduler. The original raises at its first step.
        reached = list(walk([root, *stored], ends=(torch.optim.Optimizer,)))
        self._kept_alive = [value for value, _ in reached]
        self._functions = [value for value in self._kept_alive if type(value) is types.FunctionType]
        owned = self._owned(root) | set(map(id, stored))
        for function in self._functions:
            self._check_globals(function, owned)
        if isinstance(root, nn.Module) and not own_state:
            owned -= _tensors_named_by_methods(root)
        self._to_copy = _referring_to(owned, reached)

    def _owned(self, root: object) -> set[int]:
        """The ids of the tree's modules, and of the state in their attributes."""
        owned, pending = set(), [root]
        while pending:
            value: Any = pending.pop()
            kind = type(value)
            if id(value) in owned:
                continue
            if issubclass(kind, tuple):
                pending += value
            elif kind in _CONTAINERS:
                owned.add(id(value))
                pending += value.values() if kind in _MAPPINGS else value
            elif id(value) in self._names or (self._own_state and _is_state(value)):
                owned.add(id(value))
                if not issubclass(kind, torch.Tensor | torch.jit.ScriptModule):
                    pending.append(own_attributes(value))
        return owned

    def _check_globals(self, function: types.FunctionType, owned: set[int]) -> None:
        """A copy of a function would have the same globals."""
        for name, value in globals_named(function).items():
            if id(value) not in owned or not mentions_of(function.__code__).reads_global(name):
                continue
            if id(value) in self._names:
                self._refuse(f"{function.__qualname__} reaches it through the global {name}")
            elif not self._own_state:
                owned.discard(id(value))

    def _refuse(self, cause: str) -> None:
        if self._strict:
            where = f" at {self._holder}" if self._holder else ""
            raise NotCopied(
                f"the model cannot be copied{where}: {cause}",
                "Pass inplace=True to convert the model itself.",
            )

    def copy(self, value: Any) -> Any:
        if id(value) not in self._to_copy:
            return value
        if id(value) not in self._copies:
            new = self._copy_once(value)
            self._copies.setdefault(id(value), new)  # a cycle may have come back here first
        return self._copies[id(value)]

    def _register(self, value: object, new: T) -> T:
        """Before a copy is filled, since its contents may refer to it."""
        self._copies[id(value)] = new
        return new

    def _copy_once(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return _clone(value) if self._own_state else alias_of(value)
        if issubclass(kind, torch.jit.ScriptModule):
            return script_around(value, self.copy)
        if issubclass(kind, nn.Module):
            return self._copy_compiled(value) if is_compiled(value) else self._copy_module(value)
        if issubclass(kind, tuple | frozenset):
            items = [self.copy(item) for item in value]
            return kind._make(items) if hasattr(kind, "_make") else kind(items)
        if kind is types.MethodType:
            return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if kind is types.BuiltinMethodType:  # such as `self.log.append`
            return getattr(self.copy(value.__self__), value.__name__)
        if kind is functools.partial:
            function, args = self.copy(value.func), self.copy(value.args)
            new = functools.partial(function, *args, **self.copy(value.keywords))
            return self._fill_attributes(value, new)
        if kind is weakref.ref:
            return weakref.ref(self.copy(value()))
        if kind is types.CellType:
            cell = self._register(value, types.CellType())
            cell.cell_contents = self.copy(value.cell_contents)
            return cell
        if kind is types.FunctionType:
            return self._copy_function(value)
        return self._copy_object(value)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        kind = type(module)
        if issubclass(kind, nn.parallel.DistributedDataParallel):
            self._refuse("DistributedDataParallel averages only the original's gradients")
        # Each GraphModule needs a class of its own, which its `__new__` makes.
        new = kind.__new__(kind) if isinstance(module, fx.GraphModule) else object.__new__(kind)
        outer, self._holder = self._holder, self._names.get(id(module), self._holder)
        self._fill_attributes(module, self._register(module, new))
        self._holder = outer
        if isinstance(module, fx.GraphModule) and isinstance(new, fx.GraphModule):
            new.graph = copy_graph(module.graph)
        elif plain_class(module) is not kind:
            change_class(new, plain_class(module))
        return new

    def _copy_compiled(self, module: nn.Module) -> nn.Module:
        """A result of `torch.compile` wraps its module anew when it is given its state."""
        new = self._register(module, object.__new__(type(module)))
        state = module.__getstate__().items()
        new.__setstate__({name: v if name == "dynamo_ctx" else self.copy(v) for name, v in state})
        return new

    def _fill_attributes(self, value: object, new: T) -> T:
        attributes = own_attributes(value)
        self._register(attributes, own_attributes(new))
        for name, item in attributes.items():
            if name != "_compiled_call_impl":  # `Module.compile()` binds it to the original
                own_attributes(new)[name] = self.copy(item)
        return new

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        closure = tuple(map(self.copy, function.__closure__ or ()))
        new = types.FunctionType(function.__code__, function.__globals__, closure=closure)
        new = self._copies.setdefault(id(function), new)
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, name, getattr(function, name))
        new.__defaults__ = self.copy(function.__defaults__)
        new.__kwdefaults__ = self.copy(function.__kwdefaults__)
        return self._fill_attributes(function, new)

    def _copy_object(self, value: Any) -> object:
        """A container or a plain object: a shallow copy, whose contents are then copied in turn."""
        kind = type(value)
        if kind in _CONTAINERS and not value and not own_attributes(value):
            return copy.copy(value)  # each module has a dozen of these for its hooks
        try:
            if hasattr(kind, "__del__") or home_of(kind).startswith("torch.distributed"):
                raise TypeError("it has a part outside Python")
            if not self._to_copy.isdisjoint(map(id, _held_out_of_reach(value))):
                raise TypeError("it has no attributes to replace")
            new = copy.copy(value)
            if new is value:
                raise TypeError("it is its own copy")
        except Exception as error:
            self._refuse(f"a {kind.__name__} refers to it and cannot follow ({describe(error)})")
            return value
        self._fill_attributes(value, self._register(value, new))
        for slot in _slots(value):
            slot.__set__(new, self.copy(slot.__get__(value)))
        if isinstance(value, dict | list | set | collections.deque):
            self._fill_container(value, new)
        return new

    def _fill_container(self, container: Any, new: Any) -> None:
        # The methods of Python's own class, since a user's subclass may be frozen.
        base: Any = next(kind for kind in type(container).__mro__ if kind in _CONTAINERS)
        base.clear(new)
        if isinstance(container, dict):
            for key, item in base.items(container):
                base.__setitem__(new, self.copy(key), self.copy(item))
        else:
            add = set.update if base is set else base.extend
            add(new, [self.copy(item) for item in container])


def _referring_to(owned: set[int], reached: Iterable[tuple[object, list[object]]]) -> set[int]:
    """`owned`, and the ids of all that can reach one of those."""
    referrers: dict[int, list[int]] = defaultdict(list)
    for value, held in reached:
        for part in held:
            referrers[id(part)].append(id(value))
    found, pending = set(owned), list(owned)
    while pending:
        for referrer in referrers[pending.pop()]:
            if referrer not in found:
                found.add(referrer)
                pending.append(referrer)
    return found


def _tensors_named_by_methods(root: nn.Module) -> set[int]:
    """The ids of the tensors that the model's code reads as globals, so that no alias would do."""
    return {
        id(value)
        for method in methods_in(root)
        for name, value in globals_named(method).items()
        if issubclass(type(value), torch.Tensor) and mentions_of(method.__code__).reads_global(name)
    }


def _is_state(value: object) -> bool:
    """Whether running a model could change the value. What is callable is taken for a hook."""
    kind = type(value)
    if issubclass(kind, torch.Tensor | nn.Module | types.SimpleNamespace):
        return True
    return not issubclass(kind, type) and not is_library(kind) and not callable(value)


def _held_out_of_reach(value: object) -> list[object]:
    """What an object refers to, but not through an attribute or an item that can be replaced."""
    attributes = own_attributes(value)
    in_reach = [attributes, *attributes.values(), *(slot.__get__(value) for slot in _slots(value))]
    if isinstance(value, dict):
        in_reach += [*dict.keys(value), *dict.values(value)]
    elif isinstance(value, list | set | collections.deque):
        in_reach += value
    ids = set(map(id, in_reach))
    return [part for part in referents(value) if id(part) not in ids]


def _slots(value: object) -> list[types.MemberDescriptorType]:
    slots = []
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                slots.append(member)
    return slots


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor)
    data = tensor.detach().clone()
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
