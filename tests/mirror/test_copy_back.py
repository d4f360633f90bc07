"""A mirrored graph shares all of its tensors or none, and `copy_back` returns what it learned."""

import copy
import functools
import io
import pickle

import pytest
import torch
from checks import Apply, assert_same, count
from torch import fx, nn
from torch.nn.utils import prune

import fx_samepad
from fx_samepad import SamePadError
from fx_samepad import nn as same

X = torch.randn(3, 2, 32, 48, dtype=torch.float64)


def forward(m, x):
    y = m.norm(m.first(x)).tanh()
    y = m.tied(m.second(y).tanh()) * m.scale + m.row + torch.ones(1)
    return m.head(y.mean((2, 3)))


def network():
    model = Apply(
        forward,
        first=same.Conv2d(2, 16, 3, 2, "same"),
        norm=nn.BatchNorm2d(16),
        second=same.Conv2d(16, 16, 3, 2, "same"),
        tied=same.Conv2d(16, 16, 3, 2, "same"),
        row=torch.randn(6),
        head=nn.Linear(16, 2),
        unused=nn.Linear(1, 1),
    )
    model.tied.weight, model.alias, model.norm_alias = model.second.weight, model.first, model.norm
    model.scale = torch.randn(16, 1, 1, dtype=torch.float64)
    return model.double()


def train(model, x=X):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def memory_of(model):
    tensors = [*model.parameters(), *model.buffers()]
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def in_place(model):
    gm = fx_samepad.symbolic_trace(model)
    assert fx_samepad.transform(gm, mirror=True, inplace=True) is gm
    return gm


def exported(model):
    return fx_samepad.export(model, (X,), mirror=True)


def stored(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def traced(model):
    return fx_samepad.symbolic_trace(model, mirror=True)


FORMS = {
    "graph": traced,
    "in place": in_place,
    "traced in place": lambda m: fx_samepad.symbolic_trace(m, mirror=True, inplace=True),
    "deepcopy": lambda model: copy.deepcopy(traced(model)),
    "pickle": lambda model: pickle.loads(pickle.dumps(traced(model))),
    "cast": lambda model: traced(model).float().double(),
    "program": exported,
    "stored program": lambda model: stored(exported(model)),
    "program of a graph": lambda model: torch.export.export(traced(model), (X,)),
}


@pytest.mark.parametrize("form", FORMS)
def test_training_reaches_the_original_only_through_copy_back(form):
    model = network()
    reference, mirrored = copy.deepcopy(model), FORMS[form](model)
    runnable = mirrored if isinstance(mirrored, nn.Module) else mirrored.module()
    assert count(mirrored, "flip") and memory_of(runnable).isdisjoint(memory_of(model))
    parameters = list(model.parameters())
    for _ in range(2):
        train(runnable)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
        train(reference)
        fx_samepad.copy_back(mirrored, model)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))


def test_a_checkpoint_of_another_dtype_is_copied_back():
    model = network()
    mirrored = traced(model).float()
    train(mirrored, X.float())
    del model.norm_alias, mirrored.norm_alias  # a cast unties buffers, and keys cannot tell
    fx_samepad.copy_back(mirrored.state_dict(), model)
    assert model.first.weight.dtype == torch.float64
    torch.testing.assert_close(model(X).float(), mirrored(X.float()), atol=1e-4, rtol=0)


def test_a_graph_with_nothing_to_mirror_shares_all():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same"), nn.BatchNorm2d(2)).double()
    gm = traced(model)
    assert gm.get_submodule("0").padding == (1, 1) and memory_of(gm) == memory_of(model)
    train(gm)
    fx_samepad.copy_back(gm, model)
    assert_same(model, gm, [X])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.gains = [self.gain]

    def forward(self, x):
        return x * self.gains[0]


def with_a_list(model):
    class KeepScaled(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, Scaled | nn.Conv2d) or super().is_leaf_module(module, name)

    model.head = nn.Sequential(model.head, Scaled())
    return fx.GraphModule(model, KeepScaled().trace(model))


def with_a_closure(model):
    bias = model.head.bias
    model.head.register_forward_hook(lambda _module, _args, y: y * bias)
    return fx_samepad.symbolic_trace(model)


def with_a_gradient_hook(model):
    model.head.bias.register_hook(lambda gradient: 5 * gradient)
    return fx_samepad.symbolic_trace(model)


def with_a_wrapped_forward(model):
    gm = fx_samepad.symbolic_trace(model)
    gm.head.forward = functools.partial(nn.Linear.forward, gm.head)
    return gm


@pytest.mark.parametrize(
    "graph_of", [with_a_list, with_a_closure, with_a_gradient_hook, with_a_wrapped_forward]
)
def test_a_graph_whose_code_holds_a_tensor_shares_all(graph_of):
    model = network()
    gm = fx_samepad.transform(graph_of(model), mirror=True)
    assert type(gm.first) is nn.Conv2d
    assert {p.data_ptr() for p in gm.parameters()} <= {p.data_ptr() for p in model.parameters()}


def test_an_rnn_runs_on_its_copies():
    def recurrent(m, x):
        return m.rnn(m.convs(x).mean((2, 3)))[0]

    convs = nn.Sequential(*(same.Conv2d(n, 16, 3, 2, "same") for n in (2, 16)))
    model = Apply(recurrent, convs=convs, rnn=nn.LSTM(16, 2)).double()
    reference, mirrored = copy.deepcopy(model), traced(model)
    train(mirrored)
    assert count(mirrored, "flip") and all(p.grad is None for p in model.parameters())
    train(reference)
    fx_samepad.copy_back(mirrored, model)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def untied(mirrored, model):
    weight = mirrored.tied_mirrored_hw.weight
    mirrored.tied_mirrored_hw.weight = nn.Parameter(weight + 1)


def pruned(mirrored, model):
    for conv in (mirrored.second_mirrored_hw, model.second):
        prune.identity(conv, "weight")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda _, model: setattr(model, "head", nn.Linear(16, 3)), "head.weight has the shape"),
        (lambda _, model: delattr(model, "head"), "no tensor for head.weight"),
        (lambda mirrored, _: mirrored.head.to("meta"), "head.weight has no values"),
        (untied, "second_mirrored_hw.weight and tied_mirrored_hw.weight differ"),
        (pruned, "second_mirrored_hw.weight_orig. Merge"),
    ],
)
def test_a_mismatch_leaves_the_original_as_it_was(spoil, words):
    model = network()
    mirrored = traced(model)
    train(mirrored)
    spoil(mirrored, model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(SamePadError, match=words):
        fx_samepad.copy_back(mirrored, model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_swapped_arguments_are_a_mismatch():
    model = network()
    with pytest.raises(SamePadError, match="no tensor for"):
        fx_samepad.copy_back(model, traced(model))


@pytest.mark.parametrize("empty", [{}, nn.ReLU(), {"_tensor_constant0": torch.ones(1)}])
def test_copying_nothing_is_an_error(empty):
    with pytest.raises(SamePadError, match="holds no parameter and no buffer"):
        fx_samepad.copy_back(empty, network())
