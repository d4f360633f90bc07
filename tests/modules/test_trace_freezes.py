"""A graph from `symbolic_trace` follows what the model would, or raises."""

import copy
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, assert_same_gradients, count, images, is_plain_torch, targets
from torch import nn
from wrappers import Subclass

import fx_samepad
from fx_samepad import SamePadError

X = torch.randn(2, 2, 9, 8)
COPIES = {
    "itself": lambda gm: gm,
    "deepcopy": copy.deepcopy,
    "pickle": lambda gm: pickle.loads(pickle.dumps(gm)),
    "second transform": fx_samepad.transform,
    "jit.script": lambda gm: torch.jit.script(gm),
    "jit.script of a copy": lambda gm: torch.jit.script(pickle.loads(pickle.dumps(gm))),
}
in_every_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


def behind_a_conv(code, **members):
    return Apply(lambda m, x: code(m, m.conv(x)), conv=Subclass(2, 2, 3, 2), **members)


def traced(model, **options):
    gm = fx_samepad.symbolic_trace(model, **options)
    assert type(gm.conv) is nn.Conv2d
    return gm


class Drops(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


@in_every_copy
def test_a_graph_that_holds_one_mode_raises_in_the_other(duplicate):
    model = behind_a_conv(lambda m, y: m.drop(y), drop=Drops()).eval()
    gm = duplicate(traced(model))
    assert_same(model, gm)
    for switched in (gm, gm.drop):
        switched.train()
        with pytest.raises(Exception, match="mode in which it was traced"):
            gm(X)
        gm.eval()
    assert_same(model, gm)


def test_a_mode_that_changes_nothing_is_not_checked():
    model = behind_a_conv(lambda m, y: y * 2 if m.training and m.rate else y, rate=0)
    assert_same(model.eval(), traced(model.train()).eval())


def test_a_buffer_that_only_training_changes_counts_as_a_difference():
    def count_steps(m, y):
        if m.training:
            m.steps.add_(1)
        return y

    model = behind_a_conv(count_steps).eval()
    model.register_buffer("steps", torch.zeros(()))
    with pytest.raises(AssertionError, match="mode in which"):
        traced(model).train()(X)
    assert model.steps == 0


def add_to_a_view(m, y):
    first = y[:, :1]
    first += y[:, 1:]
    first *= 3
    return y


def add_to_an_alias(m, y):
    skip = y
    y += 1
    y *= 2
    return y * skip


def add_to_a_size(m, y):
    before = n = y.size(-1)
    n += 1
    return y * n + before


def add_to_a_tuple(m, y):
    parts = y.split(1, 1)
    parts += (y,)
    return torch.cat(parts, 1) + y[:, :1]


def add_to_a_constant(m, y):
    total = torch.zeros(2)
    total += y.sum((0, 2, 3))
    return total * 1


@pytest.mark.parametrize("duplicate", [COPIES["itself"], COPIES["pickle"]])
@pytest.mark.parametrize(
    "code", [add_to_a_view, add_to_an_alias, add_to_a_size, add_to_a_tuple, add_to_a_constant]
)
def test_a_write_that_shows_is_kept(code, duplicate):
    model = behind_a_conv(code)
    with torch.no_grad():
        assert_same(model, duplicate(traced(model)))


def test_a_write_to_the_input_is_kept():
    def forward(m, x):
        x -= 1
        return m.conv(x)

    x = X.clone()
    traced(Apply(forward, conv=Subclass(2, 2, 3, 2)))(x)
    torch.testing.assert_close(x, X - 1)


def test_a_write_that_nothing_sees_stays_an_addition():
    def residual(m, y):
        out = y.relu()
        out += y
        return out

    assert "add_" not in targets(traced(behind_a_conv(residual)))


def scale_without_grad(m, y):
    with torch.no_grad():
        scale, width = y * 2, y.size(-1)
        largest, _ = m.other(y).max(1, keepdim=True)
    return y * scale * largest / width


def write_without_grad(m, y):
    z = y * 1
    with torch.no_grad():
        z.mul_(y)
    return z + y


def divide_without_grad(m, y):
    with torch.no_grad():
        y /= y.abs().max()
    return y


def several_without_grad(m, y):
    with torch.no_grad():
        halves, largest = (y * 2).chunk(2, 1), y.max(1, keepdim=True)
        places, root = torch.where(y > 0), math.sqrt(y.size(1))
    return y * torch.cat(halves, 1) * largest.values / root + y[places].sum()


def enable_again(m, y):
    with torch.no_grad():
        a = y * 2
        with torch.enable_grad():
            b = y * a
    return a + b


@pytest.mark.parametrize("duplicate", [COPIES["itself"], COPIES["pickle"]])
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize(
    "code",
    [
        scale_without_grad,
        write_without_grad,
        divide_without_grad,
        several_without_grad,
        enable_again,
    ],
)
def test_no_grad_is_kept(code, grad, duplicate):
    model = behind_a_conv(code, other=nn.Conv2d(2, 2, 1))
    if code is not scale_without_grad:
        del model.other
    with torch.set_grad_enabled(grad):
        gm = duplicate(traced(model))
    assert is_plain_torch(gm)
    assert_same_gradients(model, gm)


class Reverses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


reverse = Reverses.apply


class Part(Apply):
    """A child of a class of its own, which can stay a leaf."""


def remembers(m, x):
    before, m.last = m.last, x.detach().mean()
    return x if before is None else x + before


def counts(m, x):
    m.calls += 1
    return x if m.calls < 4 else x * 2


def averages(m, x):
    m.mean = 0.5 * m.mean + x.detach().mean()
    return x + m.mean


def counts_in_a_buffer(m, x):
    m.mean.add_(1)
    return x / float(m.mean)


def with_autocast(m, x):
    with torch.autocast("cpu"):
        return (x @ x.mT).float()


def hands_on(m, x):
    with torch.no_grad():
        same = x.float()
    return same * 2


def assigns_data(m, x):
    y = x * 1
    y.data = y.data.sign()
    return y * x


CHANGEABLE = {
    "data": assigns_data,
    "isinstance": lambda m, x: x * 2 if isinstance(x, torch.Tensor) else x,
    "is_tensor": lambda m, x: x * 2 if torch.is_tensor(x) else x,
    "cache": remembers,
    "counter": counts,
    "new buffer": averages,
    "read buffer": counts_in_a_buffer,
    "torch's noise": lambda m, x: x + torch.randn(1),
    "Python's coin": lambda m, x: x * 2 if random.random() < 0.3 else x,
    "autocast": with_autocast,
    "backward": lambda m, x: reverse(x),
    "grad mode": lambda m, x: x * 2 if torch.is_grad_enabled() else x,
    "a tensor handed on": hands_on,
}


def changeable(name):
    part = Part(CHANGEABLE[name], last=None, calls=0)
    part.register_buffer("mean", torch.zeros(()))
    return part


@pytest.mark.parametrize("name", CHANGEABLE)
def test_a_child_that_a_trace_would_freeze_stays_a_leaf(name):
    model = behind_a_conv(lambda m, y: m.part(y), part=changeable(name))
    gm = traced(copy.deepcopy(model))

    def observe(form):
        torch.manual_seed(1), random.seed(1)
        inputs = [x.requires_grad_() for x in images()]
        gradients = [torch.autograd.grad(form(x).sum(), x) for x in inputs]
        with torch.no_grad():
            return gradients, [form(x) for x in inputs]

    torch.testing.assert_close(observe(gm), observe(model))


@pytest.mark.parametrize("name", CHANGEABLE)
def test_a_root_that_a_trace_would_freeze_is_refused_and_left_as_it_was(name):
    model = changeable(name)
    with pytest.raises(SamePadError, match=r"top-level module \(Part\) would be wrong: it "):
        fx_samepad.symbolic_trace(model, inplace=True)
    assert (model.last, model.calls, model.mean) == (None, 0, 0)


def test_state_that_no_call_reads_is_no_obstacle():
    def shows(m, y):
        m.features = y
        m.table = torch.ones(2, 1, 1) if m.table is None else m.table
        return y * m.table

    model = behind_a_conv(shows, features=None, table=None)
    gm = traced(model)
    assert model.features is None
    assert_same(model, gm)


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = Subclass(2, 2, 3, 2)

    def forward(self, x, flag=None, bias=None):
        y = F.linear(self.conv(x), torch.ones(4, 4), bias)
        return y if flag is None else y * 2


@pytest.mark.parametrize("duplicate", [COPIES["itself"], COPIES["pickle"]])
def test_an_optional_argument_that_the_code_tests_has_to_be_given(duplicate):
    model = Optional()
    gm = duplicate(traced(model))
    torch.testing.assert_close(gm(X, X), model(X, X))
    with pytest.raises(AssertionError, match="traced with flag given"):
        gm(X)
    assert_same(model, traced(model, concrete_args={"flag": None}), [X])


class Masked(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.conv, self.finish = Subclass(2, 2, 3, 2), finish

    def forward(self, x, mask=None, is_causal=False, bias=None):
        return self.finish(F.linear(self.conv(x), torch.ones(4, 4), bias), mask, is_causal, bias)


def attend(y, mask=None, is_causal=False):
    return F.scaled_dot_product_attention(y, y, y, attn_mask=mask, is_causal=is_causal)


def test_an_optional_argument_can_be_left_out_if_both_branches_agree():
    def finish(y, mask, is_causal, _):
        return attend(y, mask, is_causal) if mask is not None or is_causal else attend(y)

    model = Masked(finish)
    gm = traced(model)
    for options in ({}, {"is_causal": True}, {"mask": torch.randn(1, 1)}):
        torch.testing.assert_close(gm(X, **options), model(X, **options))


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, mask, flag, _: attend(y, mask) if mask is not None or not flag else -y,
        lambda y, mask, _, bias: -y if mask is None and bias is None else attend(y, mask),
    ],
)
def test_optional_arguments_that_matter_only_together_have_to_be_given(finish):
    with pytest.raises(AssertionError, match=r"traced with (mask|bias) given"):
        traced(Masked(finish))(X)


class Shifted(nn.Module):
    def __init__(self, left):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 3)
        self.register_buffer("left", torch.tensor(left))

    def forward(self, x):
        return self.conv(F.pad(x, (self.left, 2 - self.left)))


class Scaled(Shifted):
    def forward(self, x):
        return self.conv(F.pad(x, (1, 1))) * self.left.item()


@in_every_copy
@pytest.mark.parametrize("kind", [Shifted, Scaled])
def test_a_graph_raises_for_a_buffer_that_is_loaded_later(kind, duplicate):
    model, x = nn.Sequential(kind(1)), torch.randn(1, 2, 9)
    gm = duplicate(fx_samepad.symbolic_trace(copy.deepcopy(model)))
    gm.load_state_dict(model.state_dict())
    assert_same(model, gm, [x])
    gm.load_state_dict(nn.Sequential(kind(2)).state_dict())
    with pytest.raises(Exception, match=r"the values that 0\.left had"):
        gm(x)


def test_a_buffer_that_is_only_measured_is_followed():
    model = behind_a_conv(lambda m, y: y.sum(1, True) * m.gain.view(1, len(m.gain), 1, 1))
    model.register_buffer("gain", torch.ones(32))
    gm = traced(copy.deepcopy(model))
    model.gain.normal_()
    gm.load_state_dict(model.state_dict())
    assert_same(model, gm)


def test_a_program_raises_for_a_buffer_that_is_loaded_later():
    model, x = nn.Sequential(Shifted(1)), torch.randn(1, 2, 9)
    program = fx_samepad.export(copy.deepcopy(model), (x,))
    assert count(program, "pad") == 0
    module = program.module()
    assert_same(model, module, [x])
    module.load_state_dict(nn.Sequential(Shifted(2)).state_dict())
    with pytest.raises(RuntimeError, match="was changed after"):
        module(x)


def test_a_leaf_that_follows_a_buffer_is_not_inlined():
    class Leaves(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return True

    model, trained = nn.Sequential(Shifted(1)), nn.Sequential(Shifted(2))
    gm = fx_samepad.transform(torch.fx.GraphModule(model, Leaves().trace(model)))
    gm.load_state_dict(trained.state_dict())
    assert_same(trained, gm, [torch.randn(1, 2, 9)])


def test_a_traced_average_of_real_cells_rejects_integers():
    gm = fx_samepad.symbolic_trace(nn.Sequential(fx_samepad.nn.AvgPool2d(3, 2, "same")))
    with pytest.raises(AssertionError, match="only floats"):
        gm(torch.ones(1, 1, 8, 8, dtype=torch.long))
