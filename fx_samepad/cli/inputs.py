"""`--input` and `--open`: example tensors, how they reach the model, and which axes may vary."""

from __future__ import annotations

import argparse
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ..trees import leaves_of
from ..verification.inputs import InputDim, Inputs
from .usage import UsageError

_INPUT = re.compile(r"(?:(?P<name>[^=]+)=)?(?P<shape>\d+(?:,\d+)*)(?::(?P<dtype>\w+))?")
_OPEN = re.compile(r"(?:(?P<name>[^=]+)=)?(?P<axes>[\w-]+(?:,[\w-]+)*)")
# The names of an input's spatial axes, by its rank.
_SPATIAL = {3: ("length",), 4: ("height", "width"), 5: ("depth", "height", "width")}
_AXIS = re.compile(r"-?\d+|batch|length|depth|height|width")


class Input(NamedTuple):
    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype


class Opening(NamedTuple):
    name: str | None  # None stands for each input that has the axes
    axes: tuple[str, ...]  # numbers or names


def random_input(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Draw normal floats, or else zeros and ones, which suit a mask and are valid as indices."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape).to(dtype)
    return torch.randint(2, shape).to(dtype)


def parse_input(text: str) -> Input:
    parts = _INPUT.fullmatch(text.replace(" ", ""))
    if parts is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape such as 1,3,224,224 or mask=1,64:bool"
        )
    dtype = getattr(torch, parts["dtype"] or "float32", None)
    if not isinstance(dtype, torch.dtype):
        raise argparse.ArgumentTypeError(f"{parts['dtype']!r} is not a dtype such as int64")
    return Input(parts["name"], tuple(map(int, parts["shape"].split(","))), dtype)


def parse_opening(text: str) -> Opening:
    parts = _OPEN.fullmatch(text.replace(" ", ""))
    axes = tuple(parts["axes"].lower().split(",")) if parts else ()
    if parts is None or not all(map(_AXIS.fullmatch, axes)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of axes such as batch,height,width or x=2,3"
        )
    return Opening(parts["name"], axes)


def _axis_names(rank: int) -> dict[int, str]:
    return {0: "batch"} | dict(enumerate(_SPATIAL.get(rank, ()), 2))


def _dim_of(axis: str, rank: int) -> int | None:
    by_number = {str(dim): dim % rank for dim in range(-rank, rank)}
    by_name = {name: dim for dim, name in _axis_names(rank).items() if dim < rank}
    return (by_number | by_name).get(axis)


@dataclass(frozen=True)
class Examples:
    """The example inputs. The last of `values` go by keyword, one for each of `keywords`."""

    values: tuple[Any, ...]
    names: Sequence[str | None] = ()
    keywords: Sequence[str] = ()
    open_axes: Sequence[set[int]] = ()  # for each input, if any is open

    @property
    def inputs(self) -> Inputs:
        return self._split(self.values)

    def _split(self, values: Sequence[Any]) -> Inputs:
        count = len(values) - len(self.keywords)
        return tuple(values[:count]), dict(zip(self.keywords, values[count:], strict=True))

    def caller(self, model: Any) -> Callable[..., Any]:
        """The model as a function of all the values."""
        module = model.module() if isinstance(model, ExportedProgram) else model
        if not self.keywords:
            return module

        def call(*values: Any) -> Any:
            args, kwargs = self._split(values)
            return module(*args, **kwargs)

        return call

    def axis_name(self, leaf: int, dim: int) -> str:
        """The name of a dim of one of the flattened inputs, such as `height`."""
        return _axis_names(leaves_of(self.values)[leaf].dim()).get(dim, f"size{leaf}_{dim}")

    def axis_noun(self, place: InputDim) -> str:
        """An axis in a sentence, as in "batch size" or "length in mask"."""
        (leaf, dim), leaves = place, leaves_of(self.values)
        noun = _axis_names(leaves[leaf].dim()).get(dim, f"size on axis {dim}")
        noun = "batch size" if noun == "batch" else noun
        if len(leaves) == 1:
            return noun
        return f"{noun} in {dict(enumerate(self.names)).get(leaf) or f'input {leaf}'}"

    def dynamic_shapes(self) -> tuple[dict[int, str], ...] | None:
        """Name each open axis. All inputs share the batch, and their other axes may differ."""
        taken: set[str] = set()
        shapes = []
        for index, dims in enumerate(self.open_axes):
            names = {}
            for dim in sorted(dims):
                name = self.axis_name(index, dim)
                is_taken = dim and name in taken
                names[dim] = f"{name}{index}" if is_taken else name
                taken.add(name)
            shapes.append(names)
        return tuple(shapes) or None

    def opened(self, openings: Sequence[Opening], is_dynamic: bool) -> Examples:
        """The examples with the axes that `--open` and `--dynamic` leave open."""
        open_axes = [{0, *range(2, x.dim())} if is_dynamic else set() for x in self.values]
        for name, axes in openings:
            chosen = [index for index, own in enumerate(self.names) if name in (None, own)]
            if not chosen:
                raise UsageError(f"--open: no --input is named {name}")
            for axis in axes:
                dims = {index: _dim_of(axis, self.values[index].dim()) for index in chosen}
                having = {index: dim for index, dim in dims.items() if dim is not None}
                if not having:
                    raise UsageError(f"--open: {name or 'an input'} has no axis {axis}")
                for index, dim in having.items():
                    open_axes[index].add(dim)
        return replace(self, open_axes=open_axes)


def examples_for(model: nn.Module | ExportedProgram, inputs: Sequence[Input]) -> Examples:
    """Draw the examples. One that is named after a parameter goes to it, the others in order."""
    given = [name for name, _, _ in inputs if name]
    if len(set(given)) < len(given):
        raise UsageError("--input: each input needs a name of its own")
    parameters = _keyword_parameters(model)
    count = 0  # of those that can go by position
    for index, spec in enumerate(inputs):
        if spec.name in parameters and parameters[spec.name] != index:
            break
        count += 1
    if not all(spec.name in parameters for spec in inputs[count:]):
        raise UsageError(
            f"--input: {inputs[count].name} is passed by keyword, so each input after it needs "
            f"one of these names: {', '.join(parameters)}"
        )
    order = list(parameters)
    by_keyword = sorted(inputs[count:], key=lambda spec: order.index(str(spec.name)))
    for spec in by_keyword:
        if parameters[str(spec.name)] in range(count):
            raise UsageError(f"--input: {spec.name} is given by name and by position")
    ordered = [*inputs[:count], *by_keyword]
    values = tuple(random_input(spec.shape, spec.dtype) for spec in ordered)
    return Examples(values, [spec.name for spec in ordered], [str(s.name) for s in by_keyword])


def _keyword_parameters(model: nn.Module | ExportedProgram) -> dict[str, int | None]:
    """The names that the model takes as keywords, each with its position if it has one."""
    if isinstance(model, ExportedProgram):
        _, keywords = model.example_inputs or ((), {})
        return dict.fromkeys(keywords)
    positions: dict[str, int | None] = {}
    for index, parameter in enumerate(inspect.signature(model.forward).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            positions[parameter.name] = index
        elif parameter.kind is parameter.KEYWORD_ONLY:
            positions[parameter.name] = None
    return positions
