"""The modes that code may ask for: `training`, gradients, autocast, and which tracer is running.

A proof gets the real answers, and holds while those stay the same. A mode is named by the code that
asks for it, such as "torch.is_grad_enabled()", or by its path, such as "norm.training".
"""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping
from contextvars import ContextVar

import torch
from torch import nn

from ..graph.nodes.dialects import fetch
from ..introspection.library import home_of

Modes = Mapping[str, bool]

SCRIPTING = "torch.jit.is_scripting()"
DYNAMO = "torch.compiler.is_dynamo_compiling()"
# Answers that take the place of the real ones, while `symbolic_trace` tries which of them matter.
ASSUMED: ContextVar[Modes] = ContextVar("assumed", default=types.MappingProxyType({}))

# By their homes and names, since `torch.onnx` is slow to import: where users find each.
_QUERIES = {
    ("torch._jit_internal", "is_scripting"): "torch.jit",
    ("torch.jit._trace", "is_tracing"): "torch.jit",
    ("torch.compiler", "is_compiling"): "torch.compiler",
    ("torch.compiler", "is_dynamo_compiling"): "torch.compiler",
    ("torch.compiler", "is_exporting"): "torch.compiler",
    ("torch.onnx", "is_in_onnx_export"): "torch.onnx",
    ("torch", "is_grad_enabled"): "torch",
    ("torch", "is_inference_mode_enabled"): "torch",
    ("torch", "is_autocast_enabled"): "torch",
}


def query_name(value: object) -> str | None:
    """Return the public name of a function that tells a mode; None for any other value."""
    if type(value) not in (types.FunctionType, types.BuiltinFunctionType):
        return None
    name = value.__name__  # type: ignore[attr-defined]
    package = _QUERIES.get((home_of(value), name))
    return package and f"{package}.{name}"


def current_modes() -> dict[str, bool]:
    """Ask every query. Most answers belong to the thread, and a proof may run on another one."""
    modes = {"torch.onnx.is_in_onnx_export()": False}
    for (_, name), package in _QUERIES.items():
        if package in sys.modules:
            modes[f"{package}.{name}()"] = getattr(sys.modules[package], name)()
    for device in ("cpu", "cuda"):
        modes[f"torch.is_autocast_enabled({device!r})"] = torch.is_autocast_enabled(device)
    return {**modes, **ASSUMED.get()}


def is_training_flag(mode: str) -> bool:
    return mode.endswith("training")


def answer(module: nn.Module, mode: str, known: Modes) -> bool:
    """Return what `module` finds when it asks for a mode. `known` has the answers to queries."""
    return known[mode] if mode in known else fetch(module, mode)
