"""The inputs of a model or an exported program: their sizes, and inputs of other sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from ..copying.copies import sandbox
from ..copying.rehearsal import run_example
from ..errors import SamePadError
from ..graph.nodes.dialects import recorded
from ..trees import leaves_of, map_leaves

Args = tuple[Any, ...]
Inputs = tuple[Args, dict[str, Any]]


class InputDim(NamedTuple):
    """A dim of one of the flattened inputs. An input that is a number counts as its own dim 0."""

    input: int
    dim: int

    def __str__(self) -> str:
        return f"axis {self.dim} of input {self.input}"


def input_specs(
    program: ExportedProgram, graph: fx.Graph | None = None
) -> dict[fx.Node, InputSpec]:
    """The spec of each placeholder in the program's graph, or in a copy of that graph."""
    nodes = (graph or program.graph).find_nodes(op="placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """A placeholder for each of the flattened inputs."""
    return [x for x, spec in input_specs(program).items() if spec.kind is InputKind.USER_INPUT]


def sizes_in(leaves: Iterable[object]) -> dict[InputDim, Any]:
    """The size of each dim of these flattened inputs."""
    return {
        InputDim(index, dim): size
        for index, leaf in enumerate(leaves)
        for dim, size in enumerate(leaf.shape if isinstance(leaf, Tensor) else [leaf])
    }


def is_dynamic(size: object) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def dynamic_sizes(program: ExportedProgram) -> dict[InputDim, torch.SymInt]:
    """The symbolic size of each input dim that the program leaves open."""
    sizes = sizes_in(map(recorded, user_inputs(program)))
    return {place: size for place, size in sizes.items() if is_dynamic(size)}


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def is_constant_float(x: object) -> bool:
    """Whether `x` is a float tensor with one value throughout, as zeros, which hide any fault."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.numel()):
        return False
    return bool((x == x.flatten()[0]).all())


def resized(
    inputs: Any, sizes: Mapping[InputDim, int], generator: torch.Generator, redraw: bool = False
) -> Any:
    """The inputs at these sizes, with values drawn from their own, so that indices stay in range.

    With `redraw`, a tensor that keeps its size gets other values too.
    """
    indices = itertools.count()

    def resize(x: object) -> object:
        index = next(indices)
        if not isinstance(x, Tensor):
            return sizes.get(InputDim(index, 0), x)
        shape = [sizes.get(InputDim(index, dim), size) for dim, size in enumerate(x.shape)]
        if shape == list(x.shape) and not redraw:
            return x
        if x.numel() == 0 or is_constant_float(x):
            return torch.rand(shape, generator=generator, device="cpu").to(x)
        picks = torch.randint(x.numel(), shape, generator=generator, device="cpu")
        return x.detach().flatten()[picks.to(x.device)]

    return map_leaves(resize, inputs)


def outputs_on(run: Callable[..., object], inputs: Inputs) -> list[Tensor] | None:
    """The tensors that `run` returns for these inputs, or None if it rejects them."""
    results = []

    def call(args: Args, kwargs: dict[str, object]) -> object:
        results.append(run(*args, **kwargs))
        return results[-1]

    try:
        run_example(call, inputs)
    except SamePadError:
        return None
    return tensors_in(results[0])


def accepts(model: Callable[..., object], inputs: Inputs) -> bool:
    """Whether a copy of the model runs on these inputs."""
    return outputs_on(sandbox(model), inputs) is not None
