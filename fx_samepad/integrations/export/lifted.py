"""The tensors that an exported program stores, which its graph takes as placeholders."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram, ExportGraphSignature

from ...mirror.kernels import MIRRORED, mirrored_name
from ...mirror.ownership import copies_of, flipped
from ...verification.inputs import input_specs

State = dict[str, Any]


def lifted_tensors(program: ExportedProgram, gm: fx.GraphModule) -> dict[fx.Node, Tensor]:
    """The tensor behind each placeholder of `gm`, but for those that the program updates."""
    signature, stored = program.graph_signature, program.constants | program.state_dict
    updated = {stored[spec.target] for spec in signature.output_specs if spec.target in stored}
    lifted = {}
    for node, spec in input_specs(program, gm.graph).items():
        tensor = stored.get(spec.target or "")
        if isinstance(tensor, Tensor) and tensor not in updated:
            lifted[node] = tensor
    return lifted


def mirrored_state(
    program: ExportedProgram, gm: fx.GraphModule, signature: ExportGraphSignature
) -> tuple[State, State]:
    """The `state_dict` and the constants for `gm`. `signature` is changed to name the new keys."""
    taken = program.constants | program.state_dict
    copies: dict[Tensor, Tensor] = {}  # tied tensors stay tied
    renamed = {}
    for node, spec in zip(
        gm.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
    ):
        if (dims := node.meta.pop(MIRRORED, None)) and spec.target:
            tensor = taken[spec.target]
            if tensor not in copies:
                copies[tensor] = flipped(tensor, dims)
            renamed[spec.target] = mirrored_name(spec.target, dims, taken), copies[tensor]
            spec.target = renamed[spec.target][0]

    if renamed:  # then it shares no tensor with the original
        others = {k: v for k, v in taken.items() if k not in renamed and isinstance(v, Tensor)}
        own = copies_of(others.values())
        renamed |= {key: (key, own[tensor]) for key, tensor in others.items()}

    def with_new_keys(state: State) -> State:
        return dict(renamed.get(key, (key, value)) for key, value in state.items())

    return with_new_keys(program.state_dict), with_new_keys(program.constants)
