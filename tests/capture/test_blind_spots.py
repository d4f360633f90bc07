"""Code that a proof could misread in silence. It has to be right, or else to stay as it is."""

import dataclasses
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


ONE = torch.ones(1)


@dataclasses.dataclass
class Settings:
    kernel: int = 3


class Asks(nn.Module):
    """Scales its result by the answer to a question about its second argument."""

    def __init__(self, question):
        super().__init__()
        self.conv, self.question = nn.Conv2d(2, 2, 3), question
        self.sizes, self.settings = [1], Settings()

    def forward(self, x, other):
        return convolved(self, x) * (2 if self.question(self, x, other) else 3)


def writes_in_place(m, x, other):
    before = after = x * 1
    after += 1
    return after is before


def without_source(text):
    return eval(text)


def attention_weights(m, x):
    return m.attention(*[x.flatten(2).mT] * 3, need_weights=False)[1]


# What the child asks, and what its parent passes.
QUESTIONS = {
    "own weight": (lambda m, x, w: w is m.conv.weight, lambda m, x: m.child.conv.weight),
    "no source": (
        without_source("lambda m, x, w: w is m.conv.weight"),
        lambda m, x: m.child.conv.weight,
    ),
    "no source, global": (without_source("lambda m, x, gain: gain is ONE"), lambda m, x: ONE),
    "global tensor": (lambda m, x, gain: gain is ONE, lambda m, x: ONE),
    "own list": (lambda m, x, sizes: sizes is m.sizes, lambda m, x: m.child.sizes),
    "own dataclass": (lambda m, x, given: given is m.settings, lambda m, x: m.child.settings),
    "same tensor": (lambda m, x, other: other is x, lambda m, x: x.contiguous()),
    "write": (writes_in_place, lambda m, x: None),
    "flag": (lambda m, x, flag: flag is True, lambda m, x: x.size(0) > 0),
    "flag of a tensor": (lambda m, x, _: x.is_floating_point() is True, lambda m, x: None),
    "callable": (lambda m, x, given: callable(given), lambda m, x: Settings()),
    "length": (lambda m, x, given: hasattr(given, "__len__"), lambda m, x: Settings()),
    "state": (lambda m, x, h: isinstance(h, tuple), lambda m, x: m.rnn(x.flatten(2).mT)[1]),
    "no weights": (lambda m, x, weights: weights is None, attention_weights),
}


@pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning")
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_about_an_argument_gets_its_real_answer(name):
    question, argument = QUESTIONS[name]
    children = {"rnn": nn.LSTM(2, 2), "attention": nn.MultiheadAttention(2, 1)}
    parent = Apply(lambda m, x: m.child(x, argument(m, x)), child=Asks(question), **children)
    model = nn.Sequential(parent)
    assert_same(model, fx_samepad.transform(model), INPUTS)
    assert_same(model, fx_samepad.symbolic_trace(model), INPUTS)


@pytest.mark.parametrize("is_own", [True, False])
def test_compiled_code_notices_that_it_is_given_its_own_weight(is_own):
    child, graphs = Asks(QUESTIONS["no source"][0]), []
    model = Apply(lambda m, x: m.child(x, m.child.conv.weight if is_own else x + 1), child=child)
    assert_same(model, plainly_compiled(fx_samepad.transform(model), graphs), INPUTS)
    assert count(graphs[0], "pad") == is_own


def test_a_test_of_stored_values_converts_beside_a_second_tensor():
    class Masked(nn.Conv2d):
        mode = Mode.SAME

        def forward(self, x, mask):
            is_masked = self.mode is Mode.SAME and mask is not None
            return super().forward(pad_same(x * mask if is_masked else x, 3, 1))

    model = Apply(lambda m, x: m.child(x, x + 1), child=Masked(2, 2, 3))
    assert_same(model, fx.symbolic_trace(fx_samepad.transform(model, strict=True)), INPUTS)


has_gradients = torch.is_grad_enabled


@pytest.mark.parametrize(
    "question", [lambda m, x, _: torch.is_grad_enabled(), lambda m, x, _: has_gradients()]
)
def test_a_child_that_asks_for_gradients_sees_its_parents_switch(question):
    def forward(m, x):
        with torch.no_grad():
            return m.child(x, None)

    model = nn.Sequential(Apply(forward, child=Asks(question)))
    traced = fx_samepad.symbolic_trace(model)
    with torch.enable_grad():
        torch.testing.assert_close(traced(X), model(X))


class Counts(nn.Module):
    """Keeps state, so that it is a leaf, and hands its arguments on."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, 0

    def forward(self, x, other):
        self.calls += 1
        return self.inner(x, other) + self.calls % 1


class HasOwnList(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = [1]

    def forward(self, x, sizes):
        return x * (2 if sizes is self.sizes else 3)


def test_a_module_inside_a_leaf_is_given_its_own_list():
    parent = Apply(lambda m, x: m.child(x, m.child.inner.sizes), child=Counts(HasOwnList()))
    traced = fx_samepad.symbolic_trace(nn.Sequential(parent))
    torch.testing.assert_close(traced(X), X * 2)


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
