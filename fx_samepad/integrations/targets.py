"""What each runtime wants of an exported program. docs/runtimes.md has the measurements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..graph.steps import Prices
from ..report import SIZE_DEPENDENT, Row
from .adapt import NO_FORM, Adapter, crop_after_transposed, pad_before_average, same_as_string

# More than the cells that any graph copies, so that a count of ops decides before the cells do.
_OP = 2**46


@dataclass(frozen=True)
class Target:
    title: str
    mirror: bool = False
    prices: Prices = field(default_factory=Prices)
    whole_pads: bool = False  # it knows TensorFlow's pad only whole, before an unpadded op
    has_remainder: bool = True  # it takes `%` on sizes
    takes_varying_pads: bool = True
    # Pads may rest on `32 * Dim("blocks")`. Only torch checks that, so a runtime that takes the
    # pads for every size gets those.
    uses_multiples: bool = True
    slices_from_the_end: bool = False  # it takes no computed end of a slice
    decomposed: bool = False  # it takes only what `run_decompositions` returns
    adapter: Adapter | None = None
    keeps_guards: bool = False  # it rejects a size that export ruled out

    def with_mirror(self, mirror: bool) -> Target:
        """A user who asks for the mirror wants it in place of constant pads too."""
        prices = self.prices
        if prices.constant_pad is None:
            prices = prices._replace(constant_pad=prices.flip)
        return replace(self, mirror=mirror, prices=prices)

    def cannot_express(self, rows: Iterable[Row]) -> list[str]:
        """A sentence on each site that its converter will reject."""
        way_out = (
            "Export at a fixed size, or at multiples of the total stride, as in 32 * Dim('blocks')"
        )
        if not self.mirror:
            way_out += ", or try mirror=True"
        notes = []
        for row in rows:
            if row.becomes == SIZE_DEPENDENT and not self.takes_varying_pads:
                keeps = f"{row.name} keeps one: {row.pads}"
                notes.append(f"{self.title} takes no {row.becomes}, and {keeps}. {way_out}.")
            elif row.reason == NO_FORM:
                notes.append(
                    f"{self.title} takes the padding of {row.name} only at a fixed size. "
                    "Export at one."
                )
        return notes

    def cannot_check(self, constraints: Sequence[str]) -> list[str]:
        """A sentence on the sizes that were left open, and that the program does not cover."""
        if not constraints:
            return []
        listing = "".join(f"\n  {constraint}" for constraint in constraints)
        return [
            f"export narrowed the sizes that were left open, and {self.title} does not check "
            f"them. The result is right only where{listing}\nAt other sizes it fails or is "
            "silently wrong. Leave those sizes out of dynamic_shapes, export once for each kind of "
            "size, or take the branch on the size out of the model."
        ]


TORCH = Target("torch", keeps_guards=True)
ONNX = Target("ONNX", uses_multiples=False)  # `export_onnx` writes it
TARGETS = {
    "torch": TORCH,
    # XNNPACK takes a constant pad. A varying pad or a flip ends a delegate, unless the flip is at
    # an end of the graph. So one flip there is better than a varying pad, and two are worse.
    "executorch": Target(
        "ExecuTorch",
        mirror=True,
        prices=Prices(flip=10 * _OP, outer_flip=6 * _OP, constant_pad=None, varying_pad=11 * _OP),
        adapter=pad_before_average,
    ),
    "coreml": Target(
        "Core ML",
        mirror=True,
        prices=Prices(constant_pad=None, varying_pad=_OP),
        has_remainder=False,
        takes_varying_pads=False,
        slices_from_the_end=True,
        decomposed=True,
        adapter=same_as_string,
    ),
    "openvino": Target(
        "OpenVINO",
        mirror=True,
        prices=Prices(constant_pad=None),
        has_remainder=False,
        uses_multiples=False,
    ),
    "litert": Target(
        "LiteRT",
        mirror=True,
        prices=Prices(constant_pad=None, varying_pad=_OP),
        whole_pads=True,
        has_remainder=False,
        takes_varying_pads=False,
        adapter=crop_after_transposed,
    ),
}


def target_named(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]
