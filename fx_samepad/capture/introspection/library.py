"""Which code is not the user's, and which of that may run during a proof.

The list says what is allowed. Any other function of torch, numpy or Python may read ambient state
(`torch.is_grad_enabled`, `time.time`) or change it (`random.random`, `print`), so a call refuses.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
import types

import numpy as np
import torch
import torch.nn.functional as F

_LIBRARIES = frozenset({"torch", "numpy"}) | sys.stdlib_module_names
_HEAP_TYPE = 1 << 9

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
# By their homes and names, since `torch.onnx` is slow to import: the code that calls each.
_TRACER_QUERIES = {
    ("torch._jit_internal", "is_scripting"): "torch.jit.is_scripting()",
    ("torch.jit._trace", "is_tracing"): "torch.jit.is_tracing()",
    ("torch.compiler", "is_compiling"): "torch.compiler.is_compiling()",
    ("torch.compiler", "is_dynamo_compiling"): "torch.compiler.is_dynamo_compiling()",
    ("torch.compiler", "is_exporting"): "torch.compiler.is_exporting()",
    ("torch.onnx", "is_in_onnx_export"): "torch.onnx.is_in_onnx_export()",
}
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

# Where generated code finds each function again.
_HOMES = {
    "torch.nn.functional.": F,
    "torch.": torch,
    "torch.linalg.": torch.linalg,
    "torch.fft.": torch.fft,
    "torch.special.": torch.special,
    "operator.": operator,
    "math.": math,
    "": builtins,
}


def home_of(value: object) -> str:
    """The name of the Python module that a function, class or module belongs to."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))  # `functools.wraps` copies `__module__`
    if isinstance(value, types.ModuleType):
        return str(vars(value).get("__name__"))
    return str(getattr(value, "__module__", None))


def is_library(value: object) -> bool:
    """Whether a function, class or Python module is torch's, numpy's, Python's or our own."""
    home = home_of(value)
    # `exec` with bare globals labels a user's classes as builtins too.
    if home == "builtins" and isinstance(value, type):
        return not value.__flags__ & _HEAP_TYPE
    return home.partition(".")[0] in _LIBRARIES or home.startswith("fx_samepad.nn")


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


def tracer_query(value: object) -> str | None:
    """The code of a call, if this is a function that says whether a tracer is running."""
    if type(value) is not types.FunctionType:
        return None
    return _TRACER_QUERIES.get((home_of(value), value.__name__))


def path_of(function: object) -> str | None:
    """The code that names a function, if it is one of torch's ops or of Python's."""
    if type(function).__name__ in ("OpOverload", "OpOverloadPacket"):
        return f"torch.ops.{function}"
    return _paths().get(id(function))


@functools.cache
def _paths() -> dict[int, str]:
    paths: dict[int, str] = {}
    for prefix, home in _HOMES.items():
        for name, value in sorted(vars(home).items()):
            if callable(value) and not name.startswith("__"):
                paths.setdefault(id(value), prefix + name)
    return paths
