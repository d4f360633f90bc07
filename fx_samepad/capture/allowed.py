"""Which of torch's, numpy's and Python's code may run during a proof.

The lists say what is allowed. Any other function may read what no proof can check (`time.time`) or
have a side effect (`random.random`, `print`), so a call of it refuses before it is made.
"""

from __future__ import annotations

import builtins
import functools
import math
import types

import numpy as np
import torch
import torch.nn.functional as F

from ..introspection.library import home_of, is_library

# Modules whose functions either only compute, or report to the recorder before they do anything.
_HARMLESS_MODULES = frozenset(
    "math cmath operator _operator itertools functools _functools collections collections.abc "
    "numbers fractions typing types torch.functional torch.nn.functional torch._C._nn "
    "torch._C._linalg torch._C._fft torch._C._special torch._tensor".split()
)
_HARMLESS_PACKAGES = ("torch.nn.modules.", "torch._ops.")
_HARMLESS_BUILTINS = (
    "abs all any bool callable complex dict divmod enumerate filter float frozenset getattr "
    "hasattr int iter len list map max min next object pow range reversed round set setattr slice "
    "sorted str sum tuple zip"
)
_HARMLESS_NUMPY = (
    "all amax amin any arange argmax argmin around array asarray clip concatenate cumprod cumsum "
    "diff flip full max mean min ndarray ones prod ravel repeat reshape round stack sum tile where "
    "zeros"
)
_HARMLESS = frozenset(
    id(function)
    for function in (
        *(getattr(builtins, name) for name in _HARMLESS_BUILTINS.split()),
        *(getattr(np, name) for name in _HARMLESS_NUMPY.split()),
        *(torch.Tensor, torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo),
        *(torch._assert, torch.sym_max, torch.sym_min, torch.sym_int, torch.sym_float),
        *(torch.nn.Parameter, torch.fx.Proxy, torch.SymInt, torch.jit.annotate),
    )
)

# Export swaps `max`, `min` and `math.pow` for functions of its own while it runs.
_AS_IMPORTED = {module: dict(vars(module)) for module in (builtins, math)}
# Decorators and context managers, whose code is followed like the user's.
_FOLLOWED = (
    "contextlib",
    "torch.utils._contextlib",
    "torch.autograd.grad_mode",
    "torch.amp.autocast_mode",
)
# The context managers that a graph enters as the code did, each with its public name.
_SWITCHES = {
    id(kind): f"torch.{kind.__name__}"
    for kind in (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.set_grad_enabled)
}


def is_harmless(function: object) -> bool:
    """Whether a library's function or class may be handed to captured code as it is."""
    if id(function) in _HARMLESS or isinstance(function, np.ufunc):
        return True
    if isinstance(function, type) and issubclass(function, BaseException | np.generic):
        return True
    name = getattr(function, "__qualname__", "")
    if name.startswith(("_VariableFunctionsClass.", "TensorBase.", "boolean_dispatch.")):
        return True  # torch's ops, Tensor's methods, and the max pools
    home = home_of(function)
    return home in _HARMLESS_MODULES or home.startswith(_HARMLESS_PACKAGES)


def module_attribute(module: types.ModuleType, name: str) -> object:
    """Return an attribute of a Python module, as it is when no tracer is running."""
    unpatched = _AS_IMPORTED.get(module, {})
    return unpatched[name] if name in unpatched else getattr(module, name)


def is_followed(code: type | types.FunctionType) -> bool:
    """Whether a proof runs this function or class on stand-ins."""
    return not is_library(code) or home_of(code) in _FOLLOWED


def switch_name(kind: object) -> str | None:
    """Return the name of a context manager that switches gradients or autocast."""
    if isinstance(kind, type) and issubclass(kind, torch.autocast) and is_library(kind):
        return f"{kind.__module__}.{kind.__name__}"  # some devices have a class of their own
    return _SWITCHES.get(id(kind))


def is_op(function: object) -> bool:
    """Whether a function is one of torch's ops, which a graph can name."""
    return type(function).__name__ in ("OpOverload", "OpOverloadPacket") or id(function) in _ops()


@functools.cache
def _ops() -> set[int]:
    homes = (F, torch, torch.linalg, torch.fft, torch.special)
    return {id(value) for home in homes for value in vars(home).values() if callable(value)}
