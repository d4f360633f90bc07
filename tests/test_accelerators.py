"""What differs on a GPU, imitated on a CPU: its rounding, its dtypes and a fault of its kernels."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from checks import DIALECTS, Apply, assert_same_gradients, gradients, images, pads_run
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from wrappers import Subclass

import fx_samepad
from fx_samepad import SamePadError
from fx_samepad import nn as layers

aten = torch.ops.aten


class TF32(TorchFunctionMode):
    """Keeps ten bits of the mantissa of each convolution's operands, as cuDNN does by default."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.conv2d:
            bits = [operand.contiguous().view(torch.int32) for operand in args[:2]]
            args = *(((each + 0x1000) & ~0x1FFF).view(torch.float32) for each in bits), *args[2:]
        return func(*args, **(kwargs or {}))


def deep_model(head):
    torch.manual_seed(0)
    model = nn.Sequential()
    for stride in (2, 1, 1, 1, 2, 1, 1, 1):
        model.extend([Subclass(16, 16, 3, stride), nn.GroupNorm(4, 16), nn.SiLU()])
    return model.append(head).eval(), (torch.randn(1, 16, 16, 16),)


def settings():
    backends = torch.backends
    parts = backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn
    return [part.fp32_precision for part in parts], torch.get_rng_state().tolist()


def test_verify_passes_a_right_model_under_tf32():
    model, args = deep_model(nn.Identity())
    mirrored, before = fx_samepad.symbolic_trace(model, mirror=True), settings()
    with TF32():
        assert (1, 16, 17, 16) in fx_samepad.verify(model, mirrored, args)
    assert settings() == before


def test_verify_passes_where_only_one_model_gets_a_tf32_kernel():
    conv, args = nn.Conv2d(16, 16, 3), (torch.randn(1, 16, 16, 16),)
    with TF32():  # which leaves ATen's own name for the op alone
        assert fx_samepad.verify(conv, lambda x: aten.conv2d(x, conv.weight, conv.bias), args)


@pytest.mark.parametrize("head", [nn.Identity(), nn.AdaptiveAvgPool2d(1)], ids=["map", "pooled"])
@pytest.mark.parametrize("site", [0, 12, 21])
def test_verify_finds_a_pad_that_is_off_by_one_cell_under_tf32(site, head):
    model, args = deep_model(head)
    broken = fx_samepad.transform(model)
    broken[site].register_forward_pre_hook(lambda _, args: F.pad(args[0], (1, -1)))
    with TF32(), pytest.raises(SamePadError, match=r"\(1, 16, 16, 16\) the outputs differ"):
        fx_samepad.verify(model, broken, args)


def test_an_output_that_is_mostly_rounding_is_not_taken_for_agreement():
    conv, args = nn.Conv2d(16, 16, 3), (torch.randn(1, 16, 16, 16),)
    with TF32(), pytest.raises(SamePadError, match=r"nothing to compare.*own rounding"):
        fx_samepad.verify(lambda x: (1e4 * conv(x)).sin(), lambda x: conv(x).sin(), args)


def test_exact_arithmetic_earns_no_room():
    model, args = deep_model(nn.Identity())
    with pytest.raises(SamePadError, match="the outputs differ"):
        fx_samepad.verify(model, lambda x: 1.0005 * model(x), args)


class WithoutFloat64(TorchDispatchMode):
    """As on Apple's GPUs."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) is not torch.float64
        return result


def test_verify_needs_no_float64():
    model, args = Subclass(2, 2, 3, 2), (torch.randn(1, 2, 8, 8),)
    converted = fx_samepad.transform(model)
    with WithoutFloat64():
        assert fx_samepad.verify(model, converted, args)
        with pytest.raises(SamePadError, match=r"off by up to 1$"):
            fx_samepad.verify(lambda x: x.long() + 2**60, lambda x: x.long() + 2**60 + 1, args)


def test_an_average_of_integers_is_exact_and_needs_no_float64():
    x = torch.randint(-9, 9, (1, 2, 6, 8)) * 2**55 + torch.randint(9, (1, 2, 6, 8))
    with WithoutFloat64():
        actual = layers.AvgPool2d(3, 2, "same", uneven="pad")(x)
    assert torch.equal(actual, F.avg_pool2d(x, 3, 2, ceil_mode=True, count_include_pad=False))


@pytest.mark.parametrize("draw", [torch.randn, torch.zeros])
def test_verify_ignores_the_default_device(draw):
    conv, args = Subclass(2, 2, 3, 2), (draw(1, 2, 8, 8),)
    model = Apply(lambda m, x: (m.conv(x), x.sum().item()), conv=conv)
    with torch.device("meta"):
        assert (1, 2, 9, 8) in fx_samepad.verify(model, model, args)


class FaultyAverageGradient(TorchDispatchMode):
    """CUDA's channels-last kernel in older torch, which forgot that padding shifts the windows."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is aten.avg_pool2d_backward.default and any(args[4]):
            return result.roll(1, -1)
        return result


AVERAGES = {
    "even": (lambda: nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, 1)), 2),
    "uneven": (lambda: Apply(lambda _, x: F.avg_pool2d(F.pad(x, (1, 2, 1, 2)), 4, 1)), 2),
    "1-D": (lambda: Apply(lambda _, x: F.avg_pool1d(F.pad(x, (1, 1)), 3, 1)), 1),
}


def test_the_imitated_fault_shows():
    pool, (x,) = nn.AvgPool2d(3, 1, 1), images([(8, 12)])
    with FaultyAverageGradient():
        _, (faulty,) = gradients(pool, x)
    assert not torch.allclose(faulty, gradients(pool, x)[1][0])


@pytest.mark.parametrize("uneven", ["pad", "crop"])
@pytest.mark.parametrize("dialect", ["trace", "fx", "export", "static"])
@pytest.mark.parametrize("case", AVERAGES)
def test_no_graph_leads_into_the_faulty_gradient_of_an_average(case, dialect, uneven):
    build, rank = AVERAGES[case]
    model, inputs = build(), images([(8, 12)[:rank]])
    converted = DIALECTS[dialect](model, inputs[0], uneven=uneven)
    with FaultyAverageGradient():
        assert_same_gradients(model, converted, inputs)


@pytest.mark.parametrize("convert", [fx_samepad.symbolic_trace, torch.fx.symbolic_trace])
def test_nor_does_the_graph_of_a_layer(convert):
    model, (x,) = nn.Sequential(layers.AvgPool2d(3, 1, "same")), images([(8, 12)])
    expected = gradients(nn.AvgPool2d(3, 1, 1, count_include_pad=False), x)
    graph = convert(model)
    with FaultyAverageGradient():
        torch.testing.assert_close(gradients(graph, x), expected)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_eager_average_pads_itself_unless_it_may_train_off_the_cpu(device, mode):
    model = Apply(lambda _, x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1))
    layer = layers.AvgPool2d(3, 1, ((1, 1), (1, 1)))
    x = torch.ones(1, 2, 8, 8, device=device)
    with mode():
        assert pads_run(layer, x) == (device != "cpu" and torch.is_grad_enabled())
    assert pads_run(fx_samepad.transform(model), x.to("meta")) == 1


def test_the_report_says_why_an_average_keeps_its_pad():
    (row,) = fx_samepad.explain(torch.fx.symbolic_trace(AVERAGES["even"][0]()))
    assert "gradient wrong on CUDA" in row.reason


def test_a_runtime_that_does_not_train_still_gets_the_average_with_its_padding():
    model, args = AVERAGES["even"][0](), tuple(images([(8, 12)]))
    program = fx_samepad.export(model, args, target="openvino")
    (pool,) = program.graph.find_nodes(op="call_function", target=aten.avg_pool2d.default)
    assert list(pool.args[3]) == [1, 1]


def test_an_export_with_open_sizes_ignores_the_default_device():
    model = nn.Sequential(Subclass(2, 2, 3, 2), Apply(lambda _, y: -y if y.size(-1) % 2 else y))
    x, sizes = torch.randn(1, 2, 8, 8), ({3: torch.export.Dim.DYNAMIC},)
    with torch.device("meta"), pytest.warns(fx_samepad.SamePadWarning, match="narrowed"):
        program = fx_samepad.export(model, (x,), dynamic_shapes=sizes)
    torch.testing.assert_close(program.module()(x), model(x))
