"""What the layers and a generated `forward` need from Dynamo, which takes a second to import."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])

_UNTIL_COMPILED = contextlib.ExitStack()


def constant_result(function: Function) -> Function:
    """Have Dynamo call `function` instead of tracing it, as `assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_result
def is_exporting() -> bool:
    """Dynamo in torch 2.9 would answer yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def keep_every_guard() -> None:
    """Have the compilation that is under way check all of its guards at each call.

    torch 2.9 skips the guards under a module whose own `__dict__` is unchanged, and so misses an
    edit of a child.
    """
    if torch.compiler.is_dynamo_compiling():
        turn_shortcut_off()


@constant_result
def turn_shortcut_off() -> bool:
    config = torch._dynamo.config
    if config.use_recursive_dict_tags_for_guards:
        until_compiled(config.patch(use_recursive_dict_tags_for_guards=False))
    return True


def until_compiled(context: contextlib.AbstractContextManager[object]) -> None:
    """Enter a context, and leave it when the compilation that is under way has ended."""
    _UNTIL_COMPILED.enter_context(context)
    callbacks = torch._dynamo.callback_handler
    if _restore not in callbacks.end_callbacks:
        callbacks.register_end_callback(_restore)


def _restore(_compilation: object) -> None:
    _UNTIL_COMPILED.close()
