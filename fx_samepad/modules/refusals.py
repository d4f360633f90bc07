"""The reasons for which a module stays as it is, besides those of a failed proof."""

from __future__ import annotations

from ..core.refusal import Refusal
from ..introspection.library import home_of
from ..nn.hooks import Hook

_OVERRIDE = "Override `forward` in a subclass instead"

NOT_A_METHOD = Refusal("its forward was replaced by something that is not a method", _OVERRIDE)
REPLACED_FORWARD = Refusal("its forward was replaced on the instance", _OVERRIDE)
LAZY_PARAMETERS = Refusal("it has lazy parameters", "Run it once first, and then convert it")
EXACT_CLASS_TESTED = Refusal(
    "the model tests for its exact class, which a conversion would change",
    "Test with `isinstance`, and not with `type(...)`",
)
READS_OWN_CLASS = Refusal(
    "it looks at its own class or forward, which a conversion would change",
    "Keep what it needs to know in an attribute",
)


def wrapped(wrapper: Hook) -> Refusal:
    package = home_of(wrapper).partition(".")[0]
    return Refusal(
        f"its forward is wrapped by a hook of {package}",
        "Convert the model first, and add offloading or other hooks after that",
    )


def invalid_string(padding: object) -> Refusal:
    return Refusal(
        f"torch itself rejects padding={padding!r} here",
        "Use the conv from fx_samepad.nn, which takes 'same' at any stride",
    )


UNPROVED_CALL = Refusal(
    "torch.fx calls it with arguments, or under a switch of autocast, for which it has no proof",
    "Export or compile the model, where a proof sees the real call",
)
