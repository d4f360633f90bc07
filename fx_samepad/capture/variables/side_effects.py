"""What proved code may not change, and what an unseen child may have changed behind its back.

What a proof read is checked on entry, and falling back later would run a child twice. So the code
may not read a value after it has called a child that could reach that value.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ...core.refusal import Location
from ...introspection.references import assigns
from .. import frames, refusals
from ..symbolic.state import RunState
from ..symbolic.tensors import TensorInfo
from .reads import Reads
from .tree import Tree


class SideEffects:
    """Serves one run."""

    def __init__(self, tree: Tree, state: RunState, reads: Reads) -> None:
        self._tree, self._state, self._reads = tree, state, reads
        self._unchanged: list[Callable[[], bool]] = []
        self._first_write: Location | None = None
        self._exposed: dict[str, set[int]] = {}  # what each unseen call could have changed
        self._containers: list[object] = []
        self._late_reads: set[tuple[int, str]] = set()  # holders and names, after an unseen call
        self._refreshed: set[int] = set()  # the layers whose hooks have replaced their weights

    # Writes by the proved code.

    def expect(self, unchanged: Callable[[], bool]) -> None:
        """Ask, once the run has ended, whether a proxy or a copy is still as it was made."""
        self._unchanged.append(unchanged)

    def note_write(self) -> None:
        self._first_write = self._first_write or frames.current_location()

    def has_writes(self) -> bool:
        return not all(unchanged() for unchanged in self._unchanged)

    def refuse_writes(self) -> None:
        if self.has_writes():
            self._state.refuse(refusals.WRITES_STATE.at(self._first_write))

    # Writes by its children.

    def note_read(self, holder: object, name: str) -> None:
        if self._exposed:
            self._late_reads.add((id(holder), name))
        for path, reached in self._exposed.items():
            if id(holder) in reached:
                self._state.refuse(refusals.read_after_call(name, path))

    def note_tensor_use(self, tensor: TensorInfo) -> None:
        """A graph fetches a tensor where it is used, which may be long after it was read."""
        self.note_read(tensor.holder, str(tensor.node))
        if id(tensor.holder) in self._refreshed:
            self._state.refuse(refusals.replaced_tensor(tensor.node))

    def note_container(self, container: object) -> None:
        """The proved code has a copy, and may read that at any later time."""
        self._containers.append(container)
        self.note_read(container, f"a {type(container).__name__}")

    def note_hooked_call(self, layer: nn.Module) -> None:
        self._refreshed.add(id(layer))

    def note_unseen_call(self, child: nn.Module, path: str) -> None:
        exposed = self._exposed[path] = self._tree.within_reach(child)
        self._reads.is_late = True
        for container in self._containers:
            if id(container) in exposed:
                self._state.refuse(refusals.exposed_container(type(container), path))
        # Those are checked again when the call ends, which is too late if this child sets them.
        for holder, name in self._late_reads:
            if holder in exposed and assigns(child, name):
                self._state.refuse(refusals.read_between_calls(name, path))
