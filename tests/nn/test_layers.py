"""`fx_samepad.nn` against TensorFlow's recorded results, torch's own layers and brute force."""

import copy
import functools
import gzip
import inspect
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import (
    Apply,
    assert_same,
    count,
    export,
    images,
    is_plain_torch,
    jit_traced,
    past_an_exported_pool,
    scripted,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import fx, nn
from wrappers import KINDS, inputs_for

import fx_samepad
from fx_samepad import nn as layers
from fx_samepad.nn import functional

NAMES = ["same", "same_lower", "same_fixed", "valid", "causal"]
CLASSES = {
    "conv": "Conv",
    "conv_transpose": "ConvTranspose",
    "max_pool": "MaxPool",
    "avg_pool": "AvgPool",
}
with gzip.open(Path(__file__).parents[1] / "data" / "tensorflow_same.jsonl.gz", "rt") as lines:
    RECORDED = [json.loads(line) for line in lines]


def forms_of(case):
    op, kernel, stride, dilation = (case[key] for key in ("op", "kernel", "stride", "dilation"))
    build = getattr(layers, f"{CLASSES[op]}{len(kernel)}d")
    function = getattr(functional, f"{op}{len(kernel)}d")
    size = {"output_size": case["output_size"]} if "output_size" in case else {}
    if "w" in case:
        weight = torch.tensor(case["w"], dtype=torch.float32)
        layer = build(
            2, weight.size(1 if size else 0), kernel, stride, "same", dilation=dilation, bias=False
        )
        layer.weight.data = weight
        called = Apply(
            lambda m, x: function(x, m.w, None, stride, "same", dilation=dilation, **size), w=weight
        )
    else:
        layer = build(kernel, stride, "same")
        called = Apply(lambda m, x: function(x, kernel, stride, "same"))
    return Apply(lambda m, x: m.layer(x, **size), layer=layer), called


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op", CLASSES)
@pytest.mark.slow
def test_tensorflow_results(op, rank):
    cases = [case for case in RECORDED if (case["op"], len(case["kernel"])) == (op, rank)]
    assert len(cases) == 50
    for case in cases:
        x, y = (torch.tensor(case[key], dtype=torch.float32) for key in "xy")
        layer, called = forms_of(case)
        graphs = [
            fx_samepad.symbolic_trace(layer, strict=True),
            fx_samepad.transform(fx.symbolic_trace(called)),
        ]
        assert all(map(is_plain_torch, graphs))
        cropping = [fx_samepad.transform(form, uneven="crop") for form in (layer, graphs[0])]
        for form in (layer, called, *graphs, *cropping):
            torch.testing.assert_close(form(x), y, atol=2e-6 if op == "avg_pool" else 0, rtol=0)


def reference_pads(padding, size, kernel, stride, dilation):
    if not isinstance(padding, str):
        return padding
    pairs = []
    for n, k, s, d in zip(size, kernel, stride, dilation, strict=True):
        reach = (k - 1) * d
        total = max((math.ceil(n / s) - 1) * s + reach + 1 - n, 0)
        pairs.append(
            {
                "same": (total // 2, total - total // 2),
                "same_lower": (total - total // 2, total // 2),
                "same_fixed": (reach // 2, reach - reach // 2),
                "valid": (0, 0),
                "causal": (reach, 0),
            }[padding]
        )
    return pairs


@st.composite
def geometries(draw, dilated=True):
    rank = draw(st.integers(1, 3))

    def per_axis(strategy):
        return tuple(draw(st.lists(strategy, min_size=rank, max_size=rank)))

    kernel, stride = per_axis(st.integers(1, 4)), per_axis(st.integers(1, 3))
    dilation, size = per_axis(st.integers(1, 1 + dilated)), per_axis(st.integers(1, 12 // rank + 2))
    pairs = tuple((draw(st.integers(0, k - 1)), draw(st.integers(0, k - 1))) for k in kernel)
    padding = draw(st.sampled_from([*NAMES, pairs]))
    pads = reference_pads(padding, size, kernel, stride, dilation)
    assume(
        all(
            n + sum(p) > (k - 1) * d
            for n, p, k, d in zip(size, pads, kernel, dilation, strict=True)
        )
    )
    amounts = [side for pair in reversed(pads) for side in pair]
    return rank, kernel, stride, dilation, padding, amounts, torch.randn(2, 2, *size).double()


UNEVEN = st.sampled_from(["pad", "crop", "auto"])


@settings(max_examples=150)
@given(geometries(), UNEVEN, st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
def test_convolutions_pad_as_documented(geometry, uneven, mode):
    rank, kernel, stride, dilation, padding, amounts, x = geometry
    assume(mode == "zeros" or max(amounts) < min(x.shape[2:]))
    build = getattr(layers, f"Conv{rank}d")
    conv = build(2, 4, kernel, stride, padding, dilation, 2, True, mode, uneven=uneven).double()
    padded = F.pad(x, amounts, mode.replace("zeros", "constant"))
    expected = getattr(F, f"conv{rank}d")(padded, conv.weight, conv.bias, stride, 0, dilation, 2)
    for form in (conv, fx.symbolic_trace(conv), fx_samepad.symbolic_trace(nn.Sequential(conv))):
        torch.testing.assert_close(form(x), expected)


@settings(max_examples=150)
@given(geometries(), UNEVEN)
def test_max_pools_and_their_indices(geometry, uneven):
    rank, kernel, stride, dilation, padding, amounts, x = geometry
    expected = getattr(F, f"max_pool{rank}d")(
        F.pad(x, amounts, value=-math.inf), kernel, stride, 0, dilation
    )
    assume(expected.isfinite().all())
    pool = getattr(layers, f"MaxPool{rank}d")(
        kernel, stride, padding, dilation, True, uneven=uneven
    )
    for form in (pool, fx_samepad.symbolic_trace(nn.Sequential(pool))):
        values, indices = form(x)
        assert torch.equal(values, expected)
        assert torch.equal(x.flatten(2).gather(2, indices.flatten(2)), expected.flatten(2))
    lowest = pool(torch.full_like(x, -math.inf))[1]
    assert lowest.min() >= 0 and lowest.max() < x[0, 0].numel()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integer_max_pools_fill_with_the_lowest_value(dtype):
    x = torch.full((1, 1, 4, 5), torch.iinfo(dtype).min, dtype=dtype)
    pool = layers.MaxPool2d(4, 1, "causal", uneven="pad")
    assert all(torch.equal(form(x), x) for form in (pool, *scripted(pool)))


@settings(max_examples=150)
@given(geometries(dilated=False), UNEVEN, st.sampled_from([None, True, False]))
def test_average_pools_count_what_they_should(geometry, uneven, counted):
    rank, kernel, stride, _, padding, amounts, x = geometry
    average = getattr(F, f"avg_pool{rank}d")
    expected = average(F.pad(x, amounts), kernel, stride)
    if counted is False or (counted is None and isinstance(padding, str)):
        expected /= average(F.pad(torch.ones_like(x), amounts), kernel, stride)
    pool = getattr(layers, f"AvgPool{rank}d")(
        kernel, stride, padding, False, counted, uneven=uneven
    )
    for form in (pool, fx_samepad.symbolic_trace(nn.Sequential(pool), uneven=uneven)):
        torch.testing.assert_close(form(x), expected)


@settings(max_examples=150)
@given(geometries())
def test_a_transposed_layer_is_the_adjoint(geometry):
    rank, kernel, stride, dilation, padding, _, x = geometry
    shared = {"dilation": dilation, "bias": False, "dtype": torch.float64}
    conv = getattr(layers, f"Conv{rank}d")(2, 3, kernel, stride, padding, **shared)
    back = getattr(layers, f"ConvTranspose{rank}d")(3, 2, kernel, stride, padding, **shared)
    back.weight = conv.weight
    y = torch.randn_like(conv(x))
    torch.testing.assert_close((conv(x) * y).sum(), (x * back(y, x.shape)).sum())
    if isinstance(padding, str):
        default = back(y)
        if padding != "valid":
            assert default.shape[2:] == tuple(
                n * s for n, s in zip(y.shape[2:], stride, strict=True)
            )
        torch.testing.assert_close(default, back(y, default.shape[2:]))


@settings(max_examples=25)
@given(geometries(dilated=False), UNEVEN)
def test_gradcheck(geometry, uneven):
    rank, kernel, stride, _, padding, _, x = geometry
    weight, bias = torch.randn(2, 2, *kernel).double(), torch.randn(2).double()

    def everything(x, weight, bias):
        y = getattr(functional, f"conv{rank}d")(x, weight, bias, stride, padding, uneven=uneven)
        back = getattr(functional, f"conv_transpose{rank}d")
        pools = [getattr(functional, f"{kind}_pool{rank}d") for kind in ("max", "avg")]
        pooled = [pool(x, kernel, stride, padding, uneven=uneven) for pool in pools]
        return back(y, weight, bias, stride, padding, output_size=x.shape), *pooled

    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    assert torch.autograd.gradcheck(everything, inputs, fast_mode=True)


def test_the_shift_between_the_two_transposed_conventions():
    x = torch.tensor([[[0.1, 0.7], [0.3, 0.4]]])
    w = torch.tensor([[[[-0.1, -0.3, 0.7], [0.8, -0.2, 0.1], [0.3, 0.4, -0.5]]]])
    a = torch.tensor([[[-0.02, 0.57, -0.14], [-0.05, 0.33, 0.16], [-0.06, 0.35, -0.08]]])
    torch.testing.assert_close(functional.conv_transpose2d(x, w, None, 2, 1, 1)[:, :3, :3], a)
    torch.testing.assert_close(functional.conv_transpose2d(x, w, None, 2, "same")[:, 1:, 1:], a)


def test_the_bias_reaches_cells_that_a_short_kernel_misses():
    up = layers.ConvTranspose1d(1, 1, 1, 3, "same")
    torch.testing.assert_close(up(torch.zeros(1, 1, 2)), up.bias.expand(1, 1, 6))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Conv2d", (2, 4, 3, 2, (1, 2), 2, 2, False, "reflect")),
        ("Conv2d", (2, 4, (4, 3), 1, "same", 2)),
        ("Conv2d", (2, 4, 4, 1, "same", 1, 1, True, "circular")),
        ("ConvTranspose2d", (2, 4, 3, 2, 1, 1)),
        ("MaxPool2d", (3, 2, 1, 1, True, True)),
        ("MaxPool2d", (2,)),
        ("AvgPool2d", (3, 2, 1, True, False, 4)),
        ("AvgPool2d", (3, 2, 1)),
    ],
)
def test_layers_are_drop_in(name, args):
    torch.manual_seed(0)
    theirs = getattr(nn, name)(*args)
    torch.manual_seed(0)
    ours = getattr(layers, name)(*args)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert_same(theirs, ours)
    assert type(fx_samepad.transform(ours)) is type(theirs) or "same" in args


@pytest.mark.parametrize("name", [name for name in layers.__all__ if name != "functional"])
def test_signatures_are_torchs(name):
    ours, theirs = (
        list(inspect.signature(getattr(home, name)).parameters) for home in (layers, nn)
    )
    assert [parameter for parameter in ours if parameter != "uneven"] == theirs


def build_layer(stem, rank, padding="SAME"):
    channels = (2, 2) if "Conv" in stem else ()
    return getattr(layers, f"{stem}{rank}d")(*channels, 3, 2, padding)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("stem", CLASSES.values())
def test_layers_work_with_every_tool_unaided(stem, rank):
    layer = build_layer(stem, rank)
    inputs = images([size[:rank] for size in [(8, 11, 10), (9, 12, 7), (14, 13, 12)]])
    torch.compiler.reset()
    for form in (
        fx.symbolic_trace(layer),
        *scripted(layer),
        *jit_traced(layer, inputs[0]),
        torch.compile(layer, backend="eager", fullgraph=True, dynamic=True),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer),
    ):
        assert_same(layer, form, inputs)
    others = past_an_exported_pool(inputs, inputs[0]) if "Pool" in stem else inputs
    assert_same(layer, export(layer, inputs[0]).module(), others)
    assert is_plain_torch(fx_samepad.symbolic_trace(nn.Sequential(layer), strict=True))


class Annotated(layers.Conv2d):
    gain: float = 2.0

    def forward(self, x):
        return self._conv_forward(x, self.weight, self.bias) * self.gain


@pytest.mark.torchscript
def test_a_subclass_with_annotations_of_its_own_scripts():
    layer = Annotated(2, 2, 3, 2, "same")
    layer.gain = 3.0
    assert_same(layer, torch.jit.script(layer))


def test_functions_take_another_networks_output_as_weight():
    def forward(m, x):
        weight = m.hyper(x.mean((0, 2, 3))).view(2, 2, 3, 4)
        y = functional.conv2d(x, weight, stride=2, padding="same")
        return functional.conv_transpose2d(y, weight, None, 2, "same", output_size=x.shape)

    model = Apply(forward, hyper=nn.Linear(2, 48))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    for form in (fx.symbolic_trace(model), fx_samepad.symbolic_trace(model), compiled):
        assert_same(model, form)


@pytest.mark.parametrize("uneven", ["pad", "crop"])
@pytest.mark.parametrize("stem", CLASSES.values())
def test_unusual_inputs(stem, uneven):
    layer, x = fx_samepad.transform(build_layer(stem, 2), uneven=uneven), torch.randn(3, 2, 8, 11)
    layer.uneven = uneven
    y = layer(x)
    assert layer(x[:0]).shape == (0, *y.shape[1:]) and y.is_contiguous()
    torch.testing.assert_close(layer(x[0]), y[0])
    assert layer(x[..., :1, :2]).shape[2:] == ((2, 4) if "Transpose" in stem else (1, 1))
    last = layer(x.to(memory_format=torch.channels_last))
    assert last.is_contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x).float(), y, atol=0.05, rtol=0.05)
        assert layer(x).dtype == (torch.bfloat16 if "Conv" in stem else torch.float32)
    assert layer.to("meta")(x.to("meta")).shape == y.shape


def test_editing_an_attribute_replans():
    conv, x = layers.Conv2d(2, 2, 3, 2, "same"), images()[0]
    conv.stride, conv.dilation = (1, 1), (2, 2)
    with pytest.raises(ValueError, match="padding"):
        conv.padding = "full"
    torch.testing.assert_close(conv(x), F.conv2d(x, conv.weight, conv.bias, 1, 2, 2))


def test_crop_never_copies_the_input_and_auto_pads_in_training():
    def saves_the_input(conv):
        x, saved = torch.randn(1, conv.in_channels, 32, 32, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
            conv(x)
        return x.data_ptr() in saved

    assert saves_the_input(layers.Conv2d(3, 32, 3, 2, "same", uneven="crop"))
    assert not saves_the_input(layers.Conv2d(3, 32, 3, 2, "same"))
    assert not saves_the_input(layers.Conv2d(32, 32, 3, 2, "same", groups=32))
    assert not saves_the_input(layers.Conv2d(32, 32, 3, 2, "same", groups=32, uneven="pad"))


def test_ceil_mode_stands_in_where_it_is_exact():
    model = nn.Sequential(layers.MaxPool2d(2, 2, "same"))
    gm = fx_samepad.symbolic_trace(model, uneven="auto")
    assert count(gm, "pad") == count(gm, "narrow") == 0
    assert_same(model, gm)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: layers.Conv2d(1, 1, 3, padding="full"), "same_lower.*causal"),
        (lambda: layers.Conv2d(1, 1, 3, padding=((1, 2),)), "padding must hold 2"),
        (lambda: layers.Conv2d(1, 1, 3, padding=((1, 2), 3)), "padding"),
        (lambda: layers.Conv1d(1, 1, 3, padding=(1, 2)), "padding"),
        (lambda: layers.Conv1d(1, 1, 3, padding=((-1, 2),)), "padding"),
        (lambda: layers.Conv1d(1, 1, 3, padding=((1.5, 2),)), "padding"),
        (lambda: layers.Conv1d(1, 1, 3, uneven="fast"), "uneven"),
        (lambda: layers.MaxPool2d(3, 2, "same", ceil_mode=True), "ceil_mode"),
        (lambda: layers.AvgPool1d(2, 2, ((2, 0),), count_include_pad=False), "padding"),
        (lambda: layers.ConvTranspose2d(1, 1, 3, 2, "same", 1), "output_padding"),
        (
            lambda: layers.ConvTranspose1d(1, 1, 3, 2, "same")(torch.ones(1, 1, 4), [9]),
            "output_size",
        ),
        (
            lambda: layers.ConvTranspose1d(1, 1, 3, 2, "same")(torch.ones(1, 1, 4), [6]),
            "output_size",
        ),
        (lambda: functional.avg_pool1d(torch.ones(1, 1, 4), 2, 2, "same", True), "ceil_mode"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def exact_averages(x, kernel, stride, pads):
    """Each window's sum over its count of real cells, truncated as torch does for integers."""
    amounts = [side for pair in reversed(pads) for side in pair]
    sums = []
    for cells in (x, torch.ones_like(x)):
        windows = F.pad(cells, amounts)
        for axis in range(2, x.dim()):
            windows = windows.unfold(axis, kernel, stride)
        sums.append(windows.flatten(x.dim()).sum(-1))
    return torch.div(*sums, rounding_mode="trunc")


@pytest.mark.parametrize("uneven", ["pad", "crop"])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (4, 1), (3, 2), (7, 3)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_an_average_of_integers_is_an_integer(rank, kernel, stride, uneven):
    pool = getattr(layers, f"AvgPool{rank}d")(kernel, stride, "same", uneven=uneven)
    size = (8, 9, 10)[:rank]
    pads = reference_pads("same", size, [kernel] * rank, [stride] * rank, [1] * rank)
    for x in (torch.randint(-99, 99, (2, 2, *size)), torch.full((2, 2, *size), 7)):
        expected = exact_averages(x, kernel, stride, pads)
        for form in (pool, *scripted(pool)):
            torch.testing.assert_close(form(x), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("uneven", ["pad", "crop"])
@pytest.mark.parametrize("name", ["AvgPool1d", "AvgPool2d", "AvgPool3d", "MaxPool2d"])
def test_pools_take_quantized_input(name, uneven):
    pool = getattr(layers, name)(4, 2, "same", uneven=uneven)
    x = torch.randint(-20, 0, (2, 2, 9, 8, 7)[: 2 + int(name[-2])]) / 2
    y = pool(torch.quantize_per_tensor(x, 0.5, 30, torch.quint8))
    assert (y.dtype, y.q_scale(), y.q_zero_point()) == (torch.quint8, 0.5, 30)
    torch.testing.assert_close(y.dequantize(), pool(x), atol=0.251, rtol=0)


@pytest.mark.parametrize("padding", ["same", 1])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op", CLASSES)
def test_numpy_integers_are_integers(op, rank, padding):
    x, channels = torch.randn(2, 2, *(8, 9, 6)[:rank]), (2, 2) if "conv" in op else ()
    build = getattr(layers, f"{CLASSES[op]}{rank}d")
    kernel, stride = np.int64(3), np.int32(2)
    given = padding if padding == "same" else np.int64(padding)
    plain, layer = build(*channels, 3, 2, padding), build(*channels, kernel, stride, given)
    layer.load_state_dict(plain.state_dict())
    operands = (plain.weight, plain.bias) if channels else (kernel,)
    function = getattr(functional, f"{op}{rank}d")
    torch.testing.assert_close(function(x, *operands, stride, given), plain(x))
    for form in (layer, fx.symbolic_trace(layer), fx_samepad.symbolic_trace(nn.Sequential(layer))):
        torch.testing.assert_close(form(x), plain(x))


def assign(layer, weight):
    layer.weight = nn.Parameter(weight)


def overwrite(layer, weight):
    layer.weight.data = weight


FIRST_USES = {
    "eager": lambda model, x: model,
    "fx": lambda model, x: fx.symbolic_trace(model),
    "jit.script": lambda model, x: torch.jit.script(model),
    "jit.trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "export": lambda model, x: export(model, x, None).module(),
    "compile": lambda model, x: torch.compile(model, backend="eager"),
    "transform": lambda model, x: fx_samepad.transform(model),
    "symbolic_trace": lambda model, x: fx_samepad.symbolic_trace(model),
}


@pytest.mark.parametrize("use", FIRST_USES)
@pytest.mark.parametrize(("rank", "replace"), [(1, overwrite), (2, assign), (3, overwrite)])
def test_the_kernel_is_the_weights_whatever_kernel_size_says(rank, replace, use):
    def build(kernel):
        kinds = getattr(layers, f"Conv{rank}d"), getattr(layers, f"ConvTranspose{rank}d")
        return nn.Sequential(*(kind(2, 2, kernel, 2, "same", bias=False) for kind in kinds))

    model, twin = build(3), build((6, 5, 2)[:rank])
    for layer, other in zip(model, twin, strict=True):
        replace(layer, other.weight.detach())
    x = torch.randn(2, 2, *(8, 9, 6)[:rank])
    torch.compiler.reset()
    assert_same(twin, FIRST_USES[use](model, x), [x])


def test_a_rejected_weight_leaves_the_old_one():
    conv = layers.Conv1d(2, 2, 3, 2, "same")
    weight = conv.weight
    with pytest.raises(ValueError, match="kernel_size"):
        assign(conv, torch.empty(2, 2, 0))
    assert conv.weight is weight


def lists_passed(model, *args):
    """The lists among the arguments of each conv or pool in one call."""
    calls = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "conv" in func.__name__ or "pool" in func.__name__:
                calls.append([*args, *(kwargs or {}).values()])
            return func(*args, **(kwargs or {}))

    with Watching():
        model(*args)
    assert calls
    return [value for call in calls for value in call if isinstance(value, list)]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op", CLASSES)
def test_torch_gets_tuples_as_from_its_own_layers(op, rank):
    """Profilers hash these arguments, or compare them with tuples."""
    x, function = torch.randn(2, 2, *(8, 9, 6)[:rank]), getattr(functional, f"{op}{rank}d")
    operands = (torch.randn(2, 2, *[3] * rank), None) if "conv" in op else (3,)
    for padding in (*NAMES, 1, ((0, 1),) * rank):
        layer = build_layer(CLASSES[op], rank, padding)
        forms = [layer, lambda x, padding=padding: function(x, *operands, 2, padding)]
        forms += [fx_samepad.transform(layer, uneven=uneven) for uneven in ("pad", "crop")]
        forms.append(fx_samepad.symbolic_trace(nn.Sequential(layer)))
        for form in forms:
            assert lists_passed(form, x) == []
        if op == "conv_transpose" and padding != 1:
            size = layer(x).shape
            assert lists_passed(layer, x, size) == []
            resize = functools.partial(function, output_size=size)
            assert lists_passed(resize, x, *operands, 2, padding) == []


@pytest.mark.parametrize("kind", KINDS)
def test_torch_gets_tuples_from_converted_modules(kind):
    model, x = nn.Sequential(KINDS[kind]()).eval(), inputs_for(kind)[0]
    assert fx_samepad.explain(model).rows
    for uneven in ("pad", "crop"):
        assert lists_passed(fx_samepad.transform(model, uneven=uneven), x) == []


@pytest.mark.parametrize("padding", ["same", 1])
def test_our_max_pool1d_stays_ours_and_so_exports_at_any_length(padding):
    converted = fx_samepad.transform(nn.Sequential(layers.MaxPool1d(3, 1, padding)))
    assert type(converted[0]) is layers.MaxPool1d
    inputs = images([(8,), (9,), (14,)])
    assert_same(nn.MaxPool1d(3, 1, 1), export(converted, inputs[0]).module(), inputs)


@pytest.mark.parametrize("extra", [lambda n: n % 2, lambda n: 0])
def test_a_wrapper_that_became_our_max_pool1d_stays_ours(extra):
    def pool(m, x):
        return F.max_pool1d(F.pad(x, (1 + extra(x.size(-1)), 1), value=-math.inf), 3, 2)

    model, inputs = nn.Sequential(Apply(pool)), images([(8,), (9,), (14,)])
    once = fx_samepad.transform(model)
    for converted in (once, fx_samepad.transform(once)):
        assert type(converted[0]) is layers.MaxPool1d
        assert_same(model, converted, inputs)
