"""`verify` finds a fault at any residue, and cannot pass without comparing."""

import dataclasses
import math
import random
import threading
import types

import pytest
import torch
from checks import Apply, export
from torch import nn
from wrappers import Subclass

import fx_samepad
from fx_samepad import SamePadError

X = torch.randn(1, 2, 8, 8)


def strided():
    return nn.Sequential(*(Subclass(2, 2, 3, 2) for _ in range(4)))


@pytest.mark.parametrize("site", range(4))
@pytest.mark.parametrize("axis", [-1, -2])
def test_verify_finds_a_fault_at_one_residue_of_one_site(site, axis):
    model = strided()
    broken = fx_samepad.transform(model)
    broken[site].register_forward_pre_hook(
        lambda _, a: a[0].roll(1, axis) if a[0].size(axis) % 2 else None
    )
    with pytest.raises(SamePadError, match=r"at input shape \(1, 2, \d+, \d+\) the outputs differ"):
        fx_samepad.verify(model, broken, (torch.randn(1, 2, 32, 32),))


def test_verify_accepts_every_form_and_respects_guards():
    model, args = nn.Sequential(strided(), nn.Dropout()), (torch.randn(1, 2, 32, 48),)
    everywhere = fx_samepad.verify(model, fx_samepad.symbolic_trace(model), args)
    declared = fx_samepad.verify(model, fx_samepad.transform(model, specialize_for=args), args)
    assert (1, 2, 48, 64) in declared and set(declared) < set(everywhere)
    program = export(model.eval()[0][:1], args[0])
    assert len(fx_samepad.verify(program, fx_samepad.transform(program), args)) > 5


def test_verify_reports_a_frozen_size():
    model, args = strided(), (torch.randn(1, 2, 32, 32),)
    with pytest.raises(SamePadError, match="the rewritten model fails"):
        fx_samepad.verify(model, export(model, args[0], None).module(), args)


@dataclasses.dataclass
class Output:
    features: object
    label: str = "same"


class Named(dict):
    pass


def masked(y):
    return y.masked_fill(torch.arange(y.size(-1)) > 1, -1e9)


FORMS = {
    "dataclass": Output,
    "nested": lambda y: [None, Named(y=Output((y, 3)))],
    "mapping": lambda y: types.MappingProxyType({1: y}),
    "array": lambda y: y.numpy(),
    "float": lambda y: y.abs().sum().item(),
    "integer": lambda y: int(1000 * y.abs().sum()),
    "complex": lambda y: y.to(torch.cdouble) * 1j,
    "sparse": lambda y: y.relu().to_sparse(),
    "beside an empty tensor": lambda y: (y[:0], y),
    "beside one huge value": lambda y: torch.cat([y.flatten(), torch.tensor([1e12])]),
    "beside infinity and NaN": lambda y: torch.cat(
        [y.flatten(), torch.tensor([math.inf, math.nan])]
    ),
    "mostly masked": masked,
}


@pytest.mark.parametrize("form", FORMS)
def test_an_output_of_any_form_is_compared(form):
    wrap = FORMS[form]
    assert fx_samepad.verify(wrap, wrap, (X,))
    with pytest.raises(SamePadError, match="the outputs differ"):
        fx_samepad.verify(wrap, lambda x: wrap(x * 1.01), (X,))


def test_rounding_errors_pass_beside_large_and_tiny_values():
    for after in (lambda y: y, torch.relu, masked, lambda y: (20 * y).softmax(-1)):
        noisy = Apply(lambda m, x, after=after: after(x + 1e-6 * torch.ones_like(x)))
        assert fx_samepad.verify(after, noisy, (X,))


def test_mappings_are_compared_by_key():
    assert fx_samepad.verify(lambda x: {"a": x, "b": -x}, lambda x: {"b": -x, "a": x}, (X,))
    for other in (lambda x: {"b": x, "a": -x}, lambda x: {"a": x, "c": -x}, lambda x: {"a": x}):
        with pytest.raises(SamePadError, match=r"output\.[ab]"):
            fx_samepad.verify(lambda x: {"a": x, "b": -x}, other, (X,))


def test_a_runtimes_flat_list_stands_for_any_structure():
    assert fx_samepad.verify(lambda x: {"a": (x, None), "b": -x}, lambda x: [x, -x], (X,))
    with pytest.raises(SamePadError, match="differ"):
        fx_samepad.verify(lambda x: (x, None), lambda x: (None, x), (X,))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: torch.distributions.Normal(x, 1.0), "output is a Normal, which cannot be"),
        (lambda x: (x, {"cache": object()}), r"output\[1\]\.cache is a object"),
        (lambda x: None, "output is empty"),
        (lambda x: {"label": "cat"}, "output is empty"),
        (lambda x: (x[:0], 3), "output is empty"),
        (lambda x: (x * math.nan, 3), r"output\[0\] is all NaN"),
    ],
)
def test_an_output_that_shows_nothing_raises(model, words):
    with pytest.raises(SamePadError, match=words):
        fx_samepad.verify(model, model, (X,))


class Stream:
    def __init__(self):
        self.total = 0


def test_state_is_not_shared_between_the_two_nor_left_in_them():
    def accumulates(m, x):
        m.stream.total += 1
        return x * m.stream.total

    model = Apply(accumulates, stream=Stream())
    assert fx_samepad.verify(model, fx_samepad.transform(model), (X,))
    assert model.stream.total == 0


def test_a_model_that_draws_random_numbers_verifies_beside_another_thread():
    model, done = Apply(lambda m, x: nn.functional.dropout(x) * random.random()), threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    before = random.getstate(), torch.get_rng_state().tolist()
    try:
        assert len(fx_samepad.verify(model, model, (X,))) > 3
    finally:
        done.set()
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


SCRATCH = torch.zeros(3)


def test_an_output_buffer_that_both_reuse_is_not_compared_with_itself():
    with pytest.raises(SamePadError, match="differ"):
        fx_samepad.verify(
            lambda x: SCRATCH.fill_(1), lambda x: SCRATCH.fill_(2), (torch.ones(1, 1, 4),)
        )


def test_a_wrong_batch_is_found_and_a_fixed_one_is_not_counted():
    with pytest.raises(SamePadError, match=r"shape \(2, 2, 8, 8\) the outputs differ"):
        fx_samepad.verify(torch.tanh, lambda x: x[:1].tanh().expand_as(x), (X,))
    compared = fx_samepad.verify(torch.tanh, lambda x: x.view(1, *x.shape[1:]).tanh(), (X,))
    assert {shape[0] for shape in compared} == {1}


def test_an_input_with_sizes_of_its_own_is_varied():
    def model(image, sound):
        return image + sound.sum()

    with pytest.raises(SamePadError, match="differ"):
        fx_samepad.verify(model, lambda x, y: model(x, y[..., :5]), (X, torch.randn(1, 1, 5)))


def test_a_model_that_takes_only_multiples_is_compared_at_others():
    model, x = nn.PixelUnshuffle(32), torch.randn(1, 1, 32, 32)
    assert {(1, 1, 64, 32), (1, 1, 32, 64)} <= set(fx_samepad.verify(model, model, (x,)))


def test_an_open_axis_of_a_program_has_to_be_compared():
    model = Subclass(2, 2, 3, 2)
    program = fx_samepad.export(model, (X,), dynamic_shapes=({3: torch.export.Dim.DYNAMIC},))
    assert {shape[2] for shape in fx_samepad.verify(model, program, (X,))} == {8}
    with pytest.raises(SamePadError, match=r"axis 3 of input 0 only at 8.*model itself rejects"):
        fx_samepad.verify(lambda x: model(x).view(1, 2, 4, 4), program, (X,))


def test_an_output_that_ignores_the_input_raises():
    with pytest.raises(SamePadError, match="same output for other input values"):
        fx_samepad.verify(lambda x: 1 + 1e-9 * x, torch.ones_like, (X,))
