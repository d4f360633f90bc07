"""Ordinary Python converts, under each tracer, and its side effects happen once."""

import contextlib
import copy
import functools
import linecache
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import wrappers
from checks import (
    DYNAMIC,
    Apply,
    assert_same,
    assert_same_gradients,
    count,
    images,
    pads_run,
    proofs_made,
)
from torch import nn
from wrappers import Block, pad_same

import fx_samepad

X = torch.randn(2, 2, 8, 9)


def centred(x):
    """A pad of one cell on each side, which stops a stock tracer."""
    return pad_same(x, 3, 1)


@contextlib.contextmanager
def scope():
    yield


class Scope:
    def __enter__(self):
        return 2

    def __exit__(self, *error):
        return False


def in_a_generator_block(m, x):
    with scope(), contextlib.nullcontext():
        return m.conv(centred(x))


def in_a_class_block(m, x):
    with Scope() as factor:
        return m.conv(centred(x)) * factor


def in_try_finally(m, x):
    try:
        return m.conv(centred(x))
    finally:
        x = None


def partly_without_gradients(m, x):
    with torch.no_grad():
        scale = m.conv(centred(x)).abs().mean()
    return m.conv(centred(x)) / scale


def starred(m, x):
    edge = x.new_zeros(*x.shape[:3], 1)
    return m.conv(F.pad(torch.cat([edge, x, edge], -1), (0, 0, 1, 1)))


class Pair(NamedTuple):
    output: torch.Tensor
    input: torch.Tensor


def doubling(forward):
    @functools.wraps(forward)
    def wrapper(*args, twice=True, **kwargs):
        return forward(*args, **kwargs) * (2 if twice else 1)

    return wrapper


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3)


class Decorated(Plain):
    @doubling
    def forward(self, x, shift=1.0):
        return self.conv(centred(x)) + shift


class Streamable(Plain):
    def forward(self, x, history=torch.empty(0, 0, 0, 0)):  # noqa: B008
        if history.size(3):
            assert history.size(3) == 2
            return self.conv(F.pad(torch.cat([history, x], 3), (0, 0, 1, 1)))
        return self.conv(centred(x))


class HidesBuiltins(Plain):
    def forward(self, input, /, type="tanh", *, max=torch.neg):
        return max(getattr(self.conv(centred(input)), type)())


def with_a_patched_conv():
    conv = nn.Conv2d(2, 2, 3)
    patch = lambda conv, x, weight, bias: F.conv2d(centred(x), weight, bias)  # noqa: E731
    conv._conv_forward = types.MethodType(patch, conv)
    return conv


def applying(function):
    return lambda: Apply(function, conv=nn.Conv2d(2, 2, 3))


def without_source():
    names = {"centred": centred}
    source = "def forward(m, x): return m.conv(centred(x)).relu() if x is not None else x"
    exec(compile(source, "<no source>", "exec"), names)
    assert not linecache.getlines(names["forward"].__code__.co_filename)
    return applying(names["forward"])()


CODE = {
    "a generator's block": applying(in_a_generator_block),
    "a class's block": applying(in_a_class_block),
    "try and finally": applying(in_try_finally),
    "no_grad": applying(partly_without_gradients),
    "a starred shape": applying(starred),
    "a named tuple": applying(lambda m, x: Pair(m.conv(centred(x)), x).output),
    "a decorator": Decorated,
    "a default that is a tensor": Streamable,
    "arguments named like builtins": HidesBuiltins,
    "a patched _conv_forward": with_a_patched_conv,
    "no source": without_source,
}


def compiled(model, graphs):
    def keep(gm, _):
        graphs.append(gm)
        return gm

    torch.compiler.reset()
    return torch.compile(model, backend=keep, fullgraph=True, dynamic=True)


def exported(model):
    return torch.export.export(model, (X,), dynamic_shapes=({2: DYNAMIC, 3: DYNAMIC},))


@pytest.mark.parametrize("case", CODE)
def test_it_converts_under_each_tracer(case):
    model, graphs = nn.Sequential(CODE[case]()), []
    assert {row.becomes for row in fx_samepad.explain(model)} == {"symmetric"}
    converted = fx_samepad.transform(model, strict=True)
    program, traced = exported(converted), fx_samepad.symbolic_trace(model, strict=True)
    for form in (converted, program.module(), traced, compiled(converted, graphs)):
        assert_same_gradients(model, form, images()[:2])
    assert [count(graph, "pad") for graph in (program, traced, *graphs)] == [0, 0, 0]


@pytest.mark.usefixtures("proved_code")
def test_each_call_is_proved_for_its_own_arguments():
    for model, calls in [
        (Decorated(), [{"twice": False}, {"shift": 3}]),
        (Streamable(), [{"history": torch.randn(2, 2, 8, 2)}, {"history": X[..., :0]}]),
        (HidesBuiltins(), [{"type": "relu"}, {"max": torch.exp}]),
    ]:
        converted = fx_samepad.transform(model, strict=True)
        assert type(converted) is not type(model)
        for kwargs in calls:
            torch.testing.assert_close(converted(X, **kwargs), model(X, **kwargs))
    with pytest.raises(AssertionError):
        fx_samepad.transform(Streamable())(X, history=X)


@pytest.mark.usefixtures("proved_code")
def test_a_named_tuple_is_returned_as_one():
    model = applying(lambda m, x: Pair(m.conv(centred(x)), x))()
    result = fx_samepad.transform(model, strict=True)(X)
    assert type(result) is Pair and result.input is X
    torch.testing.assert_close(result.output, model(X).output)


class Frozen(Plain):
    @torch.no_grad()
    def forward(self, x):
        return self.conv(centred(x))


def test_torchs_own_decorator_stays_in_force():
    model, graphs = Frozen(), []
    converted = fx_samepad.transform(model, strict=True)
    program = exported(converted)
    for form in (program.module(), compiled(converted, graphs)):
        assert_same(model, form, images()[:2])
        assert not form(X).requires_grad
    assert count(program, "pad") == count(graphs[0], "pad") == 0


def test_autocast_stays_in_force():
    def forward(m, x):
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            return m.conv(centred(x))

    model = applying(forward)()
    program = exported(fx_samepad.transform(model, strict=True))
    assert count(program, "pad") == 0
    torch.testing.assert_close(program.module()(X), model(X))


MODES = {
    "training": (lambda m, x: m.training, lambda model, x: model.eval()(x)),
    "a child's training": (lambda m, x: m.conv.training, lambda model, x: model.eval()(x)),
    "gradients": (lambda m, x: torch.is_grad_enabled(), torch.no_grad()(lambda f, x: f(x))),
    "dtype": (lambda m, x: x.dtype is torch.float32, lambda model, x: model.double()(x.double())),
    "rank": (lambda m, x: x.dim() == 4, lambda model, x: model(x[0])),
}


@pytest.mark.parametrize("mode", MODES)
def test_compiled_code_and_a_trace_follow_a_mode(mode):
    asks, call_otherwise = MODES[mode]

    def forward(m, x):
        return m.conv(centred(x)).tanh() if m.asks(m, x) else m.conv(pad_same(x, 5, 1))

    def build():
        torch.manual_seed(1)
        return nn.Sequential(Apply(forward, conv=nn.Conv2d(2, 2, 3), asks=asks))

    graphs = []
    with pytest.warns(fx_samepad.SamePadWarning) if mode in ("dtype", "rank") else scope():
        traced = fx_samepad.symbolic_trace(build())
    for form in (compiled(fx_samepad.transform(build(), strict=True), graphs), traced):
        model = build()
        torch.testing.assert_close(form(X), model(X))
        torch.testing.assert_close(call_otherwise(form, X), call_otherwise(model, X))
    assert [count(graph, "pad") for graph in graphs] == [0, 0]


CALLS = []


def prints(m):
    print("called")


def counts(m):
    m.calls += 1


def draws(m):
    random.random()


@pytest.mark.parametrize("effect", [prints, counts, draws, lambda m: CALLS.append(1)])
def test_a_side_effect_happens_once(effect, capsys):
    def forward(m, x):
        m.effect(m)
        return m.conv(F.pad(x, (0, 1) if x.size(-1) % 2 else (1, 1)))

    def effects_of(convert):
        model = convert(Apply(forward, conv=nn.Conv2d(2, 2, 3), effect=lambda m: None, calls=0))
        model.effect = effect
        random.seed(0)
        CALLS.clear()
        with proofs_made() as proofs:
            torch.export.export(model, (X,))
        return (capsys.readouterr().out, len(CALLS), random.random()), len(proofs)

    expected, _ = effects_of(lambda model: model)
    assert effects_of(fx_samepad.transform) == (expected, 1)


@pytest.mark.usefixtures("proved_code")
def test_threads_prove_at_once_and_nothing_is_patched():
    def prove(kernel):
        model, block = copy.deepcopy(original), copy.copy(converted)
        model.k = block.k = kernel
        start.wait()
        assert_same(model, block)
        assert vars(wrappers) == names
        return pads_run(block, X)

    original, names, start = Block(3, 1).eval(), dict(vars(wrappers)), threading.Barrier(4)
    converted = fx_samepad.transform(original, strict=True)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(prove, [5, 7, 9, 11])) == [0] * 4
