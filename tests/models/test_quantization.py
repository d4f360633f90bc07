"""FX mode, PT2E and ExecuTorch."""

import copy

import pytest
import timm
import torch
from checks import count, images
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from wrappers import Subclass

import fx_samepad
from benchmarks import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def small(paddings):
    blocks = [
        (nn.Conv2d(3, 3, kernel, padding=padding), nn.BatchNorm2d(3), nn.ReLU())
        for kernel, padding in zip((3, 4, 3), paddings, strict=True)
    ]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def b0(**options):
    """timm's fused norm and activation hides BatchNorm from FX mode's fusion, in any model."""
    return timm.create_model("tf_efficientnet_b0", num_classes=10, **options)


PAIRS = {
    "strings": (lambda: small(["same", "same", "valid"]), lambda: small([1, 2, 0])),
    "b0": (b0, lambda: b0(pad_type="")),
}


def fx_mode(model, batches):
    mapping = get_default_qconfig_mapping("x86")
    prepared = quantize_fx.prepare_fx(
        copy.deepcopy(fx_samepad.symbolic_trace(model)), mapping, (batches[0],)
    )
    for x in batches:
        prepared(x)
    result = quantize_fx.convert_fx(prepared)
    convs = sum(isinstance(part, torch.ao.nn.quantized.Conv2d) for part in result.modules())
    return result, convs, count(result, "batchnorm") + count(result, "batch_norm")


def transform_then_export(model, x):
    return torch.export.export(fx_samepad.transform(model), (x,)).module()


def pt2e(model, batches, qat=False, route=transform_then_export):
    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(is_qat=qat))
    copied = copy.deepcopy(model).train(qat)
    for part in copied.modules():  # keep the statistics that the float model uses
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1e-9
    gm = route(copied, batches[0])
    prepared = (quantize_pt2e.prepare_qat_pt2e if qat else quantize_pt2e.prepare_pt2e)(
        gm, quantizer
    )
    for x in batches:
        prepared(x)
    result = move_exported_model_to_eval(quantize_pt2e.convert_pt2e(prepared))
    convs = [node for node in result.graph.nodes if "conv2d" in str(node.target)]
    quantized = [n for n in convs if all("dequantize" in str(arg.target) for arg in n.args[:2])]
    return result, len(quantized), count(result, "batch_norm")


@pytest.mark.parametrize(
    "flow", [fx_mode, pt2e, lambda *args: pt2e(*args, qat=True)], ids=["fx", "ptq", "qat"]
)
@pytest.mark.parametrize("name", PAIRS)
def test_every_convolution_is_quantized_as_well_as_in_the_twin(name, flow):
    outcomes = []
    for build in PAIRS[name]:
        torch.manual_seed(0)
        model = zoo.enliven(build())
        batches = images([(64, 64)] * 2, channels=3, batch=4)
        with torch.no_grad():
            result, convs, norms = flow(model, batches)
            error = (result(batches[0]) - model(batches[0])).norm() / model(batches[0]).norm()
        assert convs == sum(isinstance(part, nn.Conv2d) for part in model.modules())
        outcomes.append((norms, float(error)))
    (norms, error), (twin_norms, twin_error) = outcomes
    assert norms == twin_norms and error < 1.5 * twin_error
    assert norms == 0 or (name, flow) == ("b0", fx_mode)


@pytest.mark.parametrize(
    "route",
    [
        lambda model, x: torch.export.export(fx_samepad.symbolic_trace(model), (x,)).module(),
        lambda model, x: fx_samepad.transform(torch.export.export(model, (x,))).module(),
        lambda model, x: torch.export.export(
            fx_samepad.transform(
                torch.fx.symbolic_trace(fx_samepad.transform(model[:2]) + model[2:])
            ),
            (x,),
        ).module(),
        lambda model, x: fx_samepad.transform(torch.export.export(model, (x,)).module()),
    ],
)
def test_pt2e_finds_the_convolutions_by_any_route(route):
    model = nn.Sequential(Subclass(3, 3, 3, 2), Subclass(3, 3, 3), *small(["same"] * 3)).eval()
    _, convs, norms = pt2e(model, images([(16, 16)], channels=3), route=route)
    assert (convs, norms) == (5, 0)


def test_an_even_kernel_runs_quantized_in_executorch():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    model, x = nn.Sequential(nn.Conv2d(3, 4, 4, padding="same")).eval(), torch.randn(1, 3, 9, 12)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = quantize_pt2e.prepare_pt2e(
        fx_samepad.transform(torch.export.export(model, (x,))).module(), quantizer
    )
    prepared(x)
    quantized = quantize_pt2e.convert_pt2e(prepared)
    assert count(quantized, "dequantize") >= 3
    edge = to_edge_transform_and_lower(
        torch.export.export(quantized, (x,)), partitioner=[XnnpackPartitioner()]
    )
    assert (
        count(edge.exported_program(), "convolution")
        == 0
        < count(edge.exported_program(), "delegate")
    )
    # The method does not keep its program alive, nor the program its buffer.
    buffer = edge.to_executorch().buffer
    program = Runtime.get().load_program(buffer)
    method = program.load_method("forward")
    (y,) = method.execute([x])
    torch.testing.assert_close(y, model(x).detach(), atol=0.08, rtol=0)
