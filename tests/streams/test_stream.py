"""A stream's life: copies, bad pieces, memory, refusals and the report."""

import copy
import gc
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, is_plain_torch
from stream_checks import assert_near, assert_steps
from torch import nn

import fx_samepad
from fx_samepad import SamePadError

CHUNK = torch.randn(1, 2, 4)


def network():
    def forward(m, x):
        y = m.down(F.pad(m.first(x), (2, 0), "reflect"))
        return m.gru(y.mT)[0].mT + y

    first = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3, padding=1))
    return Apply(
        forward, first=first, down=nn.Conv1d(2, 2, 4, 2), gru=nn.GRU(2, 2, batch_first=True)
    )


@pytest.fixture(scope="module")
def made():
    model = network().eval()
    return model, fx_samepad.stream(model, (CHUNK,))


@pytest.mark.parametrize("duplicate", [lambda s: s.copy(), copy.copy, copy.deepcopy])
@torch.no_grad()
def test_copies_go_on_apart(made, duplicate):
    (model, stream), start = made, torch.randn(1, 2, 11)
    stream.reset()
    first = stream.push(start)
    streams, endings = [stream, duplicate(stream)], torch.randn(2, 1, 2, 9)
    seconds = [each.push(ending) for each, ending in zip(streams, endings, strict=True)]
    for each, ending, second in zip(streams, endings, seconds, strict=True):
        whole = model(torch.cat([start, ending], -1))
        assert_near([torch.cat([first, second, each.finish()], -1)], [whole])


@torch.no_grad()
def test_a_bad_piece_raises_and_changes_nothing(made):
    (model, stream), x = made, torch.randn(1, 2, 20)
    stream.reset()
    first = stream.push(x[..., :9])
    for bad in (torch.randn(1, 3, 4), torch.randn(2, 2, 4), torch.randn(2, 4), CHUNK.double()):
        with pytest.raises(ValueError, match=r"torch.float32 tensor of shape \(1, 2, n\)"):
            stream.push(bad)
    with torch.autocast("cpu"), pytest.raises(SamePadError, match="autocast"):
        stream.push(CHUNK)
    with pytest.raises(TypeError, match="ndarray"):
        stream.push(CHUNK.numpy())
    assert_near([torch.cat([first, stream.push(x[..., 9:]), stream.finish()], -1)], [model(x)])
    with pytest.raises(SamePadError, match="reset"):
        stream.push(CHUNK)
    stream.reset()
    assert stream.finish().shape == (1, 2, 0)


def test_memory_does_not_grow(made):
    def held():
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu]
        return sum(x.untyped_storage().nbytes() for x in tensors if x.layout is torch.strided)

    stream, sizes = made[1], []
    stream.reset()
    for count in (20, 300):
        for _ in range(count):
            stream.push(CHUNK)
        sizes.append(held())
    assert sizes[1] <= sizes[0]


def test_a_step_is_plain_torch_and_does_no_work_on_weights(made):
    model, stream = made
    step = stream.step
    assert is_plain_torch(step) and not any(x.any() for x in stream.initial_state())
    assert stream.state_names == ("history", "steps")
    for node in step.graph.nodes:
        is_call = node.op.startswith("call")
        assert not is_call or any(operand.op != "get_attr" for operand in node.all_input_nodes)
    inputs = (CHUNK, stream.initial_state())
    forms = [
        pickle.loads(pickle.dumps(step)),
        torch.compile(step, backend="aot_eager", fullgraph=True),
        fx_samepad.export(step, inputs, strict=True).module(),
    ]
    for form in forms:
        assert assert_steps(stream, model, torch.randn(1, 2, 40), 4, step=form) > 15
    with pytest.raises(AssertionError, match=r"chunk of shape \(1, 2, 4\)"):
        step(torch.randn(1, 2, 6), stream.initial_state())


def test_the_report_agrees_with_the_gradients():
    model = nn.Sequential(nn.Conv1d(2, 3, 5, padding=2), nn.Conv1d(3, 2, 4, 2, dilation=3))
    stream, x = fx_samepad.stream(model, (CHUNK,)), torch.randn(1, 2, 60, requires_grad=True)
    (gradient,) = torch.autograd.grad(model(x)[..., 10].sum(), x)
    read, report = gradient.abs().sum((0, 1)).nonzero(), stream.report
    assert report.receptive_field == read.max() - read.min() + 1
    assert report.lookahead == read.max() + 1 - 11 * report.stride
    assert report.latency == 4 + 2 * stream.delay
    assert [(layer.name, layer.op) for layer in report] == [("0", "conv1d"), ("1", "conv1d")]
    assert sum(layer.nbytes for layer in report) == stream.initial_state()[0].nbytes
    assert "receptive field 14" in str(stream)


def test_a_recurrent_layer_sees_all_of_the_past(made):
    assert made[1].report.receptive_field == math.inf


def writes_to_a_view(_, x):
    y = x * 1
    y[:, :1].add_(1)
    return y


REFUSED = {
    "attention": (lambda m, x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT), "own cache"),
    "group_norm": (lambda m, x: F.group_norm(x, 1), "over the channels"),
    "lstm": (lambda m, x: m.lstm(x.mT)[0], "one direction"),
    "is circular": (lambda m, x: F.pad(x, (1, 1), "circular"), "another mode"),
    "mean": (lambda m, x: x - x.mean(-1, keepdim=True), "run this one yourself"),
    "truediv": (lambda m, x: x / x.size(-1), "length of the whole input"),
    "arange": (lambda m, x: x + torch.arange(x.size(-1)), "length of the whole input"),
    "pad": (lambda m, x: F.pad(x, (x.size(-1) % 2, 1)), "moves the start"),
    "getitem": (lambda m, x: x[..., -3:], "moves the start"),
    "full": (lambda m, x: x + torch.full(x.shape, 1 / x.size(-1)), "length of the whole input"),
    "pad ": (lambda m, x: F.pad(x, (0, 0, x.size(-1) % 2, 1 - x.size(-1) % 2)), "whole length"),
    "dropout": (lambda m, x: F.dropout(x), r"eval\(\)"),
    "randn_like": (lambda m, x: x + torch.randn_like(x), "noise"),
    "add_": (writes_to_a_view, "in-place"),
    "branches": (lambda m, x: x * 2 if x.size(-1) % 2 else x * 3, "Take that branch out"),
    "branches on": (lambda m, x: x * 2 if x.size(-1) > 10**7 else x * 3, "Take that branch out"),
}


@pytest.mark.parametrize("op", REFUSED)
def test_what_cannot_stream_is_refused_with_its_op_its_line_and_a_remedy(op):
    code, remedy = REFUSED[op]
    model = Apply(code, lstm=nn.LSTM(2, 2, batch_first=True, bidirectional=True))
    with pytest.raises(SamePadError, match=remedy) as raised:
        fx_samepad.stream(model, (CHUNK,))
    line = code.__code__.co_firstlineno + 2 * (code is writes_to_a_view)
    assert op in str(raised.value) and f"test_stream.py:{line}" in str(raised.value)


def test_a_cap_on_the_length_is_refused():
    with pytest.raises(SamePadError, match="cannot stream"):
        fx_samepad.stream(Apply(lambda _, x: x[..., :20_000] * 2), (CHUNK,))


def test_a_chunk_that_does_not_fit_the_stride_gets_the_nearest_sizes():
    model = nn.Sequential(nn.Conv1d(2, 2, 4, 4), nn.Conv1d(2, 2, 3, 3))
    with pytest.raises(SamePadError, match=r"total stride of 12\. Use 24 or 36\."):
        fx_samepad.stream(model, (torch.randn(1, 2, 30),))


@pytest.mark.parametrize(
    ("args", "dim", "error"),
    [
        (CHUNK, -1, TypeError),
        ((3,), -1, TypeError),
        ((CHUNK,), 3, IndexError),
        ((CHUNK,), 1.0, TypeError),
        ((CHUNK[..., :0],), -1, ValueError),
    ],
)
def test_bad_arguments(args, dim, error):
    with pytest.raises(error):
        fx_samepad.stream(nn.Conv1d(2, 2, 1), args, dim=dim)


def test_a_model_that_only_push_can_run_says_so():
    model = Apply(lambda _, x: torch.cat([x[..., :2].flip(-1), x], -1).sin())
    stream, x = fx_samepad.stream(model, (CHUNK,)), torch.randn(1, 2, 9)
    assert_near([torch.cat([stream.push(x), stream.finish()], -1)], [model(x)])
    with pytest.raises(SamePadError, match=r"has no step.*`push` and `finish` work"):
        stream.initial_state()
    assert stream.report.latency is None


def test_a_greatest_size_limits_a_stream_only_if_it_is_the_models_own():
    def forward(m, x):
        torch._assert(m.most is None or x.size(-1) <= m.most, "too long")
        frames = torch.ceil(x.size(-1) / m.hop).to(torch.int64)
        return m.conv(F.pad(x, (2, frames * m.hop - x.size(-1))))

    def build(most):
        model = Apply(forward, conv=nn.Conv1d(2, 2, 4, 2), most=most).eval()
        model.register_buffer("hop", torch.tensor(2), persistent=False)
        return model

    model, x = build(None), torch.randn(1, 2, 10)
    assert "<=" in fx_samepad.explain(model).rows[0].holds_for
    stream = fx_samepad.stream(model, (x,))
    torch.testing.assert_close(torch.cat([stream.push(x), stream.finish()], -1), model(x))
    with pytest.raises(fx_samepad.SamePadError, match="branches on the length"):
        fx_samepad.stream(build(10**7), (x,))
