"""Opacus and DistributedDataParallel."""

import copy
import os

import opacus
import pytest
import torch
import torch.nn.functional as F
from checks import Apply
from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights
from torch import distributed, nn
from wrappers import AnyRank, Block, Standardised, Subclass

import fx_samepad
from fx_samepad import nn as layers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FORMS = [fx_samepad.transform, fx_samepad.symbolic_trace]


def net(rank):
    conv = getattr(nn, f"Conv{rank}d")
    return nn.Sequential(
        conv(2, 2, 3, padding="same"),
        conv(2, 2, 4, padding="same", groups=2),
        AnyRank(conv(2, 2, 3, 2)),
        conv(2, 2, 2, padding="same", padding_mode="reflect"),
        conv(2, 2, 2, padding="valid"),
        *([Subclass(2, 2, 3, 2, groups=2)] if rank == 2 else []),
    )


def assert_per_sample_gradients(model, wrapped, x):
    expected = [
        torch.autograd.grad(model(one[None]).square().sum(), list(model.parameters())) for one in x
    ]
    wrapped(x).square().sum().backward()
    for index, parameter in enumerate(wrapped.parameters()):
        stacked = torch.stack([gradients[index] for gradients in expected])
        torch.testing.assert_close(parameter.grad_sample, stacked, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("wrap", [GradSampleModule, GradSampleModuleExpandedWeights])
@pytest.mark.parametrize("convert", FORMS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_per_sample_gradients(rank, convert, wrap):
    fx_samepad.register_opacus()
    model = net(rank)
    for uneven in ("pad", "crop"):
        wrapped = wrap(copy.deepcopy(convert(model, uneven=uneven)), loss_reduction="sum")
        assert_per_sample_gradients(model, wrapped, torch.randn(3, 2, *(12, 9, 8)[:rank]))


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = {
    "channels-last": channels_last,
    "transposed": lambda x: x.transpose(-1, -2).contiguous().transpose(-1, -2),
    "every other cell": lambda x: channels_last(x.repeat_interleave(2, -1))[..., ::2],
    "expanded": lambda x: channels_last(x[:1]).expand_as(x),
}


@pytest.mark.parametrize("convert", FORMS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_per_sample_gradients_in_any_layout_and_padding_mode(rank, convert):
    fx_samepad.register_opacus()
    conv = getattr(nn, f"Conv{rank}d")
    model = nn.Sequential(
        AnyRank(conv(2, 2, 1)),
        conv(2, 2, 3, padding="same", dilation=2),
        *(conv(2, 2, 3, padding="same", padding_mode=mode) for mode in ("reflect", "circular")),
        conv(2, 2, 3, padding=1, padding_mode="replicate"),
    )
    converted = convert(model)
    assert converted.get_submodule("2").padding == (1,) * rank
    for layout in LAYOUTS.values():
        wrapped = GradSampleModule(copy.deepcopy(converted), loss_reduction="sum")
        assert_per_sample_gradients(model, wrapped, layout(torch.randn(3, 2, *(6, 5, 4)[:rank])))


def test_per_sample_gradients_of_one_channels_last_position():
    fx_samepad.register_opacus()
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same"))
    wrapped = GradSampleModule(copy.deepcopy(fx_samepad.transform(model)), loss_reduction="sum")
    assert_per_sample_gradients(model, wrapped, torch.randn(3, 1, 1, 2).permute(0, 3, 1, 2))


@pytest.mark.parametrize("convert", FORMS)
def test_per_sample_gradients_of_a_conv_with_two_pads(convert):
    def twice(m, x):
        return m.conv(F.pad(m.conv(F.pad(m.stem(x), (1, 1, 1, 1))), (2, 2, 2, 2)))

    fx_samepad.register_opacus()
    model = Apply(twice, stem=Subclass(2, 2, 3), conv=nn.Conv2d(2, 2, 3))
    converted = convert(model)
    assert type(converted.stem) is nn.Conv2d
    wrapped = GradSampleModule(copy.deepcopy(converted), loss_reduction="sum")
    assert_per_sample_gradients(model, wrapped, torch.randn(3, 2, 8, 7))


def test_per_sample_gradients_of_transposed_layers():
    fx_samepad.register_opacus()
    model = nn.Sequential(
        layers.ConvTranspose2d(2, 3, 3, 2, "same"), layers.ConvTranspose2d(3, 2, 3, 2, 1, 1)
    )
    wrapped = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    assert_per_sample_gradients(model, wrapped, torch.randn(3, 2, 4, 5))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_per_sample_gradients_where_torch_would_reject_the_size_that_it_gives(rank):
    fx_samepad.register_opacus()
    shape = (2, 2, 2, 1, 1, 2)  # output_padding is past the stride, which the dilation allows
    theirs = getattr(nn, f"ConvTranspose{rank}d")(*shape, dilation=3)
    ours = getattr(layers, f"ConvTranspose{rank}d")(*shape, dilation=3)
    ours.load_state_dict(theirs.state_dict())
    wrapped = GradSampleModule(ours, loss_reduction="sum")
    assert_per_sample_gradients(theirs, wrapped, torch.randn(3, 2, *(5, 4, 3)[:rank]))


@pytest.mark.parametrize(("padding", "size"), [("same", [7, 10]), ("same", [8, 10]), (1, [8, 9])])
def test_per_sample_gradients_of_a_call_with_output_size(padding, size):
    fx_samepad.register_opacus()
    up = layers.ConvTranspose2d(2, 2, 3, 2, padding)
    model = Apply(lambda m, x: m.up(x, output_size=size), up=up)
    wrapped = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    assert_per_sample_gradients(model, wrapped, torch.randn(3, 2, 4, 5))


@pytest.mark.parametrize("convert", FORMS)
def test_privacy_engine_steps_through_empty_batches(convert):
    fx_samepad.register_opacus()
    model = convert(
        nn.Sequential(Subclass(2, 2, 3, 2), nn.Conv2d(2, 1, 2, padding="same"), nn.Flatten())
    )
    before = copy.deepcopy(model.state_dict())
    data = torch.utils.data.TensorDataset(torch.randn(12, 2, 8, 7), torch.randn(12, 16))
    private, optimizer, loader = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=torch.utils.data.DataLoader(data, batch_size=1),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        loss_reduction="sum",
    )
    sizes = []
    for x, y in loader:
        optimizer.zero_grad()
        (private(x) - y).square().sum().backward()
        optimizer.step()
        sizes.append(len(x))
    assert min(sizes) == 0 < max(sizes)
    for name, value in model.state_dict().items():
        assert value.isfinite().all() and not torch.equal(value, before[name])


def train_one_step(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(Subclass(2, 2, 3, 2), Block(), Standardised(2, 2, 3, 2))
    model[1].unused.requires_grad_(False)
    batches, trained = (
        torch.randn(2, 3, 2, 16, 19),
        [p for p in model.parameters() if p.requires_grad],
    )
    expected = torch.autograd.grad(sum(model(x).square().sum() for x in batches) / 2, trained)
    parallel = nn.parallel.DistributedDataParallel(fx_samepad.transform(model))
    parallel(batches[rank]).square().sum().backward()
    gradients = [p.grad for p in parallel.parameters() if p.requires_grad]
    torch.testing.assert_close(gradients, list(expected), atol=1e-2, rtol=1e-3)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_distributed_training(tmp_path):
    torch.multiprocessing.spawn(train_one_step, (tmp_path / "store",), nprocs=2)
