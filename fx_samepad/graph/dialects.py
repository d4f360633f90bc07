"""The ops that the pass knows, in each kind of graph, and the names of their arguments."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from ..copies import is_observed
from ..nn.plain import runs_as

aten = torch.ops.aten

# In `meta`: something outside the graph refers to this node's value.
FIXED = "samepad_fixed"

_CONV = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0}
_POOL = {"input": None, "kernel_size": None, "stride": (), "padding": 0}
_MAX = _POOL | {"dilation": 1, "ceil_mode": False}
_AVG = _POOL | {"ceil_mode": False, "count_include_pad": True}
_GENERAL = _CONV | {"dilation": 1, "transposed": False, "output_padding": 0, "groups": 1}


class Op(NamedTuple):
    kind: str
    rank: int | None
    parameters: dict[str, Any]
    indices: bool = False


class PadOp(NamedTuple):
    parameters: dict[str, Any]
    mode: str | None = None


WINDOW_OPS: dict[Any, Op] = dict.fromkeys(
    (torch.convolution, aten.convolution, aten.convolution.default), Op("conv", None, _GENERAL)
)
WITH_INTEGERS: dict[Any, Any] = {}
_WINDOW_MODULES: dict[type[nn.Module], tuple[str, int]] = {}

_PAD = PadOp({"input": None, "pad": None, "mode": "constant", "value": None})
_CONSTANT_PAD = PadOp({"input": None, "pad": None, "value": 0}, "constant")
PAD_OPS: dict[Any, PadOp] = {
    # Dynamo records the builtin behind F.pad.
    **dict.fromkeys((F.pad, torch._C._nn.pad, aten.pad, aten.pad.default), _PAD),
    **dict.fromkeys((torch.constant_pad_nd, aten.constant_pad_nd.default), _CONSTANT_PAD),
}
PAD_MODULES: dict[type[nn.Module], str] = {nn.Identity: "constant"}


def _register(rank: int) -> None:
    def add(name: str, op: Op) -> None:
        packet = getattr(aten, name)
        overload = getattr(packet, "input" if "input" in packet.overloads() else "default")
        WINDOW_OPS.update(dict.fromkeys((packet, overload, getattr(torch, name, packet)), op))
        WINDOW_OPS.setdefault(getattr(F, name), op)

    d = f"{rank}d"
    conv = Op("conv", rank, _CONV | {"dilation": 1, "groups": 1})
    add(f"conv{d}", conv)
    packet = getattr(aten, f"conv{d}")
    WINDOW_OPS[packet.padding] = conv._replace(parameters=conv.parameters | {"padding": "valid"})
    WITH_INTEGERS[packet.padding] = packet.default
    transposed = _CONV | {"output_padding": 0, "groups": 1, "dilation": 1}
    add(f"conv_transpose{d}", Op("conv_transpose", rank, transposed))
    in_python = _MAX | {"stride": None, "return_indices": False}
    for suffix, indices in (("", False), ("_with_indices", True)):
        WINDOW_OPS[getattr(F, f"max_pool{d}{suffix}")] = Op("max_pool", rank, in_python, indices)
        add(f"max_pool{d}{suffix}", Op("max_pool", rank, _MAX, indices))
    divisor = {"divisor_override": None} if rank > 1 else {}
    add(f"avg_pool{d}", Op("avg_pool", rank, _AVG | divisor))
    stems = {"Conv": "conv", "ConvTranspose": "conv_transpose"}
    for stem, kind in (stems | {"MaxPool": "max_pool", "AvgPool": "avg_pool"}).items():
        _WINDOW_MODULES[getattr(nn, stem + d)] = kind, rank
    modes = {"Reflection": "reflect", "Replication": "replicate"}
    for stem, mode in modes.items():
        target = getattr(aten, f"{stem.lower()}_pad{d}").default
        PAD_OPS[target] = PadOp({"input": None, "pad": None}, mode)
    for stem, mode in (modes | {"Constant": "constant", "Circular": "circular"}).items():
        PAD_MODULES[getattr(nn, f"{stem}Pad{d}")] = mode


for _rank in (1, 2, 3):
    _register(_rank)


@dataclass(frozen=True)
class Call:
    """A convolution or pool, with its arguments by name whatever the dialect."""

    node: fx.Node
    kind: str
    rank: int
    arguments: dict[str, Any]
    module: nn.Module | None = None

    @property
    def input(self) -> fx.Node:
        return self.arguments["input"]

    @property
    def op(self) -> str:
        return f"{self.kind}{self.rank}d"

    def per_axis(self, name: str) -> tuple[Any, ...] | None:
        value = self.arguments.get(name, 1)
        if name == "stride" and "kernel_size" in self.arguments and value in (None, (), []):
            return self.per_axis("kernel_size")
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * (self.rank // len(values)) if len(values) in (1, self.rank) else None


class PadCall(NamedTuple):
    node: fx.Node
    input: fx.Node
    amounts: Any
    mode: Any
    fill: Any


def is_aten(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def fetch(root: nn.Module, path: Any) -> Any:
    return functools.reduce(getattr, path.split("."), root)


def op_name(node: fx.Node) -> str:
    """The name that a function, a method and an ATen overload of one op have in common."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return name.partition(".")[0]


def site_name(node: fx.Node) -> str:
    """The path of the module that the node came from, or else the node's name."""
    if node.op == "call_module":
        return str(node.target)
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = re.sub(r"^L\['\w+'\]\.?", "", paths[-1]) if paths else ""
    return node.meta.get("samepad_name") or path or node.name


def window_module(module: nn.Module) -> tuple[str, int] | None:
    """The kind and rank of a module that runs as one of torch's convolutions or pools."""
    return next((op for base, op in _WINDOW_MODULES.items() if runs_as(module, base)), None)


def pad_module_mode(module: nn.Module) -> str | None:
    return next((mode for base, mode in PAD_MODULES.items() if runs_as(module, base)), None)


def read_call(root: nn.Module, node: fx.Node) -> Call | None:
    call = None
    if node.op == "call_module":
        module = fetch(root, node.target)
        if op := window_module(module):
            arguments = module_arguments(module) | _bind(node, {"input": None, "output_size": None})
            call = Call(node, *op, arguments, module)
    elif node.op == "call_function" and node.target in WINDOW_OPS:
        kind, rank, parameters, indices = WINDOW_OPS[node.target]
        arguments = _bind(node, parameters) | ({"return_indices": True} if indices else {})
        rank = rank or _general_rank(arguments)
        if rank:
            kind = "conv_transpose" if arguments.get("transposed") else kind
            call = Call(node, kind, rank, arguments)
    return call if call and isinstance(call.input, fx.Node) else None


def module_arguments(module: nn.Module) -> dict[str, Any]:
    names = {*_GENERAL, *_MAX, *_AVG, "padding_mode", "return_indices", "divisor_override"}
    state = vars(module)
    arguments = {name: state[name] for name in names - {"weight", "bias"} if name in state}
    weight = module._parameters.get("weight")
    if weight is not None and not nn.parameter.is_lazy(weight):
        arguments["kernel_size"] = tuple(weight.shape[2:])
    if state.get("padding_mode", "zeros") != "zeros" and not isinstance(state["padding"], str):
        arguments["padding"] = tuple(state["_reversed_padding_repeated_twice"][-1::-2])
    return arguments


def _general_rank(arguments: dict[str, Any]) -> int | None:
    weight = getattr(arguments["weight"], "meta", {}).get("val")
    if weight is not None:
        return int(weight.dim()) - 2
    lists = [arguments[name] for name in ("stride", "padding", "dilation")]
    longest = max((len(values) for values in lists if isinstance(values, tuple | list)), default=1)
    return longest if longest > 1 else None  # a list of one may stand for any rank


def read_pad(root: nn.Module, node: Any) -> PadCall | None:
    """A pad that may be moved. `nn.Identity` counts as one with no amounts."""
    if not isinstance(node, fx.Node):
        return None
    if node.op == "call_module":
        module = fetch(root, node.target)
        mode = pad_module_mode(module)
        if mode is None or is_observed(module):
            return None
        amounts = () if isinstance(module, nn.Identity) else module.padding
        fill = getattr(module, "value", 0)
        pad = PadCall(node, _bind(node, {"input": None})["input"], amounts, mode, fill)
    elif node.op == "call_function" and node.target in PAD_OPS:
        parameters, mode = PAD_OPS[node.target]
        given = _bind(node, parameters)
        fill = 0 if given.get("value") is None else given["value"]
        pad = PadCall(node, given["input"], given["pad"], mode or given["mode"], fill)
    else:
        return None
    exact = isinstance(pad.fill, int) and float(pad.fill) == pad.fill
    pad = pad._replace(fill=float(pad.fill)) if exact else pad
    return pad if isinstance(pad.input, fx.Node) else None


def set_input(node: fx.Node, tensor: fx.Node) -> None:
    if node.args:
        node.update_arg(0, tensor)
    else:
        node.update_kwarg("input" if "input" in node.kwargs else "self", tensor)


def write_call(node: fx.Node, changes: dict[str, Any]) -> None:
    """Set arguments of a functional conv or pool. Quantizers look for them by position."""
    parameters = WINDOW_OPS[node.target].parameters
    call = _bind(node, parameters) | changes
    if is_aten(node.target):
        rank = len(changes["padding"])
        for name in call.keys() & {"stride", "padding", "dilation", "output_padding"}:
            call[name] = [call[name]] * rank if isinstance(call[name], int) else list(call[name])
    node.target = WITH_INTEGERS.get(node.target, node.target)
    node.args, node.kwargs = tuple(call[name] for name in parameters), {}


def _bind(node: fx.Node, parameters: dict[str, Any]) -> dict[str, Any]:
    keywords = {"input" if key == "self" else key: value for key, value in node.kwargs.items()}
    return parameters | dict(zip(parameters, node.args, strict=False)) | keywords
