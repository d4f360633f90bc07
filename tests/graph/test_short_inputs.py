"""An input that is too short for the original is rejected, also where a crop is asked for."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from checks import DIALECTS, Apply, by_dynamo, count
from torch import nn

import fx_samepad


def padded_conv(amounts, kernel, stride):
    conv = nn.Conv1d(2, 2, kernel, stride)
    return Apply(lambda m, x: m.conv(F.pad(x, amounts)), conv=conv)


def outcome(model, length):
    try:
        return model(torch.arange(2.0 * length).view(1, 2, length))
    except (RuntimeError, AssertionError):
        return None


def assert_rejects_alike(model, converted, lengths):
    for length in lengths:
        torch.testing.assert_close(outcome(converted, length), outcome(model, length))


@pytest.mark.parametrize("dialect", ["module", "fx"])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_crop_takes_just_the_lengths_that_the_original_takes(stride, dialect):
    for left, right, kernel in itertools.product((0, 1, 4), (-2, 0, 1, 3), (2, 5)):
        model = padded_conv((left, right), kernel, stride)
        assert_rejects_alike(model, DIALECTS[dialect](model, None, uneven="crop"), range(1, 9))


@pytest.mark.parametrize("dialect", ["trace", "export", "decomposed"])
def test_each_kind_of_graph_rejects_a_short_input(dialect):
    model, x = padded_conv((0, 1), 3, 2), torch.randn(1, 2, 16)
    assert_rejects_alike(model, DIALECTS[dialect](model, x, uneven="crop"), (16, 1))


@pytest.mark.parametrize("geometry", [((2, 0), 5, 1), ((0, 1), 7, 2)])
def test_a_compiled_crop_is_guarded_against_a_short_input(geometry):
    model, graphs = padded_conv(*geometry), []
    assert_rejects_alike(model, by_dynamo(model, graphs, uneven="crop"), (16, 15, 5, 4, 3, 2, 1))
    assert count(graphs[0], "pad") == 0


def test_a_specialized_graph_rejects_a_short_input_of_its_remainder():
    model = Apply(lambda m, x: m.conv(F.pad(x, (0, 1 + x.size(2) % 2))), conv=nn.Conv1d(2, 2, 5, 2))
    gm = fx_samepad.symbolic_trace(model, uneven="crop", specialize_for=(torch.ones(1, 2, 16),))
    assert_rejects_alike(model, gm, (2, 4, 16))


def test_a_crop_remains_where_no_input_is_too_short():
    x = torch.randn(1, 2, 16)
    assert count(DIALECTS["fx"](padded_conv((4, 0), 5, 1), x, uneven="crop"), "pad") == 0
    assert count(DIALECTS["static"](padded_conv((2, 0), 5, 1), x, uneven="crop"), "pad") == 0
