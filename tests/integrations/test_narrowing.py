"""Constraints that export puts on sizes which the user left open."""

import io
import itertools

import pytest
import sympy
import torch
import torch.nn.functional as F
from checks import Apply
from torch import nn
from torch.export import Dim
from torch.utils._sympy.functions import CeilToInt, FloorDiv, IntTrueDiv, Max, Min, PythonMod

import fx_samepad
from benchmarks import zoo
from fx_samepad import nn as layers
from fx_samepad.integrations.onnx.capture import capture_as_exporter
from fx_samepad.integrations.sizes.declared import OpenSizes, Origin
from fx_samepad.integrations.sizes.limits import find_limits
from fx_samepad.integrations.sizes.mismatch import mismatch


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Pair(nn.Module):
    def forward(self, x, y):
        return x + y if y.size(1) % 3 == 0 else x - y


def by_parity(x):
    return x + 1 if x.size(2) % 2 else x


def constraints(model, shapes, *args, **kwargs):
    args = args if args or kwargs else (torch.randn(2, 2, 8, 12),)
    sizes = OpenSizes(model, (args, kwargs), shapes)
    program = sizes.capture_without_limits(
        lambda shapes: capture_as_exporter(model, (args, kwargs), shapes)
    )
    origin = Origin(model, sizes, is_as_declared=False)
    found = find_limits(program, origin).narrowed(origin)
    return [bare(line.partition(", which")[0]) for line in found]


def bare(text):
    return "".join(letter for letter in text if letter not in "() ")


@pytest.mark.parametrize(
    ("function", "axis", "expected"),
    [
        (by_parity, "h", "h % 2 == 0"),
        (by_parity, Dim("h"), "h % 2 == 0"),
        (by_parity, Dim.AUTO, "x.size(2) % 2 == 0"),
        (lambda x: by_parity(F.avg_pool2d(x, 2)), "h", "h // 2 % 2 == 0"),
        (lambda x: x * 2 if x.size(2) > 500 else x, "h", "h <= 500"),
        (lambda x: x * 2 if x.size(2) > 500 else x, Dim("h"), "h <= 500"),
        (lambda x: x * 2 if x.size(2) == 11 else x, "h", "h != 11"),
        (lambda x: x / len(range(x.size(2))), Dim.AUTO, "x.size(2) == 8"),
        (lambda x: x.clone() if x.size(2) > 9 else x + 0, "h", "h <= 9"),
    ],
)
def test_a_constraint_is_named(function, axis, expected):
    assert constraints(Call(function), ({2: axis, 3: "w"},)) == [bare(expected)]


@pytest.mark.parametrize(
    ("model", "axis"),
    [
        (nn.Conv2d(2, 2, 5), "h"),
        (nn.PixelUnshuffle(2), "h"),
        (nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), Dim.AUTO),
        (Call(by_parity), 2 * Dim("half")),
        (Call(by_parity), Dim.STATIC),
        (Call(lambda x: x * 2 if x.size(2) > 20 else x), Dim("h", max=20)),
    ],
)
def test_what_the_model_or_the_user_rules_out_is_no_narrowing(model, axis):
    assert constraints(model, ({2: axis},)) == []


def test_inputs_that_must_agree_move_together():
    x = torch.randn(2, 6)
    shapes = {"x": {1: "a"}, "y": [None, "b"]}
    assert constraints(Pair(), shapes, y=x, x=x) in (["a%3==0"], ["b%3==0"])


def test_trying_sizes_leaves_the_model_and_the_random_numbers_alone():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout(), Call(by_parity))
    x = torch.randn(2, 2, 8, 12)
    before = torch.get_rng_state()
    assert constraints(model, ({2: "h"},), x) == ["h%2==0"]
    assert model[0].num_batches_tracked == 0 and torch.equal(before, torch.get_rng_state())


def test_export_onnx_warns_where_the_file_fails():
    model = nn.Sequential(layers.Conv2d(2, 2, 3, 1, "same"), Call(by_parity)).eval()
    with pytest.warns(fx_samepad.SamePadWarning, match=r"height % 2\)? == 0.*height=9") as caught:
        program = fx_samepad.export_onnx(
            model, torch.randn(2, 2, 8, 12), input_names=["x"], dynamic_axes={"x": {2: "height"}}
        )
    assert caught.pop(fx_samepad.SamePadWarning).filename == __file__
    odd = torch.randn(2, 2, 9, 12)
    with pytest.raises(Exception, match="size_check"):
        program(odd)


@pytest.mark.parametrize("stored", [False, True])
def test_a_program_with_a_guard_warns(stored):
    args = (torch.randn(2, 2, 8, 12),)
    program = torch.export.export(Call(by_parity), args, dynamic_shapes=({2: Dim.AUTO},))
    if stored:
        file = io.BytesIO()
        torch.export.save(program, file)
        program = torch.export.load(file)
    with pytest.warns(fx_samepad.SamePadWarning, match=r"size\(2\) % 2\)? == 0"):
        fx_samepad.export_onnx(program, dynamic_shapes=({2: "h"},))


@pytest.mark.parametrize("name", ["tf_efficientnet_b0", "mobilenet_v2"])
@pytest.mark.slow
def test_converted_classifiers_are_not_narrowed(name):
    model = fx_samepad.transform(zoo.build(name))
    assert constraints(model, ({0: "b", 2: "h", 3: "w"},), torch.randn(1, 3, 96, 96)) == []


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("route", ["module", "graph", "program", "TorchScript"])
def test_a_least_size_is_named(route):
    def forward(m, x):
        return m.conv(F.pad(x, (2, 2), "replicate" if x.size(-1) < 8 else "constant"))

    model, x = Apply(forward, conv=nn.Conv1d(2, 2, 5)).eval(), torch.randn(2, 2, 20)
    options = {"dynamic_shapes": ({2: Dim.DYNAMIC},)}
    if route == "graph":
        model = fx_samepad.symbolic_trace(model)
    elif route == "program":
        with pytest.warns(fx_samepad.SamePadWarning, match=">= 8"):
            model = fx_samepad.export(model, (x,), **options)
    elif route == "TorchScript":
        options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {2: "n"}}}
    with pytest.warns(fx_samepad.SamePadWarning, match=">= 8|8 <= "):
        fx_samepad.export_onnx(model, (x,), io.BytesIO(), **options)


@pytest.mark.parametrize(("stride", "is_captured_once"), [(1, True), (16, False)])
def test_a_least_size_of_a_proof_needs_no_second_capture(stride, is_captured_once):
    def forward(m, x):
        return m.conv(F.pad(x, (2, 2), "replicate" if x.size(-1) < 8 else "constant"))

    def count(module, args):
        calls.append(torch.compiler.is_exporting())

    calls = []
    model = nn.Sequential(Apply(forward, conv=nn.Conv1d(2, 2, 5)), nn.Conv1d(2, 2, 1, stride))
    model.eval().register_forward_pre_hook(count)
    sizes = ({2: Dim.DYNAMIC(min=3)},)
    with pytest.warns(fx_samepad.SamePadWarning, match=">= 8"):
        program = fx_samepad.export(model, (torch.randn(2, 2, 80),), dynamic_shapes=sizes)
    assert (sum(calls) == 1) == is_captured_once
    shortest = torch.randn(2, 2, 8)
    torch.testing.assert_close(program.module()(shortest), model(shortest))


def test_a_mismatch_is_zero_exactly_where_its_condition_holds():
    h, w = sympy.symbols("h w", integer=True, positive=True)
    terms = [
        FloorDiv(h - 7, 3),
        PythonMod(w - 2 * h, 5),
        (h - 4) * (w - 6),
        Max(h - 9, 3 - w),
        Min(h, w - 2) ** 2,
        CeilToInt(IntTrueDiv(h - 5, w)),
    ]
    relations = [sympy.Rel(term, 1, op) for term in terms for op in ("==", "!=", "<", ">=", ">")]
    for condition in [*relations, relations[0] | relations[7], relations[1] & relations[13]]:
        for values in itertools.product(range(1, 13), repeat=2):
            sizes = dict(zip((h, w), values, strict=True))
            expected = 0 if condition.subs(sizes) else 1
            assert mismatch([condition], sizes.__getitem__) == expected, (condition, sizes)


class Residual(nn.Module):
    """Its two branches have one size, which torch cannot prove."""

    def __init__(self):
        super().__init__()
        self.same = fx_samepad.nn.Conv2d(2, 2, 3, 2, "same")

    def forward(self, x):
        halves = [(size + size % 2) // 2 for size in x.shape[2:]]
        return self.same(x) + x.new_ones(halves)


def test_named_dims_survive_a_guard_that_holds_at_every_size():
    model, x = Residual(), torch.randn(1, 2, 32, 32)
    sizes = ({2: Dim("height", min=16, max=64), 3: Dim("width", min=16, max=64)},)
    with pytest.raises(Exception, match="Constraints violated"):
        torch.export.export(fx_samepad.transform(model), (x,), dynamic_shapes=sizes)
    program = fx_samepad.export(model, (x,), dynamic_shapes=sizes, strict=True).module()
    for side in range(16, 24):
        other = torch.randn(1, 2, side, 80 - side)
        torch.testing.assert_close(program(other), model(other))
    for side in (15, 65):
        with pytest.raises(AssertionError):
            program(torch.randn(1, 2, side, 32))


def test_a_named_dim_that_the_model_narrows_is_still_torchs_error():
    class ByParity(nn.Module):
        def forward(self, x):
            return 2 * x if x.size(-1) % 2 == 0 else x

    sizes = ({1: Dim("width", min=16, max=64)},)
    with pytest.raises(Exception, match="Constraints violated"):
        fx_samepad.export(ByParity(), (torch.randn(2, 32),), dynamic_shapes=sizes)
