"""What each runtime wants of an exported program. docs/runtimes.md has the measurements."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from torch.export import ExportedProgram

from ..graph.steps import Prices
from ..report import SIZE_DEPENDENT, Row
from .adapt import Adapter, crop_after_transposed, pad_before_average, same_as_string
from .litert import refuse_what_it_fixes

# More than the cells that any graph copies, so that a count of ops decides before the cells do.
_OP = 2**46


class FixedSizes(enum.Enum):
    """Whether a runtime rejects an input that differs on an axis which was not left open."""

    CHECKED = enum.auto()
    CHECKED_IF_ALL_ARE = enum.auto()  # of an input with an open axis, it only bounds the cells
    UNCHECKED = enum.auto()


@dataclass(frozen=True)
class Target:
    title: str
    mirror: bool = False
    prices: Prices = field(default_factory=Prices)
    whole_pads: bool = False  # it knows TensorFlow's pad only whole, before an unpadded op
    has_remainder: bool = True  # it takes `%` on sizes
    takes_varying_pads: bool = True
    pads_in_every_mode: bool = True  # on each axis; else a `cat` that does so stays one
    # Pads may rest on `32 * Dim("blocks")`, under a check. Else it gets the pads for every size.
    uses_multiples: bool = True
    slices_from_the_end: bool = False  # it takes no computed end of a slice
    decomposed: bool = False  # it takes only what `run_decompositions` returns
    adapter: Adapter | None = None
    keeps_guards: bool = False  # it rejects a size that export ruled out
    checks_ranges: bool = False  # it rejects a size outside the program's `range_constraints`
    fixed_sizes: FixedSizes = FixedSizes.CHECKED
    takes_check: bool = True  # it converts the view that `size_check` adds
    infers_one_size: bool = True  # it drops or corrects a view that has a single wrong size
    has_divisor: bool = True  # it heeds an average's `divisor_override`
    has_dim_order: bool = False  # its inputs keep the example's memory format
    refuse: Callable[[ExportedProgram], None] | None = None  # raises for what it would get wrong

    def with_mirror(self, mirror: bool) -> Target:
        """A user who asks for the mirror wants it in place of constant pads too."""
        prices = self.prices
        if prices.constant_pad is None:
            prices = prices._replace(constant_pad=prices.flip)
        return replace(self, mirror=mirror, prices=prices)

    def cannot_express(self, rows: Iterable[Row]) -> list[str]:
        """A sentence on each site that its converter will reject."""
        if self.takes_varying_pads:
            return []
        way_out = "Export at a fixed size"
        if self.uses_multiples:
            way_out += ", or at multiples of the total stride, as in 32 * Dim('blocks')"
        if not self.mirror:
            way_out += ", or try mirror=True"
        return [
            f"{self.title} takes no {row.becomes}, and {row.name} keeps one: {row.pads}. {way_out}."
            for row in rows
            if row.becomes == SIZE_DEPENDENT
        ]

    def will_reject(self, limits: Sequence[str]) -> list[str]:
        """A sentence on the sizes that were left open, and that the program does not cover."""
        if not limits:
            return []
        listing = "".join(f"\n  {limit}" for limit in limits)
        return [
            f"export narrowed the sizes that were left open. In {self.title} the result fails "
            f"unless{listing}\nGive each Dim limits that say so, export once for each kind of "
            "size, or take the branch on the size out of the model."
        ]


TORCH = Target("torch", keeps_guards=True)
ONNX = Target("ONNX", uses_multiples=False, has_divisor=False)  # `export_onnx` writes it
TARGETS = {
    "torch": TORCH,
    # XNNPACK takes a constant pad. A varying pad or a flip ends a delegate, unless the flip is at
    # an end of the graph. So one flip there is better than a varying pad, and two are worse.
    "executorch": Target(
        "ExecuTorch",
        mirror=True,
        prices=Prices(flip=10 * _OP, outer_flip=6 * _OP, constant_pad=None, varying_pad=11 * _OP),
        adapter=pad_before_average,
        fixed_sizes=FixedSizes.CHECKED_IF_ALL_ARE,
        infers_one_size=False,
        has_dim_order=True,
    ),
    "coreml": Target(
        "Core ML",
        mirror=True,
        prices=Prices(constant_pad=None, varying_pad=_OP),
        has_remainder=False,
        takes_varying_pads=False,
        pads_in_every_mode=False,
        slices_from_the_end=True,
        decomposed=True,
        adapter=same_as_string,
        checks_ranges=True,
        has_divisor=False,
    ),
    "openvino": Target(
        "OpenVINO",
        mirror=True,
        prices=Prices(constant_pad=None),
        has_remainder=False,
        uses_multiples=False,
        fixed_sizes=FixedSizes.UNCHECKED,
        has_divisor=False,
    ),
    "litert": Target(
        "LiteRT",
        mirror=True,
        prices=Prices(constant_pad=None, varying_pad=_OP),
        whole_pads=True,
        has_remainder=False,
        takes_varying_pads=False,
        pads_in_every_mode=False,
        adapter=crop_after_transposed,
        uses_multiples=False,
        takes_check=False,
        refuse=refuse_what_it_fixes,
    ),
}


def target_named(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]
