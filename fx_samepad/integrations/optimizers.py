"""Stopping an optimizer that holds one model's parameters while the gradients go to the other's.

A result has parameters of its own, so such an optimizer would train nothing. One hook on every
optimizer's step looks for that. It keeps no model alive. It also holds no weak reference to a
module's parameter, since `torch.utils.swap_tensors` rejects a tensor that has one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..errors import SamePadError

# Lists the parameters that a model has now. Nothing is left of a model that is gone.
Parameters = Callable[[], list[Tensor]]

_PAIRS: list[_Pair] = []


class Original:
    """What is noted of a model before it is converted."""

    def __init__(self, model: nn.Module | ExportedProgram) -> None:
        self.name, self.parameters = type(model).__name__, _parameters_of(model)
        # An optimizer keeps the parameters after their model is gone. Their memory tells them.
        self.memory = weakref.WeakSet(_memory_of(self.parameters()))
        self._old_gradients = weakref.WeakKeyDictionary(
            (memory, gradient._version)
            for gradient in _gradients_of(self.parameters())
            for memory in _memory_of([gradient])
        )

    def guard_optimizers(self, result: nn.Module | ExportedProgram) -> None:
        """From now on, a step raises if its optimizer is for the wrong one of the two models."""
        _hook_every_step()
        _PAIRS[:] = [pair for pair in _PAIRS if pair.can_be_confused()]
        _PAIRS.append(_Pair(self, _parameters_of(result)))

    def got_gradients(self, parameters: Iterable[Tensor]) -> bool:
        """Whether a backward pass has reached these since the conversion and the last zeroing."""
        for gradient in _gradients_of(parameters):
            versions = [self._old_gradients.get(memory) for memory in _memory_of([gradient])]
            if gradient._version not in versions and gradient.any():
                return True
        return False


class _Pair:
    def __init__(self, original: Original, result: Parameters) -> None:
        self._original, self._result = original, result

    def can_be_confused(self) -> bool:
        """Whether the result is alive, and the original or an optimizer of it."""
        return bool(self._result() and (self._original.parameters() or self._original.memory))

    def check(self, optimized: list[Tensor]) -> None:
        original = self._original
        models = original.parameters(), self._result()
        known = {id(parameter) for model in models for parameter in model}
        related = [
            parameter
            for parameter in optimized
            if id(parameter) in known or not original.memory.isdisjoint(_memory_of([parameter]))
        ]
        held = set(map(id, related))
        others = [model for model in models if held.isdisjoint(map(id, model))]
        is_other_trained = related and any(map(original.got_gradients, others))
        if is_other_trained and not original.got_gradients(related):
            raise SamePadError(
                f"this optimizer trains nothing of {original.name}: a converted model has its own "
                "parameters, and the gradients went to the model that the optimizer was not built "
                "from. Build it from the model that you call, after the conversion, or convert "
                "with inplace=True, which keeps every parameter unless kernels are mirrored."
            )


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


def _parameters_of(model: nn.Module | ExportedProgram) -> Parameters:
    """The user may keep only a child of a module, or only the `module()` of a program."""
    if isinstance(model, ExportedProgram):
        references = list(map(weakref.ref, model.parameters()))
        return lambda: [parameter for ref in references if (parameter := ref()) is not None]
    holders = weakref.WeakSet(module for module in model.modules() if module._parameters)
    return lambda: [p for module in holders for p in module._parameters.values() if p is not None]


def _gradients_of(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    return (p.grad for p in parameters if p.is_leaf and p.grad is not None)


def _memory_of(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    """A sparse or a lazy tensor has no memory to name."""
    dense = [x for x in tensors if x.layout is torch.strided and not nn.parameter.is_lazy(x)]
    return [tensor.untyped_storage() for tensor in dense]
