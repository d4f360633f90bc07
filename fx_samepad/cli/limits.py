"""What the command says of the sizes that an exported file takes, and when those are a failure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from ..errors import SamePadError
from ..integrations.sizes.guards import Sizes, holds
from ..integrations.sizes.limits import Limits
from ..integrations.sizes.rejected import rejected_by
from ..integrations.sizes.trials import takes
from ..trees import leaves_of
from ..verification.inputs import InputDim, Inputs
from ..verification.verify import Coverage
from .inputs import Examples

_MOST_SAMPLES = 16  # for one limit, since each runs the model
_REMEDY = (
    "Leave that axis fixed, take the branch on the size out of the model, or call "
    "fx_samepad.export with a Dim that admits only the sizes that you need."
)


def fixed_sizes_in_words(examples: Examples, open_axes: Collection[InputDim]) -> str:
    shapes = [
        ", ".join(
            examples.axis_name(leaf, dim) if InputDim(leaf, dim) in open_axes else str(size)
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

    def is_wanted(sizes: Sizes) -> bool:
        trial = inputs, limits.axes, sizes
        return takes(model, *trial) and not takes(result, *trial)

    found = rejected_by(limits, examples.axis_noun)
    for words, samples in found:
        if lost := next(filter(is_wanted, samples[:_MOST_SAMPLES]), None):
            changed = " with ".join(
                f"a {examples.axis_noun(axis.place)} of {lost[size]:,}"
                for size, axis in limits.axes.items()
                if lost[size] != axis.example
            )
            raise SamePadError(
                f"the result rejects {words}, though the model takes {changed}. {_REMEDY}"
            )
    return [f"It rejects {words}." for words, _ in found]


def check_rejected_trials(coverage: Coverage, limits: Limits) -> list[str]:
    """Describe the sizes that the runtime rejected in the trials, and raise if those recur.

    A runtime may have limits beyond the program's.
    """
    rejected = coverage.rejected
    unforeseen = defaultdict(list)  # by the one dim that was varied
    for skip in rejected:
        dim, *more = {axis.dim for axis in skip.axes}
        if not more and dim < len(skip.shape) and _admits(limits, skip.axes, skip.shape[dim]):
            unforeseen[dim].append(skip)
    for dim, skips in unforeseen.items():
        taken = [shape[dim] for shape in coverage.compared]
        later = [skip for skip in skips if skip.shape[dim] > min(taken)]
        if len(later) > 1 and any(skip.shape[dim] < max(taken) for skip in later):
            raise SamePadError(
                f"inside its range the result rejects input shapes such as {later[0].shape} and "
                f"{later[1].shape}, which the model takes ({later[0].detail}). {_REMEDY}"
            )
    if not rejected:
        return []
    return [
        f"Of the sizes that were tried and that the model takes, it rejects {len(rejected)}, "
        f"such as the input shape {rejected[0].shape}."
    ]


def _admits(limits: Limits, varied: Collection[InputDim], size: int) -> bool:
    sizes = {name: size if a.place in varied else a.example for name, a in limits.axes.items()}
    return holds(limits.conditions, sizes)
