"""The torch.compile backend."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same_gradients, by_dynamo, compiled_graphs, count, images, targets
from torch import nn
from wrappers import Block, Pool, Subclass

import fx_samepad

INPUTS = images([(n, n + 4) for n in range(32, 36)])


def net():
    return nn.Sequential(
        Subclass(2, 4, 3, 2), Subclass(4, 2, 5, 2), nn.Conv2d(2, 2, 3, padding="same"), Pool(3, 2)
    )


@pytest.mark.slow
def test_the_backend_is_registered_without_an_import():
    code = (
        "import torch\n"
        "model = torch.nn.Conv2d(2, 2, 4, padding='same'); x = torch.randn(1, 2, 7, 8)\n"
        "with torch.no_grad():\n"
        "    torch.testing.assert_close(torch.compile(model, backend='samepad')(x), model(x))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_inductor_matches_forward_and_backward():
    torch.compiler.reset()
    model = nn.Sequential(Subclass(2, 2, 3, 2, groups=2), Block())
    compiled = torch.compile(
        model, backend="samepad", fullgraph=True, options={"epilogue_fusion": False}
    )
    assert_same_gradients(model, compiled, INPUTS[:1])


@pytest.mark.parametrize("dynamic", [True, None])
@pytest.mark.slow
def test_it_adds_no_compile(dynamic):
    ours = compiled_graphs(net(), INPUTS, "auto", dynamic=dynamic)
    assert len(ours) <= len(compiled_graphs(net(), INPUTS, None, dynamic=dynamic))


# The op, its rank, kernel and stride, and the pad of each axis.
CROPPED = [
    ("Conv", 1, 3, 2, (1, 0)),
    ("Conv", 1, 5, 3, (2, 0)),
    ("Conv", 2, 3, 2, (0, 1)),
    ("Conv", 3, 3, 1, (2, 0)),
    ("MaxPool", 2, 6, 2, (1, 0)),
    ("MaxPool", 3, 4, 1, (1, 2)),
    ("AvgPool", 1, 5, 2, (0, 1)),
    ("AvgPool", 2, 4, 1, (1, 2)),
]


@pytest.mark.parametrize(("kind", "rank", "kernel", "stride", "pad"), CROPPED)
@pytest.mark.slow
def test_a_crop_follows_the_size_with_no_more_compiles(kind, rank, kernel, stride, pad):
    channels = (2, 2) if kind == "Conv" else ()
    fill = -math.inf if kind == "MaxPool" else 0
    op = getattr(nn, f"{kind}{rank}d")(*channels, kernel, stride)
    model = Apply(lambda m, x: m.op(F.pad(x, pad * rank, value=fill)), op=op)
    inputs = images([(n, n + 2 + n // 2, 23 - n)[:rank] for n in range(10, 15)])
    ours = compiled_graphs(model, inputs, "crop", inner="aot_eager")
    assert count(ours[-1], "pad") == 0 < count(ours[-1], "narrow")
    assert len(ours) <= len(compiled_graphs(model, inputs, None, inner="aot_eager"))


def test_dynamic_graphs_are_respelled():
    graphs, model = [], net()
    assert_same_gradients(model, by_dynamo(model, graphs), INPUTS)
    assert len(graphs) == 1 and count(graphs[0], "pad") == 3
    assert not {"ceil", "sym_max", "truediv"} & set(targets(graphs[0]))


def test_mode_and_options_reach_the_inner_backend():
    received = []

    def inner(gm, _, **keywords):
        received.append(keywords)
        return gm

    for keywords in ({"mode": "max-autotune"}, {"options": {"depth": 3}}):
        torch.compiler.reset()
        torch.compile(net(), backend=fx_samepad.backend(inner), **keywords)(INPUTS[0])
        assert received.pop() == keywords
    torch.compiler.reset()
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(net(), backend="samepad", options={"no_such_option": 1})(INPUTS[0])


def test_an_inner_backend_by_name():
    torch.compiler.reset()
    model = net()
    assert_same_gradients(
        model, torch.compile(model, backend=fx_samepad.backend("aot_eager")), INPUTS[:1]
    )
    with pytest.raises(ValueError, match="unknown inner backend 'fast'"):
        fx_samepad.backend("fast")
    with pytest.raises(ValueError, match="specialize_for"):
        fx_samepad.backend(specialize_for=(INPUTS[0],))


def pads_without_gradients(m, x):
    with torch.no_grad():
        x = F.pad(x, (1, 1, 1, 1))
    return m.conv(x)


def crops_without_gradients(m, x):
    y = m.up(x)
    with torch.no_grad():
        cropped = F.pad(y, (-1, -1, -1, -1))
    return m.conv(cropped)


@pytest.mark.parametrize("forward", [pads_without_gradients, crops_without_gradients])
def test_nothing_moves_out_of_no_grad(forward):
    model = Apply(forward, conv=nn.Conv2d(2, 2, 3), up=nn.ConvTranspose2d(2, 2, 3))
    (graph,) = compiled_graphs(model, INPUTS[:1], "auto")
    assert count(graph, "pad") == 1


def test_a_reset_reaches_the_inner_backend_once():
    class Inner:
        resets = 0

        def __call__(self, gm, _):
            return gm

        def reset(self):
            self.resets += 1

    torch.compiler.reset()
    inner = Inner()
    backend = fx_samepad.backend(inner)
    for resets in (1, 2):
        compiled = torch.compile(Subclass(2, 2, 3, 2), backend=backend, dynamic=False)
        for x in INPUTS[:2]:
            compiled(x)
        torch.compiler.reset()
        assert inner.resets == resets
