"""Faults that the fuzzers and a review turned up, each at its smallest."""

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, count, images
from torch import fx, nn
from wrappers import Block, HomeMade, PadOnly, Subclass, halves, pad_same, total

import fx_samepad
from fx_samepad import SamePadError, SamePadWarning

ENTRIES = [fx_samepad.transform, fx_samepad.symbolic_trace]


def padded():
    return nn.Sequential(nn.ConstantPad2d(1, 0.0), nn.Conv2d(2, 2, 3))


def every_layer(m, x):
    return [x := layer(x) for stage in m.children() for layer in stage]


CALLERS = {
    "input by keyword": lambda: Apply(
        lambda m, x: m.pad(x=m.conv(x=x)), conv=Subclass(2, 2, 3, 2), pad=PadOnly(3, 2)
    ),
    "tests for the wrapper's class": lambda: Apply(
        lambda m, x: m.conv(x) + isinstance(m.conv, Subclass), conv=Subclass(2, 2, 3, 2)
    ),
    "tests for torch's class": lambda: Apply(
        lambda m, x: m.conv(x) + isinstance(m.conv, nn.Conv2d), conv=HomeMade(3, 1)
    ),
    "reads a padding string": lambda: Apply(
        lambda m, x: m.conv(x) + (m.conv.padding == "same"), conv=nn.Conv2d(2, 2, 3, padding="same")
    ),
    "reads a wrapper's padding": lambda: Apply(
        lambda m, x: m.conv(x) + m.conv.padding[0], conv=Subclass(2, 2, 3)
    ),
    "reads a grandchild's padding": lambda: Apply(
        lambda m, x: m.block(x) + m.block.conv.padding[0], block=Block(3, 1)
    ),
    "reads its own pad": lambda: Apply(
        lambda m, x: m.conv(m.pad(x)) + m.pad.padding[0] - m.conv.padding[0],
        pad=nn.ZeroPad2d(1),
        conv=nn.Conv2d(2, 2, 3),
    ),
    "calls _conv_forward": lambda: Apply(
        lambda m, x: m.conv._conv_forward(x, m.conv.weight, None), conv=Subclass(2, 2, 3)
    ),
    "walks its children": lambda: Apply(every_layer, stage=padded()),
    "indexes twice": lambda: Apply(lambda m, x: m.net[0][0](x), net=nn.Sequential(padded())),
}


@pytest.mark.parametrize("convert", ENTRIES)
@pytest.mark.parametrize("case", CALLERS)
def test_a_caller_keeps_what_it_relies_on(case, convert):
    model = CALLERS[case]()
    assert_same(model, convert(model, strict=True))


def test_attributes_that_a_caller_sets_are_not_frozen():
    def twice(m, x):
        m.block.s = 1
        first = m.block(x).sum()
        m.block.s = 2
        return first + m.block(x)

    model = Apply(twice, block=Block())
    with pytest.warns(SamePadWarning, match="sets its attributes"):
        assert_same(model, fx_samepad.transform(model))
    with pytest.raises(SamePadError, match="cannot trace block"):
        fx_samepad.symbolic_trace(model)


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
}


@pytest.mark.parametrize("case", CONVERTIBLE)
def test_converts(case):
    model = nn.Sequential(CONVERTIBLE[case]())
    converted = fx_samepad.transform(model, strict=True)
    for form in (converted, fx.symbolic_trace(converted), fx_samepad.symbolic_trace(model)):
        assert_same(model, form)


@pytest.mark.parametrize("convert", ENTRIES)
def test_an_axis_that_one_rank_lacks_does_not_fix_the_rank(convert):
    model = Apply(by_rank)
    assert_same(model, convert(model), [torch.randn(2, 9, 10), torch.randn(2, 9, 11), *images()])


def test_an_argument_with_no_default_may_be_none_or_a_flag():
    class Skip(Block):
        def forward(self, x, skip):
            y = self.conv(pad_same(x, 3, 2))
            return y if skip is None else y + skip

    class Flag(Block):
        def forward(self, x, act):
            y = self.conv(pad_same(x, 3, 2))
            return y.relu() if act is True else y

    model, x = Skip(), images()[0]
    converted = fx_samepad.transform(model, strict=True)
    for skip in (None, torch.ones(1)):
        torch.testing.assert_close(converted(x, skip), model(x, skip))
    with pytest.raises(SamePadError, match="act is compared with `is`"):
        fx_samepad.transform(Flag(), strict=True)


def test_padding_assigned_in_forward_is_reported():
    class Assigns(nn.Conv2d):
        def forward(self, x):
            self.padding = tuple(total(n, 3, 2) // 2 for n in x.shape[2:])
            return super().forward(x)

    model = nn.Sequential(Assigns(2, 2, 3, 2))
    with pytest.warns(SamePadWarning, match="writes to the module"):
        gm = fx_samepad.symbolic_trace(model)
    assert model[0].padding == (0, 0)
    assert_same(model, gm)


def test_a_shared_pad_loses_its_arithmetic_in_one_pass():
    def shared(m, x):
        y = F.pad(x, [1 + x.size(-1) % 1] * 4)
        return m.conv(y), y

    model = Apply(shared, conv=nn.Conv2d(2, 2, 3))
    gm = fx_samepad.transform(fx.symbolic_trace(model))
    assert count(gm, "size") == 0 and fx_samepad.transform(gm).code == gm.code
    assert_same(model, gm)


def test_a_pad_that_an_edit_frees_is_merged_in_the_same_pass():
    def chained(m, x):
        y = F.pad(F.pad(x, (0, 1)), (0, 1))
        return m.first(y), m.second(F.pad(y, (0, 1)))

    model = Apply(chained, first=nn.Conv2d(2, 2, 3), second=nn.Conv2d(2, 2, 3))
    gm = fx_samepad.transform(fx.symbolic_trace(model))
    assert count(gm, "pad") == 2 and fx_samepad.transform(gm).code == gm.code
    assert_same(model, gm)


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


def test_a_write_to_a_copy_of_a_crop_stays_in_the_copy():
    def cropped(m, x):
        y = m.up(x)[..., 1:-1, 1:-1]
        y.contiguous().sub_(1)
        return y

    model = Apply(cropped, up=nn.ConvTranspose2d(2, 2, 4, 2))
    assert_same(model, fx_samepad.transform(fx.symbolic_trace(model)))
