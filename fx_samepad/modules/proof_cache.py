"""The proofs of one model. It has many modules of few classes, and a proof takes milliseconds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from torch import nn

from ..capture.modes import Modes, answer, current_modes
from ..capture.proof import Proof, Question, prove
from ..graph.nodes.leaves import plain_class
from ..introspection.references import Cache
from ..introspection.user_code import USER_CLASS

T = TypeVar("T")

_MOST_PROOFS = 64  # for one question
_MOST_MODES = 4  # whose combinations are all tried
# After this many refusals, and about a second of work, a question gets no further proof.
_MOST_REFUSALS, _MOST_REFUSED_WORK = 3, 12_000


class ProofCache(Cache):
    """It is not stored, and a deep copy of a model starts with an empty one."""

    def __init__(self) -> None:
        self._proofs: dict[tuple[type, Question], list[Proof]] = defaultdict(list)
        self._derived: dict[Hashable, object] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ProofCache, ()

    def proof_of(
        self, module: nn.Module, question: Question, assumed: Modes | None = None
    ) -> Proof:
        """Return a proof that holds for the module now, or would in the `assumed` modes."""
        modes = {**current_modes(), **(assumed or {})}
        # Export gives a module that is shared a further subclass.
        kind = getattr(type(module), USER_CLASS, plain_class(module))
        proofs = self._proofs[kind, question]
        for proof in reversed(proofs):
            if proof.holds(module, in_call=False) and _has_modes_of(proof, module, modes):
                return proof
        if _is_always_refused(proofs):
            return proofs[-1]
        proof = prove(module, question, modes)
        proofs[:] = [*proofs[1 - _MOST_PROOFS :], proof]
        return proof

    def in_other_modes(self, module: nn.Module, proof: Proof) -> Iterator[Proof | None]:
        """Yield a proof for each other way to answer the modes that the code asks for.

        It ends with None if those are too many.
        """
        pending = [(proof, dict[str, bool]())]
        for known, settled in pending:
            for mode, value in known.usage.modes.items():
                if mode not in settled:
                    if len(settled) == _MOST_MODES:
                        yield None
                        return
                    other = settled | {mode: not value}
                    pending.append((self.proof_of(module, proof.question, other), other))
                    yield pending[-1][0]
                    settled = settled | {mode: value}

    def is_same_in_other_modes(self, module: nn.Module, proof: Proof) -> bool:
        others = self.in_other_modes(module, proof)
        return all(other and outline_of(other) == outline_of(proof) for other in others)

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` returned for this key, and call it the first time."""
        if key not in self._derived:
            if len(self._derived) > _MOST_PROOFS * len(self._proofs):
                self._derived.clear()
            self._derived[key] = make()
        return self._derived[key]  # type: ignore[return-value]


def outline_of(proof: Proof) -> object:
    """Return something that is equal for two proofs if they compute the same."""
    return str(proof.graph), proof.bounds


def _has_modes_of(proof: Proof, module: nn.Module, modes: Modes) -> bool:
    return all(answer(module, mode, modes) == value for mode, value in proof.usage.modes.items())


def _is_always_refused(proofs: list[Proof]) -> bool:
    """Whether each was refused at the same line, as are layers that differ only in an index."""
    refusals = [proof.refusal for proof in proofs if proof.refusal]
    if len(proofs) < _MOST_REFUSALS or len(refusals) < len(proofs):
        return False
    is_one_cause = len({(type(refusal), refusal.location) for refusal in refusals}) == 1
    return is_one_cause and sum(proof.work for proof in proofs) > _MOST_REFUSED_WORK
