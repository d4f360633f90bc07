"""The proof of one module: its graphs for each kind of call, and their guards."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from dataclasses import dataclass, replace

from torch import fx, nn

from ..core.decision import Bound
from ..core.refusal import Refusal, Refused, refusal_of
from ..core.sizes import Unprovable
from ..graph.finding.find import find
from ..graph.finding.tidy import tidy
from ..graph.nodes.dialects import HOLDS_OP, UNTABLED
from . import refusals
from .guards.checks import CheckFn, GuardSet
from .guards.constants import Constants
from .guards.sources import Source
from .guards.tree import Tree
from .introspection.library import is_library
from .introspection.user_code import forward_location, user_class
from .merge.bounds import merge_within_bounds
from .merge.graphs import GraphChoice
from .paths.arguments import ArgumentKind, CallKind, call_kinds, with_default_numbers
from .paths.explore import AlwaysRaises, run_every_path
from .paths.runner import Run, Runner
from .symbolic.config import CaptureConfig
from .symbolic.pad_usage import LOCATION, PadReturners, PadUsage
from .symbolic.state import Budget

# About three seconds of work. A unit is what it takes to read one value or to add two sizes.
_BUDGET = 50_000
_DEEPEST_CHILD = 8  # how many modules deep a pad is followed


@dataclass(frozen=True)
class Proved:
    """One kind of call. `choice` picks the graph for the modes that the modules are in."""

    call_kind: CallKind
    graphs: tuple[fx.Graph, ...]
    choice: GraphChoice
    untraceable: bool  # torch.fx would fail on the user's own code
    bounds: tuple[Bound, ...]


@dataclass(frozen=True)
class Proof:
    """With a `refusal` nothing is proved. Either way it serves any module that it `holds` for."""

    forward: types.FunctionType
    holds: CheckFn
    usage: PadUsage
    config: CaptureConfig
    work: int  # the units of the budget that it took
    refusal: Refusal | None = None
    proved: tuple[Proved, ...] = ()
    still_holds: CheckFn | None = None  # what unseen children must not have changed during a call
    covers_all: bool = False  # no kind of call is left to the user's code

    @property
    def graphs(self) -> list[fx.Graph]:
        return [graph for proved in self.proved for graph in proved.graphs]


def prove(module: nn.Module, forward: types.FunctionType, pad_returners: PadReturners) -> Proof:
    """Capture `forward` alone, and then with the children inlined that its pads go into."""
    attempt = functools.partial(_attempt, Tree(module), forward, pad_returners)
    plain = attempt(CaptureConfig())
    inlining = plain
    for _ in range(_DEEPEST_CHILD):
        config = _inlining_config(inlining)
        if config == inlining.config:
            break
        inlining = attempt(config)
    if inlining is plain:
        return plain

    has_more_modes = len(inlining.graphs) > len(plain.graphs) and not plain.refusal
    if not inlining.refusal and _gains_by_inlining(inlining) and not has_more_modes:
        return inlining
    # The children are called after all, but now it is known where the pads end up.
    plain.usage.feeds_window |= bool(inlining.usage.fed_children)
    for graph in plain.graphs:
        for node in graph.find_nodes(op="call_module"):
            if node.target in inlining.usage.fed_children:
                node.meta[HOLDS_OP] = True
    return replace(plain, work=plain.work + inlining.work)


def _gains_by_inlining(proof: Proof) -> bool:
    usage = proof.usage
    finds_a_pad = bool(usage.fed_children) or (usage.inlines_pad_returner and usage.feeds_window)
    finds_a_crop = usage.crops or usage.chomps_in_a_child or proof.config.propagates_sizes
    return finds_a_pad or finds_a_crop


def _inlining_config(proof: Proof) -> CaptureConfig:
    """Inline the children that may hold a site's op, or whose results' sizes decide on a crop."""
    config, usage = proof.config, proof.usage
    if proof.refusal and usage.compares_sizes and usage.slices_by_size:
        return replace(config, inlined=config.inlined | usage.unseen, propagates_sizes=True)
    return replace(config, inlined=config.inlined | usage.worth_inlining)


def _attempt(
    tree: Tree, forward: types.FunctionType, pad_returners: PadReturners, config: CaptureConfig
) -> Proof:
    """Integer tensors are taken for sizes, until they are seen to be something else."""
    budget = Budget(_BUDGET // 2 if config.inlined else _BUDGET)
    first = proof = _prove(tree, forward, PadUsage(tree.root, pad_returners), config, budget)
    while not proof.usage.as_data <= config.as_data and not budget.is_spent:
        config = replace(config, as_data=config.as_data | proof.usage.as_data)
        proof = _prove(tree, forward, PadUsage(tree.root, pad_returners), config, budget)
    if proof.refusal and proof.usage.queries_tracer and not config.is_eager_only:
        return _attempt(tree, forward, pad_returners, replace(config, is_eager_only=True))
    # The first refusal is nearer to the cause, unless it only asked for another attempt.
    was_a_retry = isinstance(first.refusal, refusals.IntegerTensorIsData)
    if proof.refusal and first.refusal and not was_a_retry:
        return replace(proof, refusal=first.refusal)
    return proof


def _prove(
    tree: Tree, forward: types.FunctionType, usage: PadUsage, config: CaptureConfig, budget: Budget
) -> Proof:
    module = tree.root
    constants = Constants()
    source = None
    if "forward" not in vars(module):
        source = Source(None, constants.name(user_class(module))).attribute("forward")
    every, covers_all = call_kinds(forward)
    guards = GuardSet(constants)
    runner = Runner(tree, forward, source, (), guards, usage, budget, config)

    proved: list[Proved] = []
    refusal = None
    for call_kind in every:
        attempt = replace(runner, call_kind=call_kind, guards=GuardSet(constants))
        try:
            proved.append(_prove_call_kind(attempt))
        except Unprovable as why:
            refusal = refusal_of(why)
            covers_all = covers_all and isinstance(why, AlwaysRaises) and not why.on_purpose
            if proved:
                continue  # such calls go to the user's code, whatever it reads
            guards.update(attempt.guards)
            if not isinstance(why, AlwaysRaises):
                break  # the usual call cannot be converted
        else:
            guards.update(attempt.guards)
    if hasattr(forward, "__wrapped__") and _takes_anything(forward):
        is_torchs = is_library(forward)
        refusal = refusals.LIBRARY_DECORATOR if is_torchs else refusals.VARIADIC_DECORATOR
        proved, refusal = [], refusal.at(forward_location(module))
    usage.close()
    proof = Proof(forward, guards.check(), usage, config, budget.spent)
    if not proved:
        assert refusal is not None
        location = usage.pad_location or forward_location(module)
        return replace(proof, refusal=refusal.at(location))
    still_holds = guards.late_check()
    if config.is_eager_only or any(part.bounds for part in proved):
        covers_all = False
    return replace(proof, proved=tuple(proved), still_holds=still_holds, covers_all=covers_all)


def _prove_call_kind(runner: Runner) -> Proved:
    specialized = with_default_numbers(runner.call_kind)
    if any(new is not old for new, old in zip(specialized, runner.call_kind, strict=True)):
        with contextlib.suppress(Unprovable):
            return _proved(runner)
    return _proved(replace(runner, call_kind=specialized))


def _proved(runner: Runner) -> Proved:
    try:
        runs = run_every_path(runner)
        (graphs, choice, _), bounds = merge_within_bounds(runner.tree.root, runs)
        for graph in graphs:
            tidy(runner.tree.root, graph, is_whole_model=False)
            _check_open_axes(runner.tree.root, graph)
    except RecursionError:
        raise Refused(refusals.DEEP_ARITHMETIC) from None
    call_kind = tuple(
        argument._replace(kind=ArgumentKind.INDEXED)
        if _is_only_indexed(argument.name, runs)
        else argument
        for argument in runner.call_kind
    )
    untraceable = any(run.recorder.shape_env.untraceable for run in runs)
    return Proved(call_kind, graphs, choice, untraceable, bounds)


def _check_open_axes(module: nn.Module, graph: fx.Graph) -> None:
    """A pad may do without a table only for the sake of its other axes, or of a cache."""
    pads = [node for node in graph.nodes if UNTABLED in node.meta]
    accounted_for = find(module, graph).untabled if pads else set()
    for pad in pads:
        if pad not in accounted_for:
            refusal = refusals.axis_without_table(pad.meta[UNTABLED])
            raise Refused(refusal.at(pad.meta.get(LOCATION)))


def _is_only_indexed(name: str, runs: list[Run]) -> bool:
    """Whether the code treats an argument as it would a tuple, a list or a dict of tensors."""
    users = []
    for recorder, _ in runs:
        for node in recorder.graph.find_nodes(op="placeholder"):
            if node.target == name and node in recorder.inspected:
                return False
            if node.target == name:
                users += [(node, user) for user in node.users]
    return bool(users) and all(
        user.target is operator.getitem
        and user.args[0] is node
        and type(user.args[1]) in (int, str)
        for node, user in users
    )


def _takes_anything(forward: types.FunctionType) -> bool:
    """A generated `forward` has one signature, so it could not pass on all that this one takes."""
    return bool(forward.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))
