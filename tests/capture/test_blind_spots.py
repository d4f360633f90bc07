"""Code that a proof could misread in silence. It has to be right, or else to stay as it is."""

import enum
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from checks import DYNAMIC, Apply, assert_same, assert_same_gradients, count, images
from torch import fx, nn
from wrappers import pad_same

import fx_samepad
from fx_samepad import SamePadError, SamePadWarning

pytestmark = pytest.mark.usefixtures("proved_code")

X = torch.randn(2, 2, 8, 9)
INPUTS = images([(8, 9), (9, 10)])
GAIN = 1.0
LOG = []


def applying(function, **attributes):
    return Apply(function, conv=nn.Conv2d(2, 2, 3), **attributes)


def convolved(m, x):
    return m.conv(pad_same(x, 3, 1))


def plainly_compiled(model, graphs=None):
    """No pass runs on the graph, so only a proof can take a pad out of it."""

    def keep(gm, _):
        if graphs is not None:
            graphs.append(gm)
        return gm

    torch.compiler.reset()
    return torch.compile(model, backend=keep, fullgraph=True, dynamic=True)


def pads_by_an_empty_slice(m, x):
    rest = x[..., x.size(-1) // 2 * 2 :]
    return m.conv(F.pad(x, (1, 1 + min(rest.size(-1), 1))))


class Gain:
    def __mul__(self, other):
        return 2.5 * other


def swallows_an_error(m, x):
    try:
        gain = x.shape.numel()
    except AttributeError:
        gain = 1
    return convolved(m, x) * gain


class OddKernel:
    def __init__(self, size):
        self.size = size

    size = property(lambda self: self.odd, lambda self, size: setattr(self, "odd", size | 1))


class Mode(enum.Enum):
    SAME = 1

    def gain(self):
        return GAIN

    def logged(self):
        LOG.append(self)
        return 1


class Geometry(NamedTuple):
    kernel: int

    @property
    def gain(self):
        return GAIN * self.kernel


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (pads_by_an_empty_slice, "does not follow the size's remainder"),
        (swallows_an_error, "it catches errors"),
        (lambda m, x: m.conv(pad_same(x, OddKernel(2).size, 1)), "the setter of size"),
        (lambda m, x: convolved(m, x) * Mode.SAME.logged(), "Mode.logged"),
        (lambda m, x: (convolved(m, x), LOG), "returns a list that it did not make"),
    ],
)
def test_it_is_refused(function, reason):
    LOG.clear()
    with pytest.raises(SamePadError, match=reason):
        fx_samepad.transform(applying(function), strict=True)
    assert LOG == []


def test_a_graph_rejects_an_empty_argument_that_the_code_treats_apart():
    class Cached(nn.Conv2d):
        def forward(self, x, cache):
            x = torch.cat([cache, x], -1) if cache.size(-1) else x
            return super().forward(pad_same(x, 3, 1))

    model = Cached(2, 2, 3)
    converted = fx_samepad.transform(model, strict=True)
    traced = fx.symbolic_trace(converted)
    torch.testing.assert_close(traced(X, X), model(X, X))
    torch.testing.assert_close(converted(X, X[..., :0]), model(X, X[..., :0]))
    with pytest.raises(AssertionError, match=r"cache.size\(-1\) >= 1"):
        traced(X, X[..., :0])


def test_a_child_with_a_call_of_its_own_does_not_get_anothers_proof():
    class Shifted(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x + 1)

    def forward(m, x):
        return m.block(pad_same(x, 3, 1))

    blocks = [Apply(forward, block=kind(nn.Conv2d(2, 2, 3))) for kind in (nn.Sequential, Shifted)]
    model = nn.Sequential(*blocks)
    converted = fx_samepad.transform(model, strict=True)
    assert_same(model, converted, INPUTS)
    assert_same(model, plainly_compiled(converted), INPUTS)


def test_an_operator_of_the_users_is_followed():
    model = applying(lambda m, x: convolved(m, x) * (m.gain * 2), gain=Gain())
    assert_same(model, fx.symbolic_trace(fx_samepad.transform(model, strict=True)), INPUTS)


class TakesASize(nn.Conv2d):
    def forward(self, x, size):
        y = super().forward(pad_same(x, 3, 1))
        return y * (2 if isinstance(size, torch.Size) else 3 if torch.is_tensor(size) else 4)


def test_a_size_among_the_arguments_keeps_its_type():
    model = Apply(lambda m, x: m.child(x, x.shape), child=TakesASize(2, 2, 3))
    converted = fx_samepad.transform(model, strict=True)
    program = torch.export.export(converted, (X,), dynamic_shapes=({2: DYNAMIC, 3: DYNAMIC},))
    assert count(program, "pad") == 0
    assert_same(model, program.module(), INPUTS)


def test_a_module_whose_traced_call_has_no_proof_becomes_a_leaf():
    model = Apply(lambda m, x: m.child(x, x.size(-1)), child=TakesASize(2, 2, 3))
    with pytest.warns(SamePadWarning, match="for which it has no proof"):
        assert_same(model, fx_samepad.symbolic_trace(model), INPUTS)


@pytest.mark.parametrize(
    "gain", [lambda m: Mode.SAME.gain(), lambda m: m.geometry.gain, lambda m: m.held[0].gain()]
)
def test_a_global_behind_an_enum_or_a_named_tuple_is_followed(gain, monkeypatch):
    def forward(m, x):
        return convolved(m, x) * m.gain(m)

    model, graphs = applying(forward, gain=gain, geometry=Geometry(3), held=(Mode.SAME,)), []
    compiled = plainly_compiled(fx_samepad.transform(model, strict=True), graphs)
    compiled(X)
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 2.0)
    assert_same(model, compiled, [X])
    assert [count(graph, "pad") for graph in graphs] == [0, 0]


def test_a_function_that_gets_other_code_is_followed(monkeypatch):
    model = applying(lambda m, x: convolved(m, x).relu())
    compiled = plainly_compiled(fx_samepad.transform(model, strict=True))
    compiled(X)
    monkeypatch.setattr(convolved, "__code__", (lambda m, x: m.conv(x)).__code__)
    assert_same(model, compiled, [X])


def test_a_set_is_guarded_in_one_graph():
    def forward(m, x):
        return convolved(m, x) * (2 if "same" in m.modes else 3)

    model, graphs = applying(forward, modes={"same", "causal"}), []
    converted = fx_samepad.transform(model, strict=True)
    compiled = plainly_compiled(converted, graphs)
    assert_same(model, compiled, [X])
    model.modes = converted.modes = {"valid", "causal"}
    assert_same(model, compiled, [X])
    assert count(graphs[0], "pad") == 0


def test_stock_fx_keeps_a_block_without_gradients():
    def forward(m, x):
        with torch.no_grad():
            scale = x.abs().mean()
        return convolved(m, x) / scale

    model = applying(forward)
    assert_same_gradients(model, fx.symbolic_trace(fx_samepad.transform(model, strict=True)))


class InBfloat16(nn.Conv2d):
    @torch.autocast("cpu", dtype=torch.bfloat16)
    def forward(self, x):
        return super().forward(pad_same(x, 3, 1))


def test_autocast_as_a_decorator_stays_in_force():
    model, graphs = InBfloat16(2, 2, 3), []
    converted = fx_samepad.transform(model, strict=True)
    program = torch.export.export(converted, (X,))
    for form in (program.module(), plainly_compiled(converted, graphs)):
        torch.testing.assert_close(form(X), model(X))
    assert count(program, "pad") == count(graphs[0], "pad") == 0
    with pytest.raises(fx.proxy.TraceError):  # it would drop the switch
        fx.symbolic_trace(converted)
