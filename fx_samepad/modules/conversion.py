"""What a converted module keeps of its conversion. Stored models name this class and its fields."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from ..capture.symbolic.pad_usage import PadReturners
from ..introspection.user_code import CONVERSION
from .proof_cache import ProofCache

# The shape of each tensor in one call of a proved graph, by the name of its node.
ExampleShapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Conversion:
    uneven: str | None
    own_pads: bool  # it has padding code of its own, beyond a `padding_mode`
    proofs: ProofCache = field(default_factory=ProofCache, repr=False)
    pad_returners: PadReturners = ()
    path: str = ""  # which the checks of `specialize_for` name
    examples: tuple[ExampleShapes, ...] = ()
    measured: list[ExampleShapes] | None = field(default=None, repr=False)  # a trial's calls
    # Equal for two conversions if they rewrite a proved graph alike.
    key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", repr(self))


def conversion_of(module: nn.Module) -> Conversion | None:
    return module.__dict__.get(CONVERSION)
