"""A refusal names the user's file and line, and says what to change."""

import inspect
import random

import pytest
import torch
import torch.nn.functional as F
from checks import Apply
from torch import nn

import fx_samepad
from fx_samepad import SamePadError, SamePadWarning
from fx_samepad.core.refusal import Location, Refusal, Refused, refusal_of
from fx_samepad.core.sizes import Unprovable


def reads_values(m, x):
    amount = int(x.max())  # here
    return m.conv(F.pad(x, (0, amount)))


def in_a_helper(m, x):
    def amount():
        return 2 if random.random() > 2 else 1  # here

    return m.conv(F.pad(x, (0, amount())))


def writes(m, x):
    y = m.conv(F.pad(x, (0, 1)))
    m.last = y  # here
    return y


def writes_through_torch(m, x):
    m.conv.eval()  # here
    return m.conv(F.pad(x, (0, 1)))


def compares_identity(m, x):
    dtype = x.relu().dtype  # here
    return m.conv(F.pad(x, (0, 2 if dtype is torch.float64 else 1)))


def catches_an_error(m, x):
    try:
        x = F.pad(x, (2, 2, 0, 0), "reflect")  # here
    except RuntimeError:
        x = F.pad(x, (2, 2))
    return m.conv(x)


def counts_to_a_size(m, x):
    steps = range(x.shape[-1])  # here
    return m.conv(F.pad(x, (0, len(steps) % 2)))


def trips_over_a_proxy(m, x):
    amount = x.shape[-1].bit_length()  # here
    return m.conv(F.pad(x, (0, amount)))


def grows(m, x):
    x = m.conv(F.pad(x, (0, 1)))
    x = F.pad(x, (0, 700 - x.shape[-1]))  # here
    return m.conv(x)


def pads_to_a_least_length(m, x):
    if x.shape[-1] < 1000:
        x = F.pad(x, (0, 1000 - x.shape[-1]))  # here
    return m.conv(F.pad(x, (0, x.shape[-1] % 2)))


def branches_on_a_size(m, x):
    y = m.conv(F.pad(x, (0, 1)))  # here
    return y.relu() if x.shape[-1] > 600 else y


def marked_line(code):
    lines, first = inspect.getsourcelines(code)
    return first + next(index for index, line in enumerate(lines) if line.endswith("# here\n"))


def reason_for(model):
    (row,) = fx_samepad.explain(model)
    assert row.becomes == "unchanged"
    return row.reason


@pytest.mark.parametrize(
    ("forward", "remedy"),
    [
        (reads_values, "Compute the amounts from x.shape"),
        (in_a_helper, "Remove that call"),
        (writes, "Keep the value in a local variable"),
        (writes_through_torch, "Keep the value in a local variable"),
        (compares_identity, "Move the pad"),
        (counts_to_a_size, "Keep the size out of `range`"),
        (trips_over_a_proxy, "Move the pad"),
        (grows, "Compute the amounts from the size's remainder"),
        (pads_to_a_least_length, "Compute the amounts from the size's remainder"),
        (branches_on_a_size, "Let only the pad's amounts depend on a size"),
        (catches_an_error, "Move the pad"),
    ],
)
def test_the_line_and_the_remedy(forward, remedy):
    reason = reason_for(Apply(forward, conv=nn.Conv2d(2, 2, 3)))
    assert f" ({__file__}:{marked_line(forward)}). {remedy}" in reason


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.LazyConv2d(2, 3)

    def forward(self, x):  # here
        return self.conv(F.pad(x, (0, x.shape[-1] % 2)))


def test_an_obstacle_names_the_forward_and_its_remedy_works():
    model = Lazy()
    assert f"({__file__}:{marked_line(Lazy)}). Run it once first" in reason_for(model)
    model(torch.ones(1, 2, 5, 5))
    fx_samepad.transform(model, strict=True)


class Grows(nn.Conv2d):
    def forward(self, x):  # here
        return super().forward(F.pad(x, (0, 700 - x.shape[-1])))


def test_a_stock_trace_names_the_forward_of_the_child():
    class Through(torch.fx.Tracer):
        def is_leaf_module(self, *_):
            return False

    model = nn.Sequential(Grows(2, 2, 3))
    gm = torch.fx.GraphModule(model, Through().trace(model))
    assert f"({__file__}:{marked_line(Grows)}). Compute the amounts" in reason_for(gm)


def test_no_line_of_torchs_is_named():
    conv = nn.Conv2d(2, 2, 3, padding="same")
    conv.stride = (2, 2)
    assert reason_for(conv).startswith("torch itself rejects padding='same' here. Use the conv")


def test_warnings_and_errors_carry_both():
    model = Apply(reads_values, conv=nn.Conv2d(2, 2, 3))
    expected = rf"test_locations\.py:{marked_line(reads_values)}\)\. Compute the amounts"
    with pytest.warns(SamePadWarning, match=expected):
        fx_samepad.transform(model)
    with pytest.raises(SamePadError, match=expected):
        fx_samepad.transform(model, strict=True)


def test_a_refusal_as_a_value_and_as_an_error():
    first, second = Location("a.py", 3), Location("b.py", 4)
    refusal = Refusal("it loops", "Index it")
    assert (str(Refusal("it loops")), str(refusal)) == ("it loops", "it loops. Index it")
    assert str(refusal.at(first).at(second)) == "it loops (a.py:3). Index it"
    assert str(Refused(refusal)) == "it loops" and refusal_of(Refused(refusal)) is refusal
    assert "fx_samepad.nn" in refusal_of(Unprovable("it loops")).remedy
