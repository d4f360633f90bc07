"""An eager call of a converted parent runs the user's own code, on ordinary tensors."""

import copy
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, assert_same_gradients, ops_run
from torch import distributed, nn
from wrappers import KINDS, inputs_for

import fx_samepad
from fx_samepad.modules.conversion import conversion_of

SHAPE = (1, 16, 448, 448)  # 13 MB, so that no special case for large tensors can hide


def padded(x):
    """The amounts follow the size, so a module that calls this is converted."""
    return F.pad(x, (2 + x.size(-1) % 2, 0, 2, 0))


def both(function):
    """A module around `function`, and its conversion. The two share no tensors."""
    model = Apply(function, conv=nn.Conv2d(16, 16, 3, groups=16), cache=None)
    converted = fx_samepad.transform(copy.deepcopy(model), strict=True)
    assert conversion_of(converted)
    return model, converted


def pads_and_convolves(m, x):
    return m.conv(padded(x))


def behind_a_converted_forward(function):
    """As `both`, for code that no proof can follow: it is put in after the conversion."""
    model, converted = both(pads_and_convolves)
    model.function = converted.function = function
    return model, converted


def test_it_runs_the_same_ops_under_no_mode():
    model, converted = both(pads_and_convolves)
    x = torch.randn(SHAPE)
    assert ops_run(converted, x) == ops_run(model, x) == ["constant_pad_nd", "convolution"]

    def looks(m, x):
        return type(padded(x)), torch.overrides.has_torch_function((x,))

    converted.function = looks
    assert converted(x) == (torch.Tensor, False)


def test_a_slice_of_a_pad_can_become_the_data_of_a_buffer():
    def caches(m, x):
        x = padded(x)
        m.cache.data = x[:, :, -2:, 2:]
        return m.conv(x)

    (_, converted), x = behind_a_converted_forward(caches), torch.randn(SHAPE)
    converted.cache = torch.zeros(1, 16, 2, 448)
    converted(x)
    assert torch.equal(converted.cache, x[:, :, -2:])


def test_a_returned_pad_gets_its_whole_gradient():
    def returns_its_pad(m, x):
        wide = padded(x)
        return m.conv(wide) + wide[..., 2:, 2:], wide

    def gradient(model):
        y, wide = model(x)
        return torch.autograd.grad(y.sum(), wide)

    x = torch.randn(SHAPE, requires_grad=True)
    model, converted = both(returns_its_pad)
    torch.testing.assert_close(gradient(converted), gradient(model))


@pytest.fixture
def lone_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("lone_process_group")
def test_a_write_that_no_version_counts_does_not_reach_an_earlier_pad():
    def gathers(m, x):
        wide = padded(x)
        distributed.all_gather([x], x * 2)
        return m.conv(wide)

    with torch.inference_mode():
        assert_same(*behind_a_converted_forward(gathers), [torch.randn(SHAPE)])


def test_the_profiler_records_the_shape_of_a_pad():
    (model, converted), x = both(lambda m, x: m.conv(padded(x).relu())), torch.randn(SHAPE)
    with torch.profiler.profile(record_shapes=True) as profile:
        y = converted(x)
    (relu,) = (event for event in profile.events() if event.name == "aten::relu")
    assert relu.input_shapes == [[1, 16, 450, 450]]
    torch.testing.assert_close(y, model(x))


@pytest.mark.parametrize("uneven", [None, "pad", "crop", "auto"])
def test_a_caller_may_add_the_result_to_the_input_in_place(uneven):
    def gradient(block):
        y = x.clone()
        y += block(y)
        return torch.autograd.grad(y.sum(), block.conv.weight)

    (model, _), x = both(pads_and_convolves), torch.randn(SHAPE)
    converted = fx_samepad.transform(model, uneven=uneven)
    assert conversion_of(converted)
    torch.testing.assert_close(gradient(converted), gradient(model))


def test_many_frames_are_joined_once():
    def joins(m, x):
        return m.conv(F.pad(torch.cat(x.split(1, 2), 2), (1, 1, 1, 1), "replicate"))

    (model, converted), x = behind_a_converted_forward(joins), torch.randn(SHAPE)
    assert ops_run(converted, x) == ops_run(model, x)


@pytest.mark.parametrize("uneven", [None, "auto"])
def test_a_module_that_needs_no_proof_keeps_its_class(uneven):
    conv = nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect")
    for model in (conv, nn.Sequential(conv)):
        converted = fx_samepad.transform(model, uneven=uneven)
        assert type(converted) is type(model)
        assert b"fx_samepad" not in pickle.dumps(converted)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_wrapper_under_the_defaults(kind):
    model = nn.Sequential(KINDS[kind]()).eval()
    assert fx_samepad.explain(model).rows
    assert_same_gradients(model, fx_samepad.transform(model, strict=True), inputs_for(kind)[-2:])
