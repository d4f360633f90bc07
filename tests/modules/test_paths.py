"""The module at each path of the result computes what the module at that path did."""

import random

import fuzz_wrappers
import pytest
import torch
from checks import assert_same_at_every_path
from fuzz_graphs import UNEVEN, build, compare
from torch import nn
from wrappers import KINDS, inputs_for

import fx_samepad
from benchmarks import zoo
from fx_samepad.graph.nodes.leaves import is_layer
from fx_samepad.modules.conversion import conversion_of


@pytest.mark.parametrize("name", zoo.BUILDERS)
@pytest.mark.slow
def test_real_models(name):
    model, rng = zoo.build(name), random.Random(name)
    for uneven in UNEVEN:
        converted = fx_samepad.transform(model, uneven=uneven, strict=True)
        x = torch.randn(1, 3, rng.randint(64, 72), rng.randint(64, 72))
        assert repr(converted) != repr(model) or converted_modules(converted)
        assert assert_same_at_every_path(model, converted, x, tolerance=2e-3) > 4


def converted_modules(model):
    return [part for part in model.modules() if conversion_of(part) or is_layer(part)]


@pytest.mark.parametrize("uneven", UNEVEN)
def test_every_kind_of_wrapper(uneven):
    for kind, make in KINDS.items():
        model = nn.Sequential(make()).eval()
        converted = fx_samepad.transform(model, uneven=uneven, strict=True)
        for x in inputs_for(kind)[:2]:
            assert_same_at_every_path(model, converted, x)


@pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning")
@pytest.mark.parametrize("uneven", UNEVEN)
@pytest.mark.slow
def test_fuzzed_wrappers(uneven):
    compared = 0
    for seed in range(1000, 1020):
        writer = fuzz_wrappers.Writer(seed)
        model = build(writer.source(), "fuzzed_wrapper", seed).eval()
        converted = fx_samepad.transform(model, uneven=uneven)
        for x in writer.inputs()[:4]:
            if compare(model, {}, x, gradients=False) and converted_modules(converted):
                compared += assert_same_at_every_path(model, converted, x, tolerance=1e-8)
    assert compared > 50
