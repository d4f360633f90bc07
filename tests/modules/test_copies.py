"""The argument and the process are untouched, and the copy is whole."""

import collections
import copy
import functools
import itertools
import os
import random
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, count, export, images, pads_run
from torch import distributed, fx, nn
from wrappers import Block, Subclass, pad_same

import fx_samepad
from fx_samepad import SamePadError

X = torch.randn(2, 2, 8, 9)


class Tap:
    __slots__ = ("model",)

    def __init__(self, model):
        self.model = model

    def __call__(self, _module, _args, output):
        self.model.features["conv"] = output


def store(_module, _args, output, into):
    into.features["conv"] = output


def closing_over_the_dict(model):
    features = model.features
    return lambda _module, _args, output: features.update(conv=output)


def weakly(model):
    reference = weakref.ref(model)
    return lambda *call: store(*call, reference())


HOOKS = {
    "closure": lambda model: lambda *call: store(*call, model),
    "closure over an attribute": closing_over_the_dict,
    "default": lambda model: lambda *call, into=model: store(*call, into),
    "bound method": lambda model: model.keep,
    "partial": lambda model: functools.partial(store, into=model),
    "object": Tap,
    "object's method": lambda model: Tap(model).__call__,
    "weak reference": weakly,
}


class Tapped(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.conv, self.features = nn.Conv2d(2, 2, 3, padding="same"), {}
        self.conv.register_forward_hook(hook(self))

    def keep(self, *call):
        store(*call, self)

    def forward(self, x):
        self.conv(x)
        return self.features["conv"]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_points_into_the_model_follows_the_copy(hook):
    model = Tapped(HOOKS[hook])
    stale = model(torch.zeros_like(X))
    converted = fx_samepad.transform(model, strict=True)
    result = converted(X)
    assert converted.conv.padding == (1, 1) and model.features["conv"] is stale
    torch.testing.assert_close(result, model(X))


def test_tracing_does_not_freeze_what_such_a_hook_wrote():
    model = Tapped(HOOKS["closure"])
    model(X)
    with pytest.raises(SamePadError, match="a hook on conv refers to the top-level module"):
        fx_samepad.symbolic_trace(model)


def test_a_lambda_follows_the_copy_and_an_outside_list_stays_shared():
    model, seen = Apply(None, drop=nn.Dropout(1.0)), []
    model.function = lambda _, x: seen.append(x) or model.drop(x)
    converted = fx_samepad.transform(model).eval()
    assert torch.equal(converted(X), X) and not model(X).any() and len(seen) == 2


def test_containers_are_copied_and_other_objects_are_shared():
    members = {"history": collections.deque([1], 2), "config": types.SimpleNamespace()}
    model = Apply(None, **members)
    converted = fx_samepad.transform(model)
    converted.history.extend([2, 3])
    assert (list(model.history), list(converted.history)) == ([1], [2, 3])
    assert converted.config is model.config


GLOBAL_MODEL = None


def through_a_global(_module, _args, output):
    GLOBAL_MODEL.features["conv"] = output


@pytest.mark.parametrize("obstacle", ["global", "cycle"])
def test_what_cannot_follow_is_refused_and_converts_in_place(obstacle, monkeypatch):
    model = Tapped(lambda _: through_a_global) if obstacle == "global" else Tapped(Tap)
    monkeypatch.setitem(globals(), "GLOBAL_MODEL", model)
    model.turns = itertools.cycle([model.conv] if obstacle == "cycle" else [])
    with pytest.raises(SamePadError, match=f"cannot be copied.*{obstacle}.*inplace=True"):
        fx_samepad.transform(model)
    assert len(fx_samepad.explain(model)) == 1 and model.conv.padding == "same"
    expected = model(X)
    assert fx_samepad.transform(model, inplace=True) is model and model.conv.padding == (1, 1)
    torch.testing.assert_close(model(X), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("proved_code")
def test_a_sharded_model_converts_in_place_only(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same"), Block(3, 1)).eval()
        expected = model(X)
        fully_shard(model, mesh=distributed.device_mesh.init_device_mesh("cpu", (1,)))
        with pytest.raises(SamePadError, match="inplace=True"):
            fx_samepad.transform(model)
        fx_samepad.transform(model, inplace=True, strict=True)
        assert pads_run(model, X) == 0
        torch.testing.assert_close(model(X), expected)
    finally:
        distributed.destroy_process_group()


def test_a_graph_converts_in_place_and_spares_the_model_that_it_was_traced_from():
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3))
    gm = fx.symbolic_trace(model)
    assert fx_samepad.transform(gm, inplace=True) is gm and count(gm, "pad") == 0
    assert model[1].padding == (0, 0)
    assert_same(model, gm)
    with pytest.raises(ValueError, match="ExportedProgram"):
        fx_samepad.transform(export(model, X), inplace=True)


class Leaves(fx.Tracer):
    def is_leaf_module(self, module, name):
        return True


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("options", [{"strict": True}, {"specialize_for": (torch.ones(3),)}])
def test_a_failure_in_place_leaves_the_model_as_it_was(options, traced):
    unprovable = Apply(lambda m, x: m.conv(F.pad(x, (0, 30 - x.size(3)))), conv=nn.Conv2d(2, 2, 3))
    model = nn.Sequential(Subclass(2, 2, 3, 2), Block(), nn.ZeroPad2d(1), unprovable).eval()
    model = fx.GraphModule(model, Leaves().trace(model)) if traced else model

    def state():
        return str(model), [(part, type(part), set(vars(part))) for part in model.modules()]

    before, expected = state(), model(X)
    with pytest.raises(SamePadError):
        fx_samepad.transform(model, inplace=True, **options)
    assert state() == before and torch.equal(model(X), expected)


DRAWS = {"random": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(4).tolist()}


@pytest.mark.parametrize("generator", DRAWS)
def test_another_threads_random_numbers_are_left_alone(generator):
    model, draws, done = nn.Sequential(Block(), Subclass(2, 2, 3, 2)).eval(), [], threading.Event()

    def draw():
        while not done.wait(0.0002):
            draws.append(str(DRAWS[generator]()))

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(3):
            converted = fx_samepad.transform(model, strict=True, specialize_for=(X,))
            fx_samepad.verify(model, converted, (X,))
    finally:
        done.set()
        thread.join()
    assert len(set(draws)) == len(draws) > 10


def test_proofs_in_several_threads_agree_and_leave_the_process_alone():
    model, reports = nn.Sequential(Block(), Subclass(2, 2, 3, 2)), []
    expected = fx_samepad.explain(model)
    before = list(warnings.filters), sys.gettrace(), torch.is_grad_enabled()

    def work():
        reports.extend(fx_samepad.explain(model) for _ in range(3))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert reports == [expected] * 12
    assert (warnings.filters, sys.gettrace(), torch.is_grad_enabled()) == before
    assert_same(model, fx_samepad.transform(model), images()[:1])


def test_tracing_records_ops_on_buffers_and_leaves_the_buffers_alone():
    def forward(m, x):
        m.steps.add_(1)
        return m.conv(pad_same(x, 3, 2)) * m.steps.rsqrt()

    model = Apply(forward, conv=nn.Conv2d(2, 2, 3, 2))
    model.register_buffer("steps", torch.zeros(()))
    reference = copy.deepcopy(model)
    gm = fx_samepad.symbolic_trace(model, strict=True)
    assert model.steps == 0
    assert_same(reference, gm)


def test_tracing_leaves_no_proxy_in_a_shared_cache():
    def forward(m, x):
        m.cache.last = [x]
        return m.conv(x)

    model = Apply(forward, conv=Subclass(2, 2, 3, 2), cache=types.SimpleNamespace(last=None))
    fx_samepad.symbolic_trace(model, strict=True)
    assert model.cache.last is None
