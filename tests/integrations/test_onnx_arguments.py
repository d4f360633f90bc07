"""`export_onnx` takes what `torch.onnx.export` takes, and means the same by it."""

import io
import warnings

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from wrappers import Subclass

import fx_samepad
from fx_samepad import nn as layers
from fx_samepad.integrations.onnx.export import write_onnx
from fx_samepad.options import Options

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:# 'dynamic_axes")
X, Y = torch.randn(2, 2, 8, 8), torch.randn(3)
BATCH = {0: "b"}


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 4, padding="same")
        self.eval()

    def forward(self, x, y):
        return self.conv(x) + y.sum()


class Scaled(Two):
    def forward(self, x, scale=1, y=None):
        return self.conv(x) * scale + y.sum()


class Keyed(Two):
    def forward(self, batch):
        return self.conv(batch["image"])


def interface(program):
    """An output that the user did not name is called after its node, whose number may differ."""
    values = [*program.model.graph.inputs, *program.model.graph.outputs]
    return [(value.name.rstrip("0123456789"), list(map(str, value.shape))) for value in values]


def op_types(program):
    return [node.op_type for node in program.model.graph]


def named(axes):
    return {"input_names": ["x", "y"], "dynamic_axes": axes}


CALLS = {
    "keywords only": ((), {"kwargs": {"y": Y, "x": X}, **named({"x": BATCH})}),
    "some keywords": ((X,), {"kwargs": {"y": Y}, **named({"x": BATCH})}),
    "one tensor": (X, {"kwargs": {"y": Y}, "opset_version": 21}),
    "trailing dict": ((X, {"y": Y}), {"dynamic_shapes": {"x": BATCH, "y": None}}),
    "no shapes": ((X, Y), {"dynamic_shapes": None, **named({"x": BATCH, "y": None})}),
    "no input names": ((X, Y), {"dynamic_axes": {"x": BATCH, "y": {0: "n"}}}),
    "outputs": ((X, Y), {"output_names": ["z"], **named({"z": BATCH, "x": BATCH})}),
    "Dims": ((X, Y), {"dynamic_shapes": ({0: Dim("b")}, None), "verify": True}),
}


@pytest.mark.parametrize("case", CALLS)
@pytest.mark.slow
def test_a_call_means_what_it_means_to_torch(case):
    args, keywords = CALLS[case]
    ours = fx_samepad.export_onnx(Two(), args, **keywords)
    stock = torch.onnx.export(Two(), args, verbose=False, **keywords)
    assert interface(ours) == interface(stock)
    assert ours.model.opset_imports[""] == stock.model.opset_imports[""]


def test_an_unknown_name_in_dynamic_axes_is_an_error():
    with pytest.raises(RuntimeError, match="typo"):
        fx_samepad.export_onnx(Two(), (X, Y), **named({"typo": BATCH}))


@pytest.mark.parametrize(
    ("model", "args", "kwargs"),
    [
        (Two, (X, Y), {}),
        (Scaled, (X,), {"y": Y}),
        (Scaled, (X, 2.0, Y), {}),
    ],
)
def test_dynamic_axes_go_to_the_input_that_they_name(model, args, kwargs):
    program = fx_samepad.export_onnx(model(), args, kwargs=kwargs, **named({"y": (0,)}))
    x, y = program.model.graph.inputs
    assert x.shape.is_static() and not y.shape.is_static()


def test_a_trailing_dict_that_holds_no_keywords_is_an_input():
    model = Keyed()
    program = fx_samepad.export_onnx(model, ({"image": X},))
    torch.testing.assert_close(program({"image": X})[0], model({"image": X}))


def test_dynamic_axes_that_torch_ignores_are_not_dropped_in_silence():
    with pytest.warns(fx_samepad.SamePadWarning, match=r"ExportedProgram.*x\.size\(0\) == 2"):
        fx_samepad.export_onnx(torch.export.export(Two(), (X, Y)), **named({"x": BATCH}))
    with pytest.warns(fx_samepad.SamePadWarning, match=r"dynamic_shapes.*y\.size\(0\) == 3"):
        fx_samepad.export_onnx(Two(), (X, Y), dynamic_shapes=(BATCH, None), **named({"y": [0]}))


@pytest.mark.parametrize("tail", [nn.PixelUnshuffle(2), nn.Linear(8, 3)])
def test_dims_that_the_model_constrains_are_refined(tail):
    model = nn.Sequential(nn.Conv2d(2, 2, 4, padding="same"), tail).eval()
    program = fx_samepad.export_onnx(model, (X,), dynamic_shapes=({2: Dim("h"), 3: Dim("w")},))
    taller = torch.randn(2, 2, 12, 8)
    torch.testing.assert_close(program(taller)[0], model(taller))


def test_a_model_takes_its_onnx_branch():
    class Asking(Two):
        def forward(self, x):
            return self.conv(x).relu() if torch.onnx.is_in_onnx_export() else self.conv(x)

    assert op_types(fx_samepad.export_onnx(Asking(), (X,))) == ["Conv", "Relu"]


def test_a_failure_to_capture_is_torchs_own_error():
    class Branching(Two):
        def forward(self, x):
            return self.conv(x) if x.sum() > 0 else x

    with pytest.raises(torch.onnx.OnnxExporterError, match="step 1/3"):
        fx_samepad.export_onnx(Branching(), (X,))


def test_training_mode_warns():
    with pytest.warns(UserWarning, match="training mode") as caught:
        fx_samepad.export_onnx(Two().train(), (X, Y))
    assert [each.filename for each in caught if "training mode" in str(each.message)] == [__file__]


@pytest.mark.skipif(not hasattr(torch.onnx, "ExportableModule"), reason="needs a newer torch")
def test_an_exportable_module_supplies_its_arguments():
    class Described(Two, torch.onnx.ExportableModule):
        def example_arguments(self):
            return (X,), {"y": Y}

        def input_names(self):
            return "image", "offsets"

        def dynamic_shapes(self):
            return BATCH, None

    program = fx_samepad.export_onnx(Described())
    assert interface(program)[0] == ("image", ["b", "2", "8", "8"])


def test_the_torchscript_exporter_gets_the_converted_model():
    import onnxruntime

    model, file = nn.Sequential(Subclass(2, 2, 3, 2)).eval(), io.BytesIO()
    axes = {"input_names": ["x"], "dynamic_axes": {"x": [2, 3]}}
    assert fx_samepad.export_onnx(model, X, file, dynamo=False, **axes) is None
    odd = torch.randn(2, 2, 9, 11)
    (y,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": odd.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(odd))


def test_a_scripted_model_is_exported_unconverted():
    model, file = torch.jit.script(nn.Conv2d(2, 2, 3).eval()), io.BytesIO()
    with pytest.warns(fx_samepad.SamePadWarning, match="scripted"):
        fx_samepad.export_onnx(model, (X,), file, dynamo=False)
    assert [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node] == ["Conv"]


def test_a_custom_translation_of_a_padded_op_is_used():
    from onnxscript import opset18

    def pool(x, kernel_size, stride=(), padding=0, dilation=1, ceil_mode=False):
        return opset18.Sigmoid(x)

    model = layers.MaxPool2d(2, 1, "same").eval()
    table = {torch.ops.aten.max_pool2d.default: pool}
    assert "Sigmoid" in op_types(fx_samepad.export_onnx(model, X, custom_translation_table=table))


def test_write_onnx_returns_its_decisions_and_does_not_announce_them():
    model = nn.Sequential(Subclass(2, 2, 3, 2)).eval()
    written = write_onnx(model, (X,), None, Options(), {})
    assert [(row.name, row.was) for row in written.decisions] == [
        (row.name, row.was) for row in fx_samepad.explain(model)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error", fx_samepad.SamePadWarning)
        scripted = torch.jit.script(nn.ReLU())
        written = write_onnx(scripted, X, io.BytesIO(), Options(strict=True), {"dynamo": False})
    assert [decision.is_refusal for decision in written.decisions] == [True]


def run_file(program, x):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def test_an_open_batch_of_one_stays_open_behind_a_batch_norm():
    model = nn.Sequential(Subclass(2, 2, 3, 2), nn.BatchNorm2d(2), nn.Unfold(2)).eval()
    program = fx_samepad.export_onnx(model, (X[:1],), dynamic_shapes=(BATCH,))
    assert op_types(program)[0] == "Conv"
    torch.testing.assert_close(run_file(program, X), model(X))


def test_the_file_does_not_rest_on_declared_multiples():
    model, other = Subclass(2, 2, 3, 2).eval(), torch.randn(2, 2, 9, 11)
    shapes = ({2: 2 * Dim("rows", min=2, max=64), 3: 2 * Dim("columns", min=2, max=64)},)
    program = fx_samepad.export_onnx(model, (X,), dynamic_shapes=shapes)
    assert op_types(program) == ["Conv"]
    torch.testing.assert_close(run_file(program, other), model(other))


@pytest.mark.parametrize("padding", ["same", "causal", ((1, 2),)])
def test_a_mirrored_export_keeps_the_crop_of_a_transposed_convolution(padding):
    model = nn.Sequential(fx_samepad.nn.ConvTranspose1d(2, 2, 5, 2, padding)).eval()
    x, shapes = torch.randn(1, 2, 12), ({2: "length"},)
    program = fx_samepad.export_onnx(model, (x,), dynamic_shapes=shapes, mirror=True)
    for other in (x, torch.randn(1, 2, 7)):
        torch.testing.assert_close(run_file(program, other), model(other))


@pytest.mark.parametrize("opset", [7, 99])
@pytest.mark.parametrize("form", [lambda m: m, lambda m: torch.export.export(m, (X,))])
def test_an_opset_that_cannot_be_written_is_an_error(form, opset, tmp_path):
    model = form(nn.Sequential(nn.Conv2d(2, 2, 4, padding="same"), nn.AdaptiveAvgPool2d(1)).eval())
    assert torch.onnx.export(model, (X,), opset_version=opset).model.opset_imports[""] != opset
    with pytest.raises(fx_samepad.SamePadError, match=f"opset {opset} cannot be written"):
        fx_samepad.export_onnx(model, (X,), tmp_path / "model.onnx", opset_version=opset)
    assert not list(tmp_path.iterdir())
