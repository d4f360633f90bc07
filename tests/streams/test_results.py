"""`push`, `finish` and `step` give what the whole run gives."""

import fuzz_streams
import pytest
import torch
import torch.nn.functional as F
from checks import Apply
from stream_checks import assert_near, assert_pushes, assert_steps, joined, pushed
from torch import nn

import fx_samepad
from fx_samepad import SamePadError


def causal(kernel, stride=1, dilation=1, mode="constant"):
    def forward(m, x):
        before = (kernel - 1) * dilation + 1 - stride
        return m.conv(F.pad(x, (before, -x.size(-1) % stride), mode))

    return Apply(forward, conv=nn.Conv1d(2, 2, kernel, stride, dilation=dilation))


def chomped(dilation):
    conv = nn.Conv1d(2, 2, 3, padding=2 * dilation, dilation=dilation)
    return Apply(lambda m, x: x + m.conv(x)[..., : -2 * dilation].contiguous().relu_(), conv=conv)


def recurrent(kind, start=None):
    def forward(m, x):
        return m.rnn(x.permute(2, 0, 1), m.start)[0].permute(1, 2, 0)

    return Apply(forward, rnn=kind(2, 2, 2), start=start)


def upsampled():
    return Apply(lambda m, x: m.conv(x)[..., :-2], conv=nn.ConvTranspose1d(2, 2, 4, 2))


def behind_a_prefix():
    model = Apply(lambda m, x: m.conv(torch.cat([m.prefix, x], -1)), conv=nn.Conv1d(2, 2, 4))
    model.prefix = nn.Parameter(torch.randn(1, 2, 3))
    return model


def cut_to_the_end():
    def forward(m, x):
        y = m.conv(x)
        return y + x[..., -y.size(-1) :]

    return Apply(forward, conv=nn.Conv1d(2, 2, 3, dilation=2))


def centred(mode="zeros"):
    return nn.Conv1d(2, 2, 5, padding=2, padding_mode=mode)


# Each with the delay of a step of 4 cells.
NETS = {
    "causal": (lambda: [causal(3), nn.ELU(), causal(4, 2), causal(3, dilation=5)], 0),
    "TCN": (lambda: [chomped(1), chomped(2), chomped(8)], 0),
    "replicated": (lambda: [causal(4, 2, mode="replicate"), causal(7, mode="replicate")], 0),
    "reflected": (lambda: [causal(3, mode="reflect"), causal(8, 2, mode="reflect")], 2),
    "up and down": (lambda: [causal(4, 2), recurrent(nn.LSTM), upsampled()], 0),
    "centred": (lambda: [centred(), nn.Softplus(), centred("reflect"), centred("replicate")], 6),
    "a late GRU": (lambda: [centred(), recurrent(nn.GRU, torch.randn(2, 1, 2))], 2),
    "pools": (
        lambda: [nn.MaxPool1d(3, 2, 1, ceil_mode=True), nn.AvgPool1d(3, 1, 1, False, False)],
        1,
    ),
    "resampled": (lambda: [centred(), nn.Upsample(scale_factor=2, mode="linear")], 6),
    "in place": (lambda: [nn.ReLU(inplace=True), Apply(lambda _, x: nn.Tanh()(x)), causal(3)], 0),
    "cut to the end": (lambda: [cut_to_the_end()], 4),
    "whole periods": (lambda: [Apply(lambda _, x: x[..., : x.size(-1) // 4 * 4]), causal(3)], 0),
    "a prefix": (lambda: [behind_a_prefix()], 0),
}


def built(name):
    return nn.Sequential(*NETS[name][0]()).eval()


def sound(length):
    return torch.randn(1, 2, length)


@pytest.mark.parametrize("name", NETS)
def test_pieces_and_steps_equal_the_whole_run(name):
    model = built(name)
    stream = fx_samepad.stream(model, (sound(4),))
    for lengths in ([1] * 23, [0, 5, 0, 31, 2], [40], [3, 6]):
        assert_pushes(stream, model, sound(sum(lengths)), lengths)
    assert stream.delay == NETS[name][1]
    assert assert_steps(stream, model, sound(48), 4) > 20


@pytest.mark.parametrize("name", ["causal", "TCN", "reflected", "up and down", "centred"])
@torch.no_grad()
def test_a_cell_comes_as_soon_as_no_ending_could_change_it(name):
    model, x, returned = built(name).double(), sound(24).double(), 0
    stream = fx_samepad.stream(model, (x[..., :4],))
    for length in range(1, 25):
        returned += stream.push(x[..., length - 1 : length]).size(-1)
        runs = []
        for more in (0, 1, 2, 30, 30):
            try:
                runs.append(model(torch.cat([x[..., :length], 9 * sound(more).double()], -1)))
            except RuntimeError:  # too short to reflect
                continue
        shortest = min(run.size(-1) for run in runs)
        agree = torch.stack([run[..., :shortest] for run in runs]).std(0).amax((0, 1)) < 1e-12
        assert returned == agree.cumprod(0).sum()


def test_time_may_be_any_axis_and_results_keep_their_form():
    def forward(m, clip):
        first = clip[:, :, :1].repeat(1, 1, 2, 1, 1)
        frames = m.conv(torch.cat([first, clip], 2))
        return {"frames": frames, "nothing": None, "means": m.pool(frames).mean((3, 4))}

    conv, pool = nn.Conv3d(2, 3, 3, padding=(0, 1, 1)), nn.AvgPool3d((3, 1, 1), 1)
    model, clip = Apply(forward, conv=conv, pool=pool), torch.randn(1, 2, 9, 4, 5)
    stream = fx_samepad.stream(model, (clip[:, :, :1],), dim=2)
    first = stream.push(clip[:, :, :1])
    assert list(first) == ["frames", "nothing", "means"] and first["frames"].size(2) == 1
    assert stream.delay == (0, 2)
    model.function = lambda m, x: {k: v for k, v in forward(m, x).items() if v is not None}
    stream = fx_samepad.stream(model, (clip[:, :, :1],), dim=2)
    assert_pushes(stream, model, clip, [1, 1, 7], dim=2)
    assert assert_steps(stream, model, clip, 1, dim=2) == 9


class Spoken(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Linear(3, 2), nn.Conv1d(4, 2, 3, padding=1)

    def forward(self, x, speaker, gain=1.0):
        voice = self.embed(speaker).unsqueeze(-1)
        return self.conv(torch.cat([x + voice, voice.expand(-1, -1, x.size(-1))], 1)) * gain


@torch.no_grad()
def test_a_condition_is_given_once_and_can_be_replaced():
    model, x, first, second = Spoken(), sound(20), torch.randn(1, 3), torch.randn(1, 3)
    stream = fx_samepad.stream(model, (sound(4), first), {"gain": 2.0})
    assert stream.state_names == ("history", "speaker")
    for speaker in (first, second):
        stream.reset(speaker)
        assert_pushes(stream, lambda x, speaker=speaker: model(x, speaker, 2.0), x, [7, 13])
        assert assert_steps(stream, lambda x, speaker=speaker: model(x, speaker, 2.0), x, 4) == 19
    with pytest.raises(ValueError, match=r"\(1, 3\)"):
        stream.reset(torch.randn(2, 3))


def test_a_branch_for_short_inputs_is_kept():
    model = Apply(lambda m, x: m.conv(x) * (2 if x.size(-1) > 10 else 3), conv=causal(3))
    stream = fx_samepad.stream(model, (sound(4),))
    for length in (3, 10, 11, 30):
        assert_pushes(stream, model, sound(length), 4)


def test_an_end_that_the_model_rejects_raises_and_leaves_the_stream_open():
    model = Apply(lambda m, x: m.conv(x).view(1, 2, -1, 2).sum(-1), conv=causal(3))
    stream, x = fx_samepad.stream(model, (sound(4),)), sound(10)
    first = stream.push(x[..., :9])
    with pytest.raises(SamePadError, match="rejects an input of length n = 9"):
        stream.finish()
    result = torch.cat([first, stream.push(x[..., 9:]), stream.finish()], -1)
    assert_near([result], [model(x).detach()])


def test_the_callers_tensors_are_its_own():
    model, x = built("TCN"), sound(32)
    stream, buffer, pieces = fx_samepad.stream(model, (sound(4),)), sound(4), []
    for piece in x.split(4, -1):
        result = stream.push(buffer.copy_(piece))
        pieces.append(result.clone())
        result.zero_()
    assert_near([torch.cat(pieces, -1)], [model(x).detach()])


@torch.no_grad()
def test_a_stream_follows_weights_that_are_loaded_later():
    def normed():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(centred()), centred()).eval()

    model, x = normed(), sound(24)
    stream = fx_samepad.stream(model, (sound(4),))
    old_step, expected = stream.step, joined(pushed(stream, x, 4))
    model.load_state_dict(normed().state_dict())
    assert_pushes(stream, model, x, 4)
    assert assert_steps(stream, model, x, 4) == 20
    assert assert_steps(stream, lambda _: expected, x, 4, step=old_step) == 20


@torch.no_grad()
def test_a_write_that_torch_does_not_count_is_found_at_the_next_input():
    model, x = nn.utils.parametrizations.weight_norm(centred()), sound(24)
    stream = fx_samepad.stream(model, (sound(4),))
    for parameter in model.parameters():
        parameter.data.normal_()
    assert_pushes(stream, model, x, 4)
    assert assert_steps(stream, model, x, 4) == 22


def test_codes_stream_through_an_embedding():
    model = Apply(lambda m, x: m.conv(m.table(x).mT), table=nn.Embedding(9, 2), conv=causal(3))
    codes = torch.randint(9, (1, 20))
    stream = fx_samepad.stream(model, (codes[:, :4],))
    assert_pushes(stream, model, codes, 3)
    assert assert_steps(stream, model, codes, 4) == 20


def test_a_reflection_at_the_end_may_follow_a_long_period():
    model = Apply(lambda _, x: F.pad(x, (0, -x.size(-1) % 300), "reflect") * 2)
    assert_pushes(fx_samepad.stream(model, (sound(4),)), model, sound(610), 7)


def test_wide_layers_take_their_quicker_forms():
    layers = [nn.Conv1d(128, 128, 3, padding=2 * step, dilation=step) for step in (1, 2, 40)]
    model = nn.Sequential(*layers, nn.ELU(0.7), nn.ConvTranspose1d(128, 128, 4, 2))
    x = torch.randn(1, 128, 400)
    stream = fx_samepad.stream(model, (x[..., :8],))
    assert "linear" in stream.step.code and "aten.elu" not in stream.step.code
    assert_pushes(stream, model, x, [1, 8, 8, 200, 183])
    assert assert_steps(stream, model, x, 8) == 800


@pytest.mark.slow
def test_random_networks():
    outcomes = fuzz_streams.run(range(40))
    assert not outcomes["wrong"] and outcomes["streamed"] >= 12
