"""Calls that run one of torch's tracers, made from several threads at once."""

import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from wrappers import Subclass

import fx_samepad

X = torch.randn(1, 3, 33, 38)


def streamed(model):
    stream = fx_samepad.stream(model, (X,))
    return lambda x: torch.cat([stream.push(x), stream.finish()], -1)


CALLS = {
    "symbolic_trace": fx_samepad.symbolic_trace,
    "export": lambda model: fx_samepad.export(model, (X,)).module(),
    "stream": streamed,
}


def what_tracers_patch():
    pooled_length = torch._meta_registrations.pooling_output_shape_pad_lr
    apply = vars(torch.autograd.Function)["apply"]
    return [nn.Module.__call__, nn.Module.__getattr__, math.ceil, apply, pooled_length]


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("call", CALLS)
def test_each_thread_gets_a_right_result_and_nothing_stays_patched(call):
    def convert(model):
        start.wait()
        return CALLS[call](model)

    kernels = [3, 4, 5, 7]
    models = [nn.Sequential(Subclass(3, 3, k), Subclass(3, 3, k + 1)).eval() for k in kernels]
    before, start = what_tracers_patch(), threading.Barrier(len(models))
    with ThreadPoolExecutor(len(models)) as threads:
        results = list(threads.map(convert, models))
    assert what_tracers_patch() == before
    for model, result in zip(models, results, strict=True):
        torch.testing.assert_close(result(X), model(X))
