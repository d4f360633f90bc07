"""What users do with the module that `chunked` returns."""

import copy
import gc
import inspect
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from checks import Apply
from chunk_checks import assert_never_stops, compared
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fx_samepad
from fx_samepad import SamePadWarning, chunked, explain_chunks
from fx_samepad.chunks import capture


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2.0
        self.down = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 8, 3, 2))
        self.up = nn.ConvTranspose2d(8, 2, 4, 2, 1)

    def forward(self, x, *, shift=0.0):
        x = F.pad(x, (x.shape[-1] % 2, 1, x.shape[-2] % 2, 1))
        return self.up(F.elu(self.down(x))) * self.gain + shift


def image(height=30, width=21, batch=1):
    return torch.randn(batch, 2, height, width)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def captures(monkeypatch):
    graphs, backend = [], capture._backend
    monkeypatch.setattr(capture, "_backend", lambda *args: graphs.append(1) or backend(*args))
    return graphs


def assert_same_in_chunks(model, lean, *args, **kwargs):
    torch.testing.assert_close(lean(*args, **kwargs), model(*args, **kwargs), atol=1e-4, rtol=0)
    assert explain_chunks(lean).chunked_ops


def test_it_is_called_and_stored_as_the_model_is():
    model = Net()
    lean = chunked(model, chunk_bytes=300)
    assert isinstance(lean, Net) and lean.gain == 2.0 and "forward" not in vars(model)
    assert list(lean.state_dict()) == list(model.state_dict())
    assert "shift" in inspect.signature(lean.forward).parameters
    assert_same_in_chunks(model, lean, x=image(), shift=1.5)


def test_the_defaults_cut_a_large_input_and_leave_a_small_one(captures):
    model = nn.Sequential(nn.Conv1d(1, 32, 7), nn.ELU(), nn.Conv1d(32, 1, 7))
    lean = chunked(model)
    for length in (1000, 900, 37):
        x = torch.randn(1, 1, length)
        assert torch.equal(lean(x), model(x))
        assert explain_chunks(lean).why_whole == "its tensors are small"
    assert len(captures) == 1
    for length in (100_000, 250_001):
        assert_same_in_chunks(model, lean, torch.randn(1, 1, length))


def test_a_new_size_costs_no_new_capture(captures):
    model = Net()
    lean = chunked(model, chunk_bytes=300)
    for height in range(20, 40):
        assert_same_in_chunks(model, lean, image(height, 61 - height))
    assert len(captures) == 2


def test_a_model_that_fixes_its_size_is_cut_at_any_number_of_sizes():
    model = Apply(lambda m, x: x.sin().cos() * sum(1 for _ in range(x.shape[-1])))
    assert_never_stops(model, *(torch.randn(2, 2, n) for n in range(5, 17)))


@pytest.mark.parametrize(
    ("shape", "dim"), [((1, 2, 400, 40), -2), ((1, 2, 4, 4000), -1), ((500, 2, 6, 6), -4)]
)
def test_it_picks_the_axis_that_saves_most(shape, dim):
    assert compared(Net(), torch.randn(shape), dim=None, chunk_bytes=4000).dim == dim


@pytest.mark.parametrize("dim", [0, 2, -1])
def test_it_cuts_along_the_dim_that_it_is_given(dim):
    assert compared(Net(), image(batch=3), dim=dim, chunk_bytes=300).dim == dim % 4 - 4


def test_an_empty_batch():
    model = Net()
    assert chunked(model, chunk_bytes=1)(image(batch=0)).shape == model(image(batch=0)).shape


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_result_has_the_models_layout(layout):
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3)
    model = nn.Sequential(*layers).to(memory_format=layout)
    lean, x = chunked(model, chunk_bytes=1000), image(batch=2).to(memory_format=layout)
    assert_same_in_chunks(model, lean, x)
    assert lean(x).stride() == model(x).stride()


def test_autocast():
    model, x = Net(), image()
    lean = chunked(model, chunk_bytes=300)
    with torch.autocast("cpu"):
        torch.testing.assert_close(lean(x), model(x), atol=0.03, rtol=0.02)
        assert explain_chunks(lean).chunked_ops
    assert_same_in_chunks(model, lean, x)


def test_inference_mode():
    model = Net()
    with torch.inference_mode():
        assert_same_in_chunks(model, chunked(model, chunk_bytes=300), image())


def test_threads_share_one_module():
    model = Net()
    lean, start = chunked(model, chunk_bytes=300), threading.Barrier(3)
    inputs = [image(20 + n) for n in range(6)]

    def call(x):
        start.wait()
        with torch.no_grad():
            return lean(x)

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(call, inputs))
    torch.testing.assert_close(results, [model(x) for x in inputs], atol=1e-4, rtol=0)
    assert explain_chunks(lean).chunked_ops and not torch._dynamo.config.allow_rnn


EDITS = {
    "weights": lambda m: m.load_state_dict({k: v.cos() for k, v in m.state_dict().items()}),
    "assigned weights": lambda m: m.load_state_dict(
        {key: value.cos() for key, value in m.state_dict().items()}, assign=True
    ),
    "attribute": lambda m: setattr(m, "gain", 3.0),
    "stride": lambda m: setattr(m.up, "stride", (3, 1)),
    "child": lambda m: setattr(m, "up", nn.Tanh()),
    "hook": lambda m: m.up.register_forward_hook(lambda _, args, y: y.flip(-2)),
    "pre-hook": lambda m: m.up.register_forward_pre_hook(lambda _, args: -args[0]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_follows_a_later_edit(edit):
    model, x = Net(), image()
    lean = chunked(copy.deepcopy(model), chunk_bytes=300)
    assert_same_in_chunks(model, lean, x)
    for form in (model, lean):
        EDITS[edit](form)
    assert_same_in_chunks(model, lean, x)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.calls = nn.Conv1d(2, 2, 3), 0

    def forward(self, x, cache):
        x = torch.cat([cache[0], x.sin()], -1)
        cache[0] = x[..., -2:].clone()
        self.calls += 1
        return self.conv(x)


def test_caches_are_kept():
    model = Cached()
    lean = chunked(model, chunk_bytes=40)
    theirs, ours = [torch.zeros(1, 2, 2)], [torch.zeros(1, 2, 2)]
    for length in (30, 41, 17):
        x = torch.randn(1, 2, length)
        torch.testing.assert_close((lean(x, cache=ours), ours), (model(x, theirs), theirs))
        assert explain_chunks(lean).chunked_ops and not explain_chunks(lean).stops
    assert lean.calls == 3


def test_a_small_call_lets_the_model_free_its_cache():
    class Replaces(Cached):
        def forward(self, x, cache):
            y = super().forward(x, cache)
            self.is_freed = torch.compiler.is_compiling() or old() is None
            return y

    lean = chunked(Replaces())
    for _ in range(2):
        cache = [torch.zeros(1, 2, 2)]
        old = weakref.ref(cache[0])
        lean(torch.randn(1, 2, 9), cache)
    assert lean.is_freed


def test_explaining_runs_nothing():
    lean, cache = chunked(Cached()), [torch.zeros(1, 2, 2)]
    report = explain_chunks(lean, (torch.zeros(()).expand(1, 2, 10**11), cache))
    assert report.largest_bytes > 8e11 and lean.calls == 0 and not cache[0].any()


def test_the_report_names_the_op_its_line_and_its_bytes():
    def spectrum(m, x):
        return torch.fft.rfft(m.conv(x).sin()[..., 1:])

    model = nn.Sequential(nn.Identity(), Apply(spectrum, conv=nn.Conv1d(2, 4, 1)))
    report = explain_chunks(chunked(model, dim=-1, chunk_bytes=1), (torch.randn(1, 2, 50),))
    (stop,) = report
    assert (stop.name, stop.op, stop.held_bytes) == ("1", "fft_rfft", 800 + 800)
    assert stop.location == f"{__file__}:{spectrum.__code__.co_firstlineno + 1}"
    assert "1,600 bytes" in str(report) and "<table>" in report._repr_html_()


def warnings_of(call, times=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [call() for _ in range(times)]
    return results, [each for each in caught if each.category is SamePadWarning]


def test_a_call_that_records_gradients_runs_whole_and_says_so_once():
    model, x = Net(), image().requires_grad_()
    lean = chunked(model, chunk_bytes=300)
    with torch.enable_grad():
        (y, _), (warning,) = warnings_of(lambda: lean(x))
        expected = torch.autograd.grad(model(x).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)
    assert "records gradients" in str(warning.message) and warning.filename == __file__
    assert_same_in_chunks(model, lean, x)


def test_a_hook_for_every_module_is_run():
    model, x = nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU()), image()
    lean = chunked(model, chunk_bytes=300)
    assert_same_in_chunks(model, lean, x)
    with (
        nn.modules.module.register_module_forward_hook(lambda _, args, y: y + 1),
        pytest.warns(SamePadWarning, match="every module"),
    ):
        torch.testing.assert_close(lean(x), model(x))


def test_a_dispatch_mode_sees_the_models_own_ops():
    class Counting(TorchDispatchMode):
        convs = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.convs += "conv" in op.__name__
            return op(*args, **(kwargs or {}))

    lean, x = chunked(Net(), chunk_bytes=300), image()
    with Counting() as mode:
        lean(x)
    assert mode.convs == 2


def test_a_gradient_from_outside_the_model_is_kept():
    scale = torch.ones((), requires_grad=True)
    lean, x = chunked(Apply(lambda m, x: (x * scale).sin()), chunk_bytes=1), torch.randn(3, 9)
    with torch.enable_grad(), pytest.warns(SamePadWarning, match="records gradients"):
        lean(x).sum().backward()
    torch.testing.assert_close(scale.grad, (x * x.cos()).sum())


def test_a_model_that_cannot_be_captured_runs_whole_and_says_so_once():
    def branches(m, x):
        return x.sin() if x.sum() > 0 else x.cos()

    lean, x = chunked(Apply(branches), chunk_bytes=1), torch.ones(2, 9)
    results, (warning,) = warnings_of(lambda: lean(x))
    torch.testing.assert_close(results, [x.sin()] * 2)
    assert f"{__file__}:{branches.__code__.co_firstlineno + 1}" in str(warning.message)
    assert "cannot capture" in explain_chunks(lean).why_whole


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_the_warning_comes_before_a_run_that_may_not_fit(needs_gradients):
    def too_large(m, x):
        if x.sum() > 0:
            raise MemoryError

    lean, x = chunked(Apply(too_large)), torch.ones(2, requires_grad=needs_gradients)
    with torch.enable_grad(), pytest.warns(SamePadWarning) as caught, pytest.raises(MemoryError):
        lean(x)
    assert caught.pop(SamePadWarning).filename == __file__


def test_a_bad_input_gets_the_models_own_error_and_spoils_nothing():
    model = Net()
    lean = chunked(model, chunk_bytes=300)
    with pytest.raises(RuntimeError, match="to have 2 channels"):
        lean(torch.randn(1, 3, 40, 40))
    assert_same_in_chunks(model, lean, image())


def test_progress(capsys):
    model = Net()
    assert_same_in_chunks(model, chunked(model, chunk_bytes=300), image())
    assert "100%" not in capsys.readouterr().err
    assert_same_in_chunks(model, chunked(model, chunk_bytes=300, progress=True), image())
    assert "100%" in capsys.readouterr().err


def test_copies_have_their_own_weights():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU())
    lean, x = chunked(copy.deepcopy(model), chunk_bytes=300), image()
    lean(x)
    copies = copy.deepcopy(lean), pickle.loads(pickle.dumps(lean))
    again = chunked(lean, dim=-1, chunk_bytes=300), fx_samepad.transform(lean)
    for form in again:
        assert_same_in_chunks(model, form, x)
    lean[0].weight.zero_()
    for form in copies:
        assert_same_in_chunks(model, form, x)


def test_tracers_see_the_model():
    model, x = Net(), image()
    parent = nn.Sequential(chunked(model, chunk_bytes=300))
    forms = [
        torch.compile(parent, backend="eager", fullgraph=True),
        fx_samepad.export(parent, (x,)).module(),
        fx_samepad.symbolic_trace(parent),
        lambda x: torch.vmap(parent)(x[None])[0],
    ]
    for form in forms:
        torch.testing.assert_close(form(x), model(x), atol=1e-4, rtol=0)


def test_a_model_that_is_dropped_frees_its_weights():
    lean = chunked(Net(), chunk_bytes=300)
    lean(image())
    weight = weakref.ref(lean.up.weight)
    del lean
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: chunked("model"), TypeError, "not str"),
        (lambda: chunked(torch.compile(Net())), TypeError, "compiled already"),
        (lambda: chunked(Net(), dim="time"), TypeError, "dim must be an integer"),
        (lambda: chunked(Net(), chunk_bytes=1e6), TypeError, "chunk_bytes must be an integer"),
        (lambda: chunked(Net(), chunk_bytes=0), ValueError, "at least 1"),
        (lambda: chunked(Net(), dim=4)(image()), IndexError, "Net was called with has 4 dims"),
        (lambda: explain_chunks(Net()), ValueError, "pass example inputs"),
        (lambda: explain_chunks(Net(), image()), TypeError, "tuple"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
