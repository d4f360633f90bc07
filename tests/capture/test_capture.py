"""Ways of writing a `forward` that the proof has to follow."""

import collections
import dataclasses
import enum
import functools
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, images
from torch import fx, nn
from wrappers import halves, pad_same, total

import fx_samepad

pytestmark = pytest.mark.usefixtures("proved_code")

ENTRIES = [fx_samepad.transform, fx_samepad.symbolic_trace]


class InnerOverride(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return F.conv2d(pad_same(x, 3, 2), weight, bias, self.stride)


class Container(nn.Sequential):
    def forward(self, x):
        return super().forward(pad_same(x, 3, 2))


def conv():
    """Shares its name with an attribute below, whose code never calls it."""
    return torch.is_grad_enabled()


def around(after):
    return Apply(lambda m, x: after(m.conv(pad_same(x, 3, 2)), x), conv=nn.Conv2d(2, 2, 3, 2))


def by_rank(m, x):
    sizes = [x.size(axis) for axis in range(2, len(x.size()))]
    return F.max_pool2d(F.pad(x, [a for n in sizes[::-1] for a in halves(total(n, 4, 2))]), 4, 2)


def own_padding(m, x):
    padding = tuple(total(n, 3, 2) // 2 for n in x.shape[2:])
    return F.conv2d(F.pad(x, (0, 1)), m.w, None, 2, padding)


def unused_size(m, x):
    int(x.shape[-1])
    return F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "circular"), 3)


def unused_loop(m, x):
    return F.avg_pool2d(F.pad(x, [1 for _ in x.shape[-2:]] * 2, "reflect"), 3)


def rank_checked_late(m, x):
    return m.conv(nn.CircularPad2d((0, x.size(3) % 2, 0, x.size(2) % 2))(x))


class Side(enum.Enum):
    FRONT = enum.auto()
    BACK = enum.auto()


Sides = collections.namedtuple("Sides", "front back")


@dataclasses.dataclass(frozen=True)
class Rule:
    kernel: int

    @property
    def stride(self):
        return self.kernel - 1

    @classmethod
    def usual(cls):
        return cls(3)

    def __call__(self, x):
        return pad_same(x, self.kernel, self.stride)


class Settings(dict):
    __getattr__ = dict.__getitem__


def imports_late(m, x):
    from math import ceil

    return m.conv(F.pad(x, (0, ceil(x.shape[-1] / 2) * 2 - x.shape[-1])))


def adds_in_place(m, x):
    y = m.conv(pad_same(x, 3, 1))
    alias = y[:, :1]
    y += x
    return alias


def with_members(function, **members):
    return Apply(function, conv=nn.Conv2d(2, 2, 3), **members)


def with_a_method_on_the_instance():
    module = with_members(None)
    module.forward = types.MethodType(lambda m, x: m.conv(pad_same(x, 3, 2)), module)
    return module


CONVERTIBLE = {
    "int() of a size that no pad needs": lambda: Apply(unused_size),
    "loop over sizes that no pad needs": lambda: Apply(unused_loop),
    "rank checked after the sizes": lambda: Apply(rank_checked_late, conv=nn.Conv2d(2, 2, 3, 2)),
    "_conv_forward": lambda: InnerOverride(2, 2, 3, 2),
    "Sequential subclass": lambda: Container(nn.Conv2d(2, 2, 3, 2), nn.ReLU()),
    "global named as an attribute": lambda: around(lambda y, x: y),
    "slice": lambda: around(lambda y, x: y[:, :1, 1:]),
    "slice of a shape": lambda: around(lambda y, x: F.interpolate(y, size=x.shape[2:])),
    "operators written in Python": lambda: around(lambda y, x: (1 - y) ** 2 + 1 / y.exp()),
    "loop over the rank": lambda: Apply(by_rank),
    "padding from a shape": lambda: Apply(own_padding, w=torch.randn(2, 2, 3, 3)),
    "a helper object": lambda: with_members(lambda m, x: m.conv(m.rule(x)), rule=Rule(3)),
    "a helper made on the spot": lambda: with_members(lambda m, x: m.conv(Rule.usual()(x))),
    "a partial": lambda: with_members(
        lambda m, x: m.conv(m.pad(x)), pad=functools.partial(pad_same, k=3, s=2)
    ),
    "an enum": lambda: with_members(
        lambda m, x: m.conv(pad_same(x, 3, 2 if m.side is Side.BACK else 1)), side=Side.BACK
    ),
    "a named tuple": lambda: with_members(
        lambda m, x: m.conv(F.pad(x, Sides(x.shape[-1] % 2, 1)._replace(back=2)[:]))
    ),
    "a dict with attributes": lambda: with_members(
        lambda m, x: m.conv(pad_same(x, m.given.k, m.given["s"])), given=Settings(k=3, s=2)
    ),
    "an array": lambda: with_members(
        lambda m, x: m.conv(pad_same(x, *m.given.tolist())), given=np.array([3, 2])
    ),
    "a default for a missing attribute": lambda: with_members(
        lambda m, x: m.conv(pad_same(x, 3, 1 if getattr(m, "s", None) is None else 2))
    ),
    "an import in forward": lambda: with_members(imports_late),
    "a method on the instance": with_a_method_on_the_instance,
    "+= on a tensor with a view": lambda: with_members(adds_in_place),
    "a size as an argument of a method": lambda: around(lambda y, x: y.reshape(x.shape[0], -1)),
    "a dtype passed on": lambda: around(lambda y, x: (y * math.pi).to(x.dtype)),
}


@pytest.mark.parametrize("case", CONVERTIBLE)
def test_converts(case):
    model = nn.Sequential(CONVERTIBLE[case]())
    converted = fx_samepad.transform(model, strict=True)
    assert type(converted[0]) is not type(model[0])
    for form in (converted, fx.symbolic_trace(converted), fx_samepad.symbolic_trace(model)):
        assert_same(model, form)


@pytest.mark.parametrize("convert", ENTRIES)
def test_an_axis_that_one_rank_lacks_does_not_fix_the_rank(convert):
    model = Apply(by_rank)
    assert_same(model, convert(model), [torch.randn(2, 9, 10), torch.randn(2, 9, 11), *images()])


def test_the_size_of_a_pad_modules_result_is_kept():
    def scaled(m, x):
        y = m.pad(x)
        return m.conv(y) * y.size(-1)

    model = Apply(scaled, pad=nn.ZeroPad2d(1), conv=nn.Conv2d(2, 2, 3))
    assert_same(model, fx_samepad.transform(model, strict=True))


def test_an_op_with_an_unused_result_keeps_its_pad():
    def unused(m, x):
        F.avg_pool2d(pad_same(x, 5, 2), 5, 2)
        return x

    model = Apply(unused)
    assert_same(model, fx_samepad.transform(model, strict=True), images([(2, 3)]))


def by_remainder(x):
    amounts = []
    for n in (x.shape[-1], x.shape[-2]):
        amounts += halves(1 if n % 2 == 0 else 2)
    return F.pad(x, amounts)


def with_a_helper(m, x):
    for conv in m.convs:
        x = conv(by_remainder(x))
    return x


def written_out(m, x):
    for conv in m.convs:
        h, w = x.shape[2:]
        rows, columns = 0 if h % 2 == 0 else 1, 0 if w % 2 == 0 else 1
        if rows or columns:
            x = F.pad(x, (0, columns, 0, rows))
        x = F.dropout(conv(x).tanh(), 0.0, m.training)
    return x


def in_several_statements(m, x):
    for index, conv in enumerate(m.convs):
        if x.size(-1) % 2:
            left, right = 1, 1
        else:
            left = 0
            right = 1
        x = F.pad(x, (left, right, 0, 1 if x.size(-2) % 2 else 0))
        y = conv(x)
        x = y.tanh() + index
    return x


def ten(function):
    convs = nn.ModuleList(nn.Conv2d(2, 2, 2, 2, 1) for _ in range(10))
    return Apply(function, convs=convs, odd=[])


@pytest.mark.parametrize("function", [with_a_helper, written_out, in_several_statements])
def test_ten_convolutions_that_branch_are_proved_one_by_one(function):
    model = ten(function).double()
    assert len(fx_samepad.explain(model)) == 10
    inputs = [torch.randn(1, 2, n, 3 * n % 67 + 1).double() for n in range(1, 200, 7)]
    assert_same(model, fx.symbolic_trace(fx_samepad.transform(model, strict=True)), inputs, 1e-9)


def counts_odd_sizes(m, x):
    odd = 0
    for conv in m.convs:
        odd += 1 if x.shape[-1] % 2 else 0
        x = conv(by_remainder(x))
    return -x if odd == 3 else x


def returns_to_the_first_size(m, x):
    first = x.shape[-1]
    for conv in m.convs:
        x = conv(by_remainder(x))
    return -x if first % 2 == 0 and x.shape[-1] % 2 == 0 else x


def keeps_a_branch_on_the_stack(m, x):
    return (2 if x.shape[-1] % 2 == 0 else 1) * with_a_helper(m, m.convs[0](x))


def counting_pad(x, odd):
    odd.append(x.shape[-1] % 2 == 1)
    return by_remainder(x)


def counts_through_a_helper(m, x):
    odd = []
    for conv in m.convs:
        x = conv(counting_pad(x, odd))
    return -x if sum(odd) == 7 else x


def remembers_the_last_branch(m, x):
    was_odd = False
    for conv in m.convs:
        is_odd = bool(x.shape[-1] % 2)
        x = conv(by_remainder(-x if was_odd and is_odd else x))
        was_odd = is_odd
    return x


def keeps_a_branch_in_an_iterator(m, x):
    for flag, conv in zip([False, *[bool(x.shape[-1] % 2)] * 9], m.convs, strict=True):
        x, flag = (-x if x.shape[-1] % 2 and flag else x), None
        x = conv(by_remainder(x))
    return x


def empties_its_list(m, x):
    odd = []
    for conv in m.convs:
        odd.append(bool(x.shape[-1] % 2))
        x = conv(by_remainder(x))
    return -x if all([odd.pop() for _ in m.convs][::4]) else x


def pad_after(was_odd, x):
    return by_remainder(-x if x.shape[-1] % 2 and was_odd else x)


def pops_a_branch_onto_the_stack(m, x):
    for index in range(0, 10, 2):
        first, second = m.convs[index], m.convs[index + 1]
        odd = [bool(x.shape[-1] % 2)]
        x = second(pad_after(odd.pop(), first(by_remainder(x))))
    return x


def lends_a_branch_to_the_module(m, x):
    for conv in m.convs:
        m.odd.append(bool(x.shape[-1] % 2))
        x = conv(pad_after(len(m.odd) > 1 and m.odd.pop(0), x))
    m.odd.clear()
    return x


@pytest.mark.parametrize(
    "function",
    [
        pops_a_branch_onto_the_stack,
        lends_a_branch_to_the_module,
        remembers_the_last_branch,
        keeps_a_branch_in_an_iterator,
        empties_its_list,
        counts_odd_sizes,
        returns_to_the_first_size,
        keeps_a_branch_on_the_stack,
        counts_through_a_helper,
    ],
)
def test_branches_that_reach_past_a_convolution_are_not_proved_apart(function):
    (row,) = fx_samepad.explain(ten(function))
    assert row.becomes == "unchanged"
