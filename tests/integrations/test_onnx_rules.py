"""Where ONNX is stricter than torch, converted models still go through `torch.onnx.export`."""

import io
import itertools

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, count, images
from torch import nn
from wrappers import Subclass, pad_same

import fx_samepad
from fx_samepad import nn as layers

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


class Branches(nn.ModuleList):
    """Many cases in one export."""

    def forward(self, x):
        return [branch(x) for branch in self]


def exported(model, x, dynamo=True, open_axes=()):
    axes = {axis: f"size{axis}" for axis in open_axes}
    if dynamo:
        shapes = (axes,) if axes else None
        return torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False).model_proto
    file = io.BytesIO()
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model, (x,), file, dynamo=False, dynamic_axes={"x": axes}, **names)
    return onnx.load_from_string(file.getvalue())


def runner(proto):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    name = session.get_inputs()[0].name
    return lambda x: [torch.from_numpy(y) for y in session.run(None, {name: x.numpy()})]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.slow
def test_output_padding_stays_below_the_stride(rank):
    theirs, ours = (getattr(home, f"ConvTranspose{rank}d") for home in (nn, layers))

    def cropped(front, stride):
        index = (..., *[slice(front, None)] * rank)
        return Apply(lambda m, x: m.up(x)[index], up=theirs(2, 2, 3, stride, dilation=3))

    model = Branches(cropped(front, stride) for front in (1, 2) for stride in (1, 2))
    model.extend(ours(2, 2, 2, stride, "same_lower", dilation=3) for stride in (1, 2))
    gm, x = fx_samepad.symbolic_trace(model.eval()), torch.randn(1, 2, *(5, 4, 3)[:rank])
    assert gm.get_submodule("1.up").output_padding == (1,) * rank
    for converted in (gm, fx_samepad.transform(model)):
        assert_same(model, runner(exported(converted, x)), [x])


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("stem", ["MaxPool", "AvgPool"])
@pytest.mark.slow
def test_ceil_mode_is_used_only_where_onnx_counts_the_same_windows(stem, rank):
    kind = getattr(layers, f"{stem}{rank}d")
    counting = {"count_include_pad": False} if stem == "AvgPool" else {}
    shapes = itertools.product((2, 3), (2, 3, 4), ((0, 1), (1, 0)))
    model = Branches(kind(k, s, (pair,) * rank, **counting) for k, s, pair in shapes).eval()
    gm = fx_samepad.symbolic_trace(model, uneven="auto")
    assert count(gm, "pad") < len(model) or stem == "AvgPool"
    for x in images([(9, 12)[:rank], (12, 8)[:rank]]):
        proto = exported(gm, x)
        onnx.checker.check_model(proto, full_check=True)  # it infers each shape by ONNX's rule
        assert_same(model, runner(proto), [x])


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("convert", [fx_samepad.transform, fx_samepad.symbolic_trace])
def test_a_guard_holds_at_any_batch_size(convert, dynamo):
    model, x = nn.Sequential(Subclass(2, 2, 3, 2)).eval(), torch.randn(2, 2, 9, 8)
    run = runner(exported(convert(model, specialize_for=(x,)), x, dynamo, open_axes=(0, 2, 3)))
    for batch in (0, 1, 3):
        good = torch.randn(batch, 2, 13, 10)
        torch.testing.assert_close(run(good), [model(good)])
        for bad in images([(12, 10), (13, 11), (12, 11)], batch=batch):
            with pytest.raises(Exception, match="Reshape"):
                run(bad)


def padded_average(*amounts, **options):
    rank = len(amounts) // 2
    pool = getattr(nn, f"AvgPool{rank}d")(5, 2, **options)
    return Apply(lambda m, x: m.pool(F.pad(x, amounts)), pool=pool)


def averages(rank):
    pool = getattr(layers, f"AvgPool{rank}d")
    model = Branches(pool(3, 2, "same", count_include_pad=counted) for counted in (False, True))
    model.extend([padded_average(*(0, 1) * rank), padded_average(*(0, 1) * rank, padding=1)])
    model.append(padded_average(*(1, 1, 2, 2, 0, 0)[: 2 * rank]))
    if rank == 2:
        model.append(padded_average(0, 1, 0, 1, divisor_override=2))
        model.append(Apply(lambda _, x: F.avg_pool2d(pad_same(x, 3, 2), 3, 2)))
    return model.eval()


@pytest.mark.parametrize(("rank", "is_open"), [(1, False), (2, False), (2, True), (3, False)])
def test_onnxruntime_runs_no_average_with_unequal_pads(rank, is_open, tmp_path):
    """Older releases get those wrong. It is the graph after their own fusions that counts."""
    model, inputs = averages(rank), images([(8, 12, 6)[:rank], (9, 11, 7)[:rank]][: 1 + is_open])
    sizes = ({2: "height", 3: "width"},) if is_open else None
    proto = fx_samepad.export_onnx(model, (inputs[0],), dynamic_shapes=sizes).model_proto
    assert_same(model, runner(proto), inputs)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    pools = [{a.name: a for a in n.attribute} for n in nodes if n.op_type == "AveragePool"]
    assert pools
    for pool in pools:
        assert b"SAME" not in pool["auto_pad"].s
        assert "pads" not in pool or len(set(pool["pads"].ints)) == 1
