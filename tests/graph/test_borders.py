"""Pads and crops that are kept from their op by a module, a cast or an axis with no table."""

import functools

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, assert_same_at_every_path, count, export, images
from torch import nn

import fx_samepad
from benchmarks.census import take_census
from fx_samepad import SamePadError, SamePadWarning

pytestmark = pytest.mark.usefixtures("proved_code")

WAVES = [torch.randn(2, 2, length) for length in range(8, 20)]


def rows(model):
    return [(row.name, row.becomes) for row in fx_samepad.explain(model)]


def copies(model, *inputs):
    return len(take_census(model, *inputs).copies)


def block(conv=None):
    return Apply(lambda m, x: m.conv(x).relu(), conv=conv or nn.Conv2d(2, 2, 3))


def pads_for(child, amounts=lambda x: (1, 1, 1, 1)):
    return Apply(lambda m, x: m.child(F.pad(x, amounts(x))), child=child)


@pytest.mark.parametrize(
    ("child", "path"),
    [
        (block, "child.conv"),
        (lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU()), "child.0"),
        (lambda: nn.Sequential(nn.Sequential(block())), "child.0.0.conv"),
    ],
)
def test_a_pad_folds_into_a_nested_conv(child, path):
    model = pads_for(child())
    converted = fx_samepad.transform(model, strict=True)
    assert rows(model) == [(path, "symmetric")] and not copies(converted, images()[0])
    assert assert_same_at_every_path(model, converted, images()[0]) > 2
    assert not count(fx_samepad.symbolic_trace(model), "pad")


def test_an_entered_child_that_is_hooked_or_replaced_is_called():
    converted, seen = fx_samepad.transform(pads_for(block())), []
    hook = converted.child.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    converted(torch.randn(1, 2, 5, 6))
    assert seen == [(1, 2, 7, 8)]
    hook.remove()
    converted.child.forward = lambda x: x
    assert converted(torch.randn(1, 2, 5, 6)).shape == (1, 2, 7, 8)


def test_a_pad_before_a_hooked_child_has_a_row():
    model = pads_for(block(), lambda x: (1, 1 + x.size(-1) % 2, 1, 1))
    model.child.register_forward_hook(lambda *_: None)
    (row,) = fx_samepad.explain(model)
    assert row.becomes == "size-dependent pad" and "inside child" in row.reason
    assert_same(model, fx_samepad.transform(model, strict=True))


def test_strict_fails_on_an_unproved_pad_before_a_nested_conv():
    model = pads_for(block(), lambda x: (0, 100 - x.size(-1)))
    with pytest.raises(SamePadError, match="grows with the input size"):
        fx_samepad.transform(model, strict=True)


def test_a_pad_that_meets_no_op_in_the_child_has_no_row():
    child = Apply(
        lambda m, x: x + m.conv(m.seed), conv=nn.Conv2d(2, 2, 1), seed=torch.ones(1, 2, 1, 1)
    )
    assert rows(pads_for(child)) == []


class Pool(nn.Module):
    def forward(self, x, kernel_size, stride):
        return F.max_pool2d(x, kernel_size, stride)


def test_a_child_that_takes_its_geometry_as_arguments():
    def forward(m, x):
        return m.pool(
            F.pad(x, (1, 1, 1, 1), value=float("-inf")), kernel_size=[3, 3], stride=[2, 2]
        )

    model = Apply(forward, pool=Pool())
    converted = fx_samepad.transform(model, strict=True)
    assert rows(model) == [("Apply", "symmetric")] and not copies(converted, images()[0])
    assert_same(model, converted)


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (nn.Sequential(nn.ELU(), nn.Conv2d(2, 2, 3)), "ELU stands between"),
        (nn.ConvTranspose2d(2, 2, 3), "transposed convolution"),
        (fx_samepad.nn.Conv2d(2, 2, 3, 2, "same"), "a pad of its own"),
    ],
)
def test_a_pad_that_reaches_an_op_and_stays_has_a_row(after, reason):
    pads = [row for row in fx_samepad.explain(pads_for(after)) if row.op == "pad"]
    assert len(pads) == 1 and reason in pads[0].reason


def test_a_pad_that_a_child_returns_has_a_row():
    first = Apply(lambda m, x: F.pad(x.relu(), (1, 1, 1, 1)))
    model = nn.Sequential(first, nn.Conv2d(2, 2, 3))
    assert rows(model) == [("0", "constant pad")]
    assert_same(model, fx_samepad.transform(model, strict=True))
    assert rows(nn.Sequential(first, nn.ReLU())) == []


def every_form(model, x):
    yield fx_samepad.transform(model, strict=True)
    yield fx_samepad.transform(torch.fx.symbolic_trace(model), strict=True)
    yield fx_samepad.transform(export(model, x), strict=True).module()
    yield torch.compile(model, backend=fx_samepad.backend("eager"))


@pytest.mark.parametrize("cast", [lambda m, x: x.to(m.conv.weight.dtype), lambda m, x: x.double()])
def test_a_cast_between_the_pad_and_the_conv(cast):
    conv = nn.Conv2d(2, 2, 3).double()
    model = Apply(lambda m, x: m.conv(cast(m, F.pad(x, (1, 1, 1, 1)))), conv=conv)
    for index, form in enumerate(every_form(model, images()[0])):
        assert_same(model, form, images()[:3])
        if index in (1, 2):
            assert not count(form, "pad")
    assert rows(model) == [("conv", "symmetric")]


class Causal(nn.Conv3d):
    def __init__(self):
        super().__init__(2, 2, 3)

    def forward(self, x, past=None):
        front = 2
        if past is not None:
            x, front = torch.cat([past, x], 2), front - past.shape[2]
        return super().forward(F.pad(x, (1, 1, 1, 1, front, 0)))


def test_a_cache_keeps_only_its_own_axis_from_folding():
    model, x = Causal(), torch.randn(1, 2, 3, 6, 7)
    converted = fx_samepad.transform(model, strict=True)
    graph = fx_samepad.symbolic_trace(model, strict=True)
    free = {2: torch.export.Dim("frames", max=8)}
    pasts = [torch.randn(1, 2, frames, 6, 7) for frames in (2, 1, 3)]
    program = fx_samepad.export(model, (x, pasts[0]), dynamic_shapes=(None, free), strict=True)
    for past in pasts:
        for form in (converted, graph):
            torch.testing.assert_close(form(x, past), model(x, past))
    torch.testing.assert_close(program.module()(x, pasts[2]), model(x, pasts[2]))
    assert take_census(converted, x, pasts[1]).copies == [("constant", 2 * 5 * 6 * 7)]
    assert take_census(converted, x, pasts[0]).copies == [("constant", 2 * 5 * 6 * 7)]
    assert len(fx_samepad.explain(model)) == 1
    (row,) = fx_samepad.explain(torch.fx.symbolic_trace(model))
    assert row.padding == (0, 1, 1) and "cache" in row.reason


def test_an_axis_that_grows_is_reported_and_the_other_folds():
    def forward(m, x):
        return m.conv(F.pad(x, (0, max(0, 100 - x.size(-1)), 1, 2)))

    model = Apply(forward, conv=nn.Conv2d(2, 2, 3))
    (row,) = fx_samepad.explain(model)
    assert (row.becomes, row.padding) == ("unchanged", (1, 0))
    for convert in (fx_samepad.transform, fx_samepad.symbolic_trace):
        with pytest.warns(SamePadWarning):
            assert_same(model, convert(model), images([(5, 7), (6, 120)]))
        with pytest.raises(SamePadError):
            convert(model, strict=True)


class Cached(nn.Conv1d):
    @functools.cached_property
    def left(self):
        return self.kernel_size[0] - 1

    def forward(self, x):
        return super().forward(F.pad(x, (self.left, 0))).relu()


def test_a_cached_property_that_is_not_filled():
    model = Cached(2, 2, 3)
    graph = fx_samepad.symbolic_trace(model, strict=True)
    assert rows(model) == [("Cached", "constant pad")] and "left" not in vars(model)
    assert_same(model, graph, WAVES)


def test_a_kernel_that_is_expanded_to_the_channels():
    def forward(m, x):
        channels = x.shape[1]
        return F.conv1d(F.pad(x, (2, 2)), m.taps.expand(channels, -1, -1), groups=channels)

    model = Apply(forward)
    model.register_buffer("taps", torch.randn(1, 1, 5))
    graph = fx_samepad.symbolic_trace(model, strict=True)
    assert rows(model) == [("Apply", "symmetric")] and not count(graph, "pad")
    assert_same(model, graph, [*WAVES, torch.randn(1, 5, 9)])


def test_a_reshape_by_the_batch_after_a_padded_conv():
    def forward(m, x):
        if x.shape[-1] % 2:
            x = F.pad(x, (0, 1))
        return m.conv(x).reshape(x.shape[0], -1)

    model = Apply(forward, conv=nn.Conv2d(2, 2, 2, 2))
    assert len(rows(model)) == 1
    assert_same(model, fx_samepad.symbolic_trace(model, strict=True))


def trimmed(m, x):
    y = m.up(x)
    assert y.shape[-1] >= 4
    return y[..., 2 : y.shape[-1] - 2]


def test_a_trim_after_a_nested_transposed_conv():
    model = Apply(trimmed, up=nn.Sequential(nn.ConvTranspose1d(2, 2, 8, 4), nn.Identity()))
    assert rows(model) == [("up.0", "symmetric")]
    assert_same(model, torch.fx.symbolic_trace(fx_samepad.transform(model)), WAVES)


def residual(m, x):
    y = m.body(x)
    cut = (x.shape[-1] - y.shape[-1]) // 2
    return y + (x[..., cut:-cut] if cut > 0 else x)


@pytest.mark.parametrize("padding", [9, 7])
def test_the_crop_of_a_residual_traces(padding):
    snake = Apply(
        lambda m, x: x + (m.alpha * x).sin().pow(2) / m.alpha, alpha=torch.rand(1, 2, 1) + 1
    )
    body = nn.Sequential(snake, nn.Conv1d(2, 2, 7, 1, padding, 3), nn.ELU(), nn.Conv1d(2, 2, 1))
    model = Apply(residual, body=body)
    assert_same(model, torch.fx.symbolic_trace(fx_samepad.transform(model, strict=True)), WAVES)


def test_no_reason_is_an_internal_exception():
    def forward(m, x):
        return m.conv(F.pad(x, (1, 1 + (x.size(-1).bit_length() % 2))))

    (row,) = fx_samepad.explain(Apply(forward, conv=nn.Conv1d(2, 2, 3)))
    assert "Error" not in row.reason
    assert f"{__file__}:{forward.__code__.co_firstlineno + 1}" in row.reason


def test_a_failed_trace_does_not_clear_code_that_pads():
    model = Apply(lambda m, x: m.inner(x), inner=Apply(lambda m, x: x))
    model.function = lambda m, x: F.pad(x, (1, 1)) if x.sum() > 0 else x
    with pytest.raises(SamePadError) as failure:
        fx_samepad.symbolic_trace(model)
    assert "nothing to do with" not in str(failure.value)


BETWEEN = {
    "type_as": lambda m, p, x: m.conv(p.type_as(x)),
    "an activation that is written out": lambda m, p, x: m.conv(p * p.sigmoid()),
    "a transpose and a border": lambda m, p, x: m.child(p.transpose(0, 1)),
    "six borders": lambda m, p, x: m.deep(p),
}


@pytest.mark.parametrize("case", BETWEEN)
def test_a_pad_has_one_row_whatever_stands_between(case):
    def model(amounts):
        deep = functools.reduce(lambda part, _: nn.Sequential(part), range(5), block())
        members = {"conv": nn.Conv2d(2, 2, 3), "child": block(), "deep": deep}
        return Apply(lambda m, x: BETWEEN[case](m, F.pad(x, amounts(x)), x), **members)

    constant = model(lambda x: (1, 1))
    assert len(rows(constant)) == 1
    assert_same(constant, fx_samepad.transform(constant, strict=True))
    with pytest.raises(SamePadError):
        fx_samepad.transform(model(lambda x: (0, 200 - x.size(-1))), strict=True)


@pytest.mark.parametrize(
    ("dim", "amounts"),
    [(1, lambda n: (200 - n, 0)), (2, lambda n: (n, 0)), (2, lambda n: (0, 200 - n))],
)
def test_not_every_pad_of_a_cat_is_a_cache(dim, amounts):
    def forward(m, x):
        return m.conv(F.pad(torch.cat([x, m.other(x)], dim), amounts(x.size(-1))))

    model = Apply(forward, conv=nn.Conv1d(4 if dim == 1 else 2, 2, 3), other=nn.Conv1d(2, 2, 1))
    assert [becomes for _, becomes in rows(model)] == ["unchanged"]


def test_a_compiled_child_is_called():
    converted, graphs = fx_samepad.transform(pads_for(block())), []
    converted.child.compile(backend=lambda gm, _: graphs.append(gm) or gm)
    converted(images()[0])
    assert graphs


def test_the_type_of_a_device_is_no_test_of_a_class():
    def forward(m, x):
        return m.conv(x) if isinstance(m.conv, Causal) and x.device.type else x

    assert [becomes for _, becomes in rows(Apply(forward, conv=Causal()))] == ["constant pad"]


def test_a_module_that_crops_a_transposed_function_by_its_size_is_converted():
    def forward(m, x):
        y = F.conv_transpose1d(x, m.weight, stride=2)
        return y[..., 1 : int(y.size(-1)) - 1]

    model = Apply(forward, weight=torch.randn(2, 2, 4))
    (row,) = fx_samepad.explain(model)
    assert (row.becomes, row.padding) == ("symmetric", (1,))
    assert_same(model, fx_samepad.symbolic_trace(model, strict=True), WAVES)
