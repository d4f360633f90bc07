"""The real converters of ExecuTorch, Core ML and OpenVINO. Core ML only converts on Linux."""

import functools

import openvino
import pytest
import torch
from checks import assert_same
from runtime_cases import EVEN, ODD, OPEN, SITES, between_convs, images_of, three_strided
from torch import nn
from torch.export import Dim
from wrappers import KINDS, Subclass

import fx_samepad
from benchmarks import zoo
from benchmarks.converters import CONVERTERS, in_openvino

TARGETS = ["executorch", "coreml", "openvino"]
LARGE = ({2: Dim("height", min=64, max=512), 3: Dim("width", min=64, max=512)},)
# The others take minutes to export at open sizes, or no converter takes them.
OPEN_AS_THEY_ARE = ["even kernel", "mixed kernel", "even average", "crop"]


def converted(target, model, x, **options):
    return CONVERTERS[target](fx_samepad.export(model, (x,), target=target, **options))


def assert_no_worse(target, model, inputs, shapes):
    before = CONVERTERS[target](torch.export.export(model, (inputs[0],), dynamic_shapes=shapes))
    after = converted(target, model, inputs[0], dynamic_shapes=shapes)
    assert after.pads <= before.pads and after.delegates <= before.delegates
    if target == "executorch":
        assert after.ops.total() <= before.ops.total()
    if after.run:
        assert_same(model, after.run, inputs)


@pytest.mark.parametrize("shape", [EVEN, ODD])
@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("target", TARGETS)
def test_a_fixed_size_is_never_worse(target, site, shape):
    assert_no_worse(target, between_convs(SITES[site]()), images_of(shape), None)


@pytest.mark.parametrize("site", OPEN_AS_THEY_ARE)
@pytest.mark.parametrize("target", TARGETS)
def test_open_sizes_are_never_worse(target, site):
    assert_no_worse(target, between_convs(SITES[site]()), images_of(EVEN, ODD), OPEN)


def test_varying_pads_do_not_split_a_delegate():
    model, inputs = between_convs(three_strided()), images_of(EVEN, ODD)
    after = converted("executorch", model, inputs[0], dynamic_shapes=OPEN)
    assert (after.delegates, after.ops) == (1, {"aten.flip.default": 2})
    assert_same(model, after.run, inputs)


def test_a_specialized_model_is_one_delegate():
    model, (x,) = between_convs(three_strided()), images_of(EVEN)
    after = CONVERTERS["executorch"](
        torch.export.export(fx_samepad.transform(model, specialize_for=(x,)), (x,))
    )
    assert (after.delegates, after.ops) == (1, {})
    assert_same(model, after.run, [x])


@functools.cache
def ported(name):
    return zoo.build(name)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "flips"), [("tf_efficientnet_lite0", 1), ("mobilenet_v2", 2)])
def test_ported_networks_at_open_sizes(name, flips, target):
    model, inputs = ported(name), images_of((1, 3, 96, 96), (1, 3, 97, 130), (1, 3, 110, 75))
    after = converted(target, model, inputs[0], dynamic_shapes=LARGE)
    assert after.pads == 0
    if target == "executorch":  # no network has fewer
        assert (after.delegates, after.ops) == (1, {"aten.flip.default": flips})
    if after.run:
        assert_same(model, after.run, inputs, 2e-3)


@pytest.mark.parametrize("kind", ["conditional", "reflect", "max pool"])
def test_openvino_runs_the_pads_that_no_mirror_removes(kind):
    model = between_convs(KINDS[kind]())
    inputs = images_of(EVEN, ODD, (1, 2, 34, 42))
    after = converted("openvino", model, inputs[0], dynamic_shapes=OPEN, mirror=False)
    assert_same(model, after.run, inputs)


def test_the_pad_that_core_ml_is_said_to_reject():
    model, (x,) = between_convs(Subclass(2, 2, 3, 3)), images_of(EVEN)
    with pytest.warns(fx_samepad.SamePadWarning, match="and 1 keeps one.*fixed size"):
        program = fx_samepad.export(model, (x,), dynamic_shapes=OPEN, target="coreml")
    with pytest.raises(NotImplementedError, match="Dynamic padding"):
        CONVERTERS["coreml"](program)
    multiples = ({2: 3 * Dim("rows", min=4, max=64), 3: 3 * Dim("columns", min=4, max=64)},)
    assert converted("coreml", model, torch.randn(1, 2, 33, 39), dynamic_shapes=multiples).pads == 0


def from_program(model, x, _):
    options = {"dynamic_shapes": OPEN, "specialize_for": (x,), "mirror": False}
    return openvino.convert_model(fx_samepad.export(model, (x,), target="openvino", **options))


def from_module(model, x, _):
    return openvino.convert_model(fx_samepad.transform(model, specialize_for=(x,)), example_input=x)


def from_onnx(model, x, folder):
    specialized = fx_samepad.transform(model, specialize_for=(x,))
    fx_samepad.export_onnx(specialized, (x,), folder / "m.onnx", dynamic_shapes=({2: "h", 3: "w"},))
    return openvino.convert_model(folder / "m.onnx")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("route", [from_program, from_module, from_onnx])
def test_a_guard_holds_in_openvino(route, tmp_path):
    model, (x, odd, other) = (
        nn.Sequential(Subclass(2, 2, 3, 2)),
        images_of(EVEN, ODD, (1, 2, 26, 24)),
    )
    run = in_openvino(route(model.eval(), x, tmp_path)).run
    assert_same(model, run, [x, other])
    with pytest.raises(RuntimeError, match=r"(?i)reshape|shape"):
        run(odd)


def test_core_ml_takes_the_crop_of_a_transposed_convolution():
    model = between_convs(fx_samepad.nn.ConvTranspose2d(2, 2, 3, 2, "same"))
    inputs = images_of(EVEN, ODD)
    program = fx_samepad.export(model, (inputs[0],), dynamic_shapes=OPEN, target="coreml")
    assert_same(model, program.module(), inputs)
    assert CONVERTERS["coreml"](program).pads == 0
