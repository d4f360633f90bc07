"""What the user's code does stays done: its checks, its branches on a tracer, and its aliases."""

import copy
import functools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from checks import DYNAMIC, Apply, assert_same, count, export, is_plain_torch, pads_run, scripted
from torch import nn
from torch.compiler import is_exporting as exporting
from torch.onnx._internal.exporter import _flags as onnx_flags

import fx_samepad

pytestmark = pytest.mark.usefixtures("proved_code")


def require(condition):
    if not condition:
        raise ValueError("not this size")


# pytest would rewrite an `assert` in this file.
asserting = {}
exec("def check(x): assert x.size(-1) >= 7, f'too short: {x.shape}'", asserting)


CHECKS = {
    "even": lambda x: require(x.shape[-1] % 2 == 0),
    "truth of a remainder": lambda x: require(not x.shape[-1] % 4),
    "assert": asserting["check"],
    "torch._assert": lambda x: torch._assert(x.size(-1) <= 11, "too long"),
    "both": lambda x: require(x.size(-1) % 2 == 0 and x.size(0) == 2),
    "either": lambda x: require(x.size(-1) % 3 == 0 or x.size(-1) > 10),
    "rank": lambda x: require(x.dim() == 3),
    "two sizes": lambda x: require(x.size(0) < x.size(-1) - 5),
    "ceil": lambda x: require(math.ceil(x.size(-1) / 4) == 3),
    "lookup": lambda x: {0: 1, 1: 1}[x.size(-1) % 3],
}
SOUNDS = [torch.randn(*front, 2, n) for n in range(4, 14) for front in ([], [2], [3])]


def outcome(model, x):
    try:
        return model(x)
    except Exception as error:
        return error


def assert_rejects_alike(model, converted, inputs=SOUNDS, same_error=False):
    rejected = 0
    for x in inputs:
        expected, actual = outcome(model, x), outcome(converted, x)
        if torch.is_tensor(expected):
            torch.testing.assert_close(actual, expected)
        else:
            rejected += 1
            assert isinstance(actual, Exception), x.shape
            assert not same_error or repr(actual) == repr(expected)
    assert 0 < rejected < len(inputs)


def checked(check, late=False):
    def forward(m, x):
        if not m.late:
            m.check(x)
        y = m.conv(F.pad(x, (1, 1)))
        if m.late:
            m.check(y)
        return y.relu()

    return nn.Sequential(Apply(forward, conv=nn.Conv1d(2, 2, 3), check=check, late=late))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("name", CHECKS)
def test_a_check_on_sizes_is_kept(name, late):
    model = checked(CHECKS[name], late)
    converted = fx_samepad.transform(model, strict=True)
    assert_rejects_alike(model, converted, same_error=True)
    accepted = next(x for x in SOUNDS if torch.is_tensor(outcome(model, x)))
    assert pads_run(converted, accepted) == 0
    gm = fx_samepad.symbolic_trace(model)
    assert is_plain_torch(gm) and count(gm, "pad") == 0
    for graph in (gm, *scripted(gm)):
        assert_rejects_alike(model, graph)


@pytest.mark.parametrize("name", ["even", "assert", "either"])
def test_a_check_on_sizes_is_kept_by_export_and_compile(name):
    model, batched = checked(CHECKS[name]), [x for x in SOUNDS if x.shape[:-2] == (2,)]
    program = fx_samepad.export(model, (batched[-2],), dynamic_shapes=({2: DYNAMIC},))
    assert count(program, "pad") == 0
    assert_rejects_alike(model, program.module(), batched)
    torch.compiler.reset()
    compiled = torch.compile(fx_samepad.transform(model), backend="eager")
    assert_rejects_alike(model, compiled, batched[:5], same_error=True)


def test_a_check_on_an_axis_that_is_counted_from_the_front():
    def forward(m, x):
        require(x.shape[1] == 2)
        x = F.pad(x, (1, 1))
        require(x.shape[1] == 2)
        return m.conv(x).relu()

    model = nn.Sequential(Apply(forward, conv=nn.Conv1d(2, 2, 3)))
    gm = fx_samepad.symbolic_trace(model, strict=True)
    assert count(gm, "pad") == 0
    assert_rejects_alike(model, gm, [*SOUNDS, torch.randn(2, 2)])


def test_a_program_checks_for_a_size_of_one():
    model = checked(lambda x: require(x.size(-1) > 1))
    program = fx_samepad.export(model, (torch.randn(2, 2, 8),), dynamic_shapes=({2: DYNAMIC},))
    assert_rejects_alike(model, program.module(), [torch.randn(2, 2, n) for n in (1, 2, 5)])


class Strict(nn.Conv1d):
    def forward(self, x):
        if x.shape[-1] % 2:
            raise ValueError("the length must be even")
        return super().forward(F.pad(x, (1, 1)))


def test_a_wrapper_with_a_check_keeps_it_when_stored_or_scripted():
    model = Strict(2, 2, 3)
    converted = fx_samepad.transform(model, strict=True)
    assert pads_run(converted, torch.randn(1, 2, 8)) == 0
    for form in (converted, pickle.loads(pickle.dumps(converted)), *scripted(converted)):
        assert_rejects_alike(model, form)


@pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning")
def test_a_check_in_one_mode_is_kept():
    def forward(m, x):
        require(not m.training or x.size(-1) % 2 == 0)
        return m.conv(F.pad(x, (1, 1)))

    model = nn.Sequential(Apply(forward, conv=nn.Conv1d(2, 2, 3)))
    for converted in (fx_samepad.transform(model), fx_samepad.symbolic_trace(model)):
        assert_rejects_alike(model.train(), converted.train())
        assert_same(model.eval(), converted.eval(), SOUNDS)


def by_export(model, x):
    return torch.export.export(model, (x,)).module()


def by_compile(model, _x):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)


def by_onnx_flag(model, _x):
    def run(x):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(onnx_flags, "_is_onnx_exporting", True)
            return model(x)

    return run


TRACERS = {
    "exporting": (lambda: torch.compiler.is_exporting(), by_export),
    "imported by name": (lambda: exporting(), by_export),
    "compiling": (lambda: torch.compiler.is_compiling(), by_compile),
    "jit.trace": (lambda: torch.jit.is_tracing(), lambda *call: torch.jit.trace(*call)),
    "onnx": (lambda: torch.onnx.is_in_onnx_export(), by_onnx_flag),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("changes", ["ops", "pads"])
@pytest.mark.parametrize("name", TRACERS)
def test_a_branch_on_a_tracer_is_kept(name, changes):
    asks, tracer = TRACERS[name]

    def forward(m, x):
        y = m.conv(F.pad(x, (2, 0) if m.changes == "pads" and m.asks() else (1, 1)))
        return y.sigmoid() if m.changes == "ops" and m.asks() else y

    model = nn.Sequential(Apply(forward, conv=nn.Conv1d(2, 2, 3), asks=asks, changes=changes))
    x = torch.randn(1, 2, 9)
    traced = tracer(model, x)(x)
    assert not torch.allclose(traced, model(x))
    converted = fx_samepad.transform(model, strict=True)
    assert pads_run(converted, x) == 0
    for form in (converted, fx_samepad.symbolic_trace(model)):
        assert_same(model, form, [x])
        torch.testing.assert_close(tracer(form, x)(x), traced)


class AsksInVain(nn.Conv1d):
    def forward(self, x):
        n = int(x.size(-1)) if torch.compiler.is_exporting() else x.size(-1)
        return super().forward(F.pad(x, (n % 2, 1)))


def test_a_question_that_changes_nothing_costs_no_conversion():
    model = AsksInVain(2, 2, 3, 2)
    converted = fx_samepad.transform(model, strict=True)
    assert type(converted) is fx_samepad.nn.Conv1d
    assert_same(model, converted, SOUNDS)


class ToEven(nn.Module):
    def forward(self, x):
        return F.pad(x, (0, 1)) if x.shape[-1] % 2 else x


class Doubles(nn.Module):
    def forward(self, x):
        return x.mul_(2)


def writes_to_the_pad(m, x):
    y = x * 2
    return m.conv(m.pad(y).relu_()).sum() + y.sum()


def writes_to_a_view(m, x):
    y = x * 2
    padded = (F.pad(y, (0, 1)) if x.size(-1) % 2 else y).transpose(0, 1)
    return m.conv(m.doubles(padded).transpose(0, 1)).sum() + y.sum()


@pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning")
@pytest.mark.parametrize("forward", [writes_to_the_pad, writes_to_a_view])
def test_a_skipped_pad_hands_on_the_tensor_itself(forward):
    block = Apply(forward, pad=ToEven(), doubles=Doubles(), conv=nn.Conv1d(2, 2, 2, 2))
    model, inputs = nn.Sequential(block), [torch.randn(1, 2, n) for n in (8, 9)]
    assert fx_samepad.transform(model)[0].pad(inputs[0]) is inputs[0]
    for converted in (fx_samepad.transform(model), fx_samepad.symbolic_trace(model)):
        assert_same(model, converted, inputs)
    for x in inputs:
        assert_same(model, fx_samepad.export(model, (x,)).module(), [x])


@pytest.mark.parametrize("wrap", [lambda conv: conv, nn.Sequential])
def test_a_caller_still_folds_a_pad_that_may_be_skipped(wrap):
    model = nn.Sequential(ToEven(), wrap(nn.Conv1d(2, 2, 2, 2)))
    (row,) = fx_samepad.explain(model)
    assert row.becomes == "constant pad"
    gm, batched = fx_samepad.symbolic_trace(model, strict=True), SOUNDS[1::3]
    assert is_plain_torch(gm)
    converted = fx_samepad.transform(model, strict=True)
    for form in (converted, gm, export(converted, batched[-1]).module()):
        assert_same(model, form, batched)


def test_a_pad_that_may_be_skipped_is_followed_out_of_its_parent():
    model = nn.Sequential(nn.Sequential(nn.ReLU(), ToEven()), nn.Conv1d(2, 2, 2, 2))
    assert len(fx_samepad.explain(model)) == 1
    gm = fx_samepad.symbolic_trace(model, strict=True)
    assert is_plain_torch(gm)
    assert_same(model, gm, SOUNDS)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.k = nn.Conv1d(2, 2, 3), 3

    @functools.cached_property
    def half_kernel(self):
        return self.k // 2

    def forward(self, x):
        return self.conv(F.pad(x, (self.half_kernel, self.half_kernel))).relu()


def test_the_first_call_fills_a_cached_property():
    model, x = Cached(), torch.randn(1, 2, 9)
    converted = fx_samepad.transform(copy.deepcopy(model), strict=True)
    assert_same(model, converted, [x])
    assert pads_run(converted, x) == 0
    model.k = converted.k = 5
    assert_same(model, converted, [x])
