"""What the layers and a converted `forward` need from Dynamo, which takes a second to import."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])

_UNTIL_COMPILED = contextlib.ExitStack()
_LENT: list[Any] = []  # Dynamo compiles one function at a time
_ENCLOSURE = """\
def enclose({names}):
{code}
    return {function}
"""


def constant_result(function: Function) -> Function:
    """Have Dynamo call `function` instead of tracing it, as `assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def lend(value: object) -> None:
    """Hand the real object to the next function with a constant result, which calls `borrow`.

    As an argument of that function, torch 2.9 rejects a module, and later releases guard on its id.
    """
    from torch._dynamo.comptime import comptime

    comptime(_note_lent)


def _note_lent(frame: Any) -> None:
    variable = frame.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _LENT.append(variable.realize().value)


def borrow() -> Any:
    return _LENT.pop()


def define(function: str, code: str, names: Mapping[str, object]) -> Any:
    """Run code that uses `names`, and return the function that it defines.

    The names reach it as closure variables. Dynamo names made-up globals anew each time that it
    starts over, and so would start over again for each float that it finds in them.
    """
    body = textwrap.indent(code, "    ")
    code = _ENCLOSURE.format(names=", ".join(names), code=body, function=function)
    # TorchScript and tracebacks read a function's text through `linecache`.
    filename = f"<fx_samepad {hashlib.sha256(code.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {}
    exec(compile(code, filename, "exec", dont_inherit=True), scope)
    return scope["enclose"](**names)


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
