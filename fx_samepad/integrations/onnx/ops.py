"""A padded convolution or pool as one op, which becomes one ONNX node.

Importing this file needs onnxscript, and registers the op.
"""

from dataclasses import replace
from typing import Any

import onnxscript
import torch
from torch import Tensor, fx

from ...core.cost import sizes_by_axis
from ...core.geometry import table_for
from ...core.plan import Plan, Task, plan, same_windows
from ...graph.chomps import find_chomp
from ...graph.dialects import FIXED, aten, graphs_in, read_call, recorded
from ...graph.emit import erase_orphans, redirect
from ...graph.fakes import refresh
from ...graph.find import find
from ...graph.recorded import RecordedSizes
from ...graph.site import Site
from ...nn import functional
from ...report import describe_pads
from ..export.target import Job

_AUTO_PADS = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER"}
_NODES = {"conv": "Conv", "max_pool": "MaxPool", "avg_pool": "AveragePool"}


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
    """`pads` is in ONNX's order: every front, then every back."""
    rank = len(kernel)
    padding = convention or list(zip(pads[:rank], pads[rank:], strict=True))
    run = getattr(functional, f"{kind}{rank}d")
    if kind == "conv":
        return run(x, weight, bias, stride, padding, dilation, groups)
    rest = {"dilation": dilation} if kind == "max_pool" else {"count_include_pad": counted}
    return run(x, kernel, stride, padding, **rest)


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
    op: Any = onnxscript.opset18
    attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": stride}
    attributes |= {"auto_pad": _AUTO_PADS[convention]} if convention else {"pads": pads}
    attributes |= (
        {"count_include_pad": int(counted)} if kind == "avg_pool" else {"dilations": dilation}
    )
    attributes |= {"group": groups} if kind == "conv" else {}
    unbatched = len(x.shape) == len(kernel) + 1
    x = op.Unsqueeze(x, [0]) if unbatched else x
    y = getattr(op, _NODES[kind])(x, *([weight, bias] if kind == "conv" else []), **attributes)
    y = y[0] if kind == "max_pool" else y
    return op.Squeeze(y, [0]) if unbatched else y


def fuse_sites(job: Job) -> None:
    """Write as one op each site that still has a pad or a chomp, if onnxruntime gets it right.

    conv2d(pad(x, [0, 1, 0, 1]), w, padding=1)   ->   window(x, w, pads=[1, 1, 2, 2])
    """
    if job.decisions:
        refresh(job.gm)  # the finder reads the sizes of the new nodes
    for gm in graphs_in(job.gm) if job.decisions else ():
        for site in reversed(_sites_to_fuse(gm, job)):
            replaced = [site.node, *site.crops, *_results(site)]
            outcome = _fuse(site)
            if outcome is None:
                continue
            erase_orphans(gm, replaced, also=replaced)
            if site.node in job.decisions and not site.untabled:
                row = job.decisions[site.node]
                pads = describe_pads((row.task or site.task).table)
                job.decisions[site.node] = replace(
                    row, becomes=outcome, padding=None, pads=pads, reason="", advice=""
                )
        _fuse_shares(gm)


def _sites_to_fuse(gm: fx.GraphModule, job: Job) -> list[Site]:
    found = find(gm, gm.graph, recorded=True, forms=job.target.forms)
    sites = {site.node: site for site in found.sites if site.call and site.pads}
    sizes = RecordedSizes(found.shapes)
    for node in gm.graph.nodes:
        call = None if node in sites else read_call(gm, node)
        chomp = find_chomp(call, sizes) if call else None
        if chomp and not any(FIXED in each.meta for each in (node, *chomp.crops)):
            sites[node] = chomp
    return [sites[node] for node in gm.graph.nodes if node in sites]


def _results(site: Site) -> list[fx.Node]:
    """The nodes that give the site's output."""
    assert site.call is not None
    if site.crops:
        return [site.crops[-1]]
    return list(site.node.users) if site.call.arguments.get("return_indices") else [site.node]


def _fuse(site: Site) -> str | None:
    """Returns what the site has become, or None if it has to stay."""
    task, node = site.task, site.node
    if site.call is None or task.fold != "part" or not site.kernel_known:
        return None
    arguments = site.call.arguments
    groups = arguments.get("groups", 1)
    if arguments.get("divisor_override") or not isinstance(groups, int):
        return None
    padding = _explicit(task, plan(task)) or _automatic(task, recorded(site.source).shape)
    if padding is None:
        return None
    geometry = [list(values) for values in zip(*task.windows, strict=True)]
    operands = site.source, arguments.get("weight"), arguments.get("bias")
    with node.graph.inserting_before(node):
        new = node.graph.call_function(
            WINDOW, (*operands, task.kind, *geometry, groups, *padding, True)
        )
    new.meta.update({key: value for key, value in node.meta.items() if key != "val"})
    for result in _results(site):
        redirect(result, new)
    return f"ONNX {'auto_pad' if padding[0] else 'pads'}"


def _explicit(task: Task, planned: Plan) -> tuple[str, list[int]] | None:
    outer = planned.outer
    if not outer.is_constant:
        return None
    pairs = [
        [side + inner for side in a.values[0]]
        for a, inner in zip(outer.axes, planned.inner, strict=True)
    ]
    # onnxruntime's pools take no pad as large as their kernel.
    fits = task.kind == "conv" or all(
        max(p) < w.kernel for p, w in zip(pairs, task.windows, strict=True)
    )
    if min(map(min, pairs)) < 0 or not fits:
        return None
    return "", [pair[side] for side in (0, 1) for pair in pairs]


def _automatic(task: Task, shape: Any) -> tuple[str, list[int]] | None:
    """With dilation, or a kernel below the stride, onnxruntime fails or is silently wrong."""
    if any(window.dilation > 1 or window.kernel < window.stride for window in task.windows):
        return None
    sizes = sizes_by_axis(shape[-len(task.windows) :])
    fixed = {axis: size for axis, size in sizes.items() if isinstance(size, int)}
    names = (n for n in _AUTO_PADS if same_windows(task, table_for(n, task.windows), fixed))
    return next(((name, []) for name in names), None)


def _fuse_shares(gm: fx.GraphModule) -> None:
    """`avg(x) / avg(ones)`, which leaves the pad out of an average, is an attribute in ONNX."""
    for node in gm.graph.find_nodes(op="call_function", target=aten.div.Tensor):
        total, share = node.args
        if not all(getattr(part, "target", None) is WINDOW for part in (total, share)):
            continue
        ones, x = share.args[0], total.args[0]
        if total.args[1:] != share.args[1:] or total.args[3] != "avg_pool":
            continue
        channel = (
            ones.args[0]
            if ones.target is aten.ones_like.default and len(total.users) == 1
            else None
        )
        narrowed = (x, -1 - len(total.args[4]), 0, 1)
        if getattr(channel, "target", None) is aten.narrow.default and channel.args == narrowed:  # type: ignore[union-attr]
            total.update_arg(len(total.args) - 1, False)
            redirect(node, total)
            erase_orphans(gm, [node], also=[node, share, ones, channel])  # type: ignore[list-item]
