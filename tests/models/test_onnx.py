"""ONNX export, run in onnxruntime."""

import io
from collections import Counter

import onnx
import onnxruntime
import pytest
import timm
import torch
from checks import assert_same, export, images
from torch import nn
from wrappers import KINDS, Subclass, inputs_for

import fx_samepad
from benchmarks import zoo
from fx_samepad import nn as layers
from fx_samepad.integrations.onnx.export import write_onnx
from fx_samepad.options import Options

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
LARGE = [(96, 96), (97, 130), (110, 75)]


def open_sizes(x):
    return {"dynamic_shapes": ({axis: f"size{axis}" for axis in range(2, x.dim())},)}


def runner(model):
    data = model if isinstance(model, bytes) else model.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(data)
    return lambda x: torch.from_numpy(
        session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
    )


def ops(program):
    return Counter(node.op_type for node in program.model.graph)


def stock_export(model, x, dynamo):
    if dynamo:
        return runner(torch.onnx.export(model, (x,), verbose=False, **open_sizes(x)))
    file = io.BytesIO()
    torch.onnx.export(
        model,
        (x,),
        file,
        dynamo=False,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": [2, 3]},
    )
    return runner(file.getvalue())


def test_b0_has_no_more_nodes_than_its_twin():
    model, inputs = zoo.build("tf_efficientnet_b0"), images(LARGE, channels=3, batch=1)
    program = fx_samepad.export_onnx(model, (inputs[0],), **open_sizes(inputs[0]))
    twin = zoo.enliven(timm.create_model("tf_efficientnet_b0", pad_type="", num_classes=10))
    limit = torch.onnx.export(twin, (inputs[0],), verbose=False, **open_sizes(inputs[0]))
    assert not {"Pad", "Shape"} & ops(program).keys()
    assert ops(program).total() <= ops(limit).total()
    assert_same(model, runner(program), inputs, 2e-3)


ONE_NODE = {
    "conv": (lambda: layers.Conv2d(2, 2, (3, 5), (2, 3), "same", bias=False), "SAME_UPPER"),
    "lower": (lambda: layers.Conv2d(2, 2, 4, 2, "same_lower", groups=2), "SAME_LOWER"),
    "max": (lambda: layers.MaxPool2d(3, 2, "same"), "SAME_UPPER"),
    "average": (lambda: layers.AvgPool2d(3, 1, "same"), [1] * 4),
    "counted average": (lambda: layers.AvgPool2d(3, 1, "same", count_include_pad=True), [1] * 4),
    "1-D max": (lambda: layers.MaxPool1d(3, 2, "same"), "SAME_UPPER"),
    "1-D average": (lambda: layers.AvgPool1d(4, 2, ((3, 3),)), [3, 3]),
    "3-D conv": (lambda: layers.Conv3d(2, 2, 3, 2, "same"), "SAME_UPPER"),
    "3-D average": (lambda: layers.AvgPool3d(3, 1, "same"), [1] * 6),
    "even": (lambda: nn.Conv2d(2, 2, (4, 3), padding="same", dilation=(1, 2)), [1, 2, 2, 2]),
    "causal": (lambda: layers.Conv2d(2, 2, 3, 2, "causal", 2), [4, 4, 0, 0]),
    "even max": (lambda: layers.MaxPool2d(2, 2, "same"), [0, 0, 1, 1]),
}


@pytest.mark.parametrize("case", ONE_NODE)
def test_a_padded_op_is_one_node(case):
    build, padding = ONE_NODE[case]
    model, inputs = build().eval(), inputs_for(case)
    program = fx_samepad.export_onnx(model, (inputs[0],), **open_sizes(inputs[0]))
    (node,) = program.model.graph
    found = node.attributes["auto_pad" if isinstance(padding, str) else "pads"].value
    assert found == padding or list(found) == padding
    assert_same(model, runner(program), inputs)


@pytest.mark.parametrize(
    "kind",
    ["dilation ignored", "no clamp", "swapped", "reflect", "zero-filled max pool", "by remainder"],
)
def test_other_sites_stay_right(kind):
    model, inputs = nn.Sequential(KINDS[kind]()).eval(), inputs_for(kind)
    assert_same(
        model, runner(fx_samepad.export_onnx(model, (inputs[0],), **open_sizes(inputs[0]))), inputs
    )


def test_sites_where_auto_pad_is_wrong_keep_a_pad():
    model = nn.Sequential(
        layers.Conv2d(2, 2, 2, 2, "same", 2),
        layers.Conv2d(2, 2, 3, 4, "same"),
        layers.ConvTranspose2d(2, 2, 3, 2, "same"),
    ).eval()
    inputs = images([(n, 55 - n) for n in range(20, 29)])
    program = fx_samepad.export_onnx(
        model, inputs[0], input_names=["x"], dynamic_axes={"x": {2: "h", 3: "w"}}
    )
    assert ops(program)["Pad"] == 2 and str(program.model.graph.inputs[0].shape[2]) == "h"
    assert_same(model, runner(program), inputs)


def test_auto_pad_with_one_open_axis():
    model, inputs = Subclass(2, 2, 3, 2).eval(), images([(8, 12), (8, 13)])
    program = fx_samepad.export_onnx(model, (inputs[0],), dynamic_shapes=({3: "width"},))
    assert ops(program) == {"Conv": 1}
    assert_same(model, runner(program), inputs)


def test_graphs_and_programs_export_too(tmp_path):
    model, inputs = nn.Sequential(Subclass(2, 2, 3, 2)).eval(), images()
    for form in (fx_samepad.symbolic_trace(model), export(model, inputs[0])):
        fx_samepad.export_onnx(
            form, (inputs[0],), tmp_path / "m.onnx", external_data=False, **open_sizes(inputs[0])
        )
        assert_same(model, runner((tmp_path / "m.onnx").read_bytes()), inputs)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["mobilenet_v2", "efficientnet_pytorch_dynamic"])
def test_stock_export_of_a_transformed_model_is_right_at_other_sizes(name, dynamo):
    model, inputs = zoo.build(name), images(LARGE, channels=3, batch=1)
    assert_same(model, stock_export(fx_samepad.transform(model), inputs[0], dynamo), inputs, 2e-3)
    if not dynamo:
        with pytest.raises(AssertionError):
            assert_same(model, stock_export(model, inputs[0], dynamo), inputs, 2e-3)


@pytest.mark.parametrize("convert", [fx_samepad.transform, fx_samepad.symbolic_trace])
def test_a_specialized_model_is_never_silently_wrong(convert):
    model, x = nn.Sequential(Subclass(2, 2, 3, 2)).eval(), images()[0]
    fixed = convert(model, specialize_for=(x,))
    ours = runner(fx_samepad.export_onnx(fixed, (x,), **open_sizes(x)))
    for run in (ours, stock_export(fixed, x, True), stock_export(fixed, x, False)):
        assert_same(model, run, images([(8, 12), (20, 6)]))
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(torch.randn(2, 2, 9, 12))


@pytest.mark.parametrize("axis", [torch.export.Dim.AUTO, "t"])
def test_the_length_of_a_1d_max_pool_stays_open(axis):
    model = nn.Sequential(layers.MaxPool1d(3, 1, "same")).eval()
    inputs = [torch.randn(2, 2, length) for length in (8, 11)]
    program = fx_samepad.export_onnx(model, (inputs[0],), dynamic_shapes=({2: axis},))
    assert_same(model, runner(program), inputs)


@pytest.mark.parametrize("traced", [False, True])
def test_a_pool_does_not_rely_on_the_ceil_mode_of_opset_22(traced):
    model = nn.Sequential(layers.MaxPool2d(2, 3, ((0, 1), (0, 1)))).eval()
    x = torch.randn(1, 2, 9, 9)
    if traced:
        program = fx_samepad.export_onnx(fx_samepad.symbolic_trace(model, uneven="auto"), (x,))
    else:
        program = write_onnx(model, (x,), None, Options(uneven="auto"), {}).program
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert_same(model, runner(program), [x])


def test_mirror_takes_the_place_of_auto_pad():
    stages = [Subclass(2, 8, 3, 2), Subclass(8, 8, 3, 2), nn.AdaptiveAvgPool2d(1)]
    model, inputs = nn.Sequential(*stages).eval(), images()
    program = fx_samepad.export_onnx(model, (inputs[0],), mirror=True, **open_sizes(inputs[0]))
    convs = [node for node in program.model.graph if node.op_type == "Conv"]
    assert [list(node.attributes["pads"].value) for node in convs] == [[1, 1, 1, 1]] * 2
    assert_same(model, runner(program), inputs)
