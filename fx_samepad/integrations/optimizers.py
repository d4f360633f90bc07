"""Stopping an optimizer that does not train a converted model as it would train the original.

A result has parameters of its own, and one hook on every optimizer's step looks for what that
breaks. It keeps no model alive. It also holds no weak reference to a module's parameter, since
`torch.utils.swap_tensors` rejects a tensor that has one.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.export import ExportedProgram
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..errors import SamePadError

T = TypeVar("T")

_PAIRS: list[_Pair] = []
_STEPS_SEARCHED = 3  # later ones neither wait for a GPU nor go through all objects
_IN_PLACE = "convert with inplace=True, which keeps every parameter unless kernels are mirrored"


class _Model:
    """The parameters that a model has now. The user may keep only a child of it."""

    def __init__(self, model: nn.Module | ExportedProgram) -> None:
        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        self._holders = weakref.WeakSet(module for module in modules if module._parameters)
        # A program's `module()` outlives it. Export has taken weak references to these already.
        self._loose = [] if modules else list(map(weakref.ref, model.parameters()))

    def parameters(self) -> list[Tensor]:
        stored = [p for module in self._holders for p in module._parameters.values()]
        stored += [reference() for reference in self._loose]
        return [parameter for parameter in stored if parameter is not None]


class Original(_Model):
    """What is noted of a model before it is converted."""

    def __init__(self, model: nn.Module | ExportedProgram) -> None:
        super().__init__(model)
        self.name, parameters = type(model).__name__, list(model.parameters())
        self._first_ids = _ids(parameters)
        # An optimizer keeps the parameters after their model is gone. Storages identify them.
        self.storages = weakref.WeakSet(_storages_of(parameters))
        self._seen: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._seen = weakref.WeakKeyDictionary()
        self.note_gradients(parameters)
        is_distributed = distributed.is_available() and distributed.is_initialized()
        wrappers = _instances_of(nn.parallel.DistributedDataParallel) if is_distributed else ()
        self.wrappers = weakref.WeakSet(wrappers)

    def guard_optimizers(self, result: nn.Module | ExportedProgram) -> None:
        """Make each later step raise if its optimizer is for the wrong one of the two models."""
        _hook_every_step()
        own = _ids(self.parameters())
        earlier = [pair.original for pair in _PAIRS if own & _ids(pair.result.parameters())]
        _PAIRS[:] = [pair for pair in _PAIRS if pair.result.parameters()]
        if _ids(result.parameters()) - self._first_ids:  # none is new with `inplace=True`
            _PAIRS.extend(_Pair(original, _Model(result)) for original in (*earlier, self))

    def note_gradients(self, parameters: Iterable[Tensor]) -> None:
        for gradient in _gradients_of(parameters):
            self._seen.update(dict.fromkeys(_storages_of([gradient]), gradient._version))

    def got_gradients(self, parameters: Iterable[Tensor]) -> bool:
        """Whether a backward pass has reached these since they were noted or zeroed."""
        for gradient in _gradients_of(parameters):
            versions = [self._seen.get(storage) for storage in _storages_of([gradient])]
            if gradient._version not in versions and (gradient.is_meta or gradient.any()):
                return True
        return False


class _Pair:
    """An original and a result of it, whose gradients are checked at each step."""

    def __init__(self, original: Original, result: _Model) -> None:
        self.original, self.result = original, result
        self._steps = 0
        self._has_lost_gradients = False  # at the step before

    def check(self, optimized: list[Tensor]) -> None:
        models = self.original.parameters(), self.result.parameters()
        in_original, in_result = map(_ids, models)
        known = in_original | in_result
        related = [p for p in optimized if id(p) in known or self._shares_storage(p)]
        if related:
            self._check_holders(related, in_result - in_original)
            self._check_gradients(related, models)

    def _shares_storage(self, parameter: Tensor) -> bool:
        return not self.original.storages.isdisjoint(_storages_of([parameter]))

    def _check_holders(self, related: list[Tensor], new: set[int]) -> None:
        """Raise if something outside the model, such as DDP, still holds the original's weights."""
        name = self.original.name
        if any(new & _ids(wrapper.parameters()) for wrapper in self.original.wrappers):
            raise SamePadError(
                f"DistributedDataParallel does not average the gradients of {name}, which was "
                f"converted after it was wrapped. Convert it first, or {_IN_PLACE}."
            )
        old = {p.data_ptr() for p in related if id(p) not in new and self._shares_storage(p)}
        if old and any(p.data_ptr() in old for p in related if id(p) in new and p.numel()):
            raise SamePadError(
                f"this optimizer steps a weight of {name} twice: it holds both the original's "
                "parameter and the converted model's, as it does if the weight was tied to one "
                f"outside. Convert the whole model, or {_IN_PLACE}."
            )

    def _check_gradients(self, related: list[Tensor], models: Iterable[list[Tensor]]) -> None:
        """Raise if the gradients went to the other model. One such pass may be a comparison."""
        original, held = self.original, _ids(related)
        own: list[Tensor] = list(related)
        others: list[Tensor] = []
        for model in models:
            if held.isdisjoint(map(id, model)):
                others += model
            else:
                own += model
        self._steps += 1
        if self._steps <= _STEPS_SEARCHED and not original.got_gradients(own):
            # A quantizer puts the result's parameters into modules of its own.
            strangers = [p for p in _instances_of(nn.Parameter) if self._shares_storage(p)]
            own_ids = _ids(own)
            others += [p for p in strangers if id(p) not in own_ids]
        if not others:
            return
        lost_before = self._has_lost_gradients
        self._has_lost_gradients = original.got_gradients(others)
        if self._has_lost_gradients and (lost_before or not original.got_gradients(own)):
            raise SamePadError(
                f"this optimizer trains nothing of {original.name}: a converted model has its own "
                "parameters, and the gradients went to the model that the optimizer was not built "
                f"from. Build it from the converted model if you call that, or {_IN_PLACE}."
            )
        original.note_gradients(related + others)


@functools.cache
def _hook_every_step() -> None:
    # After the step, because one that takes a closure runs the backward pass itself.
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    is_compiled = torch.compiler.is_dynamo_compiling()
    (torch.compiler.disable(_check) if is_compiled else _check)(optimizer)


def _check(optimizer: Optimizer) -> None:
    optimized = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for pair in list(_PAIRS):
        pair.check(optimized)


def _instances_of(kind: type[T]) -> list[T]:
    """Search all live objects, which is slow. `isinstance` would also wake a lazy proxy."""
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]


def _ids(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(id, tensors))


def _gradients_of(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    return (p.grad for p in parameters if p.is_leaf and p.grad is not None)


def _storages_of(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    """The storage of each tensor, but for sparse and lazy ones, which have none."""
    dense = [x for x in tensors if x.layout is torch.strided and not nn.parameter.is_lazy(x)]
    return [tensor.untyped_storage() for tensor in dense]
