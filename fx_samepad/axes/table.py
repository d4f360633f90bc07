"""The ops that an axis passes through. Any other op gets whole, upright tensors.

Convolutions and pools are not here, since `read_call` reads those. A name stands for
the function, the method, the ATen op and the in-place form. Tests flip each one, and cut it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import fx, nn

from ..graph.nodes.dialects import bind, fetch, op_name
from ..graph.nodes.leaves import PAD_MODULES, Settings, plain_class, runs_as
from ..nn.hooks import is_observed
from . import arithmetic, layout, resampling
from .passage import Rule


class Entry(NamedTuple):
    rule: Rule
    parameters: Settings  # those after the input, in order, with their defaults


FUNCTIONS: dict[str, Entry] = {}
MODULES: dict[type[nn.Module], Rule] = {}  # only a graph from torch.fx calls modules

_AFFINE = {"weight": None, "bias": None}
_STATISTICS = {"running_mean": None, "running_var": None}


def _functions(names: str, rule: Rule, **parameters: object) -> None:
    """Give these ops a rule. A `#` in a name stands for 1, 2 and 3.

    `parameters` are those behind the input, in torch's order and with its defaults.
    """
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
    "tanh softplus softsign log_sigmoid tanhshrink softshrink hardshrink threshold tan "
    "atan atan2 sinh cosh log2 log10 exp2 trunc floordiv mod remainder invert and or",
    arithmetic.pointwise,
)
_functions(
    "clone contiguous detach alias to _to_copy type_as float double half bfloat16 ones_like "
    "type long int byte bool zeros_like full_like",
    arithmetic.unary,
)
_functions("softmax _softmax log_softmax _log_softmax", arithmetic.softmax, dim=None)
_functions("normalize", arithmetic.softmax, p=2, dim=1)
_functions("dropout dropout#d", arithmetic.dropout, p=0.5, training=True)
_functions("local_response_norm prelu", arithmetic.along_channels)
_functions("batch_norm", arithmetic.batch_norm, **_STATISTICS, **_AFFINE, training=False)
_functions("group_norm", arithmetic.group_norm, num_groups=None, **_AFFINE, eps=1e-5)
_functions(
    "instance_norm",
    arithmetic.instance_norm,
    **(_STATISTICS | _AFFINE | {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5}),
)
_functions(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional native_group_norm",
    arithmetic.native_norm,
)
_functions("linear", arithmetic.linear, **_AFFINE)
_functions("embedding", arithmetic.embedding, weight=None, padding_idx=None, max_norm=None)
_functions("matmul", arithmetic.matmul, other=None)
_functions("cdist", arithmetic.cdist, x2=None)
_functions(
    "layer_norm native_layer_norm",
    arithmetic.layer_norm,
    normalized_shape=None,
    **_AFFINE,
    eps=1e-5,
)
_functions("rms_norm", arithmetic.layer_norm, normalized_shape=None, weight=None, eps=None)
_functions(
    "lstm gru rnn_tanh rnn_relu",
    arithmetic.recurrent,
    **dict.fromkeys("hx params has_biases num_layers dropout training bidirectional".split()),
    batch_first=None,
)
_functions("cat concat concatenate", layout.cat, dim=0)
_functions("narrow", layout.narrow, dim=0, start=None)
_functions("cumsum", layout.along, dim=0)
_functions("flip", layout.flip, dims=None)
_functions("glu", layout.along, dim=-1)
_functions("split split_with_sizes chunk", layout.split, sections=None, dim=0)
_functions("slice", layout.aten_slice, dim=0, start=None, end=None, step=1)
_functions("select", layout.select, dim=None)
_functions("unbind", layout.unbind, dim=0)
_functions("getitem", layout.getitem, index=None)
_functions("unsqueeze stack", layout.unsqueeze, dim=0)
_functions("permute", layout.permute, dims=None)
_functions("transpose swapdims swapaxes", layout.transpose, dim0=None, dim1=None)
_functions("movedim moveaxis", layout.movedim, source=None, destination=None)
_functions("mT", layout.transpose, dim0=-2, dim1=-1)
_functions("repeat tile", layout.repeat)
_functions("expand expand_as", layout.expand, size=None)
_functions("view reshape view_as reshape_as flatten unflatten squeeze", layout.reshape)
_functions("sum mean amax amin logsumexp", arithmetic.reduce, dim=None, keepdim=False)
_functions("var std", arithmetic.reduce, dim=None, unbiased=True, keepdim=False)
_functions("linalg_vector_norm norm", arithmetic.reduce, order=2, dim=None, keepdim=False)
_functions("max min", arithmetic.max_or_min, dim=None, keepdim=False)
_functions("argmax argmin", arithmetic.arg_reduce, dim=None, keepdim=False)
_functions(
    "adaptive_avg_pool#d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool#d",
    resampling.adaptive_pool,
    output_size=None,
    return_indices=False,
)
_functions(
    "interpolate",
    resampling.interpolate,
    **dict.fromkeys(("size", "scale_factor")),
    mode="nearest",
    **dict.fromkeys(("align_corners", "recompute_scale_factor", "antialias")),
)
_functions(
    "upsample_nearest#d _upsample_nearest_exact#d",
    resampling.interpolate,
    size=None,
    scale_factor=None,
)
_functions(
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d",
    resampling.interpolate,
    **dict.fromkeys(("size", "align_corners", "scale_factor")),
)
_functions("pixel_shuffle pixel_unshuffle", resampling.pixel_shuffle)
_functions("repeat_interleave", resampling.repeat_interleave, repeats=None, dim=None)
_functions("pad", layout.pad, pad=None, mode="constant", value=None)
_functions("constant_pad_nd", layout.pad, pad=None, value=None)

_modules(
    "Identity ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh "
    "Sigmoid Tanh Softplus Softsign Softmax LogSoftmax Softmax2d",
    arithmetic.orderless,
)
_modules("Dropout", arithmetic.dropout)
_modules(
    "BatchNorm#d SyncBatchNorm GroupNorm LocalResponseNorm PReLU Dropout#d", arithmetic.per_channel
)
_modules("InstanceNorm#d", arithmetic.instance_norm_module)
_modules("Linear", arithmetic.linear)
_modules("LayerNorm RMSNorm", arithmetic.layer_norm)
_modules("GLU", layout.along)
_modules("AdaptiveAvgPool#d AdaptiveMaxPool#d", resampling.adaptive_pool)
_modules("Upsample UpsamplingNearest2d UpsamplingBilinear2d", resampling.interpolate)
_modules("ZeroPad#d", layout.pad)
MODULES.update(dict.fromkeys(PAD_MODULES, layout.pad))

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "train": "training"}
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ipow")


class Match(NamedTuple):
    rule: Rule
    name: str
    arguments: Settings

    @property
    def is_pointwise(self) -> bool:
        return self.rule is arithmetic.pointwise


def look_up(root: nn.Module, node: fx.Node) -> Match | None:
    if node.op == "call_module":
        module = fetch(root, node.target)
        kind = plain_class(module)
        if kind not in MODULES or not runs_as(module, kind) or is_observed(module):
            return None
        return Match(MODULES[kind], kind.__name__, vars(module) | bind(node, {"input": None}))

    if node.target is getattr and node.args[1] == "mT":  # as torch.fx and older Dynamos record it
        return Match(layout.transpose, "mT", {"input": node.args[0]} | FUNCTIONS["mT"].parameters)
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
    return Match(rule, name, arguments)


def _is_torchs(node: fx.Node) -> bool:
    """Whether the op is torch's. Other libraries and builtins use some of the same names."""
    if node.op == "call_method":
        return True
    home = str(getattr(node.target, "__module__", ""))
    return home in ("torch", "_operator", "torch._ops.aten") or home.startswith(
        ("torch.nn.functional", "torch.functional", "torch._C.")
    )
