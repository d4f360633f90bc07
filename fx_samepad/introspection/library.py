"""Which code is not the user's."""

from __future__ import annotations

import sys
import types

_LIBRARIES = (frozenset({"torch", "numpy"}) | sys.stdlib_module_names) - {"__main__"}
_HEAP_TYPE = 1 << 9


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
