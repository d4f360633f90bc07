"""`transform` on GraphModules."""

import io
import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import (
    DIALECTS,
    Apply,
    assert_same,
    assert_same_gradients,
    count,
    images,
    is_plain_torch,
    pads_run,
    targets,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torch.fx.passes.infra.pass_manager import PassManager
from wrappers import Block, Pool, Standardised, Subclass

import fx_samepad
from fx_samepad import SamePadError, SamePadWarning


def rewritten(model, **options):
    return fx_samepad.transform(fx.symbolic_trace(model), **options)


def tensorflow_pad(x, kernel, stride, dilation, **fill):
    amounts = []
    for dim, k, s, d in zip(range(-len(kernel), 0), kernel, stride, dilation, strict=True):
        n = x.size(dim)
        short = (math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n
        total = (short + abs(short)) // 2
        amounts = [total // 2, total - total // 2, *amounts]
    return F.pad(x, amounts, **fill)


@pytest.mark.parametrize(("k", "s"), list(itertools.product(range(1, 8), range(1, 5))))
def test_graphs_are_minimal(k, s):
    for d in (1, 2, 3):
        conv = nn.Conv1d(1, 1, k, s, dilation=d)
        model = Apply(lambda m, x, d=d: m.conv(tensorflow_pad(x, [k], [s], [d])), conv=conv)
        inputs = [torch.randn(1, 1, n) for n in range(1, 2 * s + 3)]

        def serves(left, right, conv=conv, model=model, inputs=inputs, d=d):
            if left + right < (k - 1) * d:
                return False
            pairs = ((conv(F.pad(x, (left, right))), model(x)) for x in inputs)
            return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in pairs)

        reach = (k - 1) * d
        serving = [
            (a, b)
            for a in range(reach + 1)
            for b in range(reach - a, reach - a + s)
            if serves(a, b)
        ]
        gm = rewritten(model)
        assert_same(model, gm, inputs)
        assert count(gm, "pad") == (not any(a == b for a, b in serving))
        assert bool(count(gm, "size")) == (not serving)
        assert not {"ceil", "truediv", "abs"} & {node.name for node in gm.graph.nodes}


@st.composite
def sites(draw):
    rank = draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, stride, dilation, size = per_axis(1, 4), per_axis(1, 3), per_axis(1, 2), per_axis(1, 9)
    kind = draw(st.sampled_from(["Conv", "MaxPool", "AvgPool"]))
    own = [min(p, k // 2) for p, k in zip(per_axis(0, 1), kernel, strict=True)]
    ceil_mode, build = draw(st.booleans()), getattr(nn, f"{kind}{rank}d")
    mode = draw(
        st.sampled_from(["constant", "constant", "constant", "reflect", "replicate", "circular"])
    )
    fill = {"mode": mode}
    if kind == "Conv":
        string = draw(st.sampled_from([None, None, "same", "valid"]))
        stride = [1] * rank if string == "same" else stride
        own_mode = draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]))
        op = build(
            2, 2, kernel, stride, string or own, dilation, draw(st.integers(1, 2)), True, own_mode
        )
    elif kind == "MaxPool":
        dilation = [
            d if p == 0 and not ceil_mode else 1 for d, p in zip(dilation, own, strict=True)
        ]
        op = build(kernel, stride, own, dilation, ceil_mode=ceil_mode)
        fill |= {"value": draw(st.sampled_from([-math.inf, 0.0]))} if mode == "constant" else {}
    else:
        dilation, op = [1] * rank, build(kernel, stride, own, ceil_mode, draw(st.booleans()))
    amounts = draw(st.none() | st.lists(st.integers(-1, 3), min_size=2 * rank, max_size=2 * rank))

    def forward(m, x):
        if amounts is None:
            return m.op(tensorflow_pad(x, kernel, stride, dilation, **fill))
        return m.op(F.pad(x, amounts, **fill))

    return Apply(forward, op=op).double(), size


@settings(max_examples=150)
@given(sites(), st.sampled_from(["pad", "crop", "auto"]))
@pytest.mark.slow
def test_outputs_and_gradients_over_random_geometry(site, uneven):
    model, size = site
    x = torch.randn(2, 2, *size, dtype=torch.float64)
    try:
        assume(model(x).isfinite().all())
    except RuntimeError:
        assume(False)
    gm = rewritten(model, uneven=uneven, strict=True)
    assert not isinstance(getattr(gm.op, "padding", 0), str)
    assert fx_samepad.transform(gm, uneven=uneven).code == gm.code
    assert_same_gradients(model, gm, [x])
    assert_same_gradients(model, fx_samepad.transform(model, uneven=uneven, strict=True), [x])
    assert_same(model, rewritten(model, uneven=uneven, specialize_for=(x,)), [x])


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: F.conv2d(x, m.w, None, 1, "same"),
        lambda m, x: torch.conv2d(input=x, weight=m.w, padding="same", dilation=2),
        lambda m, x: F.conv2d(x, m.w, padding="valid", stride=2),
        lambda m, x: F.conv2d(x, m.w / m.w.norm(dim=1, keepdim=True), padding="same"),
        lambda m, x: F.conv2d(x, (m.w * x.mean()).view(-1, 2, 3, 3), padding="same"),
        lambda m, x: F.conv2d(F.pad(F.pad(x, (1, 0, 0, 1)), pad=(0, 1, 1, 0)), m.w),
        lambda m, x: F.conv2d(m.pad(m.skip(x)), m.w, padding=1),
        lambda m, x: F.conv2d(F.pad(x, [m.w.shape[-1] // 2] * 4), m.w),
        lambda m, x: F.conv2d(p := m.pad(x), m.w) * F.conv2d(p, -m.w),
    ],
)
def test_symmetric_sites_lose_every_pad_and_string(call):
    model = Apply(call, w=torch.randn(2, 2, 3, 3), pad=nn.ZeroPad2d(1), skip=nn.Identity())
    gm = rewritten(model, strict=True)
    assert count(gm, "pad") == 0
    assert "same" not in gm.code and "valid" not in gm.code
    assert_same(model, gm)


def test_a_weight_that_is_an_input_is_rewritten_as_far_as_it_is_known():
    def forward(x, w):
        return F.conv2d(F.pad(x, (1, 1, 1, 1)), w, padding="valid") + F.conv2d(x, w, padding="same")

    with pytest.warns(SamePadWarning, match="conv2d_1: the size of its kernel is not known"):
        gm = rewritten(forward)
    assert count(gm, "pad") == 0 and "valid" not in gm.code
    args = images()[0], torch.randn(2, 2, 3, 3)
    torch.testing.assert_close(gm(*args), forward(*args))


def test_padding_modes():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 3, padding="same", padding_mode="reflect"),
        nn.Conv2d(2, 2, 4, padding="same", padding_mode="circular"),
        nn.ReflectionPad2d(1),
        nn.Conv2d(2, 2, 3),
    )
    gm = rewritten(model)
    layers = dict(gm.named_children())
    assert (layers["0"].padding, layers["0"].padding_mode) == ((1, 1), "reflect")
    assert layers["1"].padding == (0, 0) and "[1, 2, 1, 2], 'circular'" in gm.code
    assert layers["3"].padding_mode == "zeros"
    assert_same(model, gm)


def test_one_module_called_with_two_pads():
    def forward(m, x):
        return (
            m.conv(F.pad(x, (1, 1, 1, 1))).sum() + m.conv(F.pad(x, (2, 2, 2, 2))).sum() + m.conv(x)
        )

    model = Apply(forward, conv=nn.Conv2d(2, 2, 3))
    gm = rewritten(model)
    assert targets(gm).count("Conv2d") == 3 and gm.conv.padding == model.conv.padding == (0, 0)
    assert all("another call of the same module" in row.reason for row in fx_samepad.explain(gm))
    assert_same_gradients(model, gm)


def test_a_write_through_an_identity_reaches_its_input():
    def forward(m, x):
        x = m.stem(x)
        padded = F.pad(x, (1, 1, 1, 1))
        m.same(x).mul_(2)
        return m.conv(padded)

    stem = nn.Conv2d(2, 2, 3, padding="same")
    model = Apply(forward, stem=stem, same=nn.Identity(), conv=nn.Conv2d(2, 2, 3))
    gm = rewritten(model)
    assert gm.stem.padding == (1, 1)
    assert_same(model, gm)


def test_wrappers_left_as_leaves_become_plain_torch():
    class KeepWrappers(fx.Tracer):
        def is_leaf_module(self, module, name):
            return not isinstance(module, nn.Sequential)

    model = nn.Sequential(
        Subclass(2, 2, 3, 2), Block(), Standardised(2, 2, 3, 2), Subclass(2, 2, 3)
    )
    gm = fx_samepad.transform(fx.GraphModule(model, KeepWrappers().trace(model)), strict=True)
    assert is_plain_torch(gm) and count(gm, "pad") == 3
    assert type(gm.get_submodule("1.conv")) is nn.Conv2d
    assert gm.state_dict().keys() == model.state_dict().keys()
    assert_same(model, gm)


def test_a_hook_keeps_seeing_the_same_input():
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 2, padding="same"))
    seen = []
    for conv in model[1:]:
        conv.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    with pytest.warns(SamePadWarning, match="hook"):
        gm = rewritten(model)
    assert_same(model, gm, images()[:1])
    assert seen[:2] == seen[2:] != []


def test_specialize_for_is_right_or_names_the_layer():
    model = nn.Sequential(Subclass(2, 2, 3, 2), Subclass(2, 2, 5, 2))
    for convert in (fx_samepad.symbolic_trace, fx_samepad.transform):
        fixed = convert(model, specialize_for=(torch.randn(1, 2, 16, 17),))
        assert_same(model, fixed, images([(8, 9), (32, 21)], batch=3))
        with pytest.raises((AssertionError, SamePadError), match=r"^0 was specialized for"):
            fixed(torch.randn(1, 2, 17, 17))
        with pytest.raises((AssertionError, SamePadError), match=r"^1 was specialized for"):
            fixed(torch.randn(1, 2, 18, 17))
    assert (
        count(fx_samepad.symbolic_trace(model, specialize_for=(torch.randn(1, 2, 17, 17),)), "pad")
        == 0
    )


def test_specialize_for_decides_each_call_of_a_shared_module():
    model = Apply(lambda m, x: m.conv(m.conv(x)), conv=Subclass(2, 2, 3, 2))
    x = torch.randn(1, 2, 18, 18)
    gm = fx_samepad.symbolic_trace(model, specialize_for=(x,))
    pads = [node.args[1] for node in gm.graph.nodes if node.target is F.pad]
    assert [list(amounts) for amounts in pads] == [[0, 2, 0, 2], [1, 1, 1, 1]]
    assert_same(model, gm, [x])
    assert_same(model, fx_samepad.transform(model, specialize_for=(x,)), [x])


def test_the_pass_runs_in_a_pass_manager():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same"), nn.Conv2d(2, 2, 4, padding="same"))
    first = PassManager([fx_samepad.SamePadPass()])(fx.symbolic_trace(model))
    assert first.modified and not fx_samepad.SamePadPass()(first.graph_module).modified
    assert_same(model, first.graph_module)


def test_a_saved_graph_loads_without_the_package():
    model = nn.Sequential(
        Subclass(2, 2, 3, 2), Block(), fx_samepad.nn.AvgPool2d(3, 2, "same")
    ).eval()
    x, stored = images()[3], io.BytesIO()
    torch.save((fx_samepad.symbolic_trace(model), x, model(x)), stored)
    code = (
        "import io, sys, torch; sys.modules['fx_samepad'] = None\n"
        "gm, x, y = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)\n"
        "torch.testing.assert_close(gm(x), y)"
    )
    subprocess.run([sys.executable, "-c", code], input=stored.getvalue(), check=True)


def test_a_shared_pad_loses_its_arithmetic_in_one_pass():
    def shared(m, x):
        y = F.pad(x, [1 + x.size(-1) % 1] * 4)
        return m.conv(y), y

    model = Apply(shared, conv=nn.Conv2d(2, 2, 3))
    gm = fx_samepad.transform(fx.symbolic_trace(model))
    assert count(gm, "size") == 0 and fx_samepad.transform(gm).code == gm.code
    assert_same(model, gm)


def test_a_pad_that_an_edit_frees_is_merged_in_the_same_pass():
    def chained(m, x):
        y = F.pad(F.pad(x, (0, 1)), (0, 1))
        return m.first(y), m.second(F.pad(y, (0, 1)))

    model = Apply(chained, first=nn.Conv2d(2, 2, 3), second=nn.Conv2d(2, 2, 3))
    gm = fx_samepad.transform(fx.symbolic_trace(model))
    assert count(gm, "pad") == 2 and fx_samepad.transform(gm).code == gm.code
    assert_same(model, gm)


def test_a_write_to_a_copy_of_a_crop_stays_in_the_copy():
    def cropped(m, x):
        y = m.up(x)[..., 1:-1, 1:-1]
        y.contiguous().sub_(1)
        return y

    model = Apply(cropped, up=nn.ConvTranspose2d(2, 2, 4, 2))
    assert_same(model, fx_samepad.transform(fx.symbolic_trace(model)))


@pytest.mark.parametrize("uneven", ["pad", "crop", "auto"])
def test_an_uneven_string_keeps_its_copy_of_an_input_that_is_overwritten(uneven):
    def overwrites(m, x):
        x = x * 2
        y = m.conv(x)
        return y + x.neg_()

    model = Apply(overwrites, conv=nn.Conv2d(2, 2, 2, padding="same", groups=2))
    gm = rewritten(model, uneven=uneven)
    assert gm.conv.padding == (0, 0)
    assert_same_gradients(model, gm)


aten = torch.ops.aten
# Each leaves out the arguments that ATen has defaults for.
SHORT_CALLS = {
    "conv{}d": lambda op, x, w, rank: op(x, w),
    "max_pool{}d": lambda op, x, w, rank: op(x, [3] * rank),
    "avg_pool{}d": lambda op, x, w, rank: op(x, [3] * rank),
}


@pytest.mark.parametrize("overloaded", [False, True])
@pytest.mark.parametrize("name", SHORT_CALLS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_direct_call_of_an_aten_op(rank, name, overloaded):
    op, fill = getattr(aten, name.format(rank)), -math.inf if "max" in name else 0.0
    op = op.default if overloaded else op

    def forward(m, x):
        return SHORT_CALLS[name](op, F.pad(x, (1, 1) * rank, value=fill), m.w, rank)

    model = Apply(forward, w=torch.randn(2, 2, *[3] * rank))
    inputs = images([(8, 9, 7)[:rank], (9, 7, 6)[:rank]])
    for gm in (rewritten(model), fx_samepad.symbolic_trace(model)):
        assert count(gm, "pad") == name.startswith("avg_pool")  # an average takes no pad in
        assert_same(model, gm, inputs)
    for dialect in ("module", "dynamo"):
        assert_same(model, DIALECTS[dialect](model, inputs[0]), inputs)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: aten.conv2d(x, m.w, padding="same"),
        lambda m, x: aten.conv2d.padding(x, m.w, padding="same"),
        lambda m, x: aten.conv2d(aten.constant_pad_nd(x, [1, 1, 1, 1]), m.w),
        lambda m, x: aten.conv_transpose2d(x, m.w)[..., 1:-1, 1:-1],
        lambda m, x: aten.conv_transpose2d.input(x, m.w)[..., 1:-1, 1:-1],
    ],
)
def test_aten_strings_pads_and_crops_fold(call):
    model = Apply(call, w=torch.randn(2, 2, 3, 3))
    gm = rewritten(model, strict=True)
    assert len(targets(gm)) == 1 and "same" not in gm.code
    assert_same(model, gm)


def test_specializing_a_direct_call_of_an_aten_op():
    def forward(m, x):
        return aten.conv2d(tensorflow_pad(x, (3, 3), (2, 2), (1, 1)), m.w, None, [2, 2])

    model = Apply(forward, w=torch.randn(2, 2, 3, 3))
    assert_same(model, rewritten(model, uneven="crop"))
    gm = rewritten(model, specialize_for=(torch.randn(1, 2, 9, 9),))
    assert count(gm, "pad") == 0
    assert_same(model, gm, images([(9, 9), (7, 11)]))
    with pytest.raises((AssertionError, RuntimeError), match="was specialized for"):
        gm(torch.randn(1, 2, 8, 9))


@pytest.mark.usefixtures("proved_code")
@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "dynamo"])
def test_numpy_integers_in_torchs_layers(dialect):
    """Dynamo takes numpy's integers for tensors, so the backend can only leave such layers."""
    one, two, three = np.arange(1, 4)
    model = nn.Sequential(
        nn.Conv2d(2, 2, three, padding="same", dilation=two),
        nn.ZeroPad2d((one,) * 4),
        nn.Conv2d(2, 2, three, two, groups=two),
        nn.ConstantPad2d((one,) * 4, -math.inf),
        nn.MaxPool2d(three, one),
        nn.AvgPool2d(two),
    )
    x = torch.randn(2, 2, 16, 19)
    converted = DIALECTS[dialect](model, x)
    assert pads_run(converted, x) == 0
    assert not isinstance(converted, fx.GraphModule) or count(converted, "pad") == 0
    assert_same(model, converted, [x])


@pytest.mark.parametrize("convert", [fx_samepad.transform, fx_samepad.symbolic_trace])
def test_numpy_integers_in_wrappers(convert):
    two, three = np.arange(2, 4)
    model = nn.Sequential(Subclass(2, 2, three, two), Block(three, two), Pool(three, two)).eval()
    assert_same(model, convert(model, strict=True))
    x = torch.randn(1, 2, 17, 17)
    assert pads_run(convert(model, specialize_for=(x,)), x) == 0


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_string_on_a_conv_whose_weight_was_replaced(dialect, mode):
    """torch pads with zeros for the weight, but in any other mode for `kernel_size`."""
    model, x = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same", padding_mode=mode)), images()[0]
    model[0].weight = nn.Parameter(torch.randn(2, 2, 5, 4))
    converted = DIALECTS[dialect](model, x)
    assert_same(model, converted, [x])
    if dialect in ("module", "trace", "fx"):
        conv = converted.get_submodule("0")
        assert conv.padding != "same" or type(conv) is fx_samepad.nn.Conv2d


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", ["replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_string_with_a_mode_that_quantized_convs_reject(rank, mode):
    theirs, ours = (getattr(home, f"Conv{rank}d") for home in (nn, fx_samepad.nn))
    shapes = [(theirs, 3, 1), (theirs, 4, 1), (ours, 3, 1), (ours, 3, 2)]
    convs = [kind(2, 2, k, s, "same", padding_mode=mode) for kind, k, s in shapes]
    model, x = nn.Sequential(*convs).eval(), torch.randn(2, 2, *(8, 9, 6)[:rank])
    for gm in (fx_samepad.symbolic_trace(model), rewritten(model[:2])):
        assert fx_samepad.transform(gm).code == gm.code
        expected = model[: count(gm, "conv")](x)
        torch.testing.assert_close(gm(x), expected)
        prepared = quantize_fx.prepare_fx(gm, get_default_qconfig_mapping("x86"), (x,))
        prepared(x)
        quantized = quantize_fx.convert_fx(prepared)
        kind = getattr(torch.ao.nn.quantized, f"Conv{rank}d")
        assert sum(type(part) is kind for part in quantized.modules()) == count(gm, "conv")
        assert (quantized(x) - expected).norm() < 0.1 * expected.norm()
