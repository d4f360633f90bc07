"""Every reason for which a proof is refused, each with what the user can change.

None of them has a location yet. `RunState.refuse` adds the line that is running, and `proof` falls
back on that of the pad or of `def forward`.
"""

from __future__ import annotations

from ..core.refusal import Refusal
from ..core.sizes import Unprovable
from ..errors import describe

_ISOLATE = (
    "Move the pad and its conv or pool into a module that does nothing else "
    "(a subclass of the conv keeps the state_dict keys)"
)
_SPLIT = "Give each pad and its conv or pool a module of its own, and loop over no size"
_ONE_FORMULA = (
    "Compute the amounts from the size's remainder, as in `-n % stride`, "
    "or move this pad out of the module"
)
_FROM_SHAPE = "Compute the amounts from x.shape, not from a tensor's values"
_IN_INTEGERS = "Compute the amounts with Python's integers, as in `(n + stride - 1) // stride`"


def _or(remedy: str) -> str:
    return f"Or {remedy[0].lower()}{remedy[1:]}"


class IntegerTensorIsData(Refusal):
    """A tensor that was taken to hold sizes does not. The next attempt treats it as data."""


class AlwaysFails(Refusal):
    """The code raises at every size, so the call is not one that it takes."""


class SkipsPad(Refusal):
    """The module may return its input itself, so only a parent can fold its pad."""


# What the code does with sizes.

TOO_MANY_PATHS = Refusal("its proof needs too many cases", _SPLIT)
DEEP_ARITHMETIC = Refusal("its arithmetic on sizes is nested too deeply", _SPLIT)
SIZE_OF_A_PAD = Refusal(
    "it reads the size of a pad that it cannot follow",
    "Read the size before padding, and add the amounts to it",
)
SIZE_AND_ARRAY = Refusal("it combines a size with a numpy array", _IN_INTEGERS)
RESHAPES_IN_PLACE = Refusal(
    "it changes a tensor's shape in place", "Use the op that returns a view, such as `unsqueeze`"
)
ROUNDS_A_RESULT = Refusal(
    "it rounds the size of a result in floats, which fails for long inputs", _IN_INTEGERS
)


def endless_branching(why: Unprovable) -> Refusal:
    return Refusal(str(why), _SPLIT)


def needs_concrete_size(why: Unprovable) -> Refusal:
    return Refusal(
        f"it needs the value of a size, and {why}",
        f"Keep the size out of `range`, indices and keys. {_or(_ISOLATE)}",
    )


def numpy_on_a_size(name: str) -> Refusal:
    return Refusal(f"it applies numpy's {name} to a size", _IN_INTEGERS)


def arithmetic_in_a_tensor(why: Unprovable) -> Refusal:
    return Refusal(str(why), _IN_INTEGERS)


# What it does with tensors.

HOLDS_DATA = IntegerTensorIsData("it uses an integer tensor as data", _FROM_SHAPE)
READS_VALUES = Refusal("it reads a tensor's values into Python", f"{_FROM_SHAPE}. {_or(_ISOLATE)}")
FOREIGN_TENSOR = Refusal(
    "it uses a tensor that is not an attribute of the module",
    "Register the tensor as a buffer of the module",
)
LOOPS_OVER_TENSOR = Refusal("it loops over a tensor", _ISOLATE)
SETS_TENSOR_ATTRIBUTE = Refusal(
    "it sets an attribute of a tensor", "Keep the value in a local variable"
)
UNKNOWN_LENGTH = Refusal("it takes the length of what may not be a tensor", _ISOLATE)
UNKNOWN_TYPE = Refusal("it asks for the type of a value that may not be a tensor", _ISOLATE)
TENSOR_SUBCLASS = Refusal(
    "it asks whether a tensor is of a subclass", f"Test for `torch.Tensor` only. {_or(_ISOLATE)}"
)


def branches_on_argument(name: object) -> Refusal:
    return Refusal(
        f"it branches on the value of its argument `{name}`",
        f"If `{name}` is a number or a flag, give it a default. {_or(_ISOLATE)}",
    )


def reads_metadata(name: str) -> Refusal:
    return Refusal(
        f"it depends on a tensor's {name}", f"Only pass `.{name}` on to torch. {_or(_ISOLATE)}"
    )


def unknown_attribute(name: str) -> Refusal:
    return Refusal(f"it reads .{name} of what may be a tensor", _ISOLATE)


def type_of_stored_tensor(path: str) -> Refusal:
    return Refusal(f"it asks for the type of {path}", "Use `isinstance(..., torch.Tensor)`")


def unsupported_operand(kind: type) -> Refusal:
    return Refusal(
        f"it passes on or returns a {kind.__name__}",
        f"Use a plain tuple, list or dict. {_or(_ISOLATE)}",
    )


# What it does in Python.

HANDLES_ERRORS = Refusal("it catches errors", _ISOLATE)
IDENTITY_TEST = Refusal("it tests a result or a dtype with `is` or `match`", _ISOLATE)
IDENTITY_OF_ARGUMENT = Refusal("it may test an argument with `is`", _ISOLATE)
OBJECT_ARGUMENT = Refusal("it uses an argument that is neither a tensor nor plain data", _ISOLATE)
WRITES_STATE = Refusal(
    "its forward writes to the module or to other state",
    f"Keep the value in a local variable. {_or(_ISOLATE)}",
)
NEEDS_REAL_VALUE = Refusal(
    "it needs a real size or tensor, where the proof has only a symbol", _ISOLATE
)
NOT_CONFIRMED = Refusal("a run with real sizes did not confirm its proof", _ISOLATE)
NO_PADDING = Refusal("it shows no padding in front of a convolution or pool", _SPLIT)


def always_fails(error: Exception | None) -> Refusal:
    quoted = f" ({describe(error)})" if error else ""
    return AlwaysFails(
        f"it fails on every input that was tried{quoted}",
        f"Check that it runs on tensors with its default arguments. {_or(_ISOLATE)}",
    )


def unfollowed_call(name: str) -> Refusal:
    return Refusal(
        f"it calls {name}, which the proof cannot follow", f"Remove that call. {_or(_ISOLATE)}"
    )


def unknown_op(name: str) -> Refusal:
    return Refusal(f"it calls {name}, which is not one of torch's ops", _ISOLATE)


def unknown_descriptor(name: str, kind: type) -> Refusal:
    return Refusal(
        f"it reads {name}, which is a {kind.__name__}",
        f"Make {name} a plain attribute or a property",
    )


def container_of_objects(kind: type) -> Refusal:
    return Refusal(f"it uses a {kind.__name__} of objects", "Keep them in a tuple or a list")


# What it does with its children.

HOOKED_OUTSIDE_MODULE = Refusal(
    "it calls a hooked module that is not one of its children",
    "Make that module a child, by assigning it to an attribute",
)


def cannot_inline(path: str) -> Refusal:
    return Refusal(
        f"its child {path} has to be called as it is", f"Move the pad or the crop into {path}"
    )


def read_after_call(name: str, path: str) -> Refusal:
    return Refusal(
        f"it reads {name} after calling {path}, which could change it",
        f"If {path} leaves a plain value alone, read that before the call. {_or(_ISOLATE)}",
    )


def read_between_calls(name: str, path: str) -> Refusal:
    return Refusal(f"it reads {name} between two calls, and {path} changes it", _ISOLATE)


def replaced_tensor(path: object) -> Refusal:
    return Refusal(f"it uses {path} after a call that replaces it", _ISOLATE)


def shares_container(kind: type, path: str) -> Refusal:
    return Refusal(
        f"it keeps a {kind.__name__} that it passes to its child {path}",
        f"Pass a tuple, if {path} only reads it. {_or(_ISOLATE)}",
    )


def returns_container(kind: type) -> Refusal:
    return Refusal(
        f"it returns a {kind.__name__} that it did not make", f"Return a tuple. {_or(_ISOLATE)}"
    )


def exposed_container(kind: type, path: str) -> Refusal:
    return Refusal(
        f"it uses a {kind.__name__} that its child {path} could change",
        f"Make it a tuple, if nothing changes it. {_or(_ISOLATE)}",
    )


# Why its paths do not merge.

OPS_VARY = Refusal(
    "it runs different operations at different sizes",
    f"Let only the pad's amounts depend on a size. {_or(_ISOLATE)}",
)
SKIPS_PAD = SkipsPad(
    "it hands on a padded copy at some sizes, and the tensor itself at others",
    "Pad at every size, if only by zero",
)
PAD_IS_WRITTEN = Refusal(
    "it may change a pad's input or result in place", f"Use an out-of-place op. {_or(_ISOLATE)}"
)
PAD_FROM_TENSORS = Refusal("its pads are computed from tensors", _FROM_SHAPE)
COMPUTED_FILL = Refusal("its pad's fill is computed", "Fill with a constant")
FILL_VARIES = Refusal(
    "its pad's mode or fill is not the same at every size", "Use one mode and one fill"
)
SWITCH_BEHIND_PAD = Refusal(
    "it switches gradients or autocast between a pad and its use",
    "Pad inside the same `with` block",
)
UNTRACEABLE_CHECK = Refusal(
    "it checks a size with arithmetic that a trace cannot keep",
    "Write the check with `+`, `-`, `*`, `//`, `%` and comparisons",
)
MISSING_AXIS = Refusal(
    "it reads an axis that inputs of another rank do not have",
    "Name the axis from the end, as in `x.size(-1)`",
)


def no_table(why: Unprovable) -> Refusal:
    return Refusal(f"its pad does not follow the size's remainder alone: {why}", _ONE_FORMULA)


def axis_without_table(cause: str) -> Refusal:
    return Refusal(cause, _ONE_FORMULA)
