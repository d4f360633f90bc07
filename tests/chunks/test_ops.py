"""Each kind of op in tiny chunks, against the whole run."""

import itertools
import random

import fuzz_chunks
import pytest
import torch
import torch.nn.functional as F
from checks import Apply
from chunk_checks import assert_never_stops, compared
from torch import nn

import fx_samepad
from fx_samepad.chunks import cpu


class Each(nn.Module):
    """Runs many ops in one capture, each on the chunks of an op in front of it."""

    def __init__(self, functions):
        super().__init__()
        self.functions = list(functions)
        self.layers = nn.ModuleList(f for f in self.functions if isinstance(f, nn.Module))

    def forward(self, x):
        return [function(x.sin()) * 2 for function in self.functions]


def sound(length, channels=2):
    return torch.randn(2, channels, length)


GEOMETRIES = list(itertools.product((1, 2, 5), (1, 2, 3), (0, 1, 6), (1, 3)))


@pytest.mark.parametrize(("length", "chunk_bytes"), [(13, 1), (14, 40), (39, 100)])
def test_every_conv(length, chunk_bytes):
    convs = [nn.Conv1d(2, 3, *geometry) for geometry in GEOMETRIES]
    assert_never_stops(Each(convs), sound(length), chunk_bytes=chunk_bytes)


@pytest.mark.parametrize(("length", "chunk_bytes"), [(13, 1), (20, 100)])
def test_every_transposed_conv(length, chunk_bytes):
    convs = [
        nn.ConvTranspose1d(2, 3, kernel, stride, padding, extra, dilation=dilation)
        for kernel, stride, padding, dilation in GEOMETRIES
        for extra in {0, max(stride, dilation) - 1}
    ]
    assert_never_stops(Each(convs), sound(length), chunk_bytes=chunk_bytes)


@pytest.mark.parametrize(("length", "chunk_bytes"), [(12, 1), (17, 40)])
def test_every_pool(length, chunk_bytes):
    pools = []
    for kernel, stride, rounds_up in itertools.product((2, 3, 5), (1, 2, 4), (False, True)):
        for padding in (0, kernel // 2):
            pools.append(nn.MaxPool1d(kernel, stride, padding, 2, ceil_mode=rounds_up))
            pools += [nn.AvgPool1d(kernel, stride, padding, rounds_up, c) for c in (False, True)]
    assert_never_stops(Each(pools), sound(length) - 3, chunk_bytes=chunk_bytes)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("chunk_bytes", [1, 300])
def test_every_pad(mode, chunk_bytes):
    sides = (-2, 0, 1, 8) if mode == "constant" else (0, 1, 8)
    pads = [
        lambda x, pair=pair: F.pad(x, (*pair, 1, 2), mode)
        for pair in itertools.product(sides, sides)
    ]
    report = compared(Each(pads), torch.randn(2, 2, 3, 9), chunk_bytes=chunk_bytes)
    assert report.chunked_ops > len(pads)
    assert bool(report.stops) <= (mode == "circular")


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area", "bilinear", "bicubic"])
def test_resampling(mode):
    factors = (0.5, 1.25, 1.5, 2, 3)
    resizes = [lambda x, f=f: F.interpolate(x, scale_factor=(1.3, f), mode=mode) for f in factors]
    resizes += [lambda x, n=n: F.interpolate(x, (5, n), mode=mode) for n in (15, 45, 60)]
    if mode.startswith("bi"):
        resizes.append(lambda x: F.interpolate(x, (2, 10), mode=mode, antialias=True))
    # 0.8 is rounded up in float32, so a step of 4/5 lands on the right cells.
    assert_never_stops(Each(resizes), torch.randn(1, 2, 3, 30))


def test_a_step_that_float32_rounds_down_is_not_cut():
    model = Each([lambda x: F.interpolate(x, scale_factor=41)])
    assert [stop.op for stop in compared(model, sound(300), chunk_bytes=500)] == ["interpolate"]


W = torch.linspace(-1, 1, 16).view(4, 4)
PASSING = {
    "pointwise": lambda x: torch.where(x > 0, x.exp(), x[:, :1] * W[0].view(4, 1, 1)),
    "a long parameter": lambda x: x + torch.arange(x.shape[-1]),
    "elu": lambda x: F.elu(x * 1e-6, 0.5) * 1e6 + F.elu(x * 100),
    "casts": lambda x: x.double().type_as(x).to(torch.float64) + x.new_ones(1),
    "softmax": lambda x: x.softmax(1) + F.normalize(x, dim=2),
    "reductions": lambda x: x.mean(1) + x.var(1) + x.max(1)[0] + x.sum((1, 2))[:, None],
    "linear": lambda x: F.linear(x.movedim(1, -1), W, W[0]) @ W,
    "cdist": lambda x: torch.cdist(x.movedim(1, -1), W[None, :3]),
    "indices": lambda x: x.argmin(1) + torch.argmax(x, dim=2, keepdim=True)[:, 0],
    "norms": lambda x: F.rms_norm(F.layer_norm(x.transpose(1, 3), [4]), [4]),
    "batch norm": lambda x: F.prelu(F.batch_norm(x, W[0], W[3]), W[1]),
    "glu": lambda x: F.glu(x, 1).cumsum(2).flip(1),
    "split": lambda x: torch.stack([*x.split(2, 1), *x.chunk(2, 1)]).unbind(2)[1],
    "index": lambda x: x[0, None, 1:, :, 2:-3:2].narrow(-1, -4, 3),
    "shuffles": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 4),
    "repeats": lambda x: x.repeat(2, 1, 1, 1).repeat_interleave(3, -1)[None].expand(2, *[-1] * 4),
    "reshapes": lambda x: x.reshape(4, -1, 6, 3).mT.flatten(0, 1).unsqueeze(0),
    "cat": lambda x: torch.cat([x.new_zeros(2, 4, 6, 2), x, x[..., -3:-1].flip(-1)], -1),
    "cat of edges": lambda x: torch.cat([x[..., :1].expand(-1, -1, -1, 2), x], 3),
    "dropout": lambda x: F.dropout2d(F.dropout(x, 0.5, False), 0.5, False),
    "indices unused": lambda x: F.max_pool2d(x, 3, 1, return_indices=True)[0],
    "a strided bias": lambda x: F.conv2d(x, W.view(4, 4, 1, 1), W[:, 0]),
    "synonyms": lambda x: x.swapaxes(1, 3).type(torch.float64).mul(9).long(),
    "same": lambda x: F.conv2d(x, W.expand(2, 4, 4, 4), padding="same"),
}


@pytest.mark.parametrize("name", PASSING)
def test_chunks_pass_through(name):
    assert_never_stops(Each([PASSING[name]]), torch.randn(2, 4, 6, 18), chunk_bytes=200)


SQUARE = torch.ones(18, 18).tril()
NOT_LOCAL = {
    "softmax": lambda x: x.softmax(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "flip": lambda x: x.flip(-1),
    "roll": lambda x: x.roll(1, -1),
    "mean": lambda x: x - x.mean(-1, keepdim=True),
    "argmax": lambda x: x.argmax(-1),
    "argmin": lambda x: x.argmin(),
    "cdist": lambda x: torch.cdist(x, SQUARE),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "interpolate": lambda x: F.interpolate(x, None, 2, "bilinear", align_corners=True),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 5),
    "linear": lambda x: F.linear(x, SQUARE),
    "reshape": lambda x: x.reshape(2, 4, 18, 6),
    "repeat": lambda x: x.repeat(1, 1, 1, 2),
    "dropout": lambda x: F.dropout(x, 0.5),
    "randn_like": lambda x: x + torch.randn_like(x),
    "fft_rfft": lambda x: torch.fft.rfft(x).abs(),
    "max_pool2d": lambda x: F.max_pool2d(x, 3, return_indices=True)[1],
    "view": lambda x: x.round().view(torch.int32) & 255,
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "nonzero": lambda x: (x > 0).nonzero().sum(),
}


@pytest.mark.parametrize("name", NOT_LOCAL)
def test_an_op_that_reads_the_whole_axis_stops_the_chunks(name):
    model = Apply(lambda m, x: NOT_LOCAL[name](m.conv(x).sin()), conv=nn.Conv2d(4, 4, 3, 1, 1))
    # Without this, torch 2.9 captures no shape that depends on the data.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = compared(model, torch.randn(2, 4, 6, 18), chunk_bytes=200)
    assert [stop.op for stop in report] == [name]


@pytest.mark.parametrize(
    "norm",
    [
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm([6, 18]),
        nn.RMSNorm(18),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_a_norm_over_the_axis_takes_its_statistics_first(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    model = nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1), norm, nn.Conv2d(4, 4, 3, 1, 1))
    nn.init.constant_(model[0].bias, 100)  # raw sums of squares would cancel
    report = compared(model, torch.randn(2, 4, 6, 18), chunk_bytes=200, tolerance=3e-4)
    assert [stop.reason for stop in report] == ["its statistics span the axis"]
    assert report.chunked_ops == 3


def test_by_default_a_single_sound_is_cut_between_its_norms():
    layers = [layer for _ in range(3) for layer in (nn.Conv1d(4, 4, 3), nn.InstanceNorm1d(4))]
    report = compared(nn.Sequential(*layers), torch.randn(1, 4, 99), dim=None, chunk_bytes=100)
    assert (report.chunked_ops, report.dim, len(report)) == (6, -1, 3)


def test_an_rms_norm_of_an_infinite_cell():
    model = Each([lambda x: F.rms_norm(x.masked_fill(x > 0.9, torch.inf), [40])])
    assert compared(model, sound(40)).chunked_ops


@torch.no_grad()
def test_a_norm_rejects_the_dtypes_that_torch_does():
    model = Each([lambda x: F.group_norm(x.double(), 1, W[0, :2])])
    with pytest.raises(RuntimeError, match="mixed dtype"):
        fx_samepad.chunked(model, dim=-1, chunk_bytes=1)(sound(9))


def test_the_report_blames_the_op_that_mixes_the_axis():
    def excite(m, x):
        x = m.conv(x).sin()
        return x * m.conv(x.mean(-1, keepdim=True))

    model = Apply(excite, conv=nn.Conv1d(2, 2, 1))
    assert [stop.op for stop in compared(model, sound(50), chunk_bytes=50)] == ["mean"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_forward_recurrent_layer_carries_its_state(kind, batch_first):
    model = Apply(lambda m, x: m.rnn(x)[0] + x, rnn=kind(3, 3, 2, batch_first=batch_first))
    inputs = [torch.randn(length, 2, 3).transpose(0, int(batch_first)) for length in (9, 14, 23)]
    assert_never_stops(model, *inputs, dim=int(batch_first))


@pytest.mark.parametrize(
    ("options", "use"), [({"bidirectional": True}, lambda y, _: y), ({}, lambda y, h: y + h[0])]
)
def test_any_other_recurrent_layer_is_whole(options, use):
    rnn = nn.LSTM(3, 3, **options)
    model = Apply(lambda m, x: use(*m.rnn(x.sin().cos().sin())), rnn=rnn)
    assert [stop.op for stop in compared(model, torch.randn(9, 2, 3), dim=0)] == ["lstm"]


def test_an_input_that_is_shorter_than_the_receptive_field():
    model = nn.Sequential(*(nn.Conv1d(2, 2, 3, padding=2**i, dilation=2**i) for i in range(6)))
    assert_never_stops(model, sound(1), sound(2), sound(5), sound(200))


@pytest.mark.parametrize(
    ("shape", "geometry", "dtype"),
    [
        ((1, 16, 40, 1), (32, (3, 1), (1, 2), (0, 3), 2), torch.float32),
        ((3, 16, 1, 2, 30), (64, (4, 4, 2), (2, 2, 3), (3, 1, 0), 1), torch.bfloat16),
    ],
)
def test_windows_that_are_mostly_padding(shape, geometry, dtype):
    conv = getattr(nn, f"Conv{len(shape) - 2}d")(16, *geometry, groups=8, dtype=dtype)
    x = torch.randn(shape, dtype=dtype)
    assert_never_stops(Each([conv]), x, dim=None, tolerance=0.03)


def test_residual_blocks_do_not_split_the_chunks_in_front_of_them(monkeypatch):
    def block():
        return Apply(lambda m, x: x + m.conv(x), conv=nn.Conv1d(2, 2, 3, padding=1))

    calls, run_window = [], cpu.run_window
    monkeypatch.setattr(cpu, "run_window", lambda *args: calls.append(1) or run_window(*args))
    model = nn.Sequential(*(block() for _ in range(6)))
    assert_never_stops(model, sound(100_000), chunk_bytes=160_000)
    assert 6 * 10 <= len(calls) <= 6 * 11


@pytest.mark.parametrize("seed", range(6))
def test_convs_that_are_wide_enough_for_channels_last(seed):
    rng, rank = random.Random(seed), seed % 3 + 1
    dtype = (torch.float32, torch.bfloat16)[seed // 3]

    def each(least, most):
        return [rng.randint(least, most) for _ in range(rank)]

    convs = [
        getattr(nn, f"{kind}{rank}d")(16, 32, each(1, 3), each(1, 3), each(0, 1), groups=groups)
        for kind in ("Conv", "Conv", "ConvTranspose")
        for groups in (1, 2, 16)
    ]
    x = torch.randn(2, 16, *(7, 9, 60)[-rank:], dtype=dtype)
    tolerance = 1e-4 if dtype is torch.float32 else 0.05
    for dim in (0, -rank):
        assert_never_stops(Each(convs).to(dtype), x, dim=dim, chunk_bytes=900, tolerance=tolerance)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_a_large_weight_is_taken_in_parts(kind):
    assert_never_stops(Each([kind(512, 600, 5)]), sound(40, 512), chunk_bytes=40_000)


def test_a_deep_model_needs_no_deep_stack():
    def deep(_, x):
        for _ in range(400):
            x = F.avg_pool1d(x, 3, 1, 1).sin() * 1.1
        return x

    assert_never_stops(Apply(deep), sound(6), chunk_bytes=40)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_random_networks(seed):
    fuzz_chunks.check(seed)


def test_the_fuzzer_cuts_its_networks():
    assert sum(map(fuzz_chunks.check, range(40, 48))) > 40
