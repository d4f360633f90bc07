"""A graph calls each module as often as the original does, so tools that hook one miss nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, images
from torch import fx, nn
from torch.nn.utils import parametrizations, prune

import fx_samepad
from fx_samepad import nn as same


def two_pads(m, x):
    return m.op(F.pad(m.op(F.pad(x, (1, 1, 1, 1))), (2, 2, 2, 2)))


def one_pad(m, x):
    return m.op(m.op(F.pad(x, (1, 1, 1, 1))))


def two_crops(m, x):
    return m.op(m.op(x)[..., 1:-1, 1:-1])[..., 2:-2, 2:-2]


def across_a_flip(m, x):
    return m.op(m.op(x).cumsum(-1))


CASES = {
    "two pads": (two_pads, lambda: nn.Conv2d(2, 2, 3)),
    "one pad": (one_pad, lambda: nn.Conv2d(2, 2, 3, padding=1)),
    "a string": (two_pads, lambda: nn.Conv2d(2, 2, 4, padding="same")),
    "a pool": (two_pads, lambda: nn.AvgPool2d(5, 1)),
    "two crops": (two_crops, lambda: nn.ConvTranspose2d(2, 2, 3, 2)),
    "a plain conv across a flip": (across_a_flip, lambda: nn.Conv2d(2, 2, 3, padding=1)),
    "a strided conv across a flip": (across_a_flip, lambda: same.Conv2d(2, 2, 3, 2, "same")),
}
OPTIONS = [{}, {"uneven": "crop"}, {"mirror": True}]
SIZES = [(24, 28), (25, 30)]


def network(case):
    function, op = CASES[case]
    downs = [same.Conv2d(channels, 32, 3, 2, "same") for channels in (2, 32)]
    head = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same"), *downs, nn.AdaptiveAvgPool2d(1))
    return nn.Sequential(Apply(function, op=op()), head)


def shared_op(model):
    (op,) = model.get_submodule("0").children()
    return op


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_later_hook_sees_every_call(case, options):
    model = network(case)
    gm = fx_samepad.symbolic_trace(model, **options)
    assert not any(isinstance(getattr(part, "padding", 0), str) for part in gm.modules())
    assert fx_samepad.transform(gm, **options).code == gm.code
    for form in (model, gm):
        shared_op(form).register_forward_hook(lambda _module, _args, y: 3 * y)
    assert_same(model, gm, images(SIZES))


def pruned(model):
    prune.l1_unstructured(shared_op(model), "weight", 0.5)
    shared_op(model).weight_orig.data.mul_(2)  # only a call of the module brings this into `weight`


def adapted(model):
    model.get_submodule("0").op = nn.Sequential(shared_op(model), nn.Softplus())


@pytest.mark.parametrize("tool", [pruned, adapted])
def test_a_tool_acts_as_on_the_original(tool):
    model = network("two pads")
    gm = fx_samepad.symbolic_trace(copy.deepcopy(model))
    assert gm.get_submodule("1.0").padding == (1, 1)
    for form in (model, gm):
        tool(form)
    assert_same(model, gm, images(SIZES))


def test_calls_that_agree_lose_their_pads():
    model = Apply(lambda m, x: m.op(m.op(x)).mean((2, 3)), op=same.Conv2d(2, 2, 3, 2, "same"))
    gm = fx_samepad.symbolic_trace(model, mirror=True)
    assert "pad" not in gm.code
    assert_same(model, gm)


def test_a_computed_kernel_is_not_flipped_behind_its_module():
    model = network("one pad")
    parametrizations.weight_norm(model[1][2])
    gm, calls = fx_samepad.symbolic_trace(model, mirror=True), []
    gm.get_submodule("1.2").register_forward_hook(lambda *_: calls.append(1))
    assert_same(model, gm, images(SIZES))
    assert len(calls) == len(SIZES)


@pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning")
@pytest.mark.parametrize("padding", [0, "same"])
def test_a_conv_that_a_leaf_calls_too_stays_a_call(padding):
    class KeepLeaf(fx.Tracer):
        def is_leaf_module(self, module, name):
            return True

    leaf = Apply(lambda m, x: m.op(x), op=nn.Conv2d(2, 2, 4, padding=padding))
    model = Apply(lambda m, x: m.leaf.op(F.pad(m.leaf(x), (1, 1, 1, 1))), leaf=leaf)
    gm = fx_samepad.transform(fx.GraphModule(model, KeepLeaf().trace(model)))
    for form in (model, gm):
        form.leaf.op.register_forward_hook(lambda _module, _args, y: 3 * y)
    assert_same(model, gm)


def test_the_gradient_of_a_returned_pad_is_whole():
    def forward(m, x):
        padded = F.pad(m.stem(x), (1, 1, 1, 1))
        return m.op(padded).square().sum(), padded

    model = Apply(forward, stem=nn.Conv2d(2, 2, 3, padding="same"), op=nn.Conv2d(2, 2, 3))
    gm, (x,) = fx_samepad.symbolic_trace(model), images(SIZES[:1])
    assert gm.stem.padding == (1, 1)
    torch.testing.assert_close(torch.autograd.grad(*gm(x)), torch.autograd.grad(*model(x)))
