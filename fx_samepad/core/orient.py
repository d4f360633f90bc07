"""Which ops to run in a mirror, so that the fewest cells are copied.

Each op is mirrored on some set of axes, and pays for the pad that it needs under that mirroring.
Each tensor pays for one flip for every further orientation in which an op wants it.

With one set of axes on offer, each op either takes it or not, and a minimum cut finds the best
answer exactly. Where sites want different sets, those are offered in turn, and a change is kept if
it lowers the total. That is the expansion move of Boykov, Veksler and Zabih (2001).
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The axes on which an op is mirrored. Axis 0 is its last spatial one, axis 1 the one before, etc.
Mirroring = frozenset[int]
# The dims of one tensor that are flipped. They are negative, as broadcasting counts them.
Orientation = frozenset[int]
# The dim of one tensor on which each axis lies. It is None where a flip would change nothing.
Frame = tuple[int | None, ...]

UPRIGHT: frozenset[int] = frozenset()
NEVER = 2**80  # the price of a flip that must not happen

_KEEP, _SWITCH = "keep", "switch"  # the two terminals of the cut


@dataclass(eq=False)
class Choice:
    """One op, or one stored tensor. `price` is None for a mirroring that it cannot run under."""

    axes: Mirroring
    price: Callable[[Mirroring], int | None] = lambda mirroring: 0


class End(NamedTuple):
    """Where a tensor is made or read. With no choice, it has to be upright there."""

    choice: Choice | None = None
    frame: Frame = ()

    def mirroring(self, mirrorings: Mapping[Choice, Mirroring]) -> Mirroring:
        return mirrorings[self.choice] if self.choice else UPRIGHT

    def orientation(self, mirrorings: Mapping[Choice, Mirroring]) -> Orientation:
        mirroring = self.mirroring(mirrorings)
        return frozenset(dim for axis, dim in enumerate(self.frame) if axis in mirroring and dim)


class Link(NamedTuple):
    """The ends that one flip of a tensor could serve, and what that flip costs."""

    price: int
    ends: Sequence[End]


def orient(
    choices: Collection[Choice], links: Collection[Link], offers: Collection[Mirroring]
) -> dict[Choice, Mirroring]:
    """The mirroring of each choice. Nothing is mirrored unless that copies fewer cells."""
    mirrorings = dict.fromkeys(choices, UPRIGHT)
    total = _total(mirrorings, links)
    # Most axes first: a site that needs two gains nothing from one of them.
    for offer in sorted(offers, key=lambda mirroring: (-len(mirroring), sorted(mirroring))):
        proposed = mirrorings | _best_switches(mirrorings, links, offer)
        if (lower := _total(proposed, links)) < total:
            mirrorings, total = proposed, lower
    return mirrorings


def _total(mirrorings: Mapping[Choice, Mirroring], links: Collection[Link]) -> int:
    total = sum(choice.price(mirroring) or 0 for choice, mirroring in mirrorings.items())
    for link in links:
        orientations = {end.orientation(mirrorings) for end in link.ends}
        total += link.price * (len(orientations) - 1)
    return total


def _best_switches(
    mirrorings: Mapping[Choice, Mirroring], links: Collection[Link], offer: Mirroring
) -> dict[Choice, Mirroring]:
    network, switches = _Network(), {}
    for choice, mirroring in mirrorings.items():
        taken = offer & choice.axes
        price = choice.price(taken)
        if taken != mirroring and price is not None:
            switches[choice] = taken
            network.charge_switch(choice, price - (choice.price(mirroring) or 0))
    switched = {**mirrorings, **switches}
    for link in links:
        network.charge_flips(link, mirrorings, switched)
    return {choice: switches[choice] for choice in network.switching_side() if choice in switches}


class _Network:
    """The flow network of one move. A cut pays for each edge from keeping to switching."""

    def __init__(self) -> None:
        self._capacities: Counter[tuple[Hashable, Hashable]] = Counter()

    def charge_switch(self, choice: Choice, extra: int) -> None:
        if extra:
            self._capacities[(_KEEP, choice) if extra > 0 else (choice, _SWITCH)] += abs(extra)

    def charge_flips(
        self, link: Link, kept: Mapping[Choice, Mirroring], switched: Mapping[Choice, Mirroring]
    ) -> None:
        """Add edges that charge a link's price for each orientation that an end has."""
        certain = set()
        if_kept, if_switched = defaultdict(set), defaultdict(set)
        for end in link.ends:
            old, new = end.orientation(kept), end.orientation(switched)
            if old == new:
                certain.add(old)
            else:
                if_kept[old].add(end.choice)
                if_switched[new].add(end.choice)
        keepers = [group for old, group in if_kept.items() if old not in certain]
        switchers = [group for new, group in if_switched.items() if new not in certain]

        if len(keepers) == 1 and keepers == switchers and len(keepers[0]) == 2:
            first, second = keepers[0]  # the usual case: they pay if they part
            self._capacities[first, second] += link.price
            self._capacities[second, first] += link.price
            return
        for group in keepers:
            any_keeps = object()
            self._capacities[any_keeps, _SWITCH] = link.price
            self._capacities.update({(choice, any_keeps): link.price for choice in group})
        for group in switchers:
            any_switches = object()
            self._capacities[_KEEP, any_switches] = link.price
            self._capacities.update({(any_switches, choice): link.price for choice in group})

    def switching_side(self) -> list[Choice]:
        """The choices that switch in a minimum cut. networkx gives the fewest."""
        import networkx  # slow to import, and only needed here

        graph = networkx.DiGraph()
        graph.add_nodes_from((_KEEP, _SWITCH))
        edges = ((*edge, capacity) for edge, capacity in self._capacities.items())
        graph.add_weighted_edges_from(edges, weight="capacity")
        _, (_, side) = networkx.minimum_cut(graph, _KEEP, _SWITCH)
        return [node for node in side if isinstance(node, Choice)]
