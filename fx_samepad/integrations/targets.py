"""What each runtime wants of an exported program. docs/runtimes.md has the measurements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..graph.steps import Prices
from ..report import Row

# More than the cells that any graph copies, so that a count of ops decides before the cells do.
_ONE_OP = 2**50


@dataclass(frozen=True)
class Target:
    title: str
    mirror: bool = False
    prices: Prices = field(default_factory=Prices)
    whole_pads: bool = False  # it knows TensorFlow's pad only whole, before an unpadded op
    has_remainder: bool = True  # it takes `%` on sizes
    has_varying_pads: bool = True
    decomposed: bool = False  # it takes only what `run_decompositions` returns
    keeps_guards: bool = False  # it rejects a size that export ruled out

    def with_mirror(self, mirror: bool) -> Target:
        """A user who asks for the mirror wants it in place of constant pads too."""
        prices = self.prices._replace(counts_constant_pads=True)
        return replace(self, mirror=mirror, prices=prices)

    def cannot_express(self, rows: Iterable[Row]) -> list[str]:
        """A sentence on each site that its converter will reject."""
        varying = [row for row in rows if row.becomes == "size-dependent pad"]
        way_out = (
            "Export at a fixed size, or at multiples of the total stride, as in "
            "32 * Dim('blocks'), or pass specialize_for."
        )
        if not self.mirror:
            way_out += " mirror=True may remove the pad too."
        return [
            f"{self.title} takes no pad that varies with the input size, and {row.name} keeps "
            f"one: {row.pads}. {way_out}"
            for row in ([] if self.has_varying_pads else varying)
        ]

    def cannot_check(self, constraints: Sequence[str]) -> list[str]:
        """A sentence on the sizes that were left open, and that the program does not cover."""
        if not constraints:
            return []
        listing = "".join(f"\n  {constraint}" for constraint in constraints)
        return [
            f"export narrowed the sizes that were left open, and {self.title} does not check "
            f"them. The result is right only where{listing}\nAt other sizes it fails or is "
            "silently wrong. Export once for each kind of size, or take the branch on the size "
            "out of the model."
        ]


TORCH = Target("torch", keeps_guards=True)
ONNX = Target("ONNX")  # `export_onnx` writes it
TARGETS = {
    "torch": TORCH,
    # XNNPACK takes a constant pad. A flip and a varying pad each end a delegate.
    "executorch": Target("ExecuTorch", True, Prices(_ONE_OP, _ONE_OP + _ONE_OP // 1024, False)),
    "coreml": Target(
        "Core ML",
        True,
        Prices(0, _ONE_OP, False),
        has_remainder=False,
        has_varying_pads=False,
        decomposed=True,
    ),
    "openvino": Target("OpenVINO", True, Prices(0, 0, False), has_remainder=False),
    "litert": Target("LiteRT", whole_pads=True),
}


def target_named(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]
