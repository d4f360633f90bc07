"""The entry points that convert and explain."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from .copies import twin
from .errors import SamePadError
from .options import Options
from .report import REFUSED, Report, Row
from .targets.export import transform_program
from .targets.graphs import rewrite_graph, transform_module, transform_twin
from .wrappers.reach import Reach
from .wrappers.trace import trace

Model = TypeVar("Model", bound=nn.Module | ExportedProgram)


def transform(
    x: Model,
    *,
    specialize_for: tuple[Any, ...] | None = None,
    uneven: str = "pad",
    strict: bool = False,
) -> Model:
    """Rewrite the padding of a module, a GraphModule or an ExportedProgram.

    The result is of the same kind and shares `x`'s parameters; `x` is not changed.

    Args:
        specialize_for: Example inputs. Each site's input is declared to keep its size modulo the
            site's stride, so size-dependent pads become constants, under a guard.
        uneven: How to run a pad that the op cannot hold: "pad", "crop" or "auto".
        strict: Raise `SamePadError`, and not warn, if padding code could not be converted.
    """
    options = Options(specialize_for, uneven, strict)
    result, rows = _run(x, options)
    options.announce(rows)
    return result


def explain(x: nn.Module | ExportedProgram, **options: Any) -> Report:
    """What `transform` does at each site, and why. A refusal is a row here, and not a warning."""
    return Report(tuple(_run(x, Options.of(options))[1]))


def symbolic_trace(
    model: nn.Module, *, concrete_args: dict[str, Any] | None = None, **options: Any
) -> fx.GraphModule:
    """Convert `model`, trace it and transform the graph. The options are those of `transform`."""
    settings = Options.of(options)
    if isinstance(model, ExportedProgram):
        raise TypeError("an ExportedProgram is traced already; pass it to fx_samepad.transform")
    module = twin(model)
    changes, rows = transform_module(module, replace(settings, specialize_for=None))
    refusals = [row for row in rows if row.becomes == REFUSED]
    if settings.strict:
        settings.announce(refusals)
    if module in changes.refused and "training" in Reach(module).names:
        raise SamePadError(
            f"{refusals[0].name} could not be converted ({refusals[0].reason}), and tracing would "
            "freeze its mode. Put it inside nn.Sequential, where it is kept as a leaf."
        )
    gm = trace(module, changes.refused, concrete_args)
    known = {row.name for row in refusals}
    rows = [row for row in rewrite_graph(gm, settings) if row.name not in known]
    settings.announce(refusals + rows)
    return gm


class SamePadPass(PassBase):
    """`transform` as a pass for torch.fx pass managers. It returns a new GraphModule."""

    def __init__(self, **options: Any) -> None:
        self._options = Options.of(options)

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        if not isinstance(graph_module, fx.GraphModule):
            raise TypeError(f"SamePadPass takes a GraphModule, not {type(graph_module).__name__}")
        result, rows = _run(graph_module, self._options)
        self._options.announce(rows)
        return PassResult(result, _outline(result) != _outline(graph_module))


def _run(x: Any, options: Options) -> tuple[Any, list[Row]]:
    if isinstance(x, ExportedProgram):
        return transform_program(x, options)
    module = twin(x)
    return module, transform_twin(module, options)


def _outline(gm: fx.GraphModule) -> list[Any]:
    """Everything that the pass may change."""
    return [
        (
            path,
            part.code
            if isinstance(part, fx.GraphModule)
            else (type(part).forward, part.extra_repr()),
        )
        for path, part in gm.named_modules()
    ]
