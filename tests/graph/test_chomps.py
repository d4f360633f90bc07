"""A padded convolution whose output is trimmed has a row, and is one node in ONNX."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx_samepad


class Trimmed(nn.Module):
    def __init__(self, trim, **options):
        super().__init__()
        self.trim, self.conv = trim, nn.Conv1d(2, 2, **{"kernel_size": 3, "padding": 2} | options)

    def forward(self, x):
        return self.trim(self.conv(x), x)


class Chomp(nn.Module):
    def forward(self, x):
        return x[:, :, :-4].contiguous()


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 4))

    def forward(self, x):
        return F.conv1d(x, self.weight.unsqueeze(1), padding=3, groups=2)[..., : x.shape[-1]]


def tcn():
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3, padding=4, dilation=2))
    return nn.Sequential(conv, Chomp(), nn.ReLU())


CHOMPS = {
    "from the end": (lambda: Trimmed(lambda y, x: y[..., :-2]), (2, 0)),
    "to the input's length": (lambda: Trimmed(lambda y, x: y[:, :, : x.size(2)]), (2, 0)),
    "in front": (lambda: Trimmed(lambda y, x: y[..., 2:]), (0, 2)),
    "strided": (lambda: Trimmed(lambda y, x: y[..., :-1], stride=2), (2, 0)),
    "even kernel": (lambda: Trimmed(lambda y, x: y[..., :-1], kernel_size=4), (2, 1)),
    "in a sibling": (tcn, (4, 0)),
    "functional": (Functional, (3, 0)),
}


def written(model):
    program = fx_samepad.export_onnx(
        model.eval(), (torch.randn(1, 2, 12),), dynamic_shapes=({2: "length"},)
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for length in (5, 8, 13):
        x = torch.randn(1, 2, length)
        (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.tensor(y), model(x))
    return {node.op_type: node for node in program.model.graph}


@pytest.mark.parametrize("name", CHOMPS)
def test_it_has_a_row_in_every_form(name):
    build, (left, right) = CHOMPS[name]
    model, x = build(), torch.randn(1, 2, 12)
    for form in (model, torch.fx.symbolic_trace(model), torch.export.export(model, (x,))):
        (row,) = fx_samepad.explain(form)
        assert row.becomes == "crop"
        assert f"({left},{right})" in row.reason
    assert torch.equal(fx_samepad.transform(model, strict=True)(x), model(x))


@pytest.mark.parametrize("name", CHOMPS)
@pytest.mark.slow
def test_it_is_one_conv_in_onnx(name):
    build, pads = CHOMPS[name]
    nodes = written(build())
    assert nodes.keys().isdisjoint({"Slice", "Pad"})
    assert tuple(nodes["Conv"].attributes["pads"].value) == pads


@pytest.mark.parametrize(
    "trim",
    [
        lambda y, x: y[..., :-3],  # past the padding
        lambda y, x: y[..., :-2] + y.mean(),
        lambda y, x: y[..., :6],
    ],
)
def test_another_crop_stays(trim):
    assert "Slice" in written(Trimmed(trim))


class Capped(nn.Module):
    def __init__(self, cap, *arguments):
        super().__init__()
        self.cap, self.conv = cap, nn.Conv1d(2, 2, *arguments)

    def forward(self, x):
        return self.cap(self.conv(x), x)


@pytest.mark.parametrize(
    "model",
    [
        Capped(lambda y, x: y[..., :20], 3, 1, 1),
        Capped(lambda y, x: y[..., :-2][..., -20:], 3, 1, 2),
        Capped(lambda y, x: y[..., : x.size(-1)], 9, 2, 8),
    ],
)
@torch.no_grad()
def test_onnx_keeps_a_slice_that_cuts_nothing_from_the_example(model):
    example, shapes = (torch.randn(2, 2, 12),), ({2: "length"},)
    program = fx_samepad.export_onnx(model.eval(), example, dynamic_shapes=shapes)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for x in (torch.randn(2, 2, n) for n in (1, 4, 12, 21, 40)):
        torch.testing.assert_close(torch.tensor(session.run(None, {"x": x.numpy()})[0]), model(x))
