"""A traced graph keeps the `backward` of an `autograd.Function`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, assert_same_gradients, is_plain_torch, targets
from torch.autograd import Function
from wrappers import Subclass

import fx_samepad

X = torch.randn(2, 2, 9, 8)
APPLY = Function.apply


class Swish(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Mish(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.mul(torch.tanh(F.softplus(x)))

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0]
        gate = F.softplus(x).tanh()
        return grad * (gate + x * torch.sigmoid(x) * (1 - gate * gate))


class Scheduled(Swish):
    factor = 1.0

    @staticmethod
    def backward(ctx, grad):
        return Swish.backward(ctx, grad) * Scheduled.factor


class NearlySwish(Swish):
    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())) * 1.01


class Reverses(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class WritesAndSplits(Function):
    @staticmethod
    def forward(x, factor):
        return x.mul_(factor), x + 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx, first, second):
        return first - second, None


def behind_a_conv(code):
    return Apply(lambda m, x: code(m.conv(x)), conv=Subclass(2, 2, 3, 2))


@pytest.mark.parametrize("function", [Swish, Mish])
def test_a_backward_that_only_saves_memory_is_traced_through(function):
    model = behind_a_conv(lambda y: function.apply(y))
    gm = fx_samepad.symbolic_trace(model)
    assert is_plain_torch(gm) and "apply" not in targets(gm)
    assert_same_gradients(model, gm)


CALLS = {
    "a factor that changes": lambda y: Scheduled.apply(y),
    "a slight difference": lambda y: NearlySwish.apply(y),
    "no op in its forward": lambda y: Reverses.apply(y),
    "two results": lambda y: WritesAndSplits.apply(y, 3)[1] * y,
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("mirror", [False, True])
def test_any_other_backward_is_kept(call, mirror, monkeypatch):
    model = behind_a_conv(CALLS[call])
    gm = fx_samepad.symbolic_trace(model, mirror=mirror)
    assert type(gm.conv) is torch.nn.Conv2d
    monkeypatch.setattr(Scheduled, "factor", -0.5)
    x = X.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    for form in (gm, copy.deepcopy(gm), pickle.loads(pickle.dumps(gm))):
        torch.testing.assert_close(torch.autograd.grad(form(x).sum(), x)[0], expected)
    assert Function.apply == APPLY


def test_a_graph_with_such_a_call_exports():
    model = behind_a_conv(CALLS["a factor that changes"])
    assert_same(model, fx_samepad.export(fx_samepad.symbolic_trace(model), (X,)).module(), [X])


class Scales(Reverses):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def test_a_factor_that_a_child_passes_can_be_changed_later():
    class Head(torch.nn.Module):
        factor = 0.0

        def forward(self, x):
            return Scales.apply(x, self.factor)

    model = torch.nn.Sequential(Subclass(2, 2, 3, 2), Head())
    gm = fx_samepad.symbolic_trace(model)
    model[1].factor = gm.get_submodule("1").factor = -2.0
    assert_same_gradients(model, gm)
