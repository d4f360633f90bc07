"""What `explain` says beyond the plan: the pads as written, advice, bytes, and its own limits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fx_samepad
from fx_samepad import SamePadError, SamePadWarning
from fx_samepad.cli import main


class Same(nn.Conv2d):
    """TensorFlow's rule, written by hand."""

    def forward(self, x):
        amounts = []
        for size in (x.size(-1), x.size(-2)):
            total = max(self.kernel_size[0] - (size % self.stride[0] or self.stride[0]), 0)
            amounts += [total // 2, total - total // 2]
        return super().forward(F.pad(x, amounts))


def classifier():
    return nn.Sequential(Same(2, 8, 3, 2), Same(8, 8, 5, 2), nn.AdaptiveAvgPool2d(1)).eval()


@pytest.mark.parametrize("mirror", [False, True])
def test_a_pad_is_shown_as_the_code_has_it(mirror):
    (row,) = fx_samepad.explain(nn.Sequential(Same(2, 2, 5, 2), nn.Flatten()), mirror=mirror)
    assert row.pads == "n%2=0: (1,2), n%2=1: (2,2)"


def test_sites_that_pad_nothing_share_a_line():
    report = fx_samepad.explain(nn.Sequential(*(Same(2, 2, k) for k in (1, 3, 1, 1))))
    assert len(report) == 4
    assert str(report).count("conv2d") == 1
    assert "3 sites that pad nothing" in str(report) and "pad nothing" in report._repr_html_()


def test_the_advice_is_what_the_options_do():
    model = classifier()
    for row in fx_samepad.explain(model):
        assert row.advice.startswith("specialize_for removes it at n%2=1; mirror=True removes it")
    for options in ({"mirror": True}, {"specialize_for": (torch.randn(1, 2, 9, 9),)}):
        assert {row.becomes for row in fx_samepad.explain(model, **options)} == {"symmetric"}


def test_a_site_that_is_not_mirrored_says_why():
    model = nn.Sequential(Same(2, 2, 3, 2), nn.Flatten(), nn.Identity())
    assert "flips around it" in fx_samepad.explain(model, mirror=True).rows[0].advice
    causal = nn.Sequential(fx_samepad.nn.Conv1d(2, 2, 3, padding="causal"))
    assert not fx_samepad.explain(causal).rows[0].advice
    assert "needs a pad too" in fx_samepad.explain(causal, mirror=True).rows[0].advice


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_padding_mode_has_a_row_and_its_bytes(mode):
    conv, x = nn.Conv1d(2, 2, 5, padding=2, padding_mode=mode), torch.randn(1, 2, 10)
    for form in (conv, nn.Sequential(conv), torch.fx.symbolic_trace(nn.Sequential(conv))):
        (row,) = fx_samepad.explain(form, (x,))
        assert (row.pads, row.copied_bytes) == (f"(2,2) {mode}", (2 * 14 * 4, 2 * 14 * 4))


def test_the_bytes_are_those_of_the_padded_inputs():
    model, x = classifier(), torch.randn(1, 2, 9, 13)
    padded = [2 * 11 * 15 * 4, 8 * 9 * 11 * 4]
    for form in (model, torch.export.export(model, (x,))):
        report = fx_samepad.explain(form, (x,))
        assert [row.copied_bytes for row in report] == [(size, 0) for size in padded]
        assert report.to_dict()["copied_bytes"] == [sum(padded), 0]
        assert f"{sum(padded):,} -> 0" in str(report)
    assert fx_samepad.explain(model, (x,), mirror=True).copied_bytes == (sum(padded), x.nbytes)
    assert fx_samepad.explain(model).copied_bytes is None


def test_the_bytes_show_that_an_eager_call_of_a_parent_pads():
    model, x = nn.Sequential(nn.ZeroPad1d(1), nn.Conv1d(2, 2, 3)), torch.randn(1, 2, 500_000)
    (row,) = fx_samepad.explain(model, (x,))
    assert (row.becomes, row.copied_bytes) == ("symmetric", (2 * 500_002 * 4,) * 2)
    assert "only an eager call still pads" in row.advice


@pytest.mark.parametrize("uneven", ["crop", "auto"])
def test_a_parent_is_said_to_crop_only_where_it_does(uneven):
    model = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 8, 3, 2, groups=8))
    x = torch.randn(1, 8, 256, 256)
    (row,) = fx_samepad.explain(model, (x,), uneven=uneven)
    assert row.becomes == "constant pad" and row.copied_bytes[0] == row.copied_bytes[1]
    (row,) = fx_samepad.explain(model, uneven=uneven, specialize_for=(x,))
    assert f"an eager call follows uneven={uneven!r}" in row.reason
    assert row.copied_bytes[1] < row.copied_bytes[0] / 3


def test_measuring_leaves_the_model_as_it_was():
    model = nn.Sequential(Same(2, 2, 3, 2), nn.BatchNorm2d(2), nn.Dropout())
    x, state = torch.randn(2, 2, 8, 8), torch.get_rng_state()
    assert fx_samepad.explain(model, kwargs={"input": x}).copied_bytes[0] > 0
    assert model[1].num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), state)
    with pytest.raises(TypeError, match="tuple of example inputs"):
        fx_samepad.explain(model, x)


def test_an_onnx_file_is_reported_as_written(tmp_path, capsys):
    import onnx

    file = tmp_path / "model.onnx"
    command = "fx_samepad.nn:Conv2d 3 8 3 2 same --input 1,3,16,16 --open batch,height,width"
    assert main([*command.split(), "--output", str(file)]) == 0
    printed = capsys.readouterr().out
    assert "1 site: 1 ONNX auto_pad." in printed and "size-dependent" not in printed
    dims = onnx.load(file).graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param for dim in dims] == ["batch", "", "height", "width"]


def test_an_export_takes_sizes_that_shrink_to_one():
    model = nn.Sequential(*(Same(2, 2, 3, 2) for _ in range(3)), nn.Upsample(scale_factor=8))
    shapes = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    program = fx_samepad.export(model, (torch.randn(1, 2, 32, 48),), dynamic_shapes=shapes)
    x = torch.randn(1, 2, 8, 8)
    torch.testing.assert_close(program.module()(x), model(x))


def test_an_export_for_torch_warns_of_the_sizes_that_it_rejects():
    class Branching(nn.Module):
        def forward(self, x):
            return x.relu() if x.size(-1) > 16 else x

    with pytest.warns(SamePadWarning, match=r"x.size\(1\) >= 17"):
        fx_samepad.export(Branching(), (torch.randn(2, 32),), dynamic_shapes=({1: Dim.DYNAMIC},))


def test_a_size_that_a_reshape_spells_out_is_no_constant():
    class Frames(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(2, 2, 3, stride=2)

        def forward(self, x):
            batch, frames, channels, length = x.shape
            x = x.reshape(batch * frames, channels, length)
            y = self.conv(F.pad(x, (0, 1 + x.size(-1) % 2)))
            return y.reshape(batch, y.size(0) // batch, 2, y.size(-1))

    model = Frames()
    gm = fx_samepad.symbolic_trace(model, strict=True)
    assert [row.becomes for row in fx_samepad.explain(model)] == ["constant pad"]
    for x in (torch.randn(2, 3, 2, n) for n in (6, 7)):
        torch.testing.assert_close(gm(x), model(x))


@pytest.mark.parametrize(
    "call", [fx_samepad.transform, fx_samepad.explain, fx_samepad.symbolic_trace]
)
def test_a_tree_that_is_too_deep_gets_a_clear_error(call):
    model = Same(2, 2, 3, 2)
    for _ in range(400):
        model = nn.Sequential(model)
    with pytest.raises(SamePadError, match="nested too deeply"):
        call(model)
