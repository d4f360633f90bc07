"""The plan that a layer takes in an eager call, at the sizes where the choice matters."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same, ops_run
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from wrappers import KINDS

import fx_samepad
from fx_samepad import nn as layers
from fx_samepad.nn.state import is_transformed

PADS, CROPS = ["constant_pad_nd", "convolution"], ["convolution", "constant_pad_nd"]
FOLDS = ["convolution"]


def wrapper(rank, pad, *arguments, **options):
    class Padded(getattr(nn, f"Conv{rank}d")):
        def forward(self, x):
            return super().forward(F.pad(x, pad * rank))

    return Padded(*arguments, **options)


# A wrapper, its input, and the ops that its layer runs without and with gradients.
CASES = {
    "causal depthwise": (wrapper(1, (3, 0), 16, 16, 4, groups=16), (1, 16, 20_000), PADS, PADS),
    "causal, narrowing": (wrapper(1, (3, 0), 16, 2, 4), (1, 16, 20_000), PADS, PADS),
    "strided": (wrapper(2, (0, 1), 16, 16, 3, 2, groups=16), (1, 16, 96, 96), CROPS, PADS),
    "strided and small": (wrapper(2, (0, 1), 16, 16, 3, 2, groups=16), (1, 16, 8, 8), PADS, PADS),
    "strided and dense": (wrapper(2, (0, 1), 16, 16, 3, 2), (1, 16, 96, 96), PADS, PADS),
    "strided and wide": (
        wrapper(1, (14, 0), 16, 16, 16, 2, groups=16),
        (1, 16, 20_000),
        PADS,
        PADS,
    ),
    "wide and symmetric": (wrapper(1, (15, 15), 4, 4, 31, groups=4), (2, 4, 50), PADS, PADS),
    "symmetric at this size": (wrapper(2, (1, 0), 4, 4, 3, 2), (1, 4, 8, 8), FOLDS, FOLDS),
    "1-D depthwise": (wrapper(1, (2, 1), 4, 4, 5, 2, groups=4), (1, 4, 8), FOLDS, PADS),
    "3-D, one small clip": (wrapper(3, (1, 0), 4, 4, 3, 2), (1, 4, 8, 8, 8), PADS, PADS),
    "3-D, a batch": (wrapper(3, (1, 0), 4, 4, 3, 2), (2, 4, 8, 8, 8), FOLDS, FOLDS),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_leaves_its_wrappers_plan_only_for_a_quicker_one(name):
    model, shape, *expected = CASES[name]
    layer, x = fx_samepad.transform(model), torch.randn(shape)
    assert type(layer) in (layers.Conv1d, layers.Conv2d, layers.Conv3d)
    assert type(fx_samepad.transform(layer)) is type(layer)
    for trains, ops in [*zip((False, True), expected, strict=True)] * 2:  # planned, then remembered
        with torch.set_grad_enabled(trains):
            assert ops_run(layer, x) == ops
            assert_same(model, layer, [x])


def test_a_conv_that_copies_its_input_has_no_padding_of_its_own():
    layer, x = layers.Conv1d(2, 2, 6, padding="same"), torch.randn(1, 2, 9)
    (pad,) = make_fx(lambda x: layer(x))(x).graph.find_nodes(
        op="call_function", target=torch.ops.aten.constant_pad_nd.default
    )
    assert pad.args[1] == [2, 3]


def test_wide_padding_is_torchs_own_in_a_graph_and_where_it_was_a_string():
    model, *_ = CASES["wide and symmetric"]
    for converted in (
        fx_samepad.symbolic_trace(nn.Sequential(model)).get_submodule("0"),
        fx_samepad.transform(model, uneven="pad"),
        fx_samepad.transform(nn.Conv1d(4, 4, 31, padding="same")),
    ):
        assert (type(converted), converted.padding) == (nn.Conv1d, (15,))


def test_a_remembered_plan_follows_a_new_kernel():
    layer, x = layers.Conv1d(2, 2, 3, padding="causal"), torch.randn(1, 2, 9)
    for kernel in (3, 5, 3):
        layer.weight.data = torch.randn(2, 2, kernel)
        expected = F.conv1d(F.pad(x, (kernel - 1, 0)), layer.weight, layer.bias)
        torch.testing.assert_close([layer(x), layer(x)], [expected] * 2)


def test_a_graph_of_an_eager_crop_has_no_negative_pad():
    layer, x = layers.Conv1d(2, 2, 3, padding="causal", uneven="crop"), torch.randn(1, 2, 9)
    assert ops_run(layer, x) == CROPS
    graph = make_fx(lambda x: layer(x))(x)
    assert "slice" in graph.code and "constant_pad_nd" not in graph.code
    assert_same(layer, graph, [x])


def test_is_transformed():
    seen = []

    def notes(x):
        seen.append(is_transformed())
        return x * 2

    x = torch.ones(2)
    for run in (notes, torch.vmap(notes), make_fx(notes)):
        run(x)
    with forward_ad.dual_level():
        notes(x)
    assert seen == [False, True, True, True]


USES = {
    "jacrev": lambda run, x: torch.func.jacrev(run)(x),
    "jvp": lambda run, x: torch.func.jvp(run, (x,), (x,)),
    "vmap": lambda run, x: torch.vmap(run)(x[:, None]),
    "checkpoint": lambda run, x: torch.autograd.grad(
        checkpoint(run, x, use_reentrant=False).square().sum(), x
    ),
    "autocast": torch.autocast("cpu")(lambda run, x: run(x)),
    "empty batch": lambda run, x: run(x[:0]),
    "unbatched": lambda run, x: run(x[0]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("mode", "uneven"), [("reflect", "auto"), ("zeros", "crop")])
def test_what_surrounds_a_layer(mode, uneven, use):
    layer = layers.Conv1d(2, 3, 3, padding="causal", padding_mode=mode, uneven=uneven)

    def reference(x):
        wide = F.pad(x, (2, 0), "constant" if mode == "zeros" else mode)
        return F.conv1d(wide, layer.weight, layer.bias)

    x = torch.randn(2, 2, 40, requires_grad=True)
    for _ in ("planned", "remembered"):
        torch.testing.assert_close(USES[use](layer, x), USES[use](reference, x))


@pytest.mark.parametrize("uneven", [None, "crop"])
@pytest.mark.parametrize("size", [(8, 2), (2, 12)])
def test_an_input_with_no_window_is_still_rejected(size, uneven):
    model = nn.Sequential(KINDS["dilation ignored"]())
    converted = fx_samepad.transform(model, uneven=uneven)
    assert type(converted[0]) is not type(model[0])
    for each in (model, converted, converted):
        with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
            each(torch.randn(2, 2, *size))
