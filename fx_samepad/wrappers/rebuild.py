"""A subclass whose `forward` is written from proved graphs. The module keeps all of its state."""

from __future__ import annotations

import functools
import hashlib
import inspect
import linecache
import math
import operator
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from ..copies import change_class, plain_class
from ..core.sizes import Unprovable
from .merge import Branch
from .probe import source_path
from .targets import path_of

_INFIX = {
    getattr(operator, name): sign
    for name, sign in zip(
        "add sub mul truediv floordiv mod pow matmul gt lt ge le eq ne and_ or_ xor".split(),
        "+ - * / // % ** @ > < >= <= == != & | ^".split(),
        strict=True,
    )
}


def is_rebuilt(module: nn.Module) -> bool:
    return hasattr(module, "_samepad_source")


def reads_training(module: nn.Module) -> bool:
    return ".training:" in getattr(module, "_samepad_source", "")


def write_forward(module: nn.Module, variants: Sequence[fx.Graph], choice: Branch | int) -> str:
    signature = inspect.signature(module.forward, follow_wrapped=False)
    parameters = [
        parameter.replace(annotation=_annotation(parameter), default=_default(parameter))
        for parameter in signature.parameters.values()
    ]
    listed = str(inspect.Signature(parameters))[1:-1]
    return "\n".join([f"def forward(self, {listed}):", *_body(variants, choice, "    "), ""])


def install(module: nn.Module, source: str) -> None:
    vars(module).pop("forward", None)
    change_class(module, _subclass(plain_class(module), source))


def revive(base: Any, source: str) -> nn.Module:
    """Stored models name this function. Keep its path, its arguments and the source's globals."""
    return object.__new__(_subclass(base, source))


@functools.lru_cache(maxsize=1024)
def _subclass(base: type[nn.Module], source: str) -> type[nn.Module]:
    # TorchScript and tracebacks read a function's source through `linecache`.
    filename = f"<fx_samepad {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"torch": torch, "math": math, "operator": operator, "Optional": typing.Optional}
    scope["__name__"] = "samepad_generated"
    exec(compile(source, filename, "exec", dont_inherit=True), scope)

    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:
        return revive, (base, source), self.__getstate__()

    members = {"forward": scope["forward"], "__reduce_ex__": reduce, "_samepad_source": source}
    return type(base)(base.__name__, (base,), members | {"__module__": __name__})  # type: ignore[misc]


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _annotation(parameter: inspect.Parameter) -> Any:
    """TorchScript takes an argument with no annotation for a tensor."""
    written = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    if parameter.default is None or "None" in str(parameter.annotation) or written == "Optional":
        return _Text("Optional[torch.Tensor]")
    name = written if parameter.default is parameter.empty else type(parameter.default).__name__
    return _Text(name) if name in ("int", "float", "bool") else parameter.empty


def _default(parameter: inspect.Parameter) -> Any:
    default = parameter.default
    return default if default is parameter.empty else _Text(_literal(default, {}))


def _body(variants: Sequence[fx.Graph], choice: Branch | int, indent: str) -> list[str]:
    if isinstance(choice, Branch):
        return [
            f"{indent}if {choice.condition}:",
            *_body(variants, choice.then, f"{indent}    "),
            f"{indent}else:",
            *_body(variants, choice.otherwise, f"{indent}    "),
        ]
    names: dict[fx.Node, str] = {}
    lines = []
    for node in variants[choice].nodes:
        if node.op in ("placeholder", "get_attr"):
            names[node] = node.target if node.op == "placeholder" else source_path(node.target)
        elif node.op == "output":
            lines.append(f"return {_literal(node.args[0], names)}")
        elif node.target is operator.setitem:
            lines.append(f"{_subscript(node, names)} = {_literal(node.args[2], names)}")
        else:
            text, names[node] = _expression(node, names), f"{_stem(node)}_v{choice}"
            lines.append(f"{names[node]} = {text}")
        # An eager call frees a tensor only when its name goes. TorchScript cannot in a branch.
        for operand in node.all_input_nodes if node.op != "output" and len(variants) == 1 else ():
            is_local = operand.op not in ("placeholder", "get_attr")
            if is_local and all(user in names or user is node for user in operand.users):
                lines.append(f"del {names[operand]}")
        names.setdefault(node, "")
    return [indent + line for line in lines]


def _stem(node: fx.Node) -> str:
    """A container's children are named by digits."""
    name = node.name.strip("_")
    return name if name.isidentifier() else f"child_{name}"


def _expression(node: fx.Node, names: dict[fx.Node, str]) -> str:
    if node.target is operator.getitem:
        return _subscript(node, names)
    args = [_literal(value, names) for value in node.args]
    keywords = [f"{key}={_literal(value, names)}" for key, value in node.kwargs.items()]
    if node.op == "call_module":
        return f"{source_path(str(node.target))}({', '.join(args + keywords)})"
    if node.op == "call_method":
        return f"{args[0]}.{node.target}({', '.join(args[1:] + keywords)})"
    if node.target in _INFIX:
        return f"({args[0]}) {_INFIX[node.target]} ({args[1]})"
    if node.target is operator.neg:
        return f"-{args[0]}"
    if node.target is getattr:
        return f"{args[0]}.{node.args[1]}"
    return f"{path_of(node.target)}({', '.join(args + keywords)})"


def _subscript(node: fx.Node, names: dict[fx.Node, str]) -> str:
    def part(index: Any) -> str:
        if not isinstance(index, slice):
            return _literal(index, names)
        ends = index.start, index.stop, *([] if index.step is None else [index.step])
        return ":".join("" if end is None else _literal(end, names) for end in ends)

    index = node.args[1]
    text = ", ".join(map(part, index)) + "," if isinstance(index, tuple) and index else part(index)
    return f"{_literal(node.args[0], names)}[{text}]"


def _literal(value: Any, names: dict[fx.Node, str]) -> str:
    if isinstance(value, fx.Node):
        return names[value]
    if isinstance(value, tuple | list):
        items = "".join(f"{_literal(item, names)}, " for item in value).rstrip()
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(v, names)}" for key, v in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if isinstance(value, slice | type):
        raise Unprovable(f"it passes on a {type(value).__name__}")
    return "..." if value is Ellipsis else repr(value)
