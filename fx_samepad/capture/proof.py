"""The proof of one call of one module: a graph that holds at every size, and what it rests on."""

from __future__ import annotations

import types
from dataclasses import dataclass, replace

from torch import fx, nn

from ..core.decision import Bound
from ..core.refusal import Refusal, Refused, refusal_of
from ..core.sizes import Unprovable
from ..graph.finding.find import find
from ..graph.finding.tidy import tidy
from ..graph.nodes.dialects import HOLDS_OP, UNTABLED
from ..introspection.user_code import forward_location
from . import refusals
from .arguments import Call
from .merge.bounds import merge_within_bounds
from .modes import Modes
from .paths.explore import run_every_path
from .paths.runner import Runner
from .symbolic.config import CaptureConfig
from .symbolic.pad_usage import LOCATION, PadReturners, PadUsage
from .symbolic.state import Budget
from .variables.reads import CheckFn, Reads
from .variables.tree import Tree

# About three seconds of work. A unit is what it takes to read one value or to add two sizes.
_BUDGET = 50_000
_DEEPEST_CHILD = 8  # how many modules deep a pad is followed


@dataclass(frozen=True)
class Question:
    """What is to be proved of a module."""

    forward: types.FunctionType
    call: Call
    is_exact: bool = False  # the code is told the dtypes and devices of the module's tensors
    pad_returners: PadReturners = ()


@dataclass(frozen=True, eq=False)
class Proof:
    """It has a `graph` or a `refusal`. Either way it serves any module that it `holds` for."""

    question: Question
    holds: CheckFn
    usage: PadUsage
    config: CaptureConfig
    work: int  # the units of the budget that it took
    refusal: Refusal | None = None
    graph: fx.Graph | None = None  # it has a placeholder for each input of the call
    bounds: tuple[Bound, ...] = ()
    untraceable: bool = False  # torch.fx would fail on the user's own code
    still_holds: CheckFn | None = None  # what unseen children must not have changed during a call

    @property
    def may_need_exact_call(self) -> bool:
        """Whether it might succeed if it knew the call's numbers, ranks, dtypes and devices."""
        return self.usage.asks_about_tensors or self.usage.has_number_argument


def prove(module: nn.Module, question: Question, modes: Modes) -> Proof:
    """Prove `forward` alone, and then with the children inlined that its pads go into."""
    tree = Tree(module)
    plain = _attempt(tree, question, modes, CaptureConfig(is_exact=question.is_exact))
    inlining = plain
    for _ in range(_DEEPEST_CHILD):
        config = _inlining_config(inlining)
        if config == inlining.config:
            break
        inlining = _attempt(tree, question, modes, config)
    if inlining is plain or (inlining.graph and _gains_by_inlining(inlining)):
        return inlining

    # The children are called after all, but now it is known where the pads end up.
    plain.usage.feeds_window |= bool(inlining.usage.fed_children)
    for node in plain.graph.find_nodes(op="call_module") if plain.graph else ():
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


def _attempt(tree: Tree, question: Question, modes: Modes, config: CaptureConfig) -> Proof:
    """Prove it with integer tensors taken for sizes, until they are seen to be something else."""
    budget = Budget(_BUDGET // 2 if config.inlined else _BUDGET)

    def prove_with(config: CaptureConfig) -> Proof:
        usage = PadUsage(tree.root, question.pad_returners)
        call = question.forward, question.call
        return _prove(question, Runner(tree, *call, modes, config, Reads(), usage, budget))

    first = proof = prove_with(config)
    while not proof.usage.as_data <= config.as_data and not budget.is_spent:
        config = replace(config, as_data=config.as_data | proof.usage.as_data)
        proof = prove_with(config)
    # The first refusal is nearer to the cause, unless it only asked for another attempt.
    was_a_retry = isinstance(first.refusal, refusals.IntegerTensorIsData)
    if proof.refusal and first.refusal and not was_a_retry:
        return replace(proof, refusal=first.refusal)
    return proof


def _prove(question: Question, runner: Runner) -> Proof:
    module, usage, reads = runner.tree.root, runner.usage, runner.reads

    def result(**found: object) -> Proof:
        usage.close()
        work = runner.budget.spent
        return Proof(question, reads.check(), usage, runner.config, work, **found)  # type: ignore[arg-type]

    try:
        runs = run_every_path(runner)
        graph, bounds = merge_within_bounds(module, runs)
        tidy(module, graph, is_whole_model=False)
        _check_open_axes(module, graph)
    except (Unprovable, RecursionError) as why:
        refusal = refusal_of(why) if isinstance(why, Unprovable) else refusals.DEEP_ARITHMETIC
        return result(refusal=refusal.at(usage.pad_location or forward_location(module)))
    return result(
        graph=graph,
        bounds=bounds,
        untraceable=any(run.recorder.shape_env.untraceable for run in runs),
        still_holds=reads.check(only_late=True) if reads.has_late_ones else None,
    )


def _check_open_axes(module: nn.Module, graph: fx.Graph) -> None:
    """Refuse a pad with no table, unless it is there for its other axes or for a cache."""
    pads = [node for node in graph.nodes if UNTABLED in node.meta]
    accounted_for = find(module, graph).untabled if pads else set()
    for pad in pads:
        if pad not in accounted_for:
            refusal = refusals.axis_without_table(pad.meta[UNTABLED])
            raise Refused(refusal.at(pad.meta.get(LOCATION)))
