"""Whole public models: every padded copy has a row, and they export with open sizes."""

import warnings

import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim

import fx_samepad
from benchmarks import family_zoo
from benchmarks.family_zoo import FAMILIES
from fx_samepad import SamePadWarning


def built(name):
    torch.manual_seed(0)
    return FAMILIES[name].build().eval()


def tensors(output):
    leaves = torch.utils._pytree.tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def in_onnxruntime(program):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    name = session.get_inputs()[0].name
    return lambda x: [torch.tensor(y) for y in session.run(None, {name: x.numpy()})]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_run_shows_no_copy_that_the_report_lacks(name):
    model = built(name)
    measured = fx_samepad.explain(model, (FAMILIES[name].example(),))
    assert [row.name for row in measured] == [row.name for row in fx_samepad.explain(model)]
    assert not any("did not confirm" in row.reason for row in measured)


@pytest.mark.parametrize("name", ["Moonshine's encoder", "Mamba2"])
def test_pads_that_feed_no_conv_give_no_warning(name):
    model = built(name)
    fx_samepad.transform(model, strict=True)
    assert all(row.becomes == "crop" for row in fx_samepad.explain(model))


def test_explaining_the_mirror_of_an_untraceable_model_gives_a_row():
    chomp, refusal = fx_samepad.explain(built("wav2vec2"), mirror=True)
    assert chomp.becomes == "crop"
    assert refusal.becomes == "unchanged" and "cannot trace" in refusal.reason


WHOLE = {name: FAMILIES[name] for name in ("Encodec", "DAC", "LTX-Video")}
WHOLE["Mimi"] = FAMILIES["Mimi"]._replace(
    build=lambda: family_zoo.Through(
        family_zoo.mimi(), "encoder", "downsample", "upsample", "decoder"
    )
)


@pytest.mark.parametrize("to_onnx", [False, True])
@pytest.mark.parametrize("name", WHOLE)
@torch.no_grad()
def test_it_exports_whole_with_open_sizes(name, to_onnx):
    family = WHOLE[name]
    model, shapes = family.build().eval(), (dict.fromkeys(family.open_dims, Dim.DYNAMIC),)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "export narrowed", SamePadWarning)  # to long sounds
        if to_onnx:
            program = fx_samepad.export_onnx(model, (family.example(),), dynamic_shapes=shapes)
            run = in_onnxruntime(program)
        else:
            run = fx_samepad.export(model, (family.example(),), dynamic_shapes=shapes).module()
    for x in map(family.example, (-1, 1, 7)):
        torch.testing.assert_close(tensors(run(x)), tensors(model(x)), rtol=1e-4, atol=1e-4)


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.conv, self.layer = fx_samepad.nn.Conv1d(2, 4, 3, 2, "same"), layer

    def forward(self, x):
        x = self.conv(x)
        y, state = self.layer(x.transpose(1, 2) if self.layer.batch_first else x.permute(2, 0, 1))
        return y.reshape(-1, y.size(-1)), state


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(4, 3, 2, bidirectional=True), nn.GRU(4, 3, batch_first=True), nn.RNN(4, 3)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_recurrent_layer_keeps_its_length_open(layer):
    model, shapes = Recurrent(layer).eval(), ({2: Dim.DYNAMIC(min=3)},)
    program = fx_samepad.export(model, (torch.randn(2, 2, 12),), dynamic_shapes=shapes)
    for x in (torch.randn(2, 2, n) for n in (7, 12, 31)):
        torch.testing.assert_close(program.module()(x), model(x))
    # A converter that looks inside the op still finds its steps.
    x = torch.randn(2, 2, 12)
    unrolled = fx_samepad.export(model, (x,)).run_decompositions()
    torch.testing.assert_close(unrolled.module()(x), model(x))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@torch.no_grad()
def test_a_recurrent_layer_in_onnx_takes_any_batch(kind, batch):
    model, shapes = Recurrent(kind(4, 3)).eval(), ({0: "batch", 2: "length"},)
    program = fx_samepad.export_onnx(model, (torch.randn(batch, 2, 12),), dynamic_shapes=shapes)
    for x in (torch.randn(1, 2, 7), torch.randn(2, 2, 31), torch.randn(5, 2, 1)):
        torch.testing.assert_close(in_onnxruntime(program)(x), tensors(model(x)))
