"""Why an op cannot stream, and what to do about it."""

from __future__ import annotations

import types
from dataclasses import dataclass, replace

from torch import fx, nn

from ..capture.arguments import likely_calls
from ..capture.modes import current_modes
from ..capture.proof import Question, prove
from ..core.refusal import Location, Refusal
from ..graph.nodes.dialects import location_of, op_name, site_name
from ..introspection.user_code import forward_location, forward_of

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
CIRCULAR = Refusal("is circular, and so starts with the end of the input", "Pad in another mode")
VARYING_FRONT = Refusal(
    "moves the start by an amount that follows from the whole length",
    "Make that amount a constant, as a causal pad is",
)
WHOLE_LENGTH = Refusal("needs the length of the whole input", _SPLIT)
VISIBLE_WRITE = Refusal(
    "writes in place to a tensor that is read elsewhere", "Write it without the in-place op"
)
MODE_SWITCH = Refusal("switches autocast or gradients", "Cast the model, and take the switch out")
NOT_ALONG_AXIS = Refusal(
    "it returns something that is not along the axis",
    "Wrap it in a module that returns only the tensors to stream",
)

_NO_STEP = "`push` and `finish` work without a step"
JOINED_FRONT = Refusal("puts cells of the input in front of it, which no step can", _NO_STEP)
OWN_EDGE = Refusal("treats the first cells in a way that no step can", _NO_STEP)


@dataclass(frozen=True)
class OpRefusal(Refusal):
    path: str = ""  # of the module that runs the op
    is_pad: bool = False

    def in_code_of(self, original: nn.Module, converted: nn.Module) -> Refusal:
        """The graph has no line of the user's for an op that a converted module runs."""
        modules, location = dict(original.named_modules()), None
        for path, part in converted.named_modules():
            is_on_the_way = f"{self.path}.".startswith(f"{path}.") or not path
            if is_on_the_way and path in modules and type(part) is not type(modules[path]):
                location = self._line_in(modules[path]) or location
        return replace(self, location=location or self.location)

    def _line_in(self, module: nn.Module) -> Location | None:
        forward, definition = forward_of(module), forward_location(module)
        if self.is_pad and definition and isinstance(forward, types.FunctionType):
            question = Question(forward, next(likely_calls(forward)))
            return prove(module, question, current_modes()).usage.pad_location or definition
        return definition


def of_op(node: fx.Node, why: Refusal) -> OpRefusal:
    """The refusal with the op's name, its module and the user's line."""
    name, site = op_name(node) or node.name, site_name(node)
    path = "" if site == node.name else site
    subject = f"{name} in {path}" if path else name
    return OpRefusal(f"{subject} {why.cause}", why.remedy, location_of(node), path, "pad" in name)
