"""`fx_samepad.compile`, and the torch.compile backend."""

import math
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from checks import (
    Apply,
    assert_same_gradients,
    by_dynamo,
    compiled_graphs,
    count,
    images,
    saved_bytes,
    targets,
)
from torch import nn
from torch._dynamo.utils import counters
from wrappers import Block, Pool, Subclass

import fx_samepad
from fx_samepad import SamePadError, SamePadWarning
from fx_samepad.modules.conversion import conversion_of

INPUTS = images([(n, n + 4) for n in range(32, 36)])


def net():
    return nn.Sequential(
        Subclass(2, 4, 3, 2), Subclass(4, 2, 5, 2), nn.Conv2d(2, 2, 3, padding="same"), Pool(3, 2)
    )


@pytest.mark.slow
def test_the_backend_is_registered_without_an_import():
    code = (
        "import torch\n"
        "model = torch.nn.Conv2d(2, 2, 4, padding='same'); x = torch.randn(1, 2, 7, 8)\n"
        "with torch.no_grad():\n"
        "    torch.testing.assert_close(torch.compile(model, backend='samepad')(x), model(x))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_inductor_matches_forward_and_backward():
    torch.compiler.reset()
    model = nn.Sequential(Subclass(2, 2, 3, 2, groups=2), Block())
    compiled = torch.compile(
        model, backend="samepad", fullgraph=True, options={"epilogue_fusion": False}
    )
    assert_same_gradients(model, compiled, INPUTS[:1])


@pytest.mark.parametrize("dynamic", [True, None])
@pytest.mark.slow
def test_it_adds_no_compile(dynamic):
    ours = compiled_graphs(net(), INPUTS, "auto", dynamic=dynamic)
    assert len(ours) <= len(compiled_graphs(net(), INPUTS, None, dynamic=dynamic))


# The op, its rank, kernel and stride, and the pad of each axis.
CROPPED = [
    ("Conv", 1, 3, 2, (1, 0)),
    ("Conv", 1, 5, 3, (2, 0)),
    ("Conv", 2, 3, 2, (0, 1)),
    ("Conv", 3, 3, 1, (2, 0)),
    ("MaxPool", 2, 6, 2, (1, 0)),
    ("MaxPool", 3, 4, 1, (1, 2)),
    ("MaxPool", 2, 4, 1, (1, 2)),
]


@pytest.mark.parametrize(("kind", "rank", "kernel", "stride", "pad"), CROPPED)
@pytest.mark.slow
def test_a_crop_follows_the_size_with_no_more_compiles(kind, rank, kernel, stride, pad):
    channels = (2, 2) if kind == "Conv" else ()
    fill = -math.inf if kind == "MaxPool" else 0
    op = getattr(nn, f"{kind}{rank}d")(*channels, kernel, stride)
    model = Apply(lambda m, x: m.op(F.pad(x, pad * rank, value=fill)), op=op)
    inputs = images([(n, n + 2 + n // 2, 23 - n)[:rank] for n in range(10, 15)])
    ours = compiled_graphs(model, inputs, "crop", inner="aot_eager")
    assert count(ours[-1], "pad") == 0 < count(ours[-1], "narrow")
    assert len(ours) <= len(compiled_graphs(model, inputs, None, inner="aot_eager"))


def test_dynamic_graphs_are_respelled():
    graphs, model = [], net()
    assert_same_gradients(model, by_dynamo(model, graphs), INPUTS)
    assert len(graphs) == 1 and count(graphs[0], "pad") == 3
    assert not {"ceil", "sym_max", "truediv"} & set(targets(graphs[0]))


def test_mode_and_options_reach_the_inner_backend():
    received = []

    def inner(gm, _, **keywords):
        received.append(keywords)
        return gm

    for keywords in ({"mode": "max-autotune"}, {"options": {"depth": 3}}):
        torch.compiler.reset()
        torch.compile(net(), backend=fx_samepad.backend(inner), **keywords)(INPUTS[0])
        assert received.pop() == keywords
    torch.compiler.reset()
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(net(), backend="samepad", options={"no_such_option": 1})(INPUTS[0])


def test_an_inner_backend_by_name():
    torch.compiler.reset()
    model = net()
    assert_same_gradients(
        model, torch.compile(model, backend=fx_samepad.backend("aot_eager")), INPUTS[:1]
    )
    with pytest.raises(ValueError, match="unknown inner backend 'fast'"):
        fx_samepad.backend("fast")
    with pytest.raises(ValueError, match="specialize_for"):
        fx_samepad.backend(specialize_for=(INPUTS[0],))


def pads_without_gradients(m, x):
    with torch.no_grad():
        x = F.pad(x, (1, 1, 1, 1))
    return m.conv(x)


def crops_without_gradients(m, x):
    y = m.up(x)
    with torch.no_grad():
        cropped = F.pad(y, (-1, -1, -1, -1))
    return m.conv(cropped)


@pytest.mark.parametrize("forward", [pads_without_gradients, crops_without_gradients])
def test_nothing_moves_out_of_no_grad(forward):
    model = Apply(forward, conv=nn.Conv2d(2, 2, 3), up=nn.ConvTranspose2d(2, 2, 3))
    (graph,) = compiled_graphs(model, INPUTS[:1], "auto")
    assert count(graph, "pad") == 1


def test_a_reset_reaches_the_inner_backend_once():
    class Inner:
        resets = 0

        def __call__(self, gm, _):
            return gm

        def reset(self):
            self.resets += 1

    torch.compiler.reset()
    inner = Inner()
    backend = fx_samepad.backend(inner)
    for resets in (1, 2):
        compiled = torch.compile(Subclass(2, 2, 3, 2), backend=backend, dynamic=False)
        for x in INPUTS[:2]:
            compiled(x)
        torch.compiler.reset()
        assert inner.resets == resets


class Keeping:
    """A backend that keeps each graph and its keywords, and runs the graph as it is."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs, self.keywords = [], []

    def __call__(self, gm, _, **keywords):
        self.graphs.append(gm)
        self.keywords.append(keywords)
        return gm


def test_compile_converts_first_and_hands_on_torchs_keywords():
    model, inner = net(), Keeping()
    compiled = fx_samepad.compile(
        model, backend=inner, dynamic=True, fullgraph=True, mode="max-autotune", uneven="pad"
    )
    assert type(compiled._orig_mod[0]) is fx_samepad.nn.Conv2d and type(model[0]) is Subclass
    assert_same_gradients(model, compiled, INPUTS)
    assert inner.keywords[0] == {"mode": "max-autotune"} and count(inner.graphs[0], "pad") == 3


@pytest.mark.parametrize(
    ("wrapper", "inner"),
    [("_TorchCompileInductorWrapper", "inductor"), ("_TorchCompileWrapper", "eager")],
)
def test_dynamic_reaches_the_inner_wrapper(wrapper, inner, monkeypatch):
    seen, call = [], getattr(torch, wrapper).__call__

    def noting(self, gm, inputs):
        if self.compiler_name != inner:
            return call(self, gm, inputs)
        seen.append(self.dynamic)
        return gm

    monkeypatch.setattr(getattr(torch, wrapper), "__call__", noting)
    for dynamic in (True, False, None):
        torch.compiler.reset()
        fx_samepad.compile(Subclass(2, 2, 3, 2), backend=inner, dynamic=dynamic)(INPUTS[0])
    assert seen == [True, False, None]


@pytest.mark.parametrize(
    ("options", "word"),
    [({"uneven": "crop"}, "narrow"), ({"uneven": "pad", "mirror": True}, "flip")],
)
def test_our_options_reach_the_backend(options, word):
    model = nn.Sequential(*(Subclass(2, 2, 3, 2) for _ in range(3)), nn.AdaptiveAvgPool2d(1))
    inner = Keeping()
    compiled = fx_samepad.compile(model, backend=inner, dynamic=False, **options)
    assert_same_gradients(model, compiled, images([(64, 64)]))
    assert count(inner.graphs[0], "pad") == 0 < count(inner.graphs[0], word)


def test_compile_in_place():
    model = net()
    with pytest.raises(RuntimeError, match="Either mode or options"):
        fx_samepad.compile(model, inplace=True, mode="default", options={})
    assert type(model[0]) is Subclass
    assert fx_samepad.compile(model, inplace=True)._orig_mod is model
    assert type(model[0]) is fx_samepad.nn.Conv2d


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"fulgraph": True}, TypeError, "unknown keyword 'fulgraph'.*mirror.*fullgraph"),
        ({"uneven": "both"}, ValueError, "uneven must be"),
        ({"strict": 1}, TypeError, "strict must be True or False"),
        ({"specialize_for": (INPUTS[0],)}, ValueError, "specialize_for does not apply"),
        ({"backend": "fast"}, ValueError, "unknown inner backend 'fast'"),
        ({"backend": 3}, TypeError, "a name or a callable, not int"),
    ],
)
def test_a_bad_keyword_raises_at_once(keywords, error, message):
    with pytest.raises(error, match=message):
        fx_samepad.compile(net(), **keywords)


def test_compile_takes_only_a_module_that_is_not_compiled():
    with pytest.raises(TypeError, match=r"For a function, use torch\.compile"):
        fx_samepad.compile(torch.relu)
    with pytest.raises(TypeError, match="compiled already"):
        fx_samepad.compile(fx_samepad.compile(net()))


def pads_by_a_square(m, x):
    return m.conv(F.pad(x, (0, x.size(-1) ** 2 // 500, 0, 0)))


def test_a_refusal_is_warned_once_at_the_callers_line():
    model, inner = Apply(pads_by_a_square, conv=nn.Conv2d(2, 2, 3)), Keeping()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = fx_samepad.compile(model, backend=inner)
        assert_same_gradients(model, compiled, INPUTS)
    assert [each.filename for each in caught if each.category is SamePadWarning] == [__file__]
    assert len(inner.graphs) > 1
    with pytest.raises(SamePadError, match="could not be converted"):
        fx_samepad.compile(model, strict=True)


def behind_relus(function):
    """Each relu saves its result, so a saved pad of it would be a second copy."""

    def block():
        return Apply(function, conv=nn.Conv1d(4, 4, 3), cache=nn.Buffer(torch.randn(2, 4, 2)))

    return nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU(), block(), nn.ReLU(), block())


def without_a_pad(m, x):
    return F.conv1d(x, m.conv.weight, m.conv.bias, padding=1)


SAVED_PADS = {
    "causal": lambda m, x: m.conv(F.pad(x, (2, 0))),
    "reflect": lambda m, x: m.conv(F.pad(x, (1, 1), "reflect")),
    "replicate": lambda m, x: m.conv(F.pad(x, (2, 0), "replicate")),
    "circular": lambda m, x: m.conv(F.pad(x, (1, 1), "circular")),
    "two pads": lambda m, x: m.conv(F.pad(F.pad(x, (1, 0), "reflect"), (0, 1))),
    "edge frames": lambda m, x: m.conv(torch.cat([x[..., :1].repeat(1, 1, 2), x], 2)),
    "a cache": lambda m, x: m.conv(torch.cat([m.cache, x], 2)),
}


@pytest.mark.parametrize("name", SAVED_PADS)
def test_backward_pads_again(name):
    torch.compiler.reset()
    model, x = behind_relus(SAVED_PADS[name]), torch.randn(2, 4, 1000)
    compiled = fx_samepad.compile(model, backend="aot_eager", uneven="pad", fullgraph=True)
    twins = saved_bytes(behind_relus(without_a_pad), x)
    assert saved_bytes(compiled, x) < 1.05 * twins < 1.5 * twins < saved_bytes(model, x)
    assert_same_gradients(model, compiled, [x])


@pytest.mark.slow
def test_the_cache_never_serves_a_graph_that_was_compiled_without_the_marks(tmp_path, monkeypatch):
    from torch._inductor.compile_fx import compile_fx

    def saved_with(backend):
        torch.compiler.reset()
        counters.clear()
        saved = saved_bytes(torch.compile(model, backend=backend), x)
        return saved, counters["aot_autograd"]["autograd_cache_hit"]

    def train_with(backend):
        torch.compiler.reset()
        torch.compile(model, backend=backend)(x).sum().backward()  # this fills the cache

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = behind_relus(SAVED_PADS["reflect"]), torch.randn(2, 4, 1000)
    ours = fx_samepad.backend(compile_fx)  # with no option of ours, only the tag tells them apart
    train_with(compile_fx)
    plain, plain_hits = saved_with(compile_fx)
    marked, marked_hits = saved_with(ours)
    assert (plain_hits, marked_hits) == (1, 0) and marked < plain
    train_with(ours)
    assert saved_with(ours) == (marked, 1)


SCALE = 0.5


class Scaled(nn.Module):
    """Its proof has a guard on a float in each place that one can come from."""

    shift = 0.25

    def __init__(self, fill):
        super().__init__()
        self.conv, self.norm, self.fill = nn.Conv1d(4, 4, 4), nn.LayerNorm(4), fill

    def forward(self, x):
        y = self.conv(F.pad(x, (1, 2 + x.size(-1) % 2), value=self.fill))
        return self.norm(y.mT).mT * SCALE + self.shift


def traces_of(model, x):
    """How often Dynamo traces the model in its first call."""
    torch.compiler.reset()
    graphs = []

    def counting(gm, inputs):
        graphs.append(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)

    with torch.no_grad():
        y = torch.compile(model, backend=counting, dynamic=True, fullgraph=True)(x)
        torch.testing.assert_close(y, model(x))
    return len(graphs)


@pytest.mark.parametrize("fill", [0.0, 1.5])
def test_a_float_makes_dynamo_start_over_no_more_often_than_in_the_original(fill):
    model, x = nn.Sequential(Scaled(fill), Scaled(fill)), torch.randn(1, 4, 40)
    converted = fx_samepad.transform(model)
    assert conversion_of(converted[0])
    assert traces_of(converted, x) <= traces_of(model, x)


def test_a_layer_alone_is_traced_once():
    layer = fx_samepad.nn.Conv1d(4, 4, 3, 2, "same")
    assert traces_of(nn.Sequential(layer), torch.randn(1, 4, 40)) == 1


def flattened(function):
    """Inductor splits a loop over these features by the 9 cells of each channel."""
    body = nn.Sequential(nn.Conv2d(1, 50, 2), nn.BatchNorm2d(50), nn.Flatten())
    return Apply(lambda m, x: function(m, m.body(x)), body=body, out=nn.Linear(50, 10)).eval()


def cropping():
    causal = fx_samepad.nn.Conv2d(1, 5, 3, padding="causal")
    return nn.Sequential(causal, nn.BatchNorm2d(5), nn.Flatten(), nn.Linear(80, 3)).eval()


NEGATIVE_PADS = {
    "before a linear": lambda: flattened(lambda m, y: m.out(F.pad(y, (0, -400)))),
    "before a relu": lambda: flattened(lambda m, y: F.pad(y, (0, -400, 1, 0), value=2).relu()),
    "by the size": lambda: flattened(lambda m, y: m.out(F.pad(y, (0, 50 - y.size(1))))),
    "circular": lambda: flattened(lambda m, y: F.pad(y, (0, -400), "circular").relu()),
    "circular, both ways": lambda: flattened(lambda m, y: F.pad(y, (3, -400), "circular").relu()),
    "reflect": lambda: flattened(lambda m, y: F.pad(y, (0, -400), "reflect").relu()),
    "in backward": lambda: Apply(
        lambda m, x: F.pad(m.out(x.flatten(1)), (0, 4, 0, 0)).sin(),
        out=nn.Linear(16, 6, False).requires_grad_(False),
    ),
    "our own crop": cropping,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NEGATIVE_PADS)
def test_inductor_gets_a_negative_pad_right(name):
    torch.compiler.reset()
    model, x = NEGATIVE_PADS[name](), torch.randn(3, 1, 4, 4, requires_grad=True)
    dynamic = name == "by the size"
    compiled = fx_samepad.compile(model, uneven="crop", dynamic=dynamic, fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=0)
    found, expected = (torch.autograd.grad(run(x).square().sum(), x) for run in (compiled, model))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_a_users_own_pass_still_runs_and_a_negative_pad_is_unfused():
    torch.compiler.reset()
    graphs = []
    model, x = NEGATIVE_PADS["before a linear"](), torch.randn(3, 1, 4, 4)
    options = {"post_grad_custom_pre_pass": lambda graph: graphs.append(graph)}
    with torch.no_grad():
        y = fx_samepad.compile(model, options=options)(x)
        torch.testing.assert_close(y, model(x), atol=1e-4, rtol=0)
    assert "unfused_pad" in str(graphs[0])
