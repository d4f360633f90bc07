"""Copies of a model that can be edited or run while the model itself stays untouched.

`copy.deepcopy` does not serve: it fails under the old `weight_norm`, and it clones the objects
that hooks write to. This file is the one that reads `nn.Module`'s private dictionaries of hooks.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import fx, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from .errors import SamePadError, describe

M = TypeVar("M", bound=nn.Module)

_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_SETTINGS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)


def twin(module: M) -> M:
    """New module objects around the same tensors, hooks and attribute values."""
    if not isinstance(module, nn.Module):
        kind = type(module).__name__
        raise TypeError(f"expected an nn.Module, a GraphModule or an ExportedProgram, not {kind}")
    if is_compiled(module):
        raise TypeError("this model is scripted or compiled already; convert the original first")
    return _Copier(lambda tensor: tensor).run(module)


def sandbox(value: Any) -> Any:
    """A twin of modules or inputs with tensors of its own, so that running it changes nothing."""
    return _Copier(_clone).run(value)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor)
    data = tensor.detach().clone()
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


class _Copier:
    def __init__(self, tensor: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._tensor = tensor
        self._copies: dict[int, Any] = {}

    def run(self, root: Any) -> Any:
        # Shells first: a bound method or a plain list may refer to any module of the tree.
        modules = list(root.modules()) if isinstance(root, nn.Module) else []
        for module in modules:
            self._copies[id(module)] = _shell(module)
        for module in reversed(modules):  # a graph's code is generated with its subgraphs in place
            self._fill(module, self._copies[id(module)])
        return self._copy(root)

    def _fill(self, module: nn.Module, new: nn.Module) -> None:
        if new is module or vars(new):
            return
        vars(new).update({name: self._copy(value) for name, value in vars(module).items()})
        vars(new).pop("_compiled_call_impl", None)  # `Module.compile()` binds it to the original
        if isinstance(module, fx.GraphModule) and isinstance(new, fx.GraphModule):
            new.graph = copy_graph(module.graph)

    def _copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            new = self._copy_once(value)
            if new is value:
                return value
            self._copies[id(value)] = new
        return self._copies[id(value)]

    def _copy_once(self, value: Any) -> Any:
        kind = type(value)
        new: Any
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if kind in (dict, OrderedDict):
            new = self._copies[id(value)] = kind()
            new.update({key: self._copy(item) for key, item in value.items()})
            return new
        if kind is list:
            new = self._copies[id(value)] = []
            new.extend(map(self._copy, value))
            return new
        if kind is set:
            return set(value)
        if kind is tuple:
            return tuple(map(self._copy, value))
        if kind is types.MethodType and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self._copy(value.__self__))
        if kind is functools.partial:
            args = map(self._copy, value.args)
            return functools.partial(self._copy(value.func), *args, **value.keywords)
        if kind is RemovableHandle:
            handle = copy.copy(value)
            handle.hooks_dict_ref = self._copy(value.hooks_dict_ref)
            handle.extra_dict_ref = self._copy(value.extra_dict_ref)
            return handle
        if kind is weakref.ref and type(value()) is OrderedDict:
            return weakref.ref(self._copy(value()))
        if kind.__name__ == "_WrappedHook" and value.with_module:
            return kind(value.hook, self._copy(value.module()))
        return value


def is_compiled(module: nn.Module) -> bool:
    """A scripted or compiled module runs code that a twin cannot redirect, so it is shared."""
    return isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules


def _shell(module: nn.Module) -> nn.Module:
    if is_compiled(module):
        return module
    kind = type(module)
    if isinstance(module, fx.GraphModule):
        return kind.__new__(kind)  # each GraphModule needs a class of its own
    if parametrize.is_parametrized(module):
        kind = _parametrized(kind, plain_class(module))
    return object.__new__(kind)


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """Copy the nodes under their own names; `deepcopy` renames those that shadow a builtin."""
    new = copy.deepcopy(graph)
    for old_node, new_node in zip(graph.nodes, new.nodes, strict=True):
        new_node.name = old_node.name
    return new


def plain_class(module: nn.Module) -> Any:
    return parametrize.type_before_parametrizations(module)


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Make a twin an instance of `kind`, keeping its parametrizations."""
    parametrized = parametrize.is_parametrized(module)
    module.__class__ = _parametrized(type(module), kind) if parametrized else kind


def _parametrized(old: type, base: type) -> type[Any]:
    return type(f"Parametrized{base.__name__}", (base,), dict(vars(old)))


def weight_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The pre-hooks that recompute `.weight`. They never look at the input."""
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _WEIGHT_HOOKS)]


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _CALL_HOOKS)


def is_observed(module: nn.Module) -> bool:
    """Whether a hook would notice if the module's input or output changed."""
    hooks = sum(len(getattr(module, name)) for name in _CALL_HOOKS)
    return hooks > len(weight_hooks(module)) + hasattr(module, "_initialize_hook")


def carry_observers(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the hooks that see `source`'s inputs and outputs."""
    for name in _CALL_HOOKS:
        hooks = getattr(source, name).items()
        kept = OrderedDict((key, h) for key, h in hooks if not isinstance(h, _WEIGHT_HOOKS))
        setattr(target, name, kept)
    for name in _HOOK_SETTINGS:
        setattr(target, name, copy.copy(getattr(source, name)))


def intercept_calls(module: nn.Module, handler: Callable[..., Any]) -> None:
    """Have calls of a twin go to `handler`, without patching its class for everyone."""
    vars(module)["_call_impl"] = handler


def watch_training(module: nn.Module, answer: Callable[[], bool]) -> None:
    """Have `answer` say whether a twin is training, each time that it is asked."""

    class Buffers(dict[str, Any]):
        def __contains__(self, name: object) -> bool:
            return name == "training" or super().__contains__(name)

        def __missing__(self, name: str) -> bool:
            return answer()

    # With no such attribute, `Module.__getattr__` looks among the buffers.
    del vars(module)["training"]
    vars(module)["_buffers"] = Buffers(module._buffers)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Run a sandbox without gradients, and leave the random state as it was."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices), torch.no_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def run_example(run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Call a sandbox on copies of the user's example inputs."""
    try:
        with rehearsal():
            return run(*sandbox(args))
    except Exception as error:
        raise SamePadError(f"the model rejects the example inputs: {describe(error)}") from error
