"""The ops that commute with a flip. Any other op blocks it, and so gets upright tensors.

Convolutions and pools are not here, since the planner decides for each of those. A name stands for
the function, the method, the ATen op and the in-place form. A test checks each.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import fx, nn

from ..graph.dialects import bind, fetch, op_name
from ..graph.leaves import PAD_MODULES, Settings, plain_class, runs_as
from ..nn.hooks import is_observed
from . import rules
from .rules import Rule


class Entry(NamedTuple):
    rule: Rule
    parameters: Settings  # those after the input, in order, with their defaults


FUNCTIONS: dict[str, Entry] = {}
MODULES: dict[type[nn.Module], Rule] = {}


def _functions(names: str, rule: Rule, **parameters: object) -> None:
    FUNCTIONS.update(dict.fromkeys(_in_each_rank(names), Entry(rule, parameters)))


def _modules(names: str, rule: Rule) -> None:
    MODULES.update({getattr(nn, name): rule for name in _in_each_rank(names)})


def _in_each_rank(names: str) -> Iterable[str]:
    return {name.replace("#", rank) for name in names.split() for rank in "123"}


_functions(
    "add sub rsub mul div truediv pow neg abs sign square sqrt rsqrt reciprocal exp expm1 log "
    "log1p sin cos erf floor ceil round maximum minimum clamp clip clamp_min clamp_max lerp "
    "addcmul nan_to_num where masked_fill gt ge lt le eq ne logical_and logical_or logical_not "
    "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid "
    "tanh softplus softsign",
    rules.pointwise,
)
_functions(
    "clone contiguous detach alias to _to_copy type_as float double half bfloat16 ones_like "
    "zeros_like full_like flip softmax _softmax log_softmax _log_softmax normalize",
    rules.orderless,
)
_functions("dropout", rules.dropout, p=0.5, training=True)
_functions("batch_norm group_norm instance_norm local_response_norm prelu", rules.per_channel)
_functions(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional native_group_norm",
    rules.per_channel_with_statistics,
)
_functions("linear", rules.linear, weight=None, bias=None)
_functions("layer_norm native_layer_norm rms_norm", rules.on_last_dims, normalized_shape=None)
_functions("cat concat concatenate narrow cumsum", rules.along, dim=0)
_functions("glu", rules.along, dim=-1)
_functions("split split_with_sizes chunk", rules.split, sections=None, dim=0)
_functions("slice", rules.aten_slice, dim=0, start=None, end=None, step=1)
_functions("select", rules.select, dim=None)
_functions("getitem", rules.index, index=None)
_functions("unsqueeze stack", rules.new_dim, dim=0)
_functions("permute", rules.permute, dims=None)
_functions("transpose", rules.transpose, dim0=None, dim1=None)
_functions("expand expand_as", rules.expand, size=None)
_functions("view reshape view_as reshape_as flatten squeeze", rules.reshape)
_functions("sum mean amax amin logsumexp", rules.reduce, dim=None, keepdim=False)
_functions("var std", rules.reduce, dim=None, unbiased=True, keepdim=False)
_functions("linalg_vector_norm norm", rules.reduce, order=2, dim=None, keepdim=False)
_functions("max min", rules.extreme, dim=None, keepdim=False)
_functions(
    "adaptive_avg_pool#d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool#d",
    rules.adaptive_pool,
    output_size=None,
    return_indices=False,
)
_functions(
    "interpolate",
    rules.resize,
    **dict.fromkeys(("size", "scale_factor")),
    mode="nearest",
    **dict.fromkeys(("align_corners", "recompute_scale_factor", "antialias")),
)
_functions(
    "upsample_nearest#d _upsample_nearest_exact#d", rules.resize, size=None, scale_factor=None
)
_functions(
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d",
    rules.resize,
    **dict.fromkeys(("size", "align_corners", "scale_factor")),
)
_functions("pad constant_pad_nd", rules.pad, pad=None)

_modules(
    "Identity ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh "
    "Sigmoid Tanh Softplus Softsign Softmax LogSoftmax Softmax2d",
    rules.orderless,
)
_modules("Dropout", rules.dropout)
_modules("BatchNorm#d SyncBatchNorm GroupNorm LocalResponseNorm PReLU Dropout#d", rules.per_channel)
_modules("InstanceNorm#d", rules.per_instance)
_modules("Linear", rules.linear)
_modules("LayerNorm RMSNorm", rules.on_last_dims)
_modules("GLU", rules.along)
_modules("AdaptiveAvgPool#d AdaptiveMaxPool#d", rules.adaptive_pool)
_modules("Upsample UpsamplingNearest2d UpsamplingBilinear2d", rules.resize)
_modules("ZeroPad#d", rules.pad)
MODULES.update(dict.fromkeys(PAD_MODULES, rules.pad))

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "train": "training"}
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ipow")


class Found(NamedTuple):
    rule: Rule
    name: str
    arguments: Settings


def look_up(root: nn.Module, node: fx.Node) -> Found | None:
    if node.op == "call_module":
        module = fetch(root, node.target)
        kind = plain_class(module)
        if kind not in MODULES or not runs_as(module, kind) or is_observed(module):
            return None
        return Found(MODULES[kind], kind.__name__, vars(module) | bind(node, {"input": None}))

    name = op_name(node).removesuffix("_")
    name = name[1:] if name in _IN_PLACE_OPERATORS else name
    if name not in FUNCTIONS or not _is_torchs(node) or node.kwargs.get("out") is not None:
        return None
    if "upsample" in name and not str(node.target).endswith(".vec"):
        return None  # the other overloads take their factors one by one
    rule, parameters = FUNCTIONS[name]
    arguments = bind(node, {"input": None} | parameters)
    arguments |= {new: arguments[old] for old, new in _SYNONYMS.items() if old in arguments}
    if arguments["input"] is None:
        arguments["input"] = arguments.get("tensors")
    return Found(rule, name, arguments)


def _is_torchs(node: fx.Node) -> bool:
    """Other libraries, custom ops and Python's builtins use some of the same names."""
    if node.op == "call_method":
        return True
    home = str(getattr(node.target, "__module__", ""))
    return home in ("torch", "_operator", "torch._ops.aten") or home.startswith(
        ("torch.nn.functional", "torch.functional", "torch._C.")
    )
