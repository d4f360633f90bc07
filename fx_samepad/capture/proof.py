"""The proof of one module: its graphs for each kind of call, and the assumptions behind them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from dataclasses import dataclass, replace

from torch import fx, nn

from ..core.sizes import Unprovable
from ..graph.dialects import HOLDS_OP, UNTABLED
from ..graph.find import find
from ..graph.tidy import tidy
from .arguments import Kind, Situation, situations, with_default_numbers
from .assumptions import Assumptions, Check, Constants, Source
from .bounds import Bound, merge_within_bounds
from .cases import Rejected, Run, Subject, cover
from .children import Tree, user_class
from .merge import Choice
from .outlook import Outlook
from .record import HOLDS_DATA, Budget
from .sightings import Padders, Sightings

# About three seconds of work. A unit is what it takes to read one value or to add two sizes.
_BUDGET = 50_000
_DEEPEST_CHILD = 8  # how many modules deep a pad is followed


@dataclass(frozen=True)
class Proved:
    """One situation. `choice` picks the graph for the modes that the modules are in."""

    situation: Situation
    graphs: tuple[fx.Graph, ...]
    choice: Choice
    untraceable: bool  # torch.fx would fail on the user's own code
    bounds: tuple[Bound, ...]


@dataclass(frozen=True)
class Proof:
    """With a `refusal` nothing is proved. Either way it serves any module that it `holds` for."""

    forward: types.FunctionType
    holds: Check
    sightings: Sightings
    outlook: Outlook
    work: int  # the units of the budget that it took
    refusal: str = ""
    proved: tuple[Proved, ...] = ()
    still_holds: Check | None = None  # what unseen children must not have changed during a call
    covers_all: bool = False  # no situation is left to the user's code

    @property
    def graphs(self) -> list[fx.Graph]:
        return [graph for proved in self.proved for graph in proved.graphs]


def forward_of(module: nn.Module) -> object:
    """The function that the user wrote. One on the instance counts if it is bound to it."""
    own = vars(module).get("forward")
    if isinstance(own, types.MethodType) and own.__self__ is module:
        return own.__func__
    return own or inspect.getattr_static(user_class(module), "forward")


def prove(module: nn.Module, forward: types.FunctionType, padders: Padders) -> Proof:
    attempt = functools.partial(_attempt, Tree(module), forward, padders)
    plain = attempt(Outlook())
    closer = plain
    for _ in range(_DEEPEST_CHILD):
        outlook = _closer_outlook(closer)
        if outlook == closer.outlook:
            break
        closer = attempt(outlook)
    if closer is plain:
        return plain

    seen = closer.sightings
    has_more_modes = len(closer.graphs) > len(plain.graphs) and not plain.refusal
    has_found_more = seen.fed or seen.crops or seen.chomps_in_a_child or closer.outlook.traces_sizes
    has_found_more = has_found_more or (seen.enters_padder and seen.feeds_window)
    if not closer.refusal and has_found_more and not has_more_modes:
        return closer
    # The children are called after all, but now it is known where the pads end up.
    plain.sightings.feeds_window |= bool(seen.fed)
    for graph in plain.graphs:
        for node in graph.find_nodes(op="call_module"):
            if node.target in seen.fed:
                node.meta[HOLDS_OP] = True
    return replace(plain, work=plain.work + closer.work)


def _closer_outlook(proof: Proof) -> Outlook:
    """Enter the children that may hold a site's op, or whose results' sizes decide on a crop."""
    outlook, seen = proof.outlook, proof.sightings
    if proof.refusal and seen.compares_sizes and seen.slices_by_size:
        return replace(outlook, entered=outlook.entered | seen.unseen, traces_sizes=True)
    return replace(outlook, entered=outlook.entered | seen.promising)


def _attempt(tree: Tree, forward: types.FunctionType, padders: Padders, outlook: Outlook) -> Proof:
    """Integer tensors are taken for sizes, until they are seen to be something else."""
    budget = Budget(_BUDGET // 2 if outlook.entered else _BUDGET)
    first = proof = _prove(tree, forward, Sightings(tree.root, padders), outlook, budget)
    while not proof.sightings.as_data <= outlook.as_data and not budget.is_spent:
        outlook = replace(outlook, as_data=outlook.as_data | proof.sightings.as_data)
        proof = _prove(tree, forward, Sightings(tree.root, padders), outlook, budget)
    if proof.refusal and proof.sightings.asks_about_tracing and not outlook.is_untraced:
        return _attempt(tree, forward, padders, replace(outlook, is_untraced=True))
    if proof.refusal and first.refusal not in ("", HOLDS_DATA):
        return replace(proof, refusal=first.refusal)
    return proof


def _prove(
    tree: Tree, forward: types.FunctionType, sightings: Sightings, outlook: Outlook, budget: Budget
) -> Proof:
    module = tree.root
    constants = Constants()
    source = None
    if "forward" not in vars(module):
        source = Source(None, constants.name(user_class(module))).attribute("forward")
    every, covers_all = situations(forward)
    assumptions = Assumptions(constants)
    subject = Subject(tree, forward, source, (), assumptions, sightings, budget, outlook)

    proved: list[Proved] = []
    reasons = []
    for situation in every:
        attempt = replace(subject, situation=situation, assumptions=Assumptions(constants))
        try:
            proved.append(_prove_situation(attempt))
        except Unprovable as why:
            reasons.append(str(why))
            covers_all = covers_all and isinstance(why, Rejected) and not why.on_purpose
            if proved:
                continue  # such calls go to the user's code, whatever it reads
            assumptions.update(attempt.assumptions)
            if not isinstance(why, Rejected):
                break  # the usual call cannot be converted
        else:
            assumptions.update(attempt.assumptions)
    if hasattr(forward, "__wrapped__") and _takes_anything(forward):
        proved, reasons = [], ["its forward has a decorator that takes any arguments"]
    proof = Proof(forward, assumptions.check(), sightings, outlook, budget.spent)
    if not proved:
        return replace(proof, refusal=reasons[-1])
    still_holds = assumptions.late_check()
    covers_all = covers_all and not outlook.is_untraced and not any(part.bounds for part in proved)
    return replace(proof, proved=tuple(proved), still_holds=still_holds, covers_all=covers_all)


def _prove_situation(subject: Subject) -> Proved:
    pinned = with_default_numbers(subject.situation)
    if any(new is not old for new, old in zip(pinned, subject.situation, strict=True)):
        with contextlib.suppress(Unprovable):
            return _proved(subject)
    return _proved(replace(subject, situation=pinned))


def _proved(subject: Subject) -> Proved:
    try:
        runs = cover(subject)
        (graphs, choice, _), bounds = merge_within_bounds(subject.tree.root, runs)
        for graph in graphs:
            tidy(subject.tree.root, graph, is_whole_model=False)
            _check_open_axes(subject.tree.root, graph)
    except RecursionError:
        raise Unprovable("its arithmetic on sizes is nested too deeply") from None
    situation = tuple(
        argument._replace(kind=Kind.INDEXED) if _is_only_indexed(argument.name, runs) else argument
        for argument in subject.situation
    )
    untraceable = any(run.recorder.questions.untraceable for run in runs)
    return Proved(situation, graphs, choice, untraceable, bounds)


def _check_open_axes(module: nn.Module, graph: fx.Graph) -> None:
    """A pad may do without a table only for the sake of its other axes, or of a cache."""
    pads = [node for node in graph.nodes if UNTABLED in node.meta]
    accounted_for = find(module, graph).untabled if pads else set()
    for pad in pads:
        if pad not in accounted_for:
            raise Unprovable(pad.meta[UNTABLED])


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
