"""A result has tensors of its own over the original's memory, and no optimizer idles."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
from checks import Apply
from torch import nn
from torch.nn.utils import prune
from wrappers import KINDS, Block

import fx_samepad
from fx_samepad import SamePadError

X = torch.randn(2, 2, 8, 9)
ENTRIES = {
    "transform": fx_samepad.transform,
    "trace": fx_samepad.symbolic_trace,
    "compile": lambda model: fx_samepad.compile(model, backend="eager"),
    "chunked": fx_samepad.chunked,
    "export": lambda model: fx_samepad.export(model, (X,)).module(),
}
from_every_entry = pytest.mark.parametrize("convert", ENTRIES.values(), ids=ENTRIES)
pytestmark = pytest.mark.filterwarnings("ignore:.*records gradients")


def network():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same"), nn.BatchNorm2d(2), Block(3, 1))
    model[2].conv.weight = model[0].weight
    model.register_buffer("mean", torch.zeros(1))
    return model.eval()


def step(model, optimizer):
    optimizer.zero_grad()
    model(X.to(next(model.parameters()).dtype)).pow(3).mean().backward()
    optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0, check_stride=True)


def offload(model):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = torch.zeros_like(tensor)


def prune_a_weight(model):
    conv = next(part for part in model.modules() if "weight" in part._parameters)
    prune.remove(prune.l1_unstructured(conv, "weight", 0.5), "weight")


EDITS = {
    "a round trip": lambda m: m.bfloat16().float(),
    "from a parent": lambda m: nn.Sequential(m).half(),
    "memory format": lambda m: m.to(memory_format=torch.channels_last),
    "meta": lambda m: m.to("meta"),
    "offloading": offload,
    "pruning": prune_a_weight,
    "freezing": lambda m: m.requires_grad_(False),
    "synchronised": lambda m: nn.SyncBatchNorm.convert_sync_batchnorm(m).half(),
}


@from_every_entry
@pytest.mark.parametrize("edits_the_result", [True, False])
def test_an_edit_of_one_model_spares_the_other(convert, edits_the_result):
    for edit in EDITS.values():
        model = network()
        result = convert(model)
        edited, spared = (result, model) if edits_the_result else (model, result)
        before = copy.deepcopy(spared.state_dict())
        edit(edited)
        assert_unchanged(spared, before)
        assert all(parameter.requires_grad for parameter in spared.parameters())


@from_every_entry
def test_training_the_result_trains_the_original(convert):
    model = network()
    reference, result = copy.deepcopy(model), convert(model)
    step(reference, sgd(reference))
    step(result, sgd(result))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("convert", [fx_samepad.transform, fx_samepad.symbolic_trace])
def test_an_optimizer_follows_a_cast(convert, swaps):
    model = network()
    reference, result = copy.deepcopy(model), convert(model)
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        for trained in (reference, result):
            optimizer = sgd(trained)
            step(trained.double(), optimizer)
        model.half()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    torch.testing.assert_close(result.state_dict(), reference.state_dict())


def after_training(model, optimizer, convert):
    step(model, optimizer)
    return convert(model)


WRONG_USES = {
    "plain": lambda model, _, convert: convert(model),
    "cast": lambda model, _, convert: convert(model).double(),
    "twice": lambda model, _, convert: convert(fx_samepad.transform(model)),
    "after training": after_training,
}


@from_every_entry
@pytest.mark.parametrize("use", WRONG_USES)
@pytest.mark.parametrize("zeroing", ["none", "zeros", "result"])
def test_an_optimizer_of_the_original_raises_with_the_result(convert, use, zeroing):
    model = network()
    optimizer = sgd(model)
    model = WRONG_USES[use](model, optimizer, convert)
    (model if zeroing == "result" else optimizer).zero_grad(set_to_none=zeroing != "zeros")
    model(X.to(next(model.parameters()).dtype)).sum().backward()
    with pytest.raises(SamePadError, match=r"trains nothing of Sequential.*inplace=True"):
        optimizer.step()


def test_the_wrong_optimizer_raises_for_a_closure_the_other_way_round_and_after_a_mirror():
    model = network()
    result = fx_samepad.transform(model)
    with pytest.raises(SamePadError, match="trains nothing"):
        sgd(model).step(lambda: result(X).sum().backward())
    result.zero_grad()
    with pytest.raises(SamePadError, match="trains nothing"):
        step(model, sgd(result))
    model = nn.Sequential(*(fx_samepad.nn.Conv2d(2, 2, 3, 2, "same") for _ in range(3)))
    optimizer = sgd(model)
    with pytest.raises(SamePadError, match="mirrored"):
        step(fx_samepad.symbolic_trace(model, mirror=True, inplace=True), optimizer)


def test_a_compiled_step_is_checked_too():
    model = network()
    optimizer, result = sgd(model), fx_samepad.transform(model)
    result(X).sum().backward()
    with pytest.raises(SamePadError, match="trains nothing"):
        torch.compile(optimizer.step, backend="eager")()


def test_right_optimizers_pass():
    model, other = network(), network()
    reference, optimizer = copy.deepcopy(model), sgd(model)
    result = fx_samepad.transform(model)
    step(result, sgd(result))
    step(model, optimizer)  # while the result still has gradients
    sgd(other).step()
    step(fx_samepad.transform(model, inplace=True), optimizer)
    for _ in range(3):
        step(reference, sgd(reference))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_del_frees_the_weights_at_once():
    model = nn.Sequential(*(make() for make in KINDS.values()))
    result = fx_samepad.transform(model)
    memory = {name: weakref.ref(p.untyped_storage()) for name, p in model.named_parameters()}
    gc.collect()
    del model, result
    assert memory and not [name for name in memory if memory[name]() is not None]


def test_whatever_holds_a_parameter_follows_and_its_hooks_and_class_stay():
    class Marked(nn.Parameter):
        pass

    model, seen = Apply(None, conv=nn.Conv2d(2, 2, 3, padding="same")), []
    scale = model.scale = Marked(torch.ones(1))
    scale.no_weight_decay = True
    scale.register_hook(seen.append)
    model.listed, model.function = [model.conv.weight], lambda m, x: m.conv(x) * scale
    result = fx_samepad.transform(model)
    result(X).sum().backward()
    assert result.listed[0] is result.conv.weight is not model.conv.weight
    assert type(result.scale) is Marked and result.scale.no_weight_decay
    assert scale.grad is None and seen == [result.scale.grad]


GAIN = nn.Parameter(torch.ones(1))


class ReadsAGlobal(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = GAIN

    def forward(self, x):
        return x * GAIN


def test_a_parameter_that_the_code_reads_as_a_global_is_trained():
    result = fx_samepad.transform(ReadsAGlobal())
    assert torch.autograd.grad(result(X).sum(), result.gain)[0] == X.sum()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(9, 9)

    def forward(self, x):
        return self.lstm(x.flatten(0, 1))[0]


@pytest.mark.parametrize("convert", [fx_samepad.transform, fx_samepad.symbolic_trace])
def test_a_compiled_child_is_cast_and_trained_with_the_result(convert):
    check_child(convert, lambda child: torch.compile(child, backend="eager"))


@pytest.mark.torchscript
@pytest.mark.parametrize("convert", [fx_samepad.transform, fx_samepad.symbolic_trace])
def test_a_scripted_child_is_cast_and_trained_with_the_result(convert):
    check_child(convert, torch.jit.script)


def check_child(convert, wrap):
    reference = network().append(Recurrent()).double()
    model = copy.deepcopy(reference).float()
    model[3] = wrap(model[3])
    before = copy.deepcopy(model.state_dict())
    result = convert(model).double()
    step(reference, sgd(reference))
    step(result, sgd(result))
    torch.testing.assert_close(result(X.double()), reference(X.double()))
    assert_unchanged(model, before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_casting_a_copy_of_the_result_touches_neither(duplicate):
    model = nn.Sequential(nn.BatchNorm2d(2))
    copied = duplicate(fx_samepad.transform(model)).double()
    assert (copied[0].running_mean.dtype, model[0].running_mean.dtype) == (torch.float64, X.dtype)


def test_gradients_that_are_lost_at_each_step_raise_beside_a_penalty_on_the_original():
    model = network()
    optimizer, result = sgd(model), fx_samepad.transform(model)
    with pytest.raises(SamePadError, match="trains nothing"):
        for _ in range(2):
            optimizer.zero_grad()
            (result(X).sum() + model[0].weight.square().sum()).backward()
            optimizer.step()


def test_both_models_can_be_trained_in_turns_and_stepped_idly():
    model = network()
    reference, result = copy.deepcopy(model), fx_samepad.transform(model)
    for trained in (result, model) * 3:
        step(trained, sgd(trained))
        step(reference, sgd(reference))
    model.zero_grad()
    sgd(model).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_tie_to_a_weight_outside_the_converted_child_raises_at_the_step():
    model = network()
    model[2] = fx_samepad.transform(model[2])
    with pytest.raises(SamePadError, match=r"twice.*inplace=True"):
        step(model, sgd(model))


def test_a_step_in_the_backward_pass_trains_the_result():
    model = network()
    reference, optimizers = copy.deepcopy(model), {}
    for parameter in model.parameters():
        optimizers[parameter] = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    fx_samepad.transform(model)(X).pow(3).mean().backward()
    step(reference, sgd(reference))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_model_that_is_wrapped_for_distributed_training_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(network())
        with pytest.raises(SamePadError, match="inplace=True"):
            fx_samepad.transform(wrapped)
        fx_samepad.transform(wrapped, inplace=True)
        wrapped.module = fx_samepad.transform(wrapped.module)
        with pytest.raises(SamePadError, match="does not average"):
            step(wrapped, sgd(wrapped))
    finally:
        torch.distributed.destroy_process_group()
