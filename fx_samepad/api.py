"""The entry points that convert and explain."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from . import pipeline
from .explaining import report_on
from .integrations.export.driver import transform_program
from .integrations.opacus import register_opacus
from .integrations.pt2e import record_origins
from .modules.casts import unshare_on_cast
from .modules.copies import blaming_depth, check_convertible, shared_copy
from .modules.rollback import undone_on_error
from .options import Options
from .report import Report

Model = TypeVar("Model", bound=nn.Module | ExportedProgram)


def transform(
    x: Model,
    *,
    specialize_for: tuple[Any, ...] | None = None,
    uneven: str | None = None,
    strict: bool = False,
    inplace: bool = False,
    mirror: bool = False,
) -> Model:
    """Rewrite the padding of a module, a GraphModule or an ExportedProgram.

    The result is of the same kind and shares `x`'s parameters; `x` is not changed.

    Args:
        specialize_for: Example inputs. Each site's input is declared to keep its size modulo the
            site's stride, so size-dependent pads become constants, under a guard.
        uneven: How to run a pad that the op cannot hold: "pad", "crop" or "auto". By default a
            graph pads, and an eager call follows "auto".
        strict: Raise `SamePadError`, and not warn, if padding code could not be converted.
        inplace: Convert and return `x` itself. If the call raises, `x` is as it was.
        mirror: Run parts of a graph or program flipped, where that takes the place of pads. The
            result has mirrored copies of those parts' kernels, under new keys.
    """
    return _transform(x, Options(specialize_for, uneven, strict, inplace, mirror))


def explain(
    x: nn.Module | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Report:
    """What `transform` does at each site, and why. A refusal is a row here, and not a warning.

    Given example inputs, as `args` and `kwargs` or as `specialize_for`, it runs copies of the
    model and of the result, and shows the bytes that each site copies. With `mirror=True`, the
    report on a plain module is that of `symbolic_trace`.
    """
    settings = replace(Options.of(options), inplace=False, strict=False)
    if not isinstance(x, ExportedProgram):
        check_convertible(x)
    if not isinstance(args, tuple | None):
        kind = type(args).__name__
        raise TypeError(f"args must be a tuple of example inputs such as (x,), not {kind}")
    if args is None and not kwargs:
        args = settings.specialize_for
    inputs = (args or (), kwargs or {}) if args is not None or kwargs else None
    with blaming_depth(x):
        return report_on(x, settings, inputs)


def symbolic_trace(
    model: nn.Module, *, concrete_args: dict[str, Any] | None = None, **options: Any
) -> fx.GraphModule:
    """Convert `model`, trace it and transform the graph. The options are those of `transform`."""
    settings = Options.of(options)
    if isinstance(model, ExportedProgram):
        raise TypeError("an ExportedProgram is traced already; pass it to fx_samepad.transform")
    with _editable(model, settings) as module:
        gm, decisions = pipeline.trace(module, settings, concrete_args)
        settings.announce(decisions)
    _finish(gm, model, settings)
    return gm


class SamePadPass(PassBase):
    """`transform` as a pass for torch.fx pass managers. It returns a new GraphModule."""

    def __init__(self, **options: Any) -> None:
        self._options = Options.of(options)

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        if not isinstance(graph_module, fx.GraphModule):
            raise TypeError(f"SamePadPass takes a GraphModule, not {type(graph_module).__name__}")
        before = _outline(graph_module)
        result = _transform(graph_module, self._options)
        return PassResult(result, _outline(result) != before)


def _transform(x: Any, options: Options) -> Any:
    if isinstance(x, ExportedProgram):
        if options.inplace:
            raise ValueError("inplace=True takes a module or a GraphModule, not an ExportedProgram")
        exported = transform_program(x, options)
        options.announce(exported.decisions, depth=2)
        return exported.program
    with _editable(x, options) as module:
        options.announce(pipeline.convert(module, options), depth=2)
    _finish(module, x, options)
    return module


@contextlib.contextmanager
def _editable(model: nn.Module, options: Options) -> Iterator[nn.Module]:
    check_convertible(model)
    with blaming_depth(model):
        if options.inplace:
            with undone_on_error(model):
                yield model
        else:
            yield shared_copy(model)


def _finish(result: nn.Module, original: nn.Module, options: Options) -> None:
    for part in result.modules():
        if isinstance(part, fx.GraphModule):
            record_origins(part)
    if "opacus" in sys.modules:  # its own rule is wrong for some of the convs that we leave
        register_opacus()
    if not options.inplace:
        unshare_on_cast(result, original)


def _outline(gm: fx.GraphModule) -> list[object]:
    """Everything that the pass may change."""
    outline: list[object] = []
    for path, part in gm.named_modules():
        if isinstance(part, fx.GraphModule):
            outline.append((path, part.code))
        else:
            outline.append((path, type(part).forward, part.extra_repr()))
    return outline
