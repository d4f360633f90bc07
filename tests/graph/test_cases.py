"""Faults that other padding passes shipped, in every dialect and with every `uneven`."""

import math

import pytest
import torch
import torch.nn.functional as F
from checks import DIALECTS, Apply, assert_same, count, export, images, past_an_exported_pool
from torch import fx

import fx_samepad

X = torch.tensor([[[1.0, 2, 3, 4]]])
VALUES = {
    "fill differs": (lambda m, x: F.max_pool1d(F.pad(-x, (1, 1)), 3, 1), [0, -1, -2, 0]),
    "pad counted": (
        lambda m, x: F.avg_pool1d(F.pad(x, (1, 1)), 3, 1, count_include_pad=False),
        [1, 2, 3, 7 / 3],
    ),
    "crop": (lambda m, x: F.conv1d(F.pad(x, (-1, -1)), m.w3, padding=1), [5, 5]),
    "pad and string": (
        lambda m, x: F.conv1d(F.pad(x, (1, 1)), m.w3, padding="same"),
        [1, 3, 6, 9, 7, 4],
    ),
    "mode": (lambda m, x: F.conv1d(F.pad(x, (1, 1), "reflect"), m.w3), [5, 6, 9, 10]),
    "another user": (
        lambda m, x: torch.cat([F.conv1d(p := F.pad(x, (1, 1)), m.w3), p], -1),
        [3, 6, 9, 7, 0, 1, 2, 3, 4, 0],
    ),
    "dilation": (lambda m, x: F.conv1d(x, m.w3, padding="same", dilation=2), [4, 6, 4, 6]),
    "past the pool's limit": (lambda m, x: F.avg_pool1d(F.pad(x, (2, 2)), 2, 2), [0, 1.5, 3.5, 0]),
    "hidden uneven pad": (lambda m, x: F.conv1d(x, m.w2, padding="same"), [3, 5, 7, 4]),
}


@pytest.mark.parametrize("uneven", ["pad", "crop"])
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("case", VALUES)
def test_recorded_values(case, dialect, uneven):
    function, expected = VALUES[case]
    model = Apply(function, w2=torch.ones(1, 1, 2), w3=torch.ones(1, 1, 3))
    result = DIALECTS[dialect](model, X, uneven=uneven)(X)
    torch.testing.assert_close(result, torch.tensor([[expected]], dtype=torch.float32))


def source_changed(m, x):
    x = x * 2
    padded = F.pad(x, (1, 1, 1, 1))
    x.add_(1)
    return F.conv2d(padded, m.w)


def view_of_source_changed(m, x):
    x = x * 2
    view, padded = x.transpose(0, 1), F.pad(x, (1, 1, 1, 1))
    view.relu_()
    return F.conv2d(padded, m.w)


def result_changed(m, x):
    padded = F.pad(x, (1, 1, 1, 1))
    padded.add_(1)
    return F.conv2d(padded, m.w)


def same(x, value=0.0):
    h, w = x.shape[-2:]
    return F.pad(x, (w % 2, 1, h % 2, 1), value=value)


HAZARDS = {
    "source changed": source_changed,
    "view of source changed": view_of_source_changed,
    "result changed": result_changed,
    "size frozen": lambda m, x: F.conv2d(same(x), m.w, stride=2),
    "axis order": lambda m, x: F.conv2d(x, m.w[..., :2], padding="same", dilation=(1, 4)),
    "indices": lambda m, x: F.max_pool2d(same(x, -math.inf), 3, 2, return_indices=True),
    "max with ceil_mode": lambda m, x: F.max_pool2d(
        F.pad(x, (1, 1, 0, 1), value=-math.inf), 3, 2, ceil_mode=True
    ),
    "average with ceil_mode": lambda m, x: F.avg_pool2d(
        F.pad(x, (1, 1, 1, 1)), 3, 2, ceil_mode=True
    ),
    "average with its own padding": lambda m, x: F.avg_pool2d(
        F.pad(x, (1, 1, 1, 1)), 3, 1, 1, count_include_pad=False
    ),
    "ceil_mode past a crop": lambda m, x: F.max_pool2d(
        F.pad(x, (1, -1, 1, -1), value=-math.inf), 2, 2, ceil_mode=True
    ),
    "channels": lambda m, x: F.conv2d(F.pad(x[:, :1], (1, 1, 1, 1, 0, 1)), m.w),
    "batch": lambda m, x: F.conv2d(F.pad(x, (1, 1, 1, 1, 0, 0, 1, 0)), m.w),
    "fill of one": lambda m, x: F.conv2d(F.pad(x, (1, 1, 1, 1), value=1.0), m.w),
    "two reflections": lambda m, x: F.conv2d(
        F.pad(F.pad(x, (1, 1, 1, 1), "reflect"), (1, 1, 1, 1), "reflect"), m.w
    ),
}


@pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning")
@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "static"])
@pytest.mark.parametrize("case", HAZARDS)
def test_hazards(case, dialect):
    model = torch.nn.Sequential(Apply(HAZARDS[case], w=torch.randn(3, 2, 3, 3)))
    inputs = images()
    converted = DIALECTS[dialect](model, inputs[-1], uneven="auto")
    if "ceil_mode" in case and dialect in ("export", "decomposed"):
        inputs = past_an_exported_pool(inputs, inputs[-1])
    assert_same(model, converted, inputs)


def test_a_source_that_changes_later_keeps_its_copy_for_backward():
    def forward(m, x):
        x = x * 2
        y = F.conv2d(F.pad(x, (1, 1, 1, 1)), m.w)
        return y + x.relu_()

    gm = fx_samepad.transform(fx.symbolic_trace(Apply(forward, w=torch.randn(2, 2, 3, 3))))
    gm(images()[0]).sum().backward()
    assert count(gm, "pad") == 1


CROPS = {
    "slice": lambda y: y[:, :, 1:-1, 1:-1],
    "ellipsis": lambda y: y[..., 1:, 1:],
    "narrow": lambda y: y.narrow(2, 1, y.size(2) - 2).narrow(3, 1, y.size(3) - 1),
    "negative pad": lambda y: F.pad(y, (-1, -1, -1, 0)),
    "by size": lambda y: y[..., 1 : y.shape[-2] - 1, 1 : y.shape[-1]],
}


@pytest.mark.parametrize("crop", CROPS)
def test_a_crop_goes_into_a_transposed_convolution(crop):
    cut = CROPS[crop]
    for model in (
        Apply(lambda m, x: cut(m.up(x)), up=torch.nn.ConvTranspose2d(2, 3, 3, 2)),
        Apply(lambda m, x: cut(F.conv_transpose2d(x, m.w, stride=2)), w=torch.randn(2, 3, 3, 3)),
    ):
        x = images()[0]
        program = export(model, x)
        traced = export(fx_samepad.transform(model), x)
        graphs = [fx_samepad.transform(form) for form in (fx.symbolic_trace(model), program)]
        for graph in (traced, *graphs, fx_samepad.transform(program.run_decompositions())):
            assert not any(count(graph, word) for word in ("slice", "narrow", "pad", "getitem"))
            assert_same(model, graph.module() if hasattr(graph, "graph_module") else graph)
        assert_same(model, DIALECTS["dynamo"](model, x))


@pytest.mark.parametrize(
    "cut",
    [
        lambda y: y[..., :-1, :-1],
        lambda y: y[..., 1:9, 1:9],
        lambda y: y[..., 1:-1:2, 1:-1],
        lambda y: y[:, 1:],
        lambda y: y[..., 1:-1, 1:-1].sum() + y.sum(),
        lambda y: y[..., 1:-1, 1:-1] * y.size(-1),
    ],
)
def test_other_crops_stay(cut):
    model = Apply(lambda m, x: cut(m.up(x)), up=torch.nn.ConvTranspose2d(2, 3, 3, 2))
    gm = fx_samepad.transform(fx.symbolic_trace(model))
    assert gm.up.padding == (0, 0)
    assert_same(model, gm)
    assert_same(model, fx_samepad.transform(model))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_crop_between_two_convolutions_goes_into_one_of_them(dialect):
    members = {"up": torch.nn.ConvTranspose2d(2, 2, 5, 2), "down": torch.nn.Conv2d(2, 2, 2, 2)}
    model = Apply(lambda m, x: m.down(F.pad(F.pad(m.up(x), [-2] * 4), [1] * 4)), **members)
    x = images()[0]
    assert_same(model, DIALECTS[dialect](model, x), [x])
