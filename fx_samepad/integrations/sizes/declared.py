"""What `dynamic_shapes` declares of each axis, and capturing a module without relying on that.

Export takes a `Dim`'s limits for granted: under `Dim("n", min=16)` it follows one side of
`if n < 8` and leaves no guard. Captured without them, a program has a guard for all that it needs,
and is right at every other size.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ...trees import leaves_of, map_leaves
from ...verification.inputs import InputDim, Inputs


class Declared(NamedTuple):
    """The sizes that the user left open on one axis."""

    least: int = 1
    most: int | None = None
    step: int = 1
    remainder: int = 0
    name: str = ""

    def admits(self, size: int) -> bool:
        return self.least <= size <= (self.most or size) and size % self.step == self.remainder


class OpenSizes:
    """A module's example inputs with their `dynamic_shapes`, in which an axis may be a name."""

    def __init__(self, module: nn.Module, inputs: Inputs, shapes: Any) -> None:
        if hasattr(shapes, "dynamic_shapes"):  # such as a ShapesCollection
            shapes = shapes.dynamic_shapes(module, *inputs)
        self.inputs, self.shapes = inputs, shapes
        self.declared = _declarations(module, inputs, shapes)

    @property
    def has_limits(self) -> bool:
        return any(axis != Declared(name=axis.name) for axis in self.declared.values())

    @property
    def has_multiples(self) -> bool:
        return any(axis.step > 1 for axis in self.declared.values())

    def capture_without_limits(
        self, capture: Callable[[Any], ExportedProgram]
    ) -> ExportedProgram | None:
        """Capture with `Dim.DYNAMIC` for each Dim. None if that fails, or the example breaks a Dim.

        The capture as declared then succeeds, or gives torch's own error.
        """
        leaves = leaves_of(self.inputs)
        for (leaf, dim), axis in self.declared.items():
            if not axis.admits(leaves[leaf].shape[dim]):
                return None
        try:
            return capture(map_leaves(_without_limits, self.shapes))
        except Exception:
            return None


class Origin(NamedTuple):
    """What a program was captured from."""

    module: nn.Module
    sizes: OpenSizes
    is_as_declared: bool  # and not without the limits of its Dims


def _is_open(request: object) -> bool:
    return not (request is None or isinstance(request, int) or request == Dim.STATIC)


def _without_limits(request: object) -> object:
    if not _is_open(request):
        return request
    may_be_fixed = getattr(request, "type", None) is Dim.AUTO.type
    return Dim.AUTO if may_be_fixed else Dim.DYNAMIC


def _declared(request: Any) -> Declared:
    least, most = getattr(request, "min", None), getattr(request, "max", None)
    declared = Declared(max(least or 1, 1), most if isinstance(most, int) else None)
    if not hasattr(request, "root"):
        name = request if isinstance(request, str) else getattr(request, "__name__", "")
        return declared._replace(name=name)
    step = request.fn(1) - request.fn(0)  # a derived Dim is a linear function of its root
    return declared._replace(step=step, remainder=request.fn(0) % step)


def _declarations(module: nn.Module, inputs: Inputs, shapes: Any) -> dict[InputDim, Declared]:
    if shapes is None:
        return {}
    # One tensor may be given twice, so each place gets an object of its own.
    args, kwargs = map_leaves(lambda x: x.detach() if isinstance(x, Tensor) else x, inputs)
    leaves = {id(leaf): index for index, leaf in enumerate(leaves_of((args, kwargs)))}
    arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    declared = {}
    for tensor, axes in _paired(arguments, shapes):
        for dim, request in axes.items() if isinstance(axes, Mapping) else enumerate(axes):
            if _is_open(request) and dim in range(tensor.dim()):
                declared[InputDim(leaves[id(tensor)], dim)] = _declared(request)
    return declared


def _paired(value: object, shapes: Any) -> Iterator[tuple[Tensor, Any]]:
    """Each tensor in `value`, with the part of `shapes` that stands in its place."""
    if not isinstance(shapes, Mapping | tuple | list):
        return
    if isinstance(value, Tensor):
        yield value, shapes
    elif isinstance(value, Mapping) and isinstance(shapes, Mapping):
        for key, child in value.items():
            # The entries for `**kwargs` may stand beside those for the named parameters.
            yield from _paired(child, shapes.get(key, shapes if isinstance(child, dict) else None))
    elif not isinstance(shapes, Mapping):
        children = leaves_of(value, is_leaf=lambda part: part is not value)
        for child, part in zip(children, shapes, strict=False):
            yield from _paired(child, part)
