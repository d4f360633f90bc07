"""Why an op cannot stream, and what to do about it."""

from __future__ import annotations

from torch import fx

from ..core.refusal import Refusal
from ..graph.dialects import location_of, op_name, site_name

_SPLIT = "Stream the modules in front of it and behind it, and run this one yourself"

WHOLE_AXIS = Refusal("reads the whole axis, or has no rule for streams", _SPLIT)
ATTENTION = Refusal(
    "attends to the whole axis",
    "Stream the modules in front of it and behind it, and give the attention its own cache",
)
NORM = Refusal(
    "takes statistics over the whole axis",
    "Use a norm over the channels alone, or a batch norm in eval mode",
)
TRAINING = Refusal("depends on the whole batch or draws at random", "Call eval() on the model")
RANDOM = Refusal("draws at random", "Draw the noise yourself, and join it to the input's channels")
BACKWARD = Refusal("also runs backward from the end of the input", "Use one direction only")
LAST_STATE = Refusal("hands its last state on", "Use only its output")
CIRCULAR = Refusal(
    "is a circular pad, which starts with the end of the input", "Pad in another mode"
)
VARYING_FRONT = Refusal(
    "pads or cuts in front by an amount that follows from the whole length",
    "Make that amount a constant, as a causal pad is",
)
WHOLE_LENGTH = Refusal("needs the length of the whole input", _SPLIT)
VISIBLE_WRITE = Refusal(
    "writes in place to a tensor that is read elsewhere", "Write it without the in-place op"
)
MODE_SWITCH = Refusal("switches autocast or gradients", "Switch those around the stream's calls")

_NO_STEP = "`push` and `finish` work without a step"
JOINED_FRONT = Refusal("puts cells of the input in front of it, which no step can", _NO_STEP)
OWN_EDGE = Refusal("treats the first cells in a way that no step can", _NO_STEP)


def of_op(node: fx.Node, why: Refusal) -> Refusal:
    """The refusal with the op's name, its module and the user's line."""
    name, site = op_name(node) or node.name, site_name(node)
    subject = name if site == node.name else f"{name} in {site}"
    return Refusal(f"{subject} {why.cause}", why.remedy, location_of(node))
