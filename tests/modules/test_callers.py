"""A module computes what it did, whoever calls it and whatever the caller reads of it."""

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, images, pads_run
from torch import nn
from wrappers import Block, HomeMade, PadOnly, Subclass

import fx_samepad
from fx_samepad import SamePadWarning

pytestmark = pytest.mark.usefixtures("proved_code")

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
    "asks for a class's name": lambda: Apply(
        lambda m, x: m.conv(x) + len(type(m.conv).__name__), conv=Subclass(2, 2, 3)
    ),
    "tests for torch's exact class": lambda: Apply(
        lambda m, x: m.conv(x) + (type(m.conv) is nn.Conv2d), conv=Subclass(2, 2, 3)
    ),
    "walks its children": lambda: Apply(every_layer, stage=padded()),
    "indexes twice": lambda: Apply(lambda m, x: m.net[0][0](x), net=nn.Sequential(padded())),
}


@pytest.mark.parametrize("convert", ENTRIES)
@pytest.mark.parametrize("case", CALLERS)
def test_a_caller_keeps_what_it_relies_on(case, convert):
    model = CALLERS[case]()
    assert_same(model, convert(model, strict=True))


class Causal(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 3)
        self.left = 2

    def forward(self, x):
        return super().forward(F.pad(x, (self.left, 0)))


class WithHelper(Causal):
    def delay(self):
        return self.left


OTHER_METHODS = {
    "a helper of the same name": (WithHelper, lambda m, x: m.conv(x) + m.conv.delay()),
    "a helper that it looks for": (WithHelper, lambda m, x: m.conv(x) + hasattr(m.conv, "delay")),
    "the argument's name": (Causal, lambda m, x: m.conv(x=x)),
    "the padding": (Causal, lambda m, x: m.conv(x) + m.conv.padding[0]),
}


@pytest.mark.parametrize("case", OTHER_METHODS)
def test_a_method_other_than_forward_keeps_what_it_relies_on(case):
    kind, method = OTHER_METHODS[case]
    model = type("Net", (Apply,), {"delay": method})(lambda m, x: m.conv(x), conv=kind())
    assert_same(model.delay, fx_samepad.transform(model, strict=True).delay)


def test_a_setting_that_train_changes_is_followed():
    class Net(Apply):
        def train(self, mode=True):
            for child in self.children():
                child.left = 2 * mode
            return super().train(mode)

    model = Net(lambda m, x: m.conv(x), conv=Causal())
    converted = fx_samepad.transform(model, strict=True)
    assert_same(model.eval(), converted.eval())


def test_a_hook_keeps_the_helper_that_it_calls():
    model = nn.Sequential(WithHelper())
    model[0].register_forward_hook(lambda conv, _, y: y[..., conv.delay() :])
    assert_same(model, fx_samepad.transform(model, strict=True))


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad, self.conv = nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3)

    def forward(self, x):
        return self.conv(self.pad(x))


def through_a_helper(block, x):
    return block.conv(x)


ROUTES_TO_A_CONV = {
    "a dict": lambda m, x: m.named["a"].conv(x),
    "a helper": lambda m, x: through_a_helper(m.block, x),
    "a walk": lambda m, x: next(c for c in m.modules() if isinstance(c, nn.Conv2d))(x),
    "a computed name": lambda m, x: getattr(m.block, "co" + "nv")(x),
    "a path": lambda m, x: m.get_submodule("block.conv")(x),
    "a plain list": lambda m, x: m.listed[0](x),
    "a slice": lambda m, x: m.stage[1:](x),
    "the pad alone": lambda m, x: m.stage[:1](x),
}


@pytest.mark.parametrize("route", ROUTES_TO_A_CONV)
def test_a_conv_that_is_reached_past_its_pad_does_not_pad(route):
    block = Padded()
    members = {"named": nn.ModuleDict({"a": Padded()}), "listed": [block.conv], "stage": padded()}
    model = Apply(ROUTES_TO_A_CONV[route], block=block, **members)
    converted = fx_samepad.transform(model, strict=True)
    assert_same(model, converted)
    for name in ("block", "named.a", "stage"):
        assert pads_run(converted.get_submodule(name), images()[0]) == 0


def test_attributes_that_a_caller_sets_are_not_frozen():
    def twice(m, x):
        m.block.s = 1
        first = m.block(x).sum()
        m.block.s = 2
        return first + m.block(x)

    model = Apply(twice, block=Block())
    assert_same(model, fx_samepad.transform(model, strict=True))
    assert_same(model, fx_samepad.symbolic_trace(model, strict=True))


def test_a_module_whose_exact_class_is_tested_keeps_it():
    model = Apply(lambda m, x: m.block(x) + (type(m.block) is Padded), block=Padded())
    with pytest.warns(SamePadWarning, match="block: the model tests for its exact class"):
        assert_same(model, fx_samepad.transform(model))


def test_the_subclass_is_not_registered_as_one_of_the_users():
    class Registered(Padded):
        registry = ()

        def __init_subclass__(cls):
            Registered.registry += (cls,)

    converted = fx_samepad.transform(Registered(), strict=True)
    assert pads_run(converted, torch.randn(1, 2, 5, 5)) == 0 and not Registered.registry
