"""Tracing a converted model: which modules stay leaves, and what to say when it fails."""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any

from torch import fx, nn

from ..chunks.module import own_forwards
from ..copying.copies import is_compiled
from ..core.refusal import Refusal
from ..errors import Untraced, describe
from ..graph.nodes.checks import check_fixed
from ..graph.nodes.dialects import WAS, fetch, is_pinned, module_calls
from ..graph.nodes.leaves import is_layer, own_copy
from ..introspection.references import walk
from ..introspection.user_code import CONVERSION, forward_location
from ..modules.conversion import conversion_of
from ..modules.convert import Converter
from ..modules.refusals import UNPROVED_CALL
from ..modules.scan import CodeScan
from ..nn.hooks import hooks_of, wrapper_of
from .arguments import REQUIRED, NeedsDefaults, defaults_of, open_arguments
from .frozen import Tracing
from .signatures import is_literal, signature_of
from .tracer import Fixed, Frozen, Untraceable, inline, is_given_an_option

# What leads from a hook to the objects that it was given.
_CARRIERS = (types.FunctionType, types.MethodType, types.CellType, functools.partial, tuple, dict)
_SCALARS = (type(None), bool, int, float, str)
_MAKE_A_LEAF = (
    "Move that code into a child module, which stays a leaf, or use fx_samepad.transform(model)."
)
_TRACE_FIRST = "Trace the model first, and replace `forward` or add offloading after that."
_DO_NOT_TRACE = "fx_samepad.transform(model) converts the padding without tracing."


def is_leaf(converter: Converter, module: nn.Module) -> bool:
    """Whether tracing through the module would change what it does."""
    if is_compiled(module):
        return True  # torch.fx would call its compiled code past the module, and miss a cast
    if wrapper_of(module):
        return True  # such a hook may move or cast weights at each call
    if module in converter.results.refused:
        # A leaf would miss what its caller sets while the caller is traced.
        return not converter.callers.set_attributes(module)
    programs = converter.results.programs.get(module)
    if not programs:
        return False
    program, proof = programs[0], programs[0].proof
    is_reported = program.decisions or module in converter.results.returned
    if any(bound.least for bound in proof.bounds) and not is_reported:
        return True  # a graph would raise for short inputs, and no row would say so
    if proof.question.is_exact and not converter.is_for_tracing:
        return True  # its proof may need a real tensor
    follows_a_mode = not converter.proofs.is_same_in_other_modes(module, proof)
    return program.stops_tracers and (bool(hooks_of(module)) or follows_a_mode)


def trace_model(
    model: nn.Module, converter: Converter, concrete_args: dict[str, Any] | None
) -> fx.GraphModule:
    """Trace a converted model. An optional argument that stops the trace gets its default."""
    _check_own_forward(model)
    _check_signature(model)
    defaults = open_arguments(model, concrete_args or {})
    # torch.fx would rename these arguments, and its own check for None does not load again.
    named = {n: v for n, v in (concrete_args or {}).items() if isinstance(v, _SCALARS)}
    for_torch = {n: v for n, v in (concrete_args or {}).items() if n not in named}
    first = next(iter(defaults_of(model)), None)
    optional = [name for name in defaults if name != first and defaults[name] is not REQUIRED]
    unspellable = [name for name in optional if not is_literal(defaults[name])]

    def attempt(names: list[str]) -> fx.GraphModule:
        return _trace_with(model, converter, for_torch, named | {n: defaults[n] for n in names})

    try:
        return attempt(unspellable)
    except Untraced:
        if optional == unspellable:
            raise
    fixed, gm = optional, attempt(optional)
    for name in optional:
        fewer = [other for other in fixed if other != name]
        if name not in unspellable and fewer != unspellable:
            with contextlib.suppress(Untraced):
                fixed, gm = fewer, attempt(fewer)
    return gm


def _trace_with(
    model: nn.Module, converter: Converter, concrete_args: dict[str, Any], given: Fixed
) -> fx.GraphModule:
    """Trace again and again, with one more leaf or fixed argument each time, until it is right."""
    results, fixed = converter.results, dict(given)
    untraceable: set[type] = set()
    frozen: set[type] = set()

    def stays_whole(module: nn.Module) -> bool:
        gave_up = module in results.passed_over and type(module) in untraceable
        return gave_up or type(module) in frozen or is_leaf(converter, module)

    while True:
        try:
            gm = Tracing(model, stays_whole, concrete_args, fixed).graph()
        except NeedsDefaults as need:
            fixed |= {name: defaults_of(model)[name] for name in need.names}
        except Untraceable as failure:
            module = failure.module
            if module is not model and module in results.programs:
                del results.programs[module]
                results.refused[module] = UNPROVED_CALL.at(forward_location(module))
            # Padding code that feeds no convolution is no reason to fail, nor for a leaf.
            elif module is not model and module in results.passed_over:
                untraceable.add(type(module))
            else:
                raise _cannot_trace(model, failure, converter) from failure.__cause__
        except Frozen as why:
            module = why.module
            is_no_help = type(module) in frozen or converter.callers.set_attributes(module)
            if module is model or is_no_help:
                refusal = Refusal(str(why), location=forward_location(module))
                cause = f"a trace of {_describe(model, module)} would be wrong: {refusal}"
                raise Untraced(cause, _MAKE_A_LEAF) from None
            frozen.add(type(module))
        else:
            _check_hooks(model, gm)
            for name, value in fixed.items():
                is_default = value is defaults_of(model)[name] or name.startswith("*")
                check_fixed(gm, name, value, is_default, by_identity=name not in given)
            gm.recompile()
            return gm


def _check_own_forward(model: nn.Module) -> None:
    """torch.fx traces the `forward` of the class, and passes over one on the instance."""
    with own_forwards([model]):
        if "forward" in vars(model):
            cause = f"a trace of {_describe(model, model)} would miss the forward on its instance"
            raise Untraced(cause, _TRACE_FIRST)


def _check_signature(model: nn.Module) -> None:
    """torch.fx makes keyword-only arguments positional, and puts them in front of `*args`."""
    parameters = signature_of(model).parameters.values()
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    named = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD] + keywords
    is_optional = [each.default is not REQUIRED for each in named]
    has_starred = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    if (keywords and has_starred) or is_optional != sorted(is_optional):
        cause = f"torch.fx cannot keep the keyword-only arguments of {_describe(model, model)}"
        raise Untraced(cause, "Wrap it in a module that takes them by position.")


def _describe(model: nn.Module, module: nn.Module) -> str:
    path = next((path for path, part in model.named_modules() if part is module), "")
    return f"{path or 'the top-level module'} ({type(module).__name__})"


def _cannot_trace(model: nn.Module, failure: Untraceable, converter: Converter) -> Untraced:
    module = failure.module
    scan = CodeScan(module)
    # Of code that pads or crops, nothing says which part stopped the trace.
    remark = "" if scan.pads or scan.may_crop else "This has nothing to do with padding. "
    if module in converter.results.refused:
        remark = "Its padding code could not be converted; explain(model) says why. "
    elif module in converter.results.passed_over:
        remark = f"It could not be proved either: {converter.results.passed_over[module]}. "
    elif conversion_of(module):
        remark = "It was converted, but this call has no proof, and runs its own code. "
    error = describe(failure.__cause__ or failure)
    return Untraced(
        f"torch.fx cannot trace {_describe(model, module)}: {error}", remark + _DO_NOT_TRACE
    )


def _check_hooks(model: nn.Module, gm: fx.GraphModule) -> None:
    """A leaf's hook does not run during tracing, so the graph would keep what it wrote earlier."""
    called = module_calls(gm.graph)
    flattened: dict[int, str] = {}
    for path, module in model.named_modules():
        if path not in called and not is_pinned(path, called):
            state = [value for value in vars(module).values() if type(value) in (list, dict)]
            flattened |= dict.fromkeys(map(id, (module, *state)), path or "the top-level module")
    for path in called:
        hooks = [hook for part in fetch(gm, path).modules() for hook in hooks_of(part)]
        for value, _ in walk(hooks, through=_CARRIERS):
            if id(value) in flattened:
                raise Untraced(
                    f"a hook on {path} refers to {flattened[id(value)]}, whose state a trace would "
                    "freeze",
                    _DO_NOT_TRACE,
                )


def mark_converted(gm: fx.GraphModule, converter: Converter) -> None:
    """Tell the graph pass what each converted leaf was."""
    for node in gm.graph.find_nodes(op="call_module"):
        if origin := converter.results.layers.get(fetch(gm, node.target)):
            node.meta.setdefault(WAS, origin.was)


def inline_converted(gm: fx.GraphModule, converter: Converter) -> None:
    """Bring the code of each converted leaf into the graph."""
    stays_whole = functools.partial(is_leaf, converter)
    converted = [path for path in module_calls(gm.graph) if conversion_of(fetch(gm, path))]
    for path, nodes in module_calls(gm.graph).items():
        leaf = fetch(gm, path)
        is_plain = path in converted and not (hooks_of(leaf) or stays_whole(leaf))
        if is_plain and not _is_changeable(leaf, converter):
            for node in nodes:
                args, kwargs = fx.map_arg((node.args, node.kwargs), fx.Proxy)  # type: ignore[arg-type]
                if not is_given_an_option(leaf, args, kwargs):
                    inline(gm, node, stays_whole)
    called = module_calls(gm.graph)
    for path in converted:
        _strip(gm, path, called)


def _is_changeable(leaf: nn.Module, converter: Converter) -> bool:
    """Whether its code follows a mode, a tracer or a buffer's values. Inlining would fix those."""
    for part in leaf.modules():
        proofs = [program.proof for program in converter.results.programs.get(part, ())]
        if not proofs and "training" in CodeScan(part).names:
            return True
        for proof in proofs:
            is_steady = converter.proofs.is_same_in_other_modes(part, proof)
            if proof.usage.reads_state_dict or not is_steady:
                return True
    return False


def _strip(gm: fx.GraphModule, path: str, called: dict[str, list[fx.Node]]) -> None:
    """A module that is no longer called only holds state, and needs no class of its own."""
    module = fetch(gm, path)
    is_stock_leaf = type(module).__module__.startswith("torch.") and not module._modules
    if path in called or is_pinned(path, called) or (is_stock_leaf and not is_layer(module)):
        return
    holder = nn.Module()
    vars(holder).update(vars(own_copy(module)))
    for name in ("_planner", "_flat_plan", CONVERSION):
        vars(holder).pop(name, None)
    gm.set_submodule(path, holder)
    for name, _ in holder.named_children():
        _strip(gm, f"{path}.{name}", called)
