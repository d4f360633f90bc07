"""The stages of each entry point, in order. Each function changes its argument in place.

A module's code is proved and converted one module at a time, by `modules`. A graph's sites are
found, planned and rewritten by `graph`. Tracing leads from the first to the second.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import fx, nn

from .core.combine import merged, with_origins
from .core.decision import Decision
from .graph.emitting.lower import lower_layers
from .graph.emitting.steps import Context
from .graph.nodes.dialects import fetch, graphs_in, module_calls
from .graph.sizes.fakes import has_guarded_sizes, refresh
from .modules.convert import Converter
from .modules.specialize import measure_graph, specialize_modules
from .options import Options, in_graphs
from .rewrite import prepare, rewrite
from .tracing.trace import inline_converted, mark_converted, trace_model
from .tracing.tracer import resolve_annotations


def convert(module: nn.Module, options: Options) -> list[Decision]:
    if isinstance(module, fx.GraphModule):
        return _convert_graph(module, options)
    if options.mirror:
        raise ValueError(
            f"mirror=True needs a graph, and {type(module).__name__} is a plain module. Use "
            "symbolic_trace(model, mirror=True), transform of a GraphModule or an ExportedProgram, "
            "or fx_samepad.compile(model, mirror=True)."
        )
    converter = Converter(module, options.uneven)
    converter.convert(module)
    if options.specialize_for is not None:
        specialize_modules(module, options.specialize_for)
    return converter.results.decisions(module) + _convert_nested(converter, options)


def prepare_export(module: nn.Module) -> list[Decision]:
    """Make a module quick to export. The options are left to the pass on the program."""
    options = Options()
    if isinstance(module, fx.GraphModule):
        return _convert_graph(module, options)
    converter = Converter(module, options.uneven, by_keyword=True)
    converter.convert(module)
    return converter.results.decisions(module) + _convert_nested(converter, options)


def trace(
    module: nn.Module, options: Options, concrete_args: dict[str, Any] | None
) -> tuple[fx.GraphModule, list[Decision]]:
    converter = Converter(module, options.uneven, for_tracing=True)
    converter.convert(module)
    nested = _convert_nested(converter, options)
    if options.strict:
        options.announce(converter.results.decisions(module) + nested)
    gm = trace_model(module, converter, concrete_args)  # which may refuse further modules
    decisions = converter.results.decisions(module) + nested
    refusals = [decision for decision in decisions if decision.is_refusal]
    mark_converted(gm, converter)
    return gm, merged(with_origins(_rewrite(gm, options), decisions), refusals)


def _convert_graph(gm: fx.GraphModule, options: Options) -> list[Decision]:
    converter = Converter(gm, options.uneven)
    for path in module_calls(gm.graph):
        converter.convert_leaf(fetch(gm, path), path)
    decisions = converter.results.decisions(gm) + _convert_nested(converter, options)
    inline_converted(gm, converter)
    mark_converted(gm, converter)
    return merged(decisions, _rewrite(gm, options))


def _rewrite(gm: fx.GraphModule, options: Options) -> list[Decision]:
    decisions = lower_layers(gm)
    resolve_annotations(gm)
    gm.recompile()
    context = Context(
        in_graphs(options.uneven), recorded=has_guarded_sizes(gm), mirror=options.mirror
    )
    prepare(gm, context.recorded)
    args = options.specialize_for
    examples = [] if args is None else [measure_graph(gm, args)]
    for part in graphs_in(gm):
        # The example and the stored tensors belong to the outermost graph.
        own = replace(context, examples=examples, lifted={}) if part is gm else context
        decisions += rewrite(part, own).values()
        part.recompile()
    if decisions:
        refresh(gm)
    return decisions


def _convert_nested(converter: Converter, options: Options) -> list[Decision]:
    """The example inputs are not those of a graph inside the model, so that stays general."""
    general = replace(options, specialize_for=None, mirror=False)
    graphs = converter.results.graphs.items()
    return [decision.under(path) for path, gm in graphs for decision in _convert_graph(gm, general)]
