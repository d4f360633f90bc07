"""The proofs of one conversion. A model has many modules of few classes, and proofs are slow."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from ..capture.introspection.user_code import forward_of
from ..capture.proof import Proof, prove
from ..graph.nodes.leaves import plain_class

# A proof is tried on another module of its class if it is among the latest ones.
_PROOFS_TRIED = 64
# After this many refusals, and about a second of work, a class gets no further proof.
_MOST_REFUSALS, _MOST_REFUSED_WORK = 3, 12_000

_Code = tuple[type, object]  # a class and its `forward`


class ProofCache:
    def __init__(self) -> None:
        self.pad_returners: dict[nn.Module, bool] = {}  # see `PadReturners`
        self._made: dict[_Code, list[Proof]] = defaultdict(list)
        self._reusable: dict[_Code, list[Proof]] = defaultdict(list)

    def of(self, module: nn.Module) -> Proof:
        forward = forward_of(module)
        assert isinstance(forward, types.FunctionType)
        code = plain_class(module), forward
        # No guard says which children return pads, so such a proof serves one module.
        gets_returned_pads = not self.pad_returners.keys().isdisjoint(module.modules())
        if not gets_returned_pads:
            for proof in reversed(self._reusable[code][-_PROOFS_TRIED:]):
                if proof.holds(module):
                    return proof
        if _is_always_refused(self._made[code]):
            return self._made[code][-1]
        proof = prove(module, forward, self.pad_returners if gets_returned_pads else {})
        self._made[code].append(proof)
        if not gets_returned_pads:
            self._reusable[code].append(proof)
        return proof


def _is_always_refused(proofs: Sequence[Proof]) -> bool:
    """Whether each was refused at the same line, as are layers that differ only in an index."""
    refusals = [proof.refusal for proof in proofs if proof.refusal]
    if len(proofs) < _MOST_REFUSALS or len(refusals) < len(proofs):
        return False
    if len({(type(refusal), refusal.location) for refusal in refusals}) > 1:
        return False
    if any(proof.usage.feeding_pad_returners for proof in proofs):
        return False  # those paths need not exist in another module
    return sum(proof.work for proof in proofs) > _MOST_REFUSED_WORK
