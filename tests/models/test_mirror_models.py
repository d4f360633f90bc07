"""Public models in a mirror, and what their consumers make of them."""

import functools
import subprocess
import sys

import pytest
import timm
import torch
from checks import assert_same, count, export, is_plain_torch, named_gradients, targets
from test_quantization import fx_mode, pt2e
from torch import fx, nn

import fx_samepad
from benchmarks import runtime, sweep, zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = [(64, 64), (33, 35), (38, 45), (51, 44)]


def pooled_mobilenet_v2():
    import transformers

    config = transformers.MobileNetV2Config(depth_multiplier=0.35)
    return zoo.Hidden(transformers.MobileNetV2ForImageClassification(config))


TIMM = ["tf_efficientnet_b0", "tf_mobilenetv3_large_100", "tf_mixnet_s", "tf_efficientnetv2_b0"]
CLASSIFIERS = {name: functools.partial(timm.create_model, name, num_classes=10) for name in TIMM}
CLASSIFIERS["MobileNetV2"] = pooled_mobilenet_v2


def batches(dtype=torch.float64):
    return [torch.randn(1, 3, *size, dtype=dtype) for size in SIZES]


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_has_no_pad_and_one_flip(name):
    model, inputs = zoo.enliven(CLASSIFIERS[name]()).double(), batches()
    traced = fx_samepad.symbolic_trace(model, mirror=True, strict=True)
    program = fx_samepad.transform(export(fx_samepad.transform(model), inputs[0]), mirror=True)
    gradients = named_gradients(model, inputs[2])
    scale = max(gradient.abs().max() for gradient in gradients.values())
    for form, run in ((traced, traced), (program, program.module())):
        assert (count(form, "pad"), count(form, "flip")) == (0, 1)
        assert not {"mod", "floordiv"} & set(targets(form))
        with torch.no_grad():
            assert_same(model, run, inputs, 1e-10)
        actual = named_gradients(run, inputs[2])
        torch.testing.assert_close(actual, gradients, atol=1e-10 * scale, rtol=0)


@pytest.fixture(scope="module")
def b0():
    torch.manual_seed(0)
    model = zoo.enliven(CLASSIFIERS["tf_efficientnet_b0"]())
    return model, fx_samepad.symbolic_trace(model, mirror=True)


def test_b0_is_its_symmetric_twin_plus_one_flip(b0):
    twin = fx.symbolic_trace(timm.create_model("tf_efficientnet_b0", pad_type="").eval())
    ours = targets(b0[1])
    checks, work = ours[: ours.index("flip")], ours[ours.index("flip") :]
    assert work == ["flip", *targets(twin)]
    assert set(checks) == {"getattr", "or_", "eq", "_assert"}  # of the mode that it was traced in
    assert is_plain_torch(b0[1])


# The prototype's pads, flips and copied cells, as a multiple of the input's.
DENSE = {
    "features": (lambda: timm.create_model(TIMM[0], features_only=True), 224, (0, 6, 3.3)),
    "U-Net": (lambda: sweep.GROUPS["others"]()["smp Unet efficientnet-b0"](), 224, (0, 2, 1.34)),
    "effdet": (lambda: sweep.GROUPS["others"]()["effdet tf_efficientdet_d0"](), 512, (0, 6, 1.45)),
    "NFNet": (zoo.BUILDERS["dm_nfnet_f0"], 128, (0, 1, 1)),
}


@pytest.mark.parametrize("name", DENSE)
@torch.no_grad()
def test_static_programs_of_other_models(name):
    build, size, (pads, flips, copies) = DENSE[name]
    model, x = zoo.enliven(build(), (2, 3, size, size)), torch.randn(1, 3, size, size)
    program = torch.export.export(model, (x,))
    mirrored = fx_samepad.transform(program, mirror=True)
    assert (count(mirrored, "pad"), count(mirrored, "flip")) == (pads, flips)
    made = [node.meta["val"].numel() for node in mirrored.graph.nodes if "flip" in node.name]
    assert sum(made) <= copies * x.numel()
    leaves = torch.utils._pytree.tree_leaves
    for actual, expected in zip(leaves(mirrored.module()(x)), leaves(model(x)), strict=True):
        torch.testing.assert_close(actual, expected, atol=2e-3 * expected.abs().max(), rtol=0)


def test_every_conv_of_b0_is_quantized(b0):
    model, mirrored = b0
    calibration = [torch.randn(2, 3, 64, 64)]
    assert fx_mode(mirrored, calibration)[1] == 81

    def by_program(copied, x):
        return fx_samepad.transform(torch.export.export(copied, (x,)), mirror=True).module()

    quantized, convs, _ = pt2e(model, calibration, route=by_program)
    assert (convs, count(quantized, "pad"), count(quantized, "flip")) == (81, 0, 1)


@torch.no_grad()
def test_b0_goes_through_torchscript_and_stock_onnx_export(b0):
    (model, mirrored), inputs = b0, batches(torch.float32)
    assert_same(model, torch.jit.script(mirrored), inputs[1:3], 2e-3)
    shapes = ({2: "height", 3: "width"},)
    proto = torch.onnx.export(mirrored, (inputs[0],), dynamic_shapes=shapes, verbose=False)
    kinds = {node.op_type for node in proto.model_proto.graph.node}
    assert not kinds & {"Pad", "Mod"}
    session = runtime.session_of(proto.model_proto)
    assert_same(model, functools.partial(runtime.run, session), inputs, 2e-3)


LOAD = """
import sys, torch
sys.modules["fx_samepad"] = None
x, expected = torch.load("case.pt")
for model in torch.load("graph.pt", weights_only=False), torch.export.load("b0.pt2").module():
    torch.testing.assert_close(model(x), expected, atol=2e-3 * expected.abs().max(), rtol=0)
"""


@torch.no_grad()
def test_b0_loads_where_the_package_is_missing(b0, tmp_path):
    (model, mirrored), (example, x, *_) = b0, batches(torch.float32)
    assert all(
        type(part) is nn.Conv2d for part in mirrored.modules() if isinstance(part, nn.Conv2d)
    )
    torch.save(mirrored, tmp_path / "graph.pt")
    torch.export.save(export(mirrored, example), tmp_path / "b0.pt2")
    torch.save((x, model(x)), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)
