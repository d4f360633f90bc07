"""The proofs of one conversion. A model has many modules of few classes, and proofs are slow."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from ..capture.proof import Proof, forward_of, prove
from ..graph.leaves import plain_class

# A proof is tried on another module of its class if it is among the latest ones.
_PROOFS_TRIED = 64
# After this many refusals, and about a second of work, a class gets no further proof.
_HOPELESS_REFUSALS, _HOPELESS_WORK = 3, 12_000

_Code = tuple[type, object]  # a class and its `forward`


class Proofs:
    def __init__(self) -> None:
        self.padders: dict[nn.Module, bool] = {}  # as in `capture.sightings.Padders`
        self._made: dict[_Code, list[Proof]] = defaultdict(list)
        self._reusable: dict[_Code, list[Proof]] = defaultdict(list)

    def of(self, module: nn.Module) -> Proof:
        forward = forward_of(module)
        assert isinstance(forward, types.FunctionType)
        code = plain_class(module), forward
        # No assumption says which children are padders, so such a proof serves one module.
        holds_padders = not self.padders.keys().isdisjoint(module.modules())
        if not holds_padders:
            for proof in reversed(self._reusable[code][-_PROOFS_TRIED:]):
                if proof.holds(module):
                    return proof
        if _is_hopeless(self._made[code]):
            return self._made[code][-1]
        proof = prove(module, forward, self.padders if holds_padders else {})
        self._made[code].append(proof)
        if not holds_padders:
            self._reusable[code].append(proof)
        return proof


def _is_hopeless(proofs: Sequence[Proof]) -> bool:
    """Whether the class is always refused alike, as are layers that differ only in an index."""
    if len(proofs) < _HOPELESS_REFUSALS:
        return False
    reason = proofs[0].refusal
    for proof in proofs:
        # The paths of feeding padders need not exist in another module.
        if not reason or proof.refusal != reason or proof.sightings.feeding_padders:
            return False
    return sum(proof.work for proof in proofs) > _HOPELESS_WORK
