"""What the command says of the sizes that an exported file takes, and when those are a failure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from ..errors import SamePadError
from ..integrations.sizes.declared import Inputs
from ..integrations.sizes.guards import Sizes
from ..integrations.sizes.limits import Limits
from ..integrations.sizes.rejected import rejected_by
from ..integrations.sizes.trials import takes
from ..trees import leaves_of
from ..variations import Axis
from ..verify import Cause, Coverage
from .inputs import Examples

_MOST_SAMPLES = 16  # for one limit, since each runs the model
_WAY_OUT = (
    "Leave that axis fixed, take the branch on the size out of the model, or call "
    "fx_samepad.export with a Dim that admits only the sizes that you need."
)


def fixed_sizes_in_words(examples: Examples, open_axes: Collection[Axis]) -> str:
    shapes = [
        ", ".join(
            examples.axis_name(leaf, dim) if Axis(leaf, dim) in open_axes else str(size)
            for dim, size in enumerate(x.shape)
        )
        for leaf, x in enumerate(leaves_of(examples.values))
        if isinstance(x, Tensor)
    ]
    listing = " and ".join(f"({shape})" for shape in shapes)
    return f"It takes only the input shape{'s' * (len(shapes) > 1)} {listing}."


def check_limits(
    limits: Limits, examples: Examples, model: Callable[..., Any], result: Callable[..., Any]
) -> list[str]:
    """A sentence on each limit. Raises if one rules out recurring sizes that the model takes."""
    inputs: Inputs = examples.values, {}

    def is_a_loss(sizes: Sizes) -> bool:
        trial = inputs, limits.axes, sizes
        return takes(model, *trial) and not takes(result, *trial)

    found = rejected_by(limits, examples.axis_noun)
    for words, samples in found:
        if lost := next(filter(is_a_loss, samples[:_MOST_SAMPLES]), None):
            changed = " with ".join(
                f"a {examples.axis_noun(axis.place)} of {int(lost[size]):,}"
                for size, axis in limits.axes.items()
                if lost[size] != axis.example
            )
            raise SamePadError(
                f"the result rejects {words}, though the model takes {changed}. {_WAY_OUT}"
            )
    return [f"It rejects {words}." for words, _ in found]


def check_rejected_trials(coverage: Coverage) -> list[str]:
    """As `check_limits`, from the sizes that were tried: a runtime has limits of its own."""
    rejected = [skip for skip in coverage.skipped if skip.cause is Cause.LIMITS]
    inside = defaultdict(list)
    for skip in rejected:
        dim, *more = {axis.dim for axis in skip.axes}
        if not more and dim < len(skip.shape):
            taken = [shape[dim] for shape in coverage.compared]
            if min(taken) < skip.shape[dim] < max(taken) and skip.shape[dim] not in taken:
                inside[dim].append(skip)
    for first, *others in inside.values():
        if others:
            raise SamePadError(
                f"the result rejects input shapes such as {first.shape} and {others[0].shape}, "
                f"which the model takes, between shapes that it takes itself ({first.detail}). "
                f"{_WAY_OUT}"
            )
    if not rejected:
        return []
    return [
        f"Of the sizes that were tried and that the model takes, it rejects {len(rejected)}, "
        f"such as the input shape {rejected[0].shape}."
    ]
