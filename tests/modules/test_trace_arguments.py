"""A traced graph gives what the model gives for a call's arguments, or raises."""

import copy
import enum
import functools
import pickle

import pytest
import torch
from checks import is_plain_torch
from torch import nn
from wrappers import Subclass

import fx_samepad

X = torch.randn(2, 2, 9, 8)
COPIES = [lambda gm: gm, copy.deepcopy, lambda gm: pickle.loads(pickle.dumps(gm))]
UNSET, EMPTY = object(), torch.zeros(0)


class Mode(enum.Enum):
    PLAIN, NEGATED = 1, 2


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


NEGATED = Mode.NEGATED


def decorated(forward):
    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        return forward(self, *args, **kwargs) * (2 if kwargs.get("flag") else 3)

    return wrapper


def model_with(forward):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.conv = Subclass(2, 2, 3, 2)
    return model


# A `forward`, the keywords of calls that the graph takes, and those of calls that it rejects.
CASES = {
    "is True": (
        lambda m, x, last=True: m.conv(x) * (2 if last is True else 3),
        [{}, {"last": True}],
        [{"last": False}, {"last": 1}, {"last": None}],
    ),
    "is True, default False": (
        lambda m, x, last=False: m.conv(x) * (2 if last is True else 3),
        [{}, {"last": None}],
        [{"last": True}],
    ),
    "is False, default None": (
        lambda m, x, on=None: m.conv(x) * (2 if on is False else 3),
        [{}, {"on": True}],
        [{"on": False}],
    ),
    "required": (
        lambda m, x, last: m.conv(x) * (2 if last is True else 3),
        [{"last": False}],
        [{"last": True}],
    ),
    "both": (
        lambda m, x, a=True, b=True: m.conv(x) * (2 if a is True and b is True else 3),
        [{}],
        [{"a": False}],
    ),
    "one and not the other": (
        lambda m, x, a=True, b=True: m.conv(x) * (2 if a is True and b is False else 3),
        [{}],
        [{"b": False}],
    ),
    "isinstance": (
        lambda m, x, k=3: m.conv(x) * (k if isinstance(k, int) else 1),
        [{}],
        [{"k": 4}],
    ),
    "enum": (
        lambda m, x, mode=Mode.PLAIN: -m.conv(x) if mode is Mode.NEGATED else m.conv(x),
        [{}],
        [{"mode": Mode.NEGATED}],
    ),
    "enum, default None": (
        lambda m, x, mode=None: -m.conv(x) if mode is Mode.NEGATED else m.conv(x),
        [{}, {"mode": Mode.PLAIN}],
        [{"mode": Mode.NEGATED}],
    ),
    "enum, required": (
        lambda m, x, mode: -m.conv(x) if mode is NEGATED else m.conv(x),
        [{"mode": Mode.PLAIN}],
        [{"mode": Mode.NEGATED}],
    ),
    "enum of numbers, or a tensor": (
        lambda m, x, k=None: m.conv(x) * (2 if k is Level.HIGH else 3),
        [{}, {"k": torch.ones(4)}, {"k": 2}],
        [{"k": Level.HIGH}],
    ),
    "a number stays open": (
        lambda m, x, k=2.0: m.conv(x) * (torch.ones(4) * k + (k + 1) if k is not None else 7),
        [{}, {"k": 5.0}],
        [{"k": None}],
    ),
    "only the branching one is fixed": (
        lambda m, x, k=2.0, flag=False: m.conv(x) * k if not flag else x,
        [{}, {"k": 5.0}, {"flag": False}],
        [{"flag": True}],
    ),
    "sentinel": (
        lambda m, x, k=UNSET: m.conv(x) * (2 if k is UNSET else 3),
        [{}],
        [{"k": None}],
    ),
    "tensor": (
        lambda m, x, cache=EMPTY: m.conv(x) + (cache if len(cache) else 1),
        [{}],
        [{"cache": torch.zeros(1)}],
    ),
    "keywords": (
        lambda m, x, **more: m.conv(x) * (2 if more.get("k") is None else 3),
        [{}],
        [{"k": 1}],
    ),
    "decorator": (
        decorated(lambda m, x, k=1.0, flag=False, **more: m.conv(x) * k),
        [{}, {"k": 2.0}],
        [{"flag": True}],
    ),
    "a decorator's own default": (
        functools.wraps(inner := lambda m, x, k=2: m.conv(x) * k)(lambda m, x, k=5: inner(m, x, k)),
        [{}],
        [{"k": 2}],
    ),
    "None and a flag": (
        lambda m, x, a=None, on=False: m.conv(x) * (2 if a is None and on is True else 3),
        [{}],
        [{"on": True}],
    ),
    "a string in a set": (
        lambda m, x, mode="a": m.conv(x) * (2 if mode in {"b", "c"} else 3),
        [{}],
        [{"mode": "b"}],
    ),
    "a number or a pair": (
        lambda m, x, k=2: m.conv(x) * (k[0] if isinstance(k, tuple) else k),
        [{}],
        [{"k": (3, 3)}],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_call_is_right_or_raises(case):
    forward, taken, rejected = CASES[case]
    model = model_with(forward)
    traced = fx_samepad.symbolic_trace(model, strict=True)
    assert type(traced.conv) is nn.Conv2d and is_plain_torch(traced)
    for duplicate in COPIES:
        gm = duplicate(traced)
        for keywords in taken:
            torch.testing.assert_close(gm(X, **keywords), model(X, **keywords))
        for keywords in rejected:
            with pytest.raises(AssertionError, match="concrete_args"):
                gm(X, **keywords)


@pytest.mark.parametrize("case", ["is True", "is True, default False", "tensor", "keywords"])
def test_such_a_graph_exports_and_compiles(case):
    model = model_with(CASES[case][0])
    gm = fx_samepad.symbolic_trace(model)
    compiled = torch.compile(gm, backend="eager", fullgraph=True)
    for form in (torch.export.export(gm, (X,)).module(), compiled):
        torch.testing.assert_close(form(X), model(X))


def test_concrete_args_give_another_value_and_must_name_an_argument():
    model = model_with(CASES["is True"][0])
    gm = fx_samepad.symbolic_trace(model, concrete_args={"last": False})
    torch.testing.assert_close(gm(X, last=False), model(X, False))
    with pytest.raises(AssertionError, match="holds only for last=False"):
        gm(X)
    with pytest.raises(ValueError, match=r"'lats', which is no argument of Model.*x, last"):
        fx_samepad.symbolic_trace(model, concrete_args={"lats": False})
