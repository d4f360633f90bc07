"""A padded convolution or pool as one op, which becomes one ONNX node.

Importing this file needs onnxscript, and registers the op.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnxscript
import torch
from torch import Tensor, fx

from ...core.cost import sizes_by_axis
from ...core.decision import NoTable
from ...core.geometry import table_for
from ...core.kinds import Kind
from ...core.ops import PaddedOp
from ...core.plan import Outcome, Plan, make_plan, same_windows
from ...graph.emitting.emit import erase_orphans, redirect
from ...graph.finding.chomps import find_chomp
from ...graph.finding.find import find
from ...graph.nodes.dialects import FIXED, Call, aten, graphs_in, read_call, recorded
from ...graph.site import PaddedSite
from ...graph.sizes.fakes import refresh
from ...graph.sizes.recorded import RecordedSizes
from ...nn import functional
from ..export.target import Job

_SAME = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER"}
_AUTO_PADS = _SAME | {"valid": "VALID"}
_Padding = tuple[str, list[int]]  # a key of `_AUTO_PADS`, or else the pads in ONNX's order


class _OnnxOp(NamedTuple):
    name: str
    attributes: tuple[str, ...]  # beside its kernel, its strides and its padding
    has_indices: bool = False  # as a second output


_ONNX_OPS = {
    Kind.CONV: _OnnxOp("Conv", ("dilations", "group")),
    Kind.MAX_POOL: _OnnxOp("MaxPool", ("dilations",), has_indices=True),
    Kind.AVG_POOL: _OnnxOp("AveragePool", ("count_include_pad",)),
}


def _window(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    kernel: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    convention: str,
    pads: list[int],
    counted: bool,
) -> Tensor:
    """Run a padded conv or pool. `pads` is in ONNX's order: every front, then every back."""
    rank = len(kernel)
    padding = convention or list(zip(pads[:rank], pads[rank:], strict=True))
    run = getattr(functional, f"{kind}{rank}d")
    arguments = {"weight": weight, "bias": bias, "kernel_size": kernel, "stride": stride}
    optional = {"dilation": dilation, "groups": groups, "count_include_pad": counted}
    taken = inspect.signature(run).parameters
    return run(
        x, padding=padding, **{k: v for k, v in (arguments | optional).items() if k in taken}
    )


torch.library.custom_op("fx_samepad::window", _window, mutates_args=()).register_fake(_window)
WINDOW = torch.ops.fx_samepad.window.default


def translate(
    x: Any,
    weight: Any,
    bias: Any,
    kind: str,
    kernel: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    convention: str,
    pads: list[int],
    counted: bool,
) -> Any:
    """Write a `WINDOW` op as its ONNX node."""
    op: Any = onnxscript.opset18
    attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": stride}
    attributes |= {"auto_pad": _AUTO_PADS[convention]} if convention else {"pads": pads}
    optional = {"dilations": dilation, "group": groups, "count_include_pad": int(counted)}
    onnx_op = _ONNX_OPS[Kind.named(kind)]
    attributes |= {name: optional[name] for name in onnx_op.attributes}
    unbatched = len(x.shape) == len(kernel) + 1
    x = op.Unsqueeze(x, [0]) if unbatched else x
    operands = [] if weight is None else [weight, bias]
    y = getattr(op, onnx_op.name)(x, *operands, **attributes)
    y = y[0] if onnx_op.has_indices else y
    return op.Squeeze(y, [0]) if unbatched else y


class _Fusable(NamedTuple):
    call: Call
    unpadded: fx.Node
    op: PaddedOp
    crops: Sequence[fx.Node] = ()

    @property
    def results(self) -> Sequence[fx.Node]:
        """The nodes that give its output."""
        if self.call.arguments.get("return_indices"):
            return list(self.call.node.users)
        return self.crops[-1:] or [self.call.node]


def fuse_sites(job: Job) -> None:
    """Write as one op each site that still has a pad or a chomp, if onnxruntime gets it right.

    conv2d(pad(x, [0, 1, 0, 1]), w, padding=1)   ->   window(x, w, pads=[1, 1, 2, 2])
    """
    if not job.decisions:
        return
    refresh(job.gm)  # the finder reads the sizes of the new nodes
    for gm in graphs_in(job.gm):
        for site in reversed(list(_fusable_sites(gm, job))):
            node, replaced = site.call.node, [site.call.node, *site.crops, *site.results]
            if padding := _padding_for(site):
                _write_window(site, site.unpadded, padding)
                _note_fusion(job, node, padding)
            elif _is_unpadded_average(site.call):
                # onnxruntime moves a Pad into the pool as it loads a file, unless that says VALID.
                _write_window(site, site.call.input, ("valid", []))
            else:
                continue
            erase_orphans(gm, replaced, also=replaced)
        _fuse_count_include_pad(gm)


def _fusable_sites(gm: fx.GraphModule, job: Job) -> Iterator[_Fusable]:
    found = find(gm, gm.graph, recorded=True, forms=job.target.forms)
    sites, sizes = {site.node: site for site in found.sites}, RecordedSizes(found.shapes)
    for call in filter(None, (read_call(gm, node) for node in gm.graph.nodes)):
        site = sites.get(call.node)
        if isinstance(site, PaddedSite):
            if site.pads and site.kernel_known and site.op.fold == "part":
                yield _Fusable(call, site.unpadded, site.op)
            continue
        chomp = find_chomp(call, sizes)
        if chomp and not any(FIXED in node.meta for node in (call.node, *chomp.crops)):
            yield _Fusable(call, call.input, chomp.op, chomp.crops)


def _padding_for(site: _Fusable) -> _Padding | None:
    """The padding with which one node does the whole site, if onnxruntime gets that right."""
    op, arguments = site.op, site.call.arguments
    if arguments.get("divisor_override") or not isinstance(arguments.get("groups", 1), int):
        return None
    explicit = _explicit(op, make_plan(op))
    if op.kind is Kind.AVG_POOL:
        # Older releases mix up the pads of its axes on a CPU (onnxruntime#27375), and drop those
        # at the end on CUDA (onnxruntime#29631). Neither shows where all pads are equal.
        return explicit if explicit and len(set(explicit[1])) == 1 else None
    return explicit or _automatic(op, recorded(site.unpadded).shape)


def _is_unpadded_average(call: Call) -> bool:
    is_special = call.arguments.get("ceil_mode") or call.arguments.get("divisor_override")
    is_unpadded = call.per_axis("padding") == (0,) * call.rank
    return call.kind is Kind.AVG_POOL and is_unpadded and not is_special


def _write_window(site: _Fusable, x: fx.Node, padding: _Padding) -> None:
    """Have the site's readers read one `WINDOW` op on `x`."""
    op, node, arguments = site.op, site.call.node, site.call.arguments
    geometry = [list(values) for values in zip(*op.windows, strict=True)]
    operands = x, arguments.get("weight"), arguments.get("bias")
    groups = arguments.get("groups", 1)
    with node.graph.inserting_before(node):
        new = node.graph.call_function(
            WINDOW, (*operands, op.kind.function, *geometry, groups, *padding, True)
        )
    new.meta.update({key: value for key, value in node.meta.items() if key != "val"})
    for result in site.results:
        redirect(result, new)


def _note_fusion(job: Job, node: fx.Node, padding: _Padding) -> None:
    decision = job.decisions.get(node)
    if decision and decision.pads is not NoTable.COMPUTED:
        outcome = Outcome.ONNX_AUTO_PAD if padding[0] else Outcome.ONNX_PADS
        job.decisions[node] = replace(decision, outcome=outcome, reason="", advice=())


def _explicit(op: PaddedOp, planned: Plan) -> _Padding | None:
    """The site's padding as ONNX's `pads`, if it is constant and onnxruntime takes it."""
    outer = planned.outer
    if not outer.is_constant:
        return None
    pairs = [
        [side + inner for side in a.values[0]]
        for a, inner in zip(outer.axes, planned.inner, strict=True)
    ]
    # onnxruntime's pools take no pad as large as their kernel.
    fits = op.kind.has_weight or all(
        max(p) < w.kernel for p, w in zip(pairs, op.windows, strict=True)
    )
    if min(map(min, pairs)) < 0 or not fits:
        return None
    return "", [pair[side] for side in (0, 1) for pair in pairs]


def _automatic(op: PaddedOp, shape: Any) -> _Padding | None:
    """The `auto_pad` that equals the site's padding, if there is one.

    With dilation, or a kernel below the stride, onnxruntime fails or is silently wrong.
    """
    if any(window.dilation > 1 or window.kernel < window.stride for window in op.windows):
        return None
    sizes = sizes_by_axis(shape[-len(op.windows) :])
    fixed = {axis: size for axis, size in sizes.items() if isinstance(size, int)}
    names = (n for n in _SAME if same_windows(op, table_for(n, op.windows), fixed))
    return next(((name, []) for name in names), None)


def _fuse_count_include_pad(gm: fx.GraphModule) -> None:
    """Write `avg(x) / avg(ones)` as one average that does not count its pad."""
    for node in gm.graph.find_nodes(op="call_function", target=aten.div.Tensor):
        total, share = node.args
        if not all(getattr(part, "target", None) is WINDOW for part in (total, share)):
            continue
        ones, x = share.args[0], total.args[0]
        if total.args[1:] != share.args[1:] or total.args[3] != Kind.AVG_POOL.function:
            continue
        if ones.target is not aten.ones_like.default or len(total.users) != 1:
            continue
        channel, narrowed = ones.args[0], (x, -1 - len(total.args[4]), 0, 1)
        if channel.target is aten.narrow.default and channel.args == narrowed:
            total.update_arg(len(total.args) - 1, False)
            redirect(node, total)
            erase_orphans(gm, [node], also=[node, share, ones, channel])
