"""What a mirrored graph returns has the original's gradients and memory format."""

import io

import pytest
import torch
import torch.nn.functional as F
from checks import DIALECTS, Apply, by_dynamo, count
from torch import nn

import fx_samepad
from fx_samepad import nn as same


def downs(channels, outputs, rank=2):
    conv = getattr(same, f"Conv{rank}d")
    return nn.Sequential(conv(channels, 32, 3, 2, "same"), conv(32, outputs, 3, 2, "same"))


def with_features(returned):
    def forward(m, x):
        y = m.first(x)
        features = returned(m, y)
        return m.last(m.wide(y)).mean((2, 3)).square().sum(), features

    members = {"first": downs(2, 4), "wide": nn.Conv2d(4, 64, 1), "last": downs(64, 3)}
    return Apply(forward, same=nn.Identity(), drop=nn.Dropout(), **members).double().eval()


RETURNED = {
    "itself": lambda m, y: y,
    "through contiguous": lambda m, y: y.contiguous(),
    "through modules": lambda m, y: m.drop(m.same(y)),
    "written in place": lambda m, y: F.relu(y, inplace=True),
}


def by_grad(score, features):
    return torch.autograd.grad(score + features.sum(), features, allow_unused=True)[0]


def by_retain_grad(score, features):
    features.retain_grad()
    score.backward()
    return features.grad


def by_hook(score, features):
    seen = []
    features.register_hook(seen.append)
    score.backward()
    return seen


@pytest.mark.parametrize("dialect", ["trace", "static", "dynamo"])
@pytest.mark.parametrize("returned", RETURNED)
def test_grad_cam_through_a_returned_map(returned, dialect):
    model, graphs = with_features(RETURNED[returned]), []
    batches = [torch.randn(2, 2, *size, dtype=torch.float64) for size in ((32, 48), (37, 34))]
    if dialect == "dynamo":
        mirrored = torch.compile(model, backend=keeping(graphs), fullgraph=True, dynamic=False)
    else:
        mirrored = DIALECTS[dialect](model, batches[0], mirror=True)
    for x in batches[: 2 if dialect == "trace" else 1]:
        for gradient in (by_grad, by_retain_grad, by_hook):
            torch.testing.assert_close(gradient(*mirrored(x)), gradient(*model(x)))
    assert count(graphs[0] if graphs else mirrored, "flip")


def keeping(graphs):
    torch.compiler.reset()
    return fx_samepad.backend(lambda gm, _: graphs.append(gm) or gm, uneven="pad", mirror=True)


def test_a_program_that_is_mirrored_for_inference_raises_under_autograd():
    model, x = with_features(RETURNED["itself"]), torch.randn(2, 2, 32, 48, dtype=torch.float64)
    program, file = torch.export.export(model, (x,)), io.BytesIO()
    with torch.no_grad():
        mirrored = fx_samepad.transform(program, mirror=True)
    assert 0 < count(mirrored, "flip") < count(fx_samepad.transform(program, mirror=True), "flip")
    torch.export.save(mirrored, file)
    file.seek(0)
    for form in (mirrored, torch.export.load(file), fx_samepad.transform(mirrored)):
        with torch.no_grad():
            torch.testing.assert_close(form.module()(x), model(x))
        with pytest.raises(RuntimeError, match=r"mirrored under torch.no_grad.*first\.1"):
            form.module()(x)
    torch.testing.assert_close(mirrored.run_decompositions().module()(x), model(x))


def test_the_backend_adds_no_flip_for_gradients_under_no_grad():
    model, graphs = with_features(RETURNED["itself"]), []
    compiled = torch.compile(model, backend=keeping(graphs), fullgraph=True, dynamic=False)
    x = torch.randn(2, 2, 32, 48, dtype=torch.float64)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            torch.testing.assert_close(compiled(x), model(x))
    assert 0 < count(graphs[0], "flip") == count(graphs[1], "flip") - 1


def layouts(channels, size):
    for batch in (1, 3):
        x = torch.randn(batch, channels, *size)
        yield x
        yield x.movedim(1, -1).contiguous().movedim(-1, 1)
    yield x[:1].expand_as(x)
    yield x[0].movedim(0, -1).contiguous().movedim(-1, 0).expand_as(x)


STEMS = {
    "a conv": lambda m, x: m.net(x),
    "a pointwise op": lambda m, x: m.net(x * 2),
    "a view": lambda m, x: m.net(x[:, :]),
    "an expand of its own": lambda m, x: m.net(x[:1].expand(2, *[-1] * (m.rank + 1))),
    "a conv and a sum": lambda m, x: m.net(x + m.blur(x)),
    "a conv and a cat": lambda m, x: m.net(m.merge(torch.cat([x, m.blur(x)], 1))),
}


def formatted(stem, channels, rank):
    conv = getattr(nn, f"Conv{rank}d")
    blur, merge = conv(channels, channels, 3, padding=1), conv(2 * channels, channels, 1)
    return Apply(STEMS[stem], net=downs(channels, 4, rank), blur=blur, merge=merge, rank=rank)


def assert_same_format(model, mirrored, batches):
    for x in batches:
        torch.testing.assert_close(mirrored(x), model(x), check_stride=len(x) > 1)


@pytest.mark.parametrize(("channels", "size"), [(3, (17, 16)), (1, (12, 15)), (2, (9, 8, 10))])
@pytest.mark.parametrize("stem", STEMS)
def test_a_graph_keeps_the_memory_format(stem, channels, size):
    model = formatted(stem, channels, len(size))
    mirrored = fx_samepad.symbolic_trace(model, mirror=True)
    assert count(mirrored, "flip")
    assert_same_format(model, mirrored, layouts(channels, size))


@pytest.mark.parametrize("dialect", ["export", "decomposed", "dynamo"])
def test_a_program_keeps_the_memory_format(dialect):
    model, batches, graphs = formatted("a conv", 3, 2), list(layouts(3, (16, 16)))[2:], []
    if dialect == "dynamo":
        mirrored = by_dynamo(model, graphs, mirror=True)
    else:
        mirrored = DIALECTS[dialect](model, batches[0], mirror=True)
    assert_same_format(model, mirrored, batches)
    assert count(graphs[-1] if graphs else mirrored, "flip")
