"""Putting what was trained in a mirrored graph back into the original.

It goes by the keys alone, which `kernels` describes, since only they outlast a copy or a pickle.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from ..core.orient import UPRIGHT, Orientation
from ..errors import SamePadError
from ..graph.nodes.dialects import is_pinned
from .kernels import unmirrored_name
from .ownership import tensors_of

# torch.fx stores a tensor that `forward` makes under such a name. The original has none.
_TRACED_CONSTANT = re.compile(r"_tensor_constant\d+(_mirrored_\w+)?")


class _Entry(NamedTuple):
    """A tensor of the mirrored model. `value` is upright, with the original's dtype and device."""

    key: str
    value: Tensor
    is_mirrored: bool
    is_read: bool  # by a node of the graph


def copy_back(
    mirrored: nn.Module | ExportedProgram | Mapping[str, Tensor],
    original: nn.Module | ExportedProgram,
) -> None:
    """Copy the parameters and buffers of a mirrored model into the model that it was made from.

    Args:
        mirrored: A graph or program that `mirror=True` returned, or its `state_dict`. It may have
            been copied, stored, cast or moved since.
        original: The model to update in place. Its tensors keep their dtype, device and ties, and
            one that `mirrored` does not hold keeps its values.

    Raises:
        SamePadError: A tensor of `mirrored` does not fit `original`, which is then unchanged. Or
            `mirrored` holds nothing to copy.

    Example:
        >>> conv, pool = fx_samepad.nn.Conv2d(3, 8, 3, 2, "same"), torch.nn.AdaptiveAvgPool2d(1)
        >>> model = torch.nn.Sequential(conv, pool)
        >>> gm = fx_samepad.symbolic_trace(model, mirror=True)
        >>> gm(torch.randn(1, 3, 9, 8)).sum().backward()
        >>> torch.optim.SGD(gm.parameters(), lr=0.1).step()
        >>> fx_samepad.copy_back(gm, model)
        >>> torch.equal(conv.weight, gm.get_parameter("0_mirrored_hw.weight").flip(-2, -1))
        True
    """
    state, targets, read = _state_of(mirrored), _tensors_in(original), _keys_read(mirrored)
    entries: dict[Tensor, list[_Entry]] = defaultdict(list)
    for key, trained in state.items():
        if key in targets or not _TRACED_CONSTANT.fullmatch(key):
            target, dims = _target_of(key, trained, targets)
            value = _unmirrored_value(key, trained, dims, target)
            is_read = key in read or is_pinned(key, read)
            entries[target].append(_Entry(key, value, bool(dims), is_read))
    if not entries:
        raise _mismatch("the mirrored model holds no parameter and no buffer.")
    values = {target: _trained_value(tied) for target, tied in entries.items()}
    with torch.inference_mode():  # which may write to inference tensors too
        for target, value in values.items():
            if not torch.equal(target, value):  # an expanded constant takes no write
                target.copy_(value)


def _state_of(model: object) -> dict[str, Tensor]:
    if isinstance(model, Mapping):
        return {key: value for key, value in model.items() if _is_tensor_entry(key, value)}
    if isinstance(model, ExportedProgram):
        return dict((*model.named_parameters(), *model.named_buffers()))
    if isinstance(model, nn.Module):
        parameters = model.named_parameters(remove_duplicate=False)
        return dict((*parameters, *model.named_buffers(remove_duplicate=False)))
    kind = type(model).__name__
    raise TypeError(f"expected a mirrored graph, a program or a state_dict, not {kind}")


def _is_tensor_entry(key: str, value: object) -> bool:
    if key.endswith("_extra_state"):
        return False
    if not isinstance(value, Tensor):
        raise TypeError(f"expected a state_dict, but its entry {key!r} is a {type(value).__name__}")
    return True


def _tensors_in(model: object) -> dict[str, Tensor]:
    """The original's tensors by key, with plain attributes, which tracing makes buffers."""
    if isinstance(model, ExportedProgram):
        return _state_of(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the original is an nn.Module or a program, not {type(model).__name__}")
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in tensors_of(module).items()
    }


def _keys_read(model: object) -> set[object]:
    """The paths of the tensors and the modules that a graph's nodes use."""
    if isinstance(model, ExportedProgram):
        used = {node.name for node in model.graph.nodes if node.users}
        return {spec.target for spec in model.graph_signature.input_specs if spec.arg.name in used}
    nodes = model.graph.nodes if isinstance(model, fx.GraphModule) else ()
    return {node.target for node in nodes if node.op in ("call_module", "get_attr")}


def _target_of(
    key: str, trained: Tensor, targets: Mapping[str, Tensor]
) -> tuple[Tensor, Orientation]:
    """The original's tensor for a key, and the dims along which the two are mirror images."""
    for upright_key, dims in _earlier_keys(key):
        if upright_key in targets:
            return targets[upright_key], dims
    hint = ""
    if "_mirrored_" in key.rpartition(".")[0] and trained.dim():
        hint = " Merge what pruning, a parametrization or an adapter added into the weight first."
    raise _mismatch(f"it has no tensor for {key}.{hint}")


def _earlier_keys(key: str) -> Iterator[tuple[str, Orientation]]:
    """The key itself, and then what it was before each time that the model was mirrored."""
    path, _, name = key.rpartition(".")
    parent, _, module = path.rpartition(".")
    for earlier_module, module_dims in _earlier_names(module):
        for earlier, dims in _earlier_names(name):
            if earlier == "weight":
                dims ^= module_dims
            elif module_dims and earlier != "bias":
                continue  # nothing says whether it lies as the kernel does
            yield ".".join(filter(None, (parent, earlier_module, earlier))), dims


def _earlier_names(name: str) -> Iterator[tuple[str, Orientation]]:
    dims = UPRIGHT
    yield name, dims
    while found := unmirrored_name(name):
        name, dims = found[0], dims ^ found[1]
        yield name, dims


def _unmirrored_value(key: str, trained: Tensor, dims: Orientation, target: Tensor) -> Tensor:
    for tensor, side in ((trained, "the mirrored model"), (target, "the original")):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise _mismatch(f"{key} has no values in {side}.")
    if trained.shape != target.shape:
        shapes = f"{tuple(trained.shape)}, and the original's has {tuple(target.shape)}"
        raise _mismatch(f"{key} has the shape {shapes}.")
    value = trained.detach().to(target.device, target.dtype)
    return value.flip(sorted(dims)) if dims else value


def _trained_value(tied: list[_Entry]) -> Tensor:
    """The one value of tied entries. An entry that no node reads may be stale."""
    best = max((entry.is_mirrored, entry.is_read) for entry in tied)
    first, *others = (entry for entry in tied if (entry.is_mirrored, entry.is_read) == best)
    for other in others:
        if not torch.allclose(first.value, other.value, rtol=0, atol=0, equal_nan=True):
            raise _mismatch(f"{first.key} and {other.key} differ, and it has one tensor for both.")
    return first.value


def _mismatch(cause: str) -> SamePadError:
    return SamePadError(f"nothing was copied into the original: {cause}")
