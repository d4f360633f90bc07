"""A branch on a size leaves no guard where one of its sides is right for both."""

import io
import warnings

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from checks import Apply
from torch import nn
from torch.export import Dim

import fx_samepad
from fx_samepad import SamePadWarning
from fx_samepad import nn as layers

LENGTHS = range(2, 34)


def round_trip(finish):
    """`finish(y, n)` gets a sound that has grown to a multiple of 4, and its former length."""
    down, up = layers.Conv1d(2, 2, 5, 4, "same"), nn.ConvTranspose1d(2, 2, 4, 4)
    return Apply(lambda m, x: finish(m.up(m.down(x)), x.size(-1)), down=down, up=up).eval()


def trim(y, n):
    return y[..., :n] if n < y.size(-1) else y


def fill_up(y, n):
    extra = (4 - n % 4) % 4
    return F.pad(y[..., :n], (0, extra)) if extra > 0 else y[..., :n]


def attend(y, n, is_causal=True):
    frames = y[:, None, :, ::4].transpose(2, 3)
    is_causal = frames.size(2) > 1 and is_causal  # as transformers has it
    return F.scaled_dot_product_attention(frames, frames, frames, is_causal=is_causal)


def exported(model, route, length, dim=Dim.DYNAMIC):
    """As a function, after a round trip through its file."""
    args, shapes = (torch.randn(1, 2, length),), ({2: dim},)
    if route == "onnx":
        program = fx_samepad.export_onnx(model, args, dynamic_shapes=shapes, input_names=["x"])
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
        return lambda x: torch.tensor(session.run(None, {"x": x.numpy()})[0])
    file = io.BytesIO()
    torch.export.save(fx_samepad.export(model, args, dynamic_shapes=shapes, target=route), file)
    return torch.export.load(file).module()


def rejected_lengths(model, run):
    """It has to be right at all the others."""
    rejected = []
    for x in (torch.randn(1, 2, n) for n in LENGTHS):
        try:
            actual = run(x)
        except Exception:
            rejected.append(x.size(-1))
        else:
            torch.testing.assert_close(actual, model(x))
    return rejected


@pytest.mark.parametrize("length", [16, 18])
@pytest.mark.parametrize(
    ("finish", "route"),
    [
        (trim, "torch"),
        (trim, "onnx"),
        (fill_up, "torch"),
        (fill_up, "onnx"),
        (attend, "torch"),
        (lambda y, n: y.narrow(2, 0, n) if n != y.size(2) else y, "torch"),
        (lambda y, n: torch.cdist(y.mT.repeat(1, 2, 1), y.mT[:, :1]), "torch"),
    ],
)
def test_it_takes_every_length(finish, route, length):
    model = round_trip(finish)
    with warnings.catch_warnings():
        warnings.simplefilter("error", SamePadWarning)
        run = exported(model, route, length)
    assert rejected_lengths(model, run) == []


def test_a_runtime_gains_too():
    model = round_trip(trim)
    # torch itself, which runs the program here, still has its guard against a single frame.
    assert rejected_lengths(model, exported(model, "openvino", 18)) == [2, 3, 4]


def test_a_named_dim_keeps_its_range():
    model = round_trip(trim)
    run = exported(model, "torch", 18, Dim("length", min=6, max=31))
    assert rejected_lengths(model, run) == [2, 3, 4, 5, 32, 33]


def written_after_a_pad(y, n):
    padded = F.pad(y, (0, n % 4)) if n % 4 else y
    padded.mul_(2)
    return y


def without_grad(y, n):
    with torch.no_grad():
        return y * (2 if n % 4 else 3)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, n: y[..., : n - y.size(-1)] if n < y.size(-1) else y,  # `:-0` would be empty
        lambda y, n: y[..., 1 : n + 1] if n < y.size(-1) else y,
        lambda y, n: F.pad(y, (-1, 1)) if n % 4 else y,
        lambda y, n: y * torch.tensor([2.0 if n % 4 else 3.0]),
        lambda y, n: y + (n if n % 4 else 0),
        lambda y, n: y - y.relu() if n % 4 else y.relu() - y,
        written_after_a_pad,
        without_grad,
    ],
)
def test_a_branch_that_matters_keeps_its_guard(finish):
    model = round_trip(finish)
    with pytest.warns(SamePadWarning, match="narrowed"):
        run = exported(model, "torch", 18)
    assert set(rejected_lengths(model, run)) >= set(range(4, 34, 4))


@pytest.mark.parametrize("route", ["torch", "onnx"])
def test_a_branch_that_matters_does_not_keep_the_guard_of_another(route):
    model = round_trip(lambda y, n: trim(y, n) * (2 if n > 9 else 3))
    with pytest.warns(SamePadWarning, match="narrowed"):
        run = exported(model, route, 18)
    assert rejected_lengths(model, run) == list(range(2, 10))


def test_two_branches_that_matter_only_together():
    def finish(y, n):
        is_whole, is_short = bool(n % 4 == 0), bool(n < 10)
        return 2 * y if is_whole and is_short else y

    model = round_trip(finish)
    with pytest.warns(SamePadWarning, match="narrowed"):
        run = exported(model, "torch", 18)
    assert {4, 8} <= set(rejected_lengths(model, run))
