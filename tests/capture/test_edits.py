"""A proof is made for the call at hand, so it follows each argument and each edit."""

import copy
import math
import pickle
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import (
    DYNAMIC,
    Apply,
    assert_same,
    by_dynamo,
    count,
    images,
    jit_traced,
    pads_run,
    scripted,
)
from torch import fx, nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from wrappers import KINDS, Block, Masked, Subclass, inputs_for, pad_same

import fx_samepad
from fx_samepad import SamePadError

pytestmark = pytest.mark.usefixtures("proved_code")

X = torch.randn(2, 2, 8, 9)
SCALE = 1.0


def scaled(y):
    return y * SCALE


class Configured(nn.Module):
    """One symmetric site, behind every kind of value that a `forward` can read."""

    kernel = 3

    def __init__(self):
        super().__init__()
        self.pad, self.conv, self.act = nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3), nn.ReLU()
        self.second, self.skip = nn.Conv2d(2, 2, 3), None
        self.config, self.strides = types.SimpleNamespace(shift=0), [1]
        self.register_buffer("gain", torch.ones(1))

    @property
    def stride(self):
        return self.strides[0]

    def finish(self, y):
        return scaled(y) * self.gain + self.config.shift + getattr(self, "offset", 0)

    def forward(self, x):
        y = self.act(self.conv(self.pad(x)))
        y = self.second(pad_same(y, self.kernel, self.stride))
        return self.finish(y if self.skip is None else self.skip(y))


class Adapter(nn.Module):
    """A LoRA adapter, built as PEFT builds one."""

    def __init__(self, base):
        super().__init__()
        torch.manual_seed(1)
        self.base = base
        self.down = type(base)(2, 1, base.kernel_size, base.stride, base.padding, bias=False)
        self.up = nn.Conv2d(1, 2, 1)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def seeded(kind, *args, **options):
    torch.manual_seed(1)
    return kind(*args, **options)


EDITS = {
    "a new conv": lambda m: setattr(m, "conv", seeded(nn.Conv2d, 2, 2, 5, padding=1)),
    "a new pad": lambda m: setattr(m, "pad", nn.ReflectionPad2d(2)),
    "no pad": lambda m: setattr(m, "pad", nn.Identity()),
    "the pad's amounts": lambda m: setattr(m.pad, "padding", (0, 1, 2, 3)),
    "the pad's fill": lambda m: setattr(m.pad, "value", 2.0),
    "the conv's stride": lambda m: setattr(m.conv, "stride", (2, 1)),
    "the conv's padding": lambda m: setattr(m.conv, "padding", (1, 0)),
    "a smaller kernel": lambda m: setattr(m.conv, "weight", nn.Parameter(m.conv.weight[..., :2])),
    "no bias": lambda m: setattr(m.conv, "bias", None),
    "an adapter": lambda m: setattr(m, "conv", Adapter(m.conv)),
    "a hook on the conv": lambda m: m.conv.register_forward_pre_hook(lambda _, a: a[0] + 1),
    "a hook on the pad": lambda m: m.pad.register_forward_hook(lambda _, a, y: y.flip(-1)),
    "a patched conv": lambda m: setattr(m.conv, "forward", lambda x: x[..., 1:]),
    "pruning": lambda m: prune.l1_unstructured(m.conv, "weight", 0.5),
    "weight_norm": lambda m: parametrizations.weight_norm(m.conv),
    "an optional child": lambda m: setattr(m, "skip", nn.Tanh()),
    "a shadowed class attribute": lambda m: setattr(m, "kernel", 5),
    "an item behind a property": lambda m: m.strides.insert(0, 2),
    "a nested attribute": lambda m: setattr(m.config, "shift", 3),
    "an attribute that was missing": lambda m: setattr(m, "offset", 1),
    "a patched method": lambda m: setattr(m, "finish", torch.neg),
    "a new buffer": lambda m: setattr(m, "gain", torch.full((2, 1, 1), 3.0)),
}


@pytest.mark.parametrize("uneven", ["pad", "crop"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_acts_as_on_the_original(edit, uneven):
    model = Configured()
    converted = fx_samepad.transform(copy.deepcopy(model), uneven=uneven, strict=True)
    assert pads_run(converted, X) == 0
    unedited = converted(X)
    EDITS[edit](model), EDITS[edit](converted)
    assert_same(model, converted)
    assert edit == "weight_norm" or not torch.equal(converted(X), unedited)


@pytest.mark.parametrize("edit", ["a new conv", "an adapter", "a hook on the conv", "weight_norm"])
def test_an_edited_module_traces_with_no_further_call_of_the_pass(edit):
    converted = fx_samepad.transform(Configured())
    EDITS[edit](converted)
    assert_same(converted, fx.symbolic_trace(converted))


def test_an_edit_of_a_global_or_a_class_is_followed(monkeypatch):
    model = Configured()
    converted = fx_samepad.transform(model, strict=True)
    for holder, name, value in [
        (globals(), "SCALE", 2.0),
        (globals(), "scaled", torch.neg),
        (Configured, "kernel", 5),
        (Configured, "forward", lambda self, x: x),
        (nn.Conv2d, "forward", lambda self, x: x[..., 1:]),
    ]:
        with monkeypatch.context() as patch:
            (patch.setitem if holder is globals() else patch.setattr)(holder, name, value)
            assert_same(model, converted)
        assert holder is nn.Conv2d or pads_run(converted, X) == 0
    assert_same(model, converted)


def test_a_pad_goes_back_into_a_conv_whose_hook_is_removed():
    converted = fx_samepad.transform(Configured())
    with EDITS["a hook on the conv"](converted):
        assert pads_run(converted, X) == 1
    assert pads_run(converted, X) == 0


def test_a_hook_for_all_modules_sees_every_call():
    model, seen = Configured(), []
    converted = fx_samepad.transform(model)
    with nn.modules.module.register_module_forward_hook(lambda m, a, y: seen.append(y.shape)):
        model(X), converted(X)
    assert len(seen) == 10 and seen[:5] == seen[5:]


def test_slices_of_a_sequential():
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3), nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3))
    converted = fx_samepad.transform(model)
    assert pads_run(converted, X) == 0
    for part in (slice(1, None), slice(None, 3), slice(2, None), slice(None, None, -1)):
        for form in (converted[part], *scripted(converted[part])):
            assert_same(model[part], form)
    assert_same(model.append(nn.Tanh()), converted.append(nn.Tanh()))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_eager_quantization():
    block = Apply(lambda m, x: m.conv(pad_same(x, 3, 2)), conv=nn.Conv2d(2, 2, 3, 2))
    model = nn.Sequential(quantization.QuantStub(), block, quantization.DeQuantStub()).eval()
    results = []
    for form in (copy.deepcopy(model), fx_samepad.transform(model, strict=True)):
        form.qconfig = quantization.get_default_qconfig("x86")
        prepared = quantization.prepare(form)
        prepared(X)
        quantized = quantization.convert(prepared)
        assert isinstance(quantized[1].conv, torch.ao.nn.quantized.Conv2d)
        results.append(quantized(X))
    assert torch.equal(*results)


class History:
    tail = None

    def extend(self, x, cells):
        x = torch.cat([torch.zeros_like(x[..., :cells]) if self.tail is None else self.tail, x], -1)
        self.tail = x[..., -cells:]
        return x


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 3)

    def forward(self, x, history=None):
        return self.conv(F.pad(x, (2, 0)) if history is None else history.extend(x, 2))


def test_a_cache_goes_to_the_users_code():
    model, chunks = Streaming(), torch.randn(3, 1, 2, 8)
    converted, history = fx_samepad.transform(model, uneven="crop", strict=True), History()
    assert pads_run(converted, chunks[0]) == 0
    streamed = torch.cat([converted(x, history=history) for x in chunks], -1)
    torch.testing.assert_close(streamed, model(torch.cat(list(chunks), -1)))


class Tagged(torch.Tensor):
    pass


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3)

    def forward(self, x, skip=None, gain=False, *extra, power=2, mode="tanh", unread=0, **options):
        x = x[0] if isinstance(x, tuple) else x
        y = self.conv(pad_same(x, 3, 1)) * (gain or 1) + len(extra) + options.get("shift", 0)
        y = y if skip is None else y + skip
        return getattr(y, mode)() ** abs(power) + (type(x) is not torch.Tensor)


FOLDED_CALLS = [
    ((X,), {}),
    ((X, X), {}),
    ((X, None, True), {}),
    ((), {"x": X, "power": -3, "unread": "anything"}),
    ((X, None, 3.0), {}),
    ((X, None, 1), {}),
    ((X, 0.5), {}),
    (((X, X),), {}),
    ((X, None, False, "one more"), {}),
    ((X,), {"mode": "relu"}),
    ((X,), {"shift": 2}),
]
OTHER_CALLS = [((X.as_subclass(Tagged),), {}), ((X, np.float32(2)), {})]


@pytest.mark.parametrize(("args", "kwargs"), FOLDED_CALLS + OTHER_CALLS)
def test_each_kind_of_argument_is_proved_or_left_to_the_users_code(args, kwargs):
    model = Flexible()
    converted = fx_samepad.transform(model, strict=True)
    torch.testing.assert_close(converted(*args, **kwargs), model(*args, **kwargs))
    is_proved = any(args is known and kwargs is named for known, named in FOLDED_CALLS)
    assert pads_run(converted, *args, **kwargs) == (not is_proved)


def test_a_branch_on_a_number_is_proved_for_its_value():
    class Stepped(Streaming):
        def forward(self, x, steps: int = 2):
            for _ in range(steps):
                x = self.conv(F.pad(x, (1, 1)))
            return x

    model, x = Stepped(), X[:, :, 0]
    converted = fx_samepad.transform(model, strict=True)
    assert (pads_run(converted, x), pads_run(converted, x, 3)) == (0, 0)
    for form in (converted, *scripted(converted)):
        torch.testing.assert_close([form(x, n) for n in (1, 2)], [model(x, n) for n in (1, 2)])


def test_an_argument_may_be_a_container():
    def pair(m, inputs):
        x, skip = inputs
        return m.conv(pad_same(x, 3, 1)) + (0 if skip is None else skip)

    model = Apply(pair, conv=nn.Conv2d(2, 2, 3))
    converted = fx_samepad.transform(model, strict=True)
    assert (pads_run(converted, [X, X]), pads_run(converted, (X, None))) == (0, 0)
    for inputs in ([X, -X], (X, None), torch.stack([X, -X])):
        torch.testing.assert_close(converted(inputs), model(inputs))


def test_results_of_any_type_pass_through():
    def forward(m, x):
        y, state = m.rnn(m.conv(pad_same(x, 3, 1)).flatten(2))
        return m.attend(y, y, y, need_weights=False), state[0]

    members = {"rnn": nn.LSTM(72, 4), "attend": nn.MultiheadAttention(4, 1)}
    model = Apply(forward, conv=nn.Conv2d(2, 2, 3), **members)
    converted = fx_samepad.transform(model, strict=True)
    assert pads_run(converted, X) == 0
    torch.testing.assert_close(converted(X), model(X))


@pytest.mark.parametrize("pack", [tuple, iter, reversed, lambda pair: {1: pair[0], 0: pair[1]}])
def test_a_childs_result_is_unpacked_by_iterating(pack):
    def forward(m, x):
        first, second = m.split(x)
        return m.conv(pad_same(x, 3, 1)) * first + second

    split = Apply(lambda m, x: pack([x, x.tanh()]))
    model = Apply(forward, conv=nn.Conv2d(2, 2, 3), split=split)
    converted = fx_samepad.transform(model, strict=True)
    assert pads_run(converted, X) == 0
    assert_same(model, converted)
    assert_same(model, fx_samepad.symbolic_trace(model, strict=True))


def test_a_child_that_changes_what_the_proof_read_later_raises():
    def forward(m, x):
        return m.inner(m.conv(pad_same(x, 3, 1))) * m.gain

    inner = nn.Sequential(nn.ReLU())
    converted = fx_samepad.transform(Apply(forward, conv=nn.Conv2d(2, 2, 3), inner=inner, gain=1))
    converted.inner[0].register_forward_hook(lambda *_: setattr(converted, "gain", 2))
    with pytest.raises(SamePadError, match="changed an attribute"):
        converted(X)


def exported(model, strict):
    sizes = ({2: DYNAMIC, 3: DYNAMIC},)
    return torch.export.export(model, (X,), dynamic_shapes=sizes, strict=strict)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_the_proof_holds_under_every_tracer():
    """A miss there would be silent: the result would be right, with the pads back in it."""
    shared = Configured()
    model = nn.Sequential(shared, shared, Masked()).eval()
    converted = fx_samepad.transform(model, strict=True)
    for traced in jit_traced(converted, X):
        assert str(traced.inlined_graph).count("aten::pad") == 1
    for strict in (False, True):
        program = exported(converted, strict)
        assert count(program, "pad") == 1
        assert_same(model, program.module(check_guards=False))  # torch 2.9 misspells them
    assert "ceil" not in fx.symbolic_trace(converted).code


@pytest.mark.parametrize("kind", ["block", "standardised", "1-D list", "reflect", "memoised"])
def test_a_converted_forward_compiles_to_one_graph(kind):
    model, graphs = nn.Sequential(KINDS[kind]()).eval(), []
    assert_same(model, by_dynamo(fx_samepad.transform(model), graphs), inputs_for(kind)[:3])
    assert len(graphs) == 1


def test_dynamo_notices_an_edit_after_compiling():
    model = Apply(lambda m, x: m.block(pad_same(x, 3, 1)), block=Configured())
    converted = fx_samepad.transform(copy.deepcopy(model), strict=True)
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    assert_same(model, compiled, [X])
    shortcut = torch._dynamo.config.use_recursive_dict_tags_for_guards
    for edit in ("a patched method", "a new pad", "a nested attribute"):
        EDITS[edit](model.block), EDITS[edit](converted.block)
        assert_same(model, compiled, [X])
    assert torch._dynamo.config.use_recursive_dict_tags_for_guards == shortcut


def closing_over(kernel):
    cells = [0]

    def forward(m, x):
        x = F.pad(x, (cells[0], 0))
        return m.conv(pad_same(x, kernel, m.config.stride)) * SCALE + m.table["shift"]

    return forward


def set_cell(function, name, value):
    function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = value


OUTSIDE_EDITS = {
    "a config": lambda m, _: setattr(m.config, "stride", 3),
    "a dict": lambda m, _: m.table.update(shift=2),
    "a global": lambda _, patch: patch.setitem(globals(), "SCALE", 3.0),
    "a global function": lambda _, patch: patch.setitem(globals(), "pad_same", lambda x, *_: x),
    "a cell": lambda m, _: set_cell(m.function, "kernel", 5),
    "a list in a cell": lambda m, _: m.function.__closure__[0].cell_contents.insert(0, 2),
    "another closure": lambda m, _: setattr(m, "function", closing_over(5)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("edit", OUTSIDE_EDITS)
def test_dynamo_proves_again_after_an_edit_of_what_the_proof_read(edit, dynamic, monkeypatch):
    members = {"config": types.SimpleNamespace(stride=1), "table": {"shift": 0}}
    model = Apply(closing_over(3), conv=nn.Conv2d(2, 2, 3), **members)
    converted, graphs = fx_samepad.transform(model, strict=True), []

    def keep(gm, _):
        graphs.append(gm)
        return gm

    torch.compiler.reset()
    compiled = torch.compile(converted, backend=keep, fullgraph=True, dynamic=dynamic)
    before = compiled(X)
    assert count(graphs[0], "pad") == 0
    OUTSIDE_EDITS[edit](converted, monkeypatch)
    expected = Apply.forward(converted, X)
    assert expected.shape != before.shape or not torch.equal(expected, before)
    torch.testing.assert_close(compiled(X), expected)
    assert not count(graphs[-1], "ceil")


def test_dynamo_sees_what_a_caller_has_just_set():
    def twice(m, x):
        first = m.block(x).sum()
        m.block.s = 1
        return first + m.block(x)

    model = Apply(twice, block=Block().eval())
    converted = fx_samepad.transform(copy.deepcopy(model), strict=True)
    torch.compiler.reset()
    assert_same(model, torch.compile(converted, backend="eager", fullgraph=True), [X, X])


def test_modules_of_one_class_share_their_compiled_code():
    converted, graphs = [fx_samepad.transform(Block(3, 1).eval()) for _ in range(10)], []
    torch.compiler.reset()
    backend = fx_samepad.backend(lambda gm, _: graphs.append(gm) or gm)
    for block in converted:
        assert_same(block, torch.compile(block, backend=backend, fullgraph=True), [X])
    assert len(graphs) == 1


@pytest.mark.parametrize("edit", [edit for edit in EDITS if "hook" not in edit])
@pytest.mark.slow
def test_dynamo_notices_each_edit_of_a_child(edit):
    """It notices no new hook, on any model."""
    model = nn.Sequential(Configured())
    converted = fx_samepad.transform(copy.deepcopy(model), strict=True)
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="eager")
    assert_same(model, compiled, [X, X])
    EDITS[edit](model[0]), EDITS[edit](converted[0])
    assert_same(model, compiled, [X])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_converted_too_and_follows_its_own_edits(duplicate):
    converted = fx_samepad.transform(nn.Sequential(Configured(), Block(3, 1)))
    copied = duplicate(converted)
    copied[0].pad.value = 1.0
    assert (pads_run(converted, X), pads_run(copied, X)) == (0, 1)


def test_a_specialized_forward_keeps_its_guard_when_stored():
    model = nn.Sequential(Block()).eval()
    stored = pickle.loads(pickle.dumps(fx_samepad.transform(model, specialize_for=(X,))))
    assert_same(model, stored, images([(8, 9), (12, 5)]))
    with pytest.raises(SamePadError, match=r"^0\.conv was specialized for"):
        stored(X[..., 1:])


class Filled(nn.MaxPool2d):
    def forward(self, x):
        return super().forward(pad_same(x, 3, 2, value=math.pi))


@pytest.mark.parametrize("options", [{}, {"specialize_for": (X,)}])
def test_a_layers_padding_builds_a_layer_that_pads_alike(options):
    class Swapped(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, (x.shape[-2] % 2, 1, 2, -1)))

    for wrapper in (Subclass(2, 2, 3, 2), Swapped(2, 2, 3, 2), Filled(3, 2)):
        (layer,) = fx_samepad.transform(nn.Sequential(wrapper), strict=True, **options)
        channels = (2, 2) if isinstance(layer, nn.Conv2d) else ()
        padding = pickle.loads(pickle.dumps(layer.padding))
        rebuilt = type(layer)(*channels, layer.kernel_size, layer.stride, padding)
        rebuilt.load_state_dict(layer.state_dict())
        assert_same(wrapper, rebuilt, [X])
