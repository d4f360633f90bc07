"""Each artefact is right at a size, or fails there in its own runtime."""

import io
import math

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, count
from runtime_cases import between_convs
from torch import nn
from torch.export import Dim
from wrappers import Subclass

import fx_samepad
from benchmarks.converters import CONVERTERS, coreml_program, in_openvino
from fx_samepad import SamePadError
from fx_samepad.integrations.sizes.limits import find_limits

pytestmark = pytest.mark.filterwarnings(
    "ignore::fx_samepad.SamePadWarning", "ignore::torch.jit.TracerWarning"
)
RUNTIMES = ["onnx", "executorch", "openvino"]
LAST = torch.channels_last


def image(width, height=8, batch=1):
    return torch.randn(batch, 2, height, width)


def in_onnxruntime(data):
    session = onnxruntime.InferenceSession(data)
    (entry,) = session.get_inputs()
    return lambda x: torch.from_numpy(session.run(None, {entry.name: x.numpy()})[0])


def artefact(runtime, model, x, axes=None):
    shapes, file = axes and (axes,), io.BytesIO()
    if runtime == "traced":
        names = {"input_names": ["x"], "dynamic_axes": {"x": list(axes or ())}}
        fx_samepad.export_onnx(model, (x,), file, dynamo=False, **names)
    elif runtime == "onnx":
        fx_samepad.export_onnx(model, (x,), file, dynamic_shapes=shapes)
    else:
        program = fx_samepad.export(model, (x,), dynamic_shapes=shapes, target=runtime)
        return CONVERTERS[runtime](program).run
    return in_onnxruntime(file.getvalue())


def assert_limits(model, run, right, failing):
    assert_same(model, run, [image(width) for width in right])
    for width in failing:
        with pytest.raises(Exception, match=r"(?i)shape|method->"):
            run(image(width))


def after_site(function):
    return nn.Sequential(Subclass(2, 2, 3, 1), Apply(lambda _, x: function(x))).eval()


def short_branch():
    def forward(m, x):
        return m.conv(F.pad(x, (2, 0) if x.size(-1) < 8 else (1, 1))).relu()

    return between_convs(Apply(forward, conv=nn.Conv2d(2, 2, (1, 3))))


def by_parity():
    return after_site(lambda x: x.flip(-1) if x.size(3) % 2 else x + 1)


def asserting(x):
    torch._assert_scalar(x.size(3) <= 20, "too wide")
    return x + 1


WIDTH = Dim.DYNAMIC(max=64)
# A model, its open width, the widths at which it is right, and those at which it has to fail.
LIMITED = {
    "a proof's least size": (short_branch, WIDTH, [8, 9, 30], [5, 7]),
    "the same behind a Dim's min": (short_branch, Dim("w", min=12, max=64), [12, 31], [5, 7]),
    "a parity": (by_parity, WIDTH, [10, 16], [9, 17]),
    "the same behind multiples": (by_parity, 2 * Dim("w", min=2, max=32), [10, 16], [9, 17]),
    "an assertion": (lambda: after_site(asserting), WIDTH, [5, 20], [21, 40]),
    "a branch that no trial shows": (
        lambda: after_site(lambda x: x.clamp(max=1e6) if x.size(3) > 20 else x + 0),
        WIDTH,
        [5, 20],
        [21],
    ),
    "one size below a Dim's min": (
        lambda: after_site(lambda x: x * 2 if x.size(3) == 11 else x + 1),
        Dim("w", min=12, max=64),
        [12, 40],
        [11],
    ),
}


@pytest.mark.parametrize("case", LIMITED)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_it_fails_outside_its_limits(runtime, case):
    build, width, right, failing = LIMITED[case]
    model = build()
    assert len(fx_samepad.explain(model)) > 0
    assert_limits(model, artefact(runtime, model, image(16), {3: width}), right, failing)


@pytest.mark.parametrize("case", ["a proof's least size", "a parity"])
def test_a_traced_onnx_file_fails_outside_its_limits(case):
    build, _, right, failing = LIMITED[case]
    model = build()
    assert_limits(model, artefact("traced", model, image(16), {3: "w"}), right, failing)


@pytest.mark.parametrize("case", ["a proof's least size", "a parity", "an assertion"])
def test_a_stored_program_hands_its_limits_on(case):
    build, width, right, failing = LIMITED[case]
    model, stored = build(), io.BytesIO()
    torch.export.save(fx_samepad.export(model, (image(16),), dynamic_shapes=({3: width},)), stored)
    written = fx_samepad.export_onnx(torch.export.load(stored))
    assert_limits(model, in_onnxruntime(written.model_proto.SerializeToString()), right, failing)


def test_the_onnx_check_outlives_an_optimizer_and_openvino(tmp_path):
    import openvino

    model, path = by_parity(), tmp_path / "model.onnx"
    written = fx_samepad.export_onnx(model, (image(16),), path, dynamic_shapes=({2: "h", 3: "w"},))
    written.optimize()
    optimized = in_onnxruntime(written.model_proto.SerializeToString())
    for run in (optimized, in_openvino(openvino.convert_model(path)).run):
        assert_limits(model, run, [10, 16], [9])


def test_the_greatest_size_of_a_proof():
    def forward(m, x):
        frames = torch.ceil(x.size(-1) / m.stride).to(torch.int64)
        return m.conv(F.pad(x, (1, frames * m.stride - x.size(-1))))

    model = Apply(forward, conv=nn.Conv1d(1, 1, 3, 2)).eval()
    model.register_buffer("stride", torch.tensor(2))
    (row,) = fx_samepad.explain(model)
    most = int(row.holds_for.rpartition("<= ")[2])
    run = artefact("onnx", model, torch.randn(1, 1, 16), {2: "n"})
    assert_same(model, run, [torch.randn(1, 1, 21)])
    with pytest.raises(Exception, match="size_check"):
        run(torch.zeros(1, 1, most + 1))


@pytest.mark.parametrize("runtime", ["onnx", "openvino"])
def test_limits_that_nothing_rests_on_are_not_checked(runtime):
    model = between_convs(Subclass(2, 2, 3, 2))
    run = artefact(runtime, model, image(16), {3: 2 * Dim("w", min=4, max=16)})
    assert_limits(model, run, [1, 2, 5, 17, 70], [])


def test_the_check_of_multiples_leaves_one_delegate():
    model = between_convs(nn.Sequential(Subclass(2, 2, 3, 2), Subclass(2, 2, 3, 3)))
    shapes = ({2: 6 * Dim("h", min=1, max=8), 3: 6 * Dim("w", min=1, max=8)},)
    program = fx_samepad.export(model, (image(18, 12),), dynamic_shapes=shapes, target="executorch")
    converted = CONVERTERS["executorch"](program)
    assert (converted.delegates, converted.ops) == (1, {"aten.view_copy.default": 1})
    for shape in [(19, 12), (18, 13), (20, 14)]:
        with pytest.raises(RuntimeError, match="execute"):
            converted.run(image(*shape))
    assert_same(model, converted.run, [image(18, 12), image(24, 30)])


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_sizes_that_the_model_took_to_be_equal(runtime):
    model = after_site(lambda x: x + 1 if x.size(2) == x.size(3) else x * 2)
    side = Dim("side", max=64)
    run = artefact(runtime, model, image(12, 12), {2: side, 3: side})
    assert_limits(model, run, [8], [7, 9])


@pytest.mark.parametrize(
    ("runtime", "axes"), [("openvino", None), ("openvino", {3: WIDTH}), ("executorch", {3: WIDTH})]
)
def test_an_axis_that_is_not_open_is_checked(runtime, axes):
    model = between_convs(Subclass(2, 2, 3, 2))
    run = artefact(runtime, model, image(16), axes)
    assert_same(model, run, [image(16)])
    with pytest.raises(RuntimeError, match=r"(?i)shape|execute"):
        run(image(16, height=7))


def test_executorch_checks_a_batch_that_the_model_read():
    model = after_site(lambda x: x / x.size(0))
    run = artefact("executorch", model, image(16, batch=2), {2: WIDTH, 3: WIDTH})
    assert_same(model, run, [image(9, batch=2)])
    with pytest.raises(RuntimeError, match="execute"):
        run(image(9))


def test_core_ml_gets_a_range_for_a_bound():
    program = fx_samepad.export(
        short_branch(), (image(16),), dynamic_shapes=({3: WIDTH},), target="coreml"
    )
    (entry,) = coreml_program(program).functions["main"].input_types
    width = entry.shape.shape[3]
    assert (width.lower_bound, width.upper_bound) == (8, 64)


@pytest.mark.parametrize("width", [WIDTH, 2 * Dim("w", min=2, max=32)])
def test_core_ml_keeps_the_check_of_a_remainder(width):
    program = fx_samepad.export(
        by_parity(), (image(16),), dynamic_shapes=({3: width},), target="coreml"
    )
    (reshape,) = coreml_program(program).find_ops(op_type="reshape")
    steps, pending = set(), [reshape.shape.op]
    while pending:
        steps.add((op := pending.pop()).op_type)
        pending += [x.op for x in op.get_flattened_inputs() if x.op]
    assert {"shape", "floor_div"} <= steps


@pytest.mark.parametrize("build", [short_branch, by_parity])
def test_litert_gets_no_program_with_a_limit(build):
    with pytest.raises(SamePadError, match=r"LiteRT checks no sizes.*fixed size, such as .* = 16"):
        fx_samepad.export(build(), (image(16),), dynamic_shapes=({3: WIDTH},), target="litert")


def test_a_limit_that_has_no_check_in_integers_is_refused():
    model = after_site(lambda x: x + 1 if x.size(3) ** 0.5 > x.size(2) * 0.3 else x)
    with pytest.raises(SamePadError, match="cannot be checked in integers"):
        artefact("openvino", model, image(16), {2: Dim.DYNAMIC, 3: Dim.DYNAMIC})


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("weights", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("axes", [None, {2: WIDTH, 3: WIDTH}, {3: 2 * Dim("w", min=2, max=32)}])
def test_channels_last(runtime, weights, axes):
    model = nn.Sequential(Subclass(2, 3, 3, 2), nn.ReLU(), Subclass(3, 2, 5, 3)).eval()
    x = image(16, 12).contiguous(memory_format=LAST)
    run = artefact(runtime, model.to(memory_format=weights), x, axes)
    assert_same(model, run, [x, *[image(22, 12).contiguous(memory_format=LAST)] * bool(axes)])


@pytest.mark.parametrize("weights", [torch.contiguous_format, LAST])
def test_executorchs_own_kernels_get_no_channels_last_tensor(weights):
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    model = nn.Sequential(Subclass(2, 3, 3, 2), Subclass(3, 2, 4, 1)).to(memory_format=weights)
    x = image(16) if weights is LAST else image(16).contiguous(memory_format=LAST)
    program = fx_samepad.export(model, (x,), target="executorch")
    assert count(program, "pad") == 2
    assert program.module()(x).is_contiguous(memory_format=LAST)
    loaded = Runtime.get().load_program(to_edge_transform_and_lower(program).to_executorch().buffer)
    method = loaded.load_method("forward")
    assert_same(model, lambda x: method.execute([x])[0], [x])


@pytest.mark.parametrize("runtime", [*RUNTIMES, "coreml"])
def test_an_example_with_other_strides(runtime):
    model, x = between_convs(Subclass(2, 2, 3, 2)), image(12, 32)[:, :, ::2].transpose(2, 3)
    run = artefact(runtime, model, x, {2: WIDTH, 3: WIDTH})
    if run:
        assert_same(model, run, [x.contiguous(), image(9, 11)])


@pytest.mark.parametrize("runtime", [*RUNTIMES, "traced"])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_a_divisor_is_heeded(runtime, ceil_mode):
    pool = nn.AvgPool2d((3, 2), (2, 3), 1, ceil_mode, divisor_override=5)
    site = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.AvgPool2d(3, 1, divisor_override=2))
    model = nn.Sequential(site, pool).eval()
    run = artefact(runtime, model, image(16), {2: WIDTH, 3: WIDTH})
    assert_same(model, run, [image(width, width + 3) for width in range(9, 15)])


class CheckingItsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = Subclass(2, 2, 3, 2)
        self.register_buffer("left", torch.tensor([1, 2]))

    def forward(self, x):
        torch._assert_async(self.left.reshape(-1)[1].to(torch.int32) == 2, "changed")
        return self.conv(x)


@pytest.mark.parametrize("runtime", [*RUNTIMES, "coreml"])
def test_a_check_of_a_buffer_reaches_no_converter(runtime):
    model, x = CheckingItsBuffer().eval(), image(16)
    if run := artefact(runtime, model, x):
        assert_same(model, run, [x])


@pytest.mark.parametrize("grad", [torch.enable_grad, torch.no_grad])
def test_a_check_of_a_buffer_is_settled_first(grad):
    model, x = Apply(lambda m, x: grad()(m.part)(x), part=CheckingItsBuffer()), image(16)
    code = [
        fx_samepad.export(model, (x,), target=name).graph_module for name in ("torch", "litert")
    ]
    kept, dropped = (gm.print_readable(print_output=False) for gm in code)
    assert "aten._assert_async" in kept
    assert not [op for op in ("_assert", "eq", "select", "reshape") if f"aten.{op}" in dropped]
    model.part.left += 1
    with pytest.raises(SamePadError, match="left, and they fail that check"):
        fx_samepad.export(model, (x,), target="litert")


def right_widths(model, run, widths):
    """The widths at which it runs. It has to be right at each of them."""
    right = []
    for width in widths:
        x = image(width)
        try:
            y = run(x)
        except Exception:
            continue
        torch.testing.assert_close(y, model(x))
        right.append(width)
    return right


@pytest.mark.parametrize("route", ["module", "named", "stored"])
def test_a_size_that_the_onnx_exporter_freezes_later(route):
    model = after_site(lambda x: F.adaptive_avg_pool2d(x, 4))
    source, shapes = model, ({3: Dim("w", max=64) if route == "named" else "w"},)
    if route == "stored":
        program = fx_samepad.export(model, (image(16),), dynamic_shapes=({3: WIDTH},))
        torch.export.save(program, stored := io.BytesIO())
        source, shapes = torch.export.load(stored), None
    with pytest.warns(fx_samepad.SamePadWarning, match="narrowed"):
        written = fx_samepad.export_onnx(source, (image(16),), dynamic_shapes=shapes)
    run = in_onnxruntime(written.model_proto.SerializeToString())
    assert 16 in right_widths(model, run, [8, 16, 17, 20, 32])


def test_a_stored_program_keeps_its_guards_for_a_second_file():
    model = after_site(lambda x: F.adaptive_avg_pool2d(x + (1 if x.size(2) % 2 else 2), (None, 4)))
    program = fx_samepad.export(model, (image(16),), dynamic_shapes=({2: WIDTH, 3: WIDTH},))
    torch.export.save(program, stored := io.BytesIO())
    loaded = torch.export.load(stored)
    before = find_limits(loaded, None).conditions
    loaded.run_decompositions(
        torch._decomp.get_decompositions([torch.ops.aten._adaptive_avg_pool2d])
    )
    assert set(before) <= set(find_limits(loaded, None).conditions)


@pytest.mark.parametrize("axis", [0, 3])
def test_an_axis_that_export_fixed_is_a_number_in_the_file(axis):
    model, x = after_site(lambda x: x / (int(x.size(3)) if axis else len(x))), image(16, batch=2)
    written = fx_samepad.export_onnx(model, (x,), dynamic_shapes=({axis: Dim.AUTO},))
    (entry,) = written.model_proto.graph.input
    assert [dim.dim_value for dim in entry.type.tensor_type.shape.dim] == list(x.shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[..., : min(x.size(3), 20)],
        lambda x: F.pad(x, (0, math.ceil(x.size(3) / 2))),
        lambda x: x * torch.tensor([x.size(3)]),
        lambda x: x.split(10, dim=-1)[-1] if x.isfinite().all() else x,
        lambda x: x / len(x[0, 0, 0]) if x.isfinite().all() else x,
    ],
)
def test_a_trace_that_freezes_a_size_is_refused(function):
    with pytest.raises(SamePadError, match=r"test_limits.py:\d+ takes from a size.*fixed size"):
        artefact("traced", after_site(function), image(16), {3: "w"})


@pytest.mark.parametrize(
    ("function", "right"),
    [
        (lambda x: x[..., : min(x.size(3), 100)], {5, 16, 100}),
        (lambda x: x.chunk(3, -1)[-1], {16}),
        (lambda x: F.pad(x, (0, -(-x.size(3) // 3))) * (-7 // x.size(3)), {2, 4, 5, 16, 100, 101}),
        # torch.export fails on this one, so the trace alone has to show the limits.
        (lambda x: x.chunk(3, -1)[-1] if x.isfinite().all() else x, {5, 16, 100}),
        (lambda x: x * len(f"{x.shape}"[:1]) if x.size(1) == 2 else x, {2, 4, 5, 16, 100, 101}),
    ],
)
def test_a_traced_file_is_right_or_fails(function, right):
    model = after_site(function)
    run = artefact("traced", model, image(16), {3: "w"})
    assert right <= set(right_widths(model, run, [2, 4, 5, 16, 100, 101]))
