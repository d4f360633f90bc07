"""LiteRT's own converter and interpreter. `make test-litert` gives them their environment."""

import litert_torch
import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same
from runtime_cases import CONVS, EVEN, ODD, OPEN, SITES, between_convs, images_of, three_strided
from stream_checks import assert_steps, nested
from test_docs import LITERT_PAGE, run_examples
from torch import nn

import fx_samepad
from benchmarks import zoo
from benchmarks.converters import litert


def converted(model, x, **options):
    return litert(fx_samepad.export(model, (x,), target="litert", **options))


@pytest.mark.parametrize("shape", [EVEN, ODD])
@pytest.mark.parametrize("site", SITES)
def test_it_is_never_worse(site, shape):
    model, (x,) = between_convs(SITES[site]()), images_of(shape)
    before, after = litert(torch.export.export(model, (x,))), converted(model, x)
    assert after.pads <= before.pads and after.ops.total() <= before.ops.total()
    assert_same(model, after.run, [x])
    if site in CONVS:
        assert set(after.ops) <= {"transpose", "conv_2d", "depthwise_conv_2d"}


def test_a_ported_classifier_keeps_only_the_pad_of_its_input():
    model, x = zoo.build("tf_mobilenetv3_small_100"), torch.randn(1, 3, 96, 97)
    program = fx_samepad.export(model, (x,), target="litert")
    after = litert(program)
    assert after.pads == 1
    assert_same(model, after.run, [x], 2e-3)

    channels_last = litert_torch.to_channel_last_io(program.module(), args=[0])
    assert (
        litert(torch.export.export(channels_last, (x.permute(0, 2, 3, 1).contiguous(),))).pads == 0
    )


@pytest.mark.parametrize("site", ["even kernel", "even average"])
def test_open_sizes_are_never_worse(site):
    model, inputs = between_convs(SITES[site]()), images_of(EVEN, ODD)
    before = litert(torch.export.export(model, (inputs[0],), dynamic_shapes=OPEN))
    after = converted(model, inputs[0], dynamic_shapes=OPEN)
    assert after.ops.total() <= before.ops.total()
    assert_same(model, after.run, inputs)


def test_at_open_sizes_the_mirror_takes_the_place_of_pads():
    model, inputs = between_convs(three_strided()), images_of(EVEN, ODD)
    assert_same(model, converted(model, inputs[0], dynamic_shapes=OPEN).run, inputs)


def test_the_ops_that_it_is_given_at_open_sizes_follow_them():
    def forward(m, x):
        y = torch.cat([m.site(x), x.softmax(1)[:, :], x.flip(3).transpose(2, 3).transpose(2, 3)], 3)
        y = F.hardswish(torch.cat([y, m.norm(y)], 2)) * y.amax((2, 3), keepdim=True)
        return F.max_pool2d(y, 3, 2, 1) + y.mean((2, 3), keepdim=True)

    parts = {"site": SITES["even kernel"](), "norm": nn.BatchNorm2d(2)}
    model, inputs = between_convs(Apply(forward, **parts)), images_of(EVEN, ODD, (1, 2, 26, 25))
    assert_same(model, converted(model, inputs[0], dynamic_shapes=OPEN).run, inputs)


def test_examples_and_inputs_of_any_layout():
    model, (x,) = between_convs(three_strided()), images_of((1, 2, 32, 32))
    inputs = [x.contiguous(memory_format=torch.channels_last), x.transpose(2, 3), x]
    model.to(memory_format=torch.channels_last)
    assert_same(model, converted(model, inputs[0]).run, inputs)


def test_the_pad_that_it_is_said_to_reject():
    model, (x,) = between_convs(SITES["layer"]()), images_of(EVEN)
    with pytest.warns(fx_samepad.SamePadWarning, match="no size-dependent pad, and 1 keeps one"):
        program = fx_samepad.export(model, (x,), dynamic_shapes=OPEN, target="litert")
    with pytest.raises(RuntimeError, match="floordiv"):
        litert(program)


@pytest.mark.filterwarnings("ignore")
def test_the_recipe(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(LITERT_PAGE, capsys, with_litert=True)
    assert (tmp_path / "model.tflite").exists()


def test_a_streams_step_runs():
    layers = [
        nn.Conv1d(2, 4, 5, padding=2, padding_mode="reflect"),
        nn.ELU(),
        nn.Conv1d(4, 4, 4, 2, 1),
    ]
    model, chunk = nn.Sequential(*layers, nn.ConvTranspose1d(4, 2, 4, 2, 1)), torch.randn(1, 2, 8)
    stream = fx_samepad.stream(model, (chunk,))
    inputs = (chunk, stream.initial_state())
    program = fx_samepad.export(stream.step, inputs, target="litert")
    edge = litert_torch.convert(program.module(), inputs)
    step = nested(lambda x, history, steps: edge(args_0=x, args_1_0=history, args_1_1=steps))
    assert assert_steps(stream, model, torch.randn(1, 2, 80), 8, step=step) > 70
