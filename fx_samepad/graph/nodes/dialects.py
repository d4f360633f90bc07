"""The ops that the pass knows, in each kind of graph, and the names of their arguments."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.node import Target

from ...core.kinds import Kind, OpType
from ...core.refusal import Location
from ...nn.hooks import is_observed
from .leaves import Settings, pad_module_mode, runs_as, window_module

aten = torch.ops.aten

# Keys of a node's `meta`.
FIXED = "samepad_fixed"  # something outside the graph refers to its value
NAME = "samepad_name"  # the path of the module that it was inlined from
WAS = "samepad_was"  # what the report is to say that it was
FROM_CAT = "samepad_from_cat"  # this pad stands for a `cat` in the model's code
LEAST_RANK = "samepad_least_rank"  # the code that it was captured from rejects a lower rank
UNTABLED = "samepad_untabled"  # why an axis of this pad is computed as the user's code did it
SIZE_CHECK = "samepad_size_check"  # this assertion stands for a `raise` in the user's code
HOLDS_OP = "samepad_holds_op"  # the pad that this module is called with reaches an op inside it
WITH_SYMBOLS = "samepad_with_symbols"  # its `args`, with symbols for the numbers that are sizes

_STORES = ("_modules", "_parameters", "_buffers")

# The submodule with which `ExportedProgram.module()` checks the sizes of its inputs.
GUARD_MODULE = "_guards_fn"

# torch's folder, this package's, and the names such as "<eval_with_key>" that generated code has.
_NOT_THE_MODEL = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[2]}{os.sep}",
    "<",
)

# Each op's parameters in order, with their defaults.
_CONV = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0}
_POOL = {"input": None, "kernel_size": None, "stride": (), "padding": 0}
_MAX = _POOL | {"dilation": 1, "ceil_mode": False}
_AVG = _POOL | {"ceil_mode": False, "count_include_pad": True}
_GENERAL = _CONV | {"dilation": 1, "transposed": False, "output_padding": 0, "groups": 1}

# The attributes in which torch's convolutions and pools keep those arguments.
MODULE_SETTINGS = (
    "kernel_size stride dilation padding padding_mode output_padding groups ceil_mode "
    "count_include_pad divisor_override return_indices"
).split()


class WindowFunction(NamedTuple):
    kind: Kind
    rank: int | None
    parameters: Settings
    indices: bool = False


class PadFunction(NamedTuple):
    parameters: Settings
    mode: str | None = None


WINDOW_OPS: dict[object, WindowFunction] = dict.fromkeys(
    (torch.convolution, aten.convolution, aten.convolution.default),
    WindowFunction(Kind.CONV, None, _GENERAL),
)
# ATen has one overload for a padding string and another for integers.
_WITH_INTEGERS: dict[Target, Target] = {}

_PAD = PadFunction({"input": None, "pad": None, "mode": "constant", "value": None})
_CONSTANT_PAD = PadFunction({"input": None, "pad": None, "value": 0}, "constant")
PAD_OPS: dict[object, PadFunction] = {
    # Dynamo records the builtin behind F.pad.
    **dict.fromkeys((F.pad, torch._C._nn.pad, aten.pad, aten.pad.default), _PAD),
    **dict.fromkeys(
        (torch.constant_pad_nd, aten.constant_pad_nd, aten.constant_pad_nd.default), _CONSTANT_PAD
    ),
}
CATS = (torch.cat, torch.concat, torch.concatenate)
# ATen's pads of one mode and one number of axes.
FIXED_RANK_PADS: dict[tuple[str, int], Target] = {}


def _register(rank: int) -> None:
    def add(name: str, op: WindowFunction) -> None:
        packet = getattr(aten, name)
        overload = getattr(packet, "input" if "input" in packet.overloads() else "default")
        WINDOW_OPS.update(dict.fromkeys((packet, overload, getattr(torch, name, packet)), op))
        WINDOW_OPS.setdefault(getattr(F, name), op)

    d = f"{rank}d"
    conv = WindowFunction(Kind.CONV, rank, _CONV | {"dilation": 1, "groups": 1})
    add(f"conv{d}", conv)
    packet = getattr(aten, f"conv{d}")
    WINDOW_OPS[packet.padding] = conv._replace(parameters=conv.parameters | {"padding": "valid"})
    _WITH_INTEGERS[packet.padding] = packet.default
    transposed = _CONV | {"output_padding": 0, "groups": 1, "dilation": 1}
    add(f"conv_transpose{d}", WindowFunction(Kind.CONV_TRANSPOSE, rank, transposed))
    in_python = _MAX | {"stride": None, "return_indices": False}
    for suffix, indices in (("", False), ("_with_indices", True)):
        WINDOW_OPS[getattr(F, f"max_pool{d}{suffix}")] = WindowFunction(
            Kind.MAX_POOL, rank, in_python, indices
        )
        add(f"max_pool{d}{suffix}", WindowFunction(Kind.MAX_POOL, rank, _MAX, indices))
    divisor = {"divisor_override": None} if rank > 1 else {}
    add(f"avg_pool{d}", WindowFunction(Kind.AVG_POOL, rank, _AVG | divisor))
    for stem, mode in (("reflection", "reflect"), ("replication", "replicate")):
        target = FIXED_RANK_PADS[mode, rank] = getattr(aten, f"{stem}_pad{d}").default
        PAD_OPS[target] = PadFunction({"input": None, "pad": None}, mode)


for _rank in (1, 2, 3):
    _register(_rank)


@dataclass(frozen=True)
class Call:
    """A convolution or pool, with its arguments by name whatever the dialect."""

    node: fx.Node
    kind: Kind
    rank: int
    arguments: Settings
    module: nn.Module | None = None

    @property
    def input(self) -> fx.Node:
        return self.arguments["input"]

    @property
    def type(self) -> OpType:
        return OpType(self.kind, self.rank)

    @property
    def is_observed(self) -> bool:
        return self.module is not None and is_observed(self.module)

    def per_axis(self, name: str) -> tuple[Any, ...] | None:
        value = self.arguments.get(name, 1)
        if name == "stride" and "kernel_size" in self.arguments and value in (None, (), []):
            return self.per_axis("kernel_size")
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * (self.rank // len(values)) if len(values) in (1, self.rank) else None


class PadCall(NamedTuple):
    """A pad, whatever the dialect. Any of its last three fields may be computed by a node."""

    node: fx.Node
    input: fx.Node
    amounts: Any
    mode: Any
    fill: Any


def is_aten(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def recorded(node: fx.Node) -> Any:
    """The fake value that torch.export or Dynamo gave a node."""
    return node.meta.get("val", node.meta.get("example_value"))


def fetch(root: nn.Module, path: Target) -> Any:
    value: Any = root
    for name in str(path).split("."):
        state = vars(value)  # `Module.__getattr__` is slow, and a tracer intercepts it
        stores = [store for store in _STORES if name in state.get(store, ())]
        value = state[stores[0]][name] if stores else getattr(value, name)
    return value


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
    path = re.sub(r"_modules\['([^']+)'\]", r"\1", paths[-1]) if paths else ""
    path = re.sub(r"^L\['\w+'\]\.?", "", path)
    return node.meta.get(NAME) or path or node.name


def is_model_file(file: str) -> bool:
    return not file.startswith(_NOT_THE_MODEL)


def location_of(node: fx.Node) -> Location | None:
    """The innermost line of the model's code. torch.fx records only each child's class."""
    for file, line in reversed(re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")):
        if is_model_file(file):
            return Location(file, int(line))
    for _path, kind in reversed((node.meta.get("nn_module_stack") or {}).values()):
        code = getattr(getattr(kind, "forward", None), "__code__", None)
        if code and is_model_file(code.co_filename):
            return Location(code.co_filename, code.co_firstlineno)
    return None


def module_calls(graph: fx.Graph) -> dict[str, list[fx.Node]]:
    """The nodes that call each module, by its path."""
    calls = defaultdict(list)
    for node in graph.find_nodes(op="call_module"):
        calls[str(node.target)].append(node)
    return dict(calls)


def is_pinned(path: str, called: Container[object]) -> bool:
    """Whether a leaf that holds the module at `path` could call it too."""
    parts = path.split(".")
    return any(".".join(parts[:end]) in called for end in range(1, len(parts)))


def read_call(root: nn.Module, node: fx.Node) -> Call | None:
    call = None
    if node.op == "call_module":
        module = fetch(root, node.target)
        if op := window_module(module):
            arguments = module_arguments(module) | bind(node, {"input": None, "output_size": None})
            call = Call(node, *op, arguments, module)
    elif node.op == "call_function" and node.target in WINDOW_OPS:
        kind, rank, parameters, indices = WINDOW_OPS[node.target]
        arguments = {name: _plain(value) for name, value in bind(node, parameters).items()}
        arguments |= {"return_indices": True} if indices else {}
        rank = rank or _general_rank(arguments)
        if rank:
            kind = Kind.CONV_TRANSPOSE if arguments.get("transposed") else kind
            call = Call(node, kind, rank, arguments)
    return call if call and isinstance(call.input, fx.Node) else None


def module_arguments(module: nn.Module) -> Settings:
    """What one of torch's convolutions or pools passes to its function, tensors aside."""
    state = vars(module)
    arguments = {name: _plain(state[name]) for name in MODULE_SETTINGS if name in state}
    weight = module._parameters.get("weight")
    if weight is not None and not nn.parameter.is_lazy(weight):
        arguments["kernel_size"] = tuple(weight.shape[2:])
    if state.get("padding_mode", "zeros") != "zeros" and not isinstance(state["padding"], str):
        arguments["padding"] = _plain(tuple(state["_reversed_padding_repeated_twice"][-1::-2]))
    return arguments


def _plain(value: Any) -> Any:
    """numpy's integers as Python's. torch takes either."""
    if type(value) in (tuple, list, fx.immutable_collections.immutable_list):
        return type(value)(map(_plain, value))
    return int(value) if isinstance(value, np.integer) else value


def _general_rank(arguments: Settings) -> int | None:
    weight = getattr(arguments["weight"], "meta", {}).get("val")
    if weight is not None:
        return int(weight.dim()) - 2
    lists = [arguments[name] for name in ("stride", "padding", "dilation")]
    longest = max((len(values) for values in lists if isinstance(values, tuple | list)), default=1)
    return longest if longest > 1 else None  # a list of one may stand for any rank


def read_pad(root: nn.Module, node: object) -> PadCall | None:
    """A pad that may be moved. `nn.Identity` counts as one with no amounts."""
    if not isinstance(node, fx.Node):
        return None
    if node.op == "call_module":
        module = fetch(root, node.target)
        is_identity = runs_as(module, nn.Identity)
        mode = "constant" if is_identity else pad_module_mode(module)
        if mode is None or is_observed(module):
            return None
        amounts = () if is_identity else module.padding
        fill = getattr(module, "value", 0)
        pad = PadCall(node, bind(node, {"input": None})["input"], amounts, mode, fill)
    elif node.op == "call_function" and node.target in PAD_OPS:
        parameters, mode = PAD_OPS[node.target]
        given = bind(node, parameters)
        fill = 0 if given.get("value") is None else given["value"]
        pad = PadCall(node, given["input"], given["pad"], mode or given["mode"], fill)
    else:
        return None
    pad = pad._replace(amounts=_plain(pad.amounts))
    if isinstance(pad.fill, int) and float(pad.fill) == pad.fill:
        pad = pad._replace(fill=float(pad.fill))
    return pad if isinstance(pad.input, fx.Node) else None


def set_input(node: fx.Node, tensor: fx.Node) -> None:
    if node.args:
        node.update_arg(0, tensor)
    else:
        node.update_kwarg("input" if "input" in node.kwargs else "self", tensor)


def write_call(node: fx.Node, changes: Settings) -> None:
    """Set arguments of a functional conv or pool. Quantizers look for them by position."""
    parameters = WINDOW_OPS[node.target].parameters
    call = bind(node, parameters) | changes
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        rank = len(changes["padding"])
        for name in call.keys() & {"stride", "padding", "dilation", "output_padding"}:
            if isinstance(call[name], int):
                call[name] = [call[name]] * rank
            elif isinstance(call[name], tuple):
                call[name] = list(call[name])
    elif "weight" in call:  # FX quantization wants tuples
        for name in call.keys() & {"stride", "dilation"}:
            if isinstance(call[name], int):
                call[name] = (call[name],) * len(changes["padding"])
    node.target = _WITH_INTEGERS.get(node.target, node.target)
    node.args, node.kwargs = tuple(call[name] for name in parameters), {}


def bind(node: fx.Node, parameters: Settings) -> Settings:
    """A node's arguments by name. `parameters` has the names in order, with their defaults."""
    keywords = {"input" if key == "self" else key: value for key, value in node.kwargs.items()}
    return parameters | dict(zip(parameters, node.args, strict=False)) | keywords


def graphs_in(gm: fx.GraphModule) -> list[fx.GraphModule]:
    """A graph and those that it hands to `cond`, `no_grad`, autocast and the like."""
    graphs = [gm]
    modules = dict(gm.named_modules(remove_duplicate=False))
    for node in gm.graph.find_nodes(op="get_attr"):
        value = modules.get(node.target)  # to fetch a tensor might run its parametrization
        if isinstance(value, fx.GraphModule):
            graphs += graphs_in(value)
    return list(dict.fromkeys(graphs))
