"""Slabs against `F.pad` and the op, by brute force, with slabs of a few cells."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from checks import largest_pad, saved_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint
from wrappers import KINDS

import fx_samepad
from fx_samepad import nn as layers
from fx_samepad.core.slabs import SLOW_3D_CELLS, cut_for
from fx_samepad.nn import slabs
from fx_samepad.nn.borders import Lazy, Slice, joined

pytestmark = pytest.mark.usefixtures("tiny_slabs")
MODES = ["constant", "reflect", "replicate", "circular"]
FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


def random_input(rng, shape):
    x = torch.randn(shape, dtype=torch.float64)
    if len(shape) > 3 and rng.random() < 0.4:
        x = x.contiguous(memory_format=FORMATS[len(shape) - 2])
    elif rng.random() < 0.2:
        x = x.mT.contiguous().mT
    return x.requires_grad_(rng.random() < 0.8)


def random_lazy(rng, rank):
    """A chain of pads, joins and slices, and the tensor that torch makes of it."""
    x = random_input(rng, [rng.randint(1, 3), 2, *(rng.randint(1, 9) for _ in range(rank))])
    lazy = Lazy.of(x)
    for step in range(rng.randint(1, 3)):
        kind, dim = (
            rng.choice(["pad", "pad", "cat", "slice"][: 4 if step else 3]),
            -rng.randint(1, rank),
        )
        if kind == "pad":
            mode = rng.choice(MODES)
            most = {"reflect": min(x.shape[2:]) - 1, "circular": min(x.shape[2:])}.get(mode, 7)
            amounts = [rng.randint(0, most) for _ in range(2 * rank)]
            value = rng.choice([None, 1.5]) if mode == "constant" else None
            x, lazy = F.pad(x, amounts, mode, value), lazy.padded(amounts, mode, value)
        elif kind == "cat":
            shape = list(x.shape)
            shape[dim] = rng.randint(1, 3)
            other = random_input(rng, shape)
            x, lazy = torch.cat([other, x], dim), joined([Lazy.of(other), lazy], x.dim() + dim)
        else:
            box = [slice(0, size) for size in x.shape]
            box[dim] = slice(x.size(dim) // 3, x.size(dim))
            x, lazy = x[tuple(box)], Lazy(Slice(lazy.description, tuple(box)), lazy.inputs)
    return x, lazy


def derivatives(y, leaves, twice):
    loss = (y * y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum()
    first = torch.autograd.grad(loss, leaves, create_graph=twice, materialize_grads=True)
    if not twice:
        return first
    again = sum(grad.square().sum() for grad in first)
    return first, torch.autograd.grad(again, leaves, materialize_grads=True)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_any_border_before_any_conv(rank, seed):
    rng, compared = random.Random(seed), 0
    for _ in range(25):
        padded, lazy = random_lazy(rng, rank)
        kernel, stride, dilation, padding = (
            [rng.randint(low, high) for _ in range(rank)]
            for low, high in [(1, 3), (1, 3), (1, 2), (0, 2)]
        )
        conv = getattr(nn, f"Conv{rank}d")(
            2, 4, kernel, stride, padding, dilation, rng.choice([1, 2]), rng.random() < 0.5
        ).double()
        windows = tuple(map(slabs.Window, kernel, stride, dilation))
        y = slabs.run(lazy, slabs.Op(windows, conv.padding, conv.groups), conv.weight, conv.bias)
        if y is None:
            with pytest.raises(RuntimeError, match="Kernel size"):
                conv(padded)
            continue
        expected, twice = conv(padded), rng.random() < 0.3
        leaves = [x for x in (*lazy.inputs, *conv.parameters()) if x.requires_grad]
        torch.testing.assert_close(y, expected)
        assert y.is_contiguous() == expected.is_contiguous()
        torch.testing.assert_close(
            derivatives(y, leaves, twice), derivatives(expected, leaves, twice)
        )
        compared += 1
    assert compared > 10


def conv_and_reference(rank, mode, padding="causal"):
    layer = getattr(layers, f"Conv{rank}d")(2, 3, 3, padding=padding, padding_mode=mode)
    amounts = ((2, 0) if padding == "causal" else (1, 1)) * rank

    def reference(x, weight=layer.weight):
        padded = F.pad(x, amounts, "constant" if mode == "zeros" else mode)
        return getattr(F, f"conv{rank}d")(padded, weight, layer.bias)

    return layer, reference


@pytest.mark.parametrize("padding", ["causal", "same", 1])
@pytest.mark.parametrize("mode", ["zeros", *MODES[1:]])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_layer_makes_no_padded_copy_and_saves_its_input(rank, mode, padding):
    layer, reference = conv_and_reference(rank, mode, padding)
    layer.double()
    x = torch.randn(2, 2, *(41, 23, 17)[-rank:], dtype=torch.float64, requires_grad=True)
    assert largest_pad(layer, x) < x.numel() / 2
    assert saved_bytes(layer, x) == x.nbytes + layer.weight.nbytes
    leaves = [x, *layer.parameters()]
    for twice in (False, True):
        got, expected = (derivatives(run(x), leaves, twice) for run in (layer, reference))
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("shape", [(0, 2, 9), (2, 9), (1, 2, 1), (3, 2, 2)])
def test_empty_unbatched_and_short_inputs(shape):
    layer, reference = conv_and_reference(1, "replicate")
    x = torch.randn(shape)
    torch.testing.assert_close(layer(x), reference(x))


def test_what_torch_rejects_is_still_rejected():
    layer, _ = conv_and_reference(1, "reflect")
    with pytest.raises(RuntimeError, match="Padding size should be less"):
        layer(torch.randn(1, 2, 2))
    with pytest.raises(RuntimeError, match="channels"):
        layer(torch.randn(1, 3, 30))


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "avg_pool3d"])
def test_pools(name, counted):
    rank = int(name[-2])
    x = torch.randn(2, 2, *(9, 31, 26)[-rank:], dtype=torch.float64, requires_grad=True)
    options = {"count_include_pad": counted} if "avg" in name else {}
    native, amounts = getattr(F, name), (2, 0) * rank
    expected = native(F.pad(x, amounts, value=0.0 if options else -math.inf), 3, 2)
    if options and not counted:
        expected = expected / native(F.pad(torch.ones_like(x), amounts), 3, 2)

    def pool(x):
        return getattr(layers.functional, name)(x, 3, 2, "causal", **options)

    if counted:
        assert 0 < largest_pad(pool, x) < x.numel() / 2
    torch.testing.assert_close(pool(x), expected)
    torch.testing.assert_close(derivatives(pool(x), [x], False), derivatives(expected, [x], False))


def test_an_explicit_pad_stays_one():
    layer = layers.Conv1d(2, 2, 3, padding="causal", uneven="pad")
    assert largest_pad(layer, torch.randn(1, 2, 99)) == 2 * 101


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_autocast(mode):
    layer, reference = conv_and_reference(2, mode)
    x = torch.randn(2, 2, 19, 23, requires_grad=True)
    with torch.autocast("cpu"):
        y, expected = layer(x), reference(x)
        assert largest_pad(layer, x) < x.numel() / 2
    torch.testing.assert_close(y, expected)
    got, expected = (torch.autograd.grad(z.sum(), [x, layer.weight]) for z in (y, expected))
    torch.testing.assert_close(got, expected, rtol=0.03, atol=0.3)


def test_function_transforms_and_checkpointing():
    layer, reference = conv_and_reference(1, "reflect")
    x = torch.randn(2, 2, 40, requires_grad=True)
    for use in (
        lambda run: torch.func.jacrev(run)(x),
        lambda run: torch.func.jvp(run, (x,), (x,)),
        lambda run: torch.vmap(run)(x[:, None]),
        lambda run: torch.autograd.functional.jacobian(run, x, vectorize=True),
        lambda run: torch.autograd.grad(checkpoint(run, x, use_reentrant=False).square().sum(), x),
        torch.inference_mode()(lambda run: run(x * 1)),
    ):
        torch.testing.assert_close(use(layer), use(reference))


def test_a_lone_conv_keeps_its_class_unless_asked():
    conv, x = nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"), torch.randn(1, 2, 99)
    held = fx_samepad.transform(nn.Sequential(conv))
    assert type(fx_samepad.transform(conv)) is type(held[0]) is nn.Conv1d
    for converted in (held, copy.deepcopy(fx_samepad.transform(conv, uneven="auto"))):
        assert largest_pad(converted, x) < x.numel() / 2
        torch.testing.assert_close(converted(x), conv(x))


@pytest.mark.parametrize("shape", [(16, 19, 258, 53), (16, 19, 258, 258), (128, 6, 130, 226)])
def test_no_slab_falls_to_the_slow_3d_kernel(shape):
    channels, depth, height, width = shape
    output = (1, channels, depth - 2, height - 2, width - 2)
    for budget in range(2**19, 2**23, 2**18):
        rows = (height - 2) // cut_for((1, *shape), output, 0, budget).parts[1] + 2
        assert channels * depth * rows > SLOW_3D_CELLS


@pytest.mark.parametrize("uneven", [None, "crop"])
@pytest.mark.parametrize("size", [(8, 2), (2, 12)])
def test_an_input_with_no_window_is_still_rejected(size, uneven):
    model = nn.Sequential(KINDS["dilation ignored"]())
    converted = fx_samepad.transform(model, uneven=uneven)
    assert type(converted[0]) is not type(model[0])
    for each in (model, converted):
        with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
            each(torch.randn(2, 2, *size))
