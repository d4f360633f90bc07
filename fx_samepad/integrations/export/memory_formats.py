"""Keeping channels-last tensors away from the ops that a runtime gets wrong on them."""

from __future__ import annotations

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from ...errors import SamePadError
from ...graph.nodes.dialects import PAD_OPS, aten, graphs_in, op_name, recorded
from ...graph.sizes.fakes import refresh
from ...trees import map_leaves
from ...verification.inputs import Inputs, input_specs, user_inputs
from .programs import with_graph

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_IGNORE_DIM_ORDER = ("flip", "view", "unflatten")  # besides the pads


def compact_examples(inputs: Inputs, keep_channels_last: bool) -> Inputs:
    """Make the examples dense, as a runtime's inputs are, so that no other stride is assumed."""

    def compact(leaf: object) -> object:
        if not isinstance(leaf, Tensor) or leaf.layout is not torch.strided:
            return leaf
        return leaf if keep_channels_last and _channels_last(leaf) else leaf.contiguous()

    return map_leaves(compact, inputs)


def compact_weights(module: nn.Module) -> None:
    """Make the weights dense. Their strides would pass on to results, which a runtime copies."""
    for weight in (*module.parameters(), *module.buffers()):
        if weight.layout is torch.strided and not (
            weight.is_contiguous() or _channels_last(weight)
        ):
            weight.data = weight.data.contiguous()


def _channels_last(value: object) -> torch.memory_format | None:
    """The channels-last format of a tensor, if it has one. Reading only hints adds no guard."""
    if not isinstance(value, Tensor) or value.dim() not in _CHANNELS_LAST:
        return None
    shape, strides = (
        [n if isinstance(n, int) else n.node.hint or 2 for n in numbers]
        for numbers in (value.shape, value.stride())
    )
    example, last = torch.empty_strided(shape, strides, device="meta"), _CHANNELS_LAST[len(shape)]
    # A weight with a 1x1 kernel is contiguous too, but makes its conv's output channels last.
    is_usual = strides == list(torch.empty(shape, device="meta").stride())
    return last if example.is_contiguous(memory_format=last) and not is_usual else None


def with_contiguous_tensors(program: ExportedProgram) -> ExportedProgram:
    """Change a program with a flip, pad or view to run on contiguous tensors throughout.

    ExecuTorch's kernels for those read each tensor as contiguous, whatever its dim order. The
    inputs and outputs keep their memory format.
    """
    gm = program.graph_module
    nodes = [node for part in graphs_in(gm) for node in part.graph.nodes]
    if not any(node.target in PAD_OPS or op_name(node) in _IGNORE_DIM_ORDER for node in nodes):
        return program
    formats = [_channels_last(recorded(y)) for y in gm.graph.output_node().all_input_nodes]
    changed = [_copy_inputs(program), _copy_weights(program), _ask_for_contiguous(nodes)]
    if not any(changed):
        return program
    _restore_outputs(program, formats)
    refresh(gm)
    for part in graphs_in(gm):
        part.recompile()
    return with_graph(program, gm)


def _clone(x: fx.Node, before: fx.Node, memory_format: torch.memory_format) -> fx.Node:
    with x.graph.inserting_before(before):
        return x.graph.call_function(aten.clone.default, (x,), {"memory_format": memory_format})


def _copy_inputs(program: ExportedProgram) -> bool:
    inputs = [x for x in user_inputs(program) if _channels_last(recorded(x))]
    for x in inputs:
        _require_unwritten(program, x)
        users = [user for user in x.users if op_name(user) != "sym_size"]
        dense = _clone(x, x.graph.find_nodes(op="placeholder")[-1].next, torch.contiguous_format)
        for user in users:
            user.replace_input_with(x, dense)
    return bool(inputs)


def _require_unwritten(program: ExportedProgram, x: fx.Node) -> None:
    views = {x}
    for node in program.graph.nodes:
        if not views.intersection(node.all_input_nodes[:1]):
            continue
        if op_name(node).endswith("_"):
            raise SamePadError(
                f"the model writes to {x.name}, so ExecuTorch cannot run it on a contiguous copy. "
                "Export with a contiguous example."
            )
        if getattr(node.target, "is_view", False):
            views.add(node)


def _copy_weights(program: ExportedProgram) -> bool:
    changed = False
    for node, spec in input_specs(program).items():
        for state in (program.state_dict, program.constants):
            if spec.target and _channels_last(tensor := state.get(spec.target)):
                dense = tensor.detach().clone(memory_format=torch.contiguous_format)
                is_parameter = isinstance(tensor, nn.Parameter)
                state[spec.target] = (
                    nn.Parameter(dense, tensor.requires_grad) if is_parameter else dense
                )
                fake_mode = recorded(node).fake_mode
                node.meta["val"] = fake_mode.from_tensor(state[spec.target], static_shapes=True)
                changed = True
    return changed


def _ask_for_contiguous(nodes: list[fx.Node]) -> bool:
    asking = [n for n in nodes if n.kwargs.get("memory_format") in _CHANNELS_LAST.values()]
    for node in asking:
        node.update_kwarg("memory_format", torch.contiguous_format)
    return bool(asking)


def _restore_outputs(program: ExportedProgram, formats: list[torch.memory_format | None]) -> None:
    output = program.graph.output_node()
    for y, memory_format in zip(output.all_input_nodes, formats, strict=True):
        if memory_format and y.op != "placeholder":
            output.replace_input_with(y, _clone(y, output, memory_format))
