"""What cannot be proved stays as it was, and is reported if its padding reaches an op."""

import collections
import contextlib
import os
import random
import re
import time
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, is_plain_torch, pads_run, proofs_made
from torch import nn
from torch.nn.utils import prune
from wrappers import Subclass, pad_same, total

import fx_samepad
from fx_samepad import SamePadError, SamePadWarning
from fx_samepad.modules.conversion import conversion_of

pytestmark = pytest.mark.usefixtures("proved_code")


def shifted_if(condition):
    def pad(m, x):
        return F.pad(x, (2, 0, 2, 0)) if condition(m, x) else pad_same(x, 3, 1)

    return lambda m, x: m.conv(pad(m, x))


def swallows_errors(m, x):
    try:
        wide = x.shape[-1] > x.shape[-2]
        amount = int(x.shape[-1] * x.shape[-2]) % 7 if wide else 1
    except:  # noqa: E722
        amount = 1
    return m.conv(F.pad(x, (amount, 1, 1, 1)))


def caches_on_the_module(m, x):
    if not hasattr(m, "amount"):
        m.amount = x.shape[-1] % 2
    return m.conv(F.pad(x, (m.amount, 1, 1, 1)))


REMEMBERED = []


def caches_in_a_global(m, x):
    if not REMEMBERED:
        REMEMBERED.append(x.shape[-1] % 2)
    return m.conv(F.pad(x, (REMEMBERED[0], 1, 1, 1)))


def remembers(store):
    def forward(m, x):
        y = m.conv(pad_same(x, 3, 2))
        store(m, y)
        return y

    return forward


def counts_in_a_closure():
    calls = 0

    def forward(m, x):
        nonlocal calls
        calls += 1
        return m.conv(pad_same(x, 3, calls))

    return forward


class Tally:
    calls = 0


def counts_on_a_class(m, x):
    Tally.calls += 1
    return m.conv(pad_same(x, 3, 2))


def counts_in_a_global(m, x):
    global CALLS
    CALLS = x.shape[-1]
    return m.conv(pad_same(x, 3, 2))


def matches_a_result(m, x):
    match m.unseen(m.conv(pad_same(x, 3, 2))):
        case (y, _):
            return y
        case y:
            return y


def after_a_child(question):
    def forward(m, x):
        y = m.unseen(m.conv(pad_same(x, 3, 2)))
        return x if question(m, y) else y

    return forward


class Unseen(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x


def suppresses_errors(m, x):
    with contextlib.suppress(RuntimeError):
        x = F.pad(x, (9, 9, 0, 0), "reflect")
    return m.conv(x)


def pads_without_gradients(m, x):
    with torch.no_grad():
        x = pad_same(x, 3, 2)
    return m.conv(x)


def leaves_gradients_off(m, x):
    torch.set_grad_enabled(True)
    return m.conv(pad_same(x, 3, 2))


def copies_if_it_has_to(m, x):
    y = x.contiguous()
    return m.conv(pad_same((y.clone() if y is x else y).mul_(2), 3, 2))


def matches_a_class(m, x):
    match m.unseen(m.conv(pad_same(x, 3, 2))):
        case Tally(calls=y):
            return y
        case y:
            return y


NOTHING = object()
UNPROVABLE = {
    "above 600": shifted_if(lambda m, x: x.shape[-1] > 600),
    "at one size": shifted_if(lambda m, x: x.shape[-2] == 77),
    "a threshold": shifted_if(lambda m, x: x.shape[-1] < 40),
    "batch": shifted_if(lambda m, x: x.size(0) == 1),
    "empty batch": shifted_if(lambda m, x: len(x) == 0),
    "square": shifted_if(lambda m, x: x.shape[-1] == x.shape[-2]),
    "type": shifted_if(lambda m, x: type(x.shape[-1]) is int and x.shape[-1] > 5000),
    "isinstance": shifted_if(lambda m, x: isinstance(x.shape[-1], int) and x.shape[-1] > 5000),
    "identity": shifted_if(lambda m, x: (x.shape[-1] > 600) is True),
    "a result's dtype": shifted_if(lambda m, x: (x * m.conv.bias[0]).dtype == torch.float64),
    "a result's dtype by identity": shifted_if(lambda m, x: x.relu().dtype is torch.float16),
    "a suppressed error": suppresses_errors,
    "a pad without gradients": pads_without_gradients,
    "a switch with no block": leaves_gradients_off,
    "an op that may return its operand": copies_if_it_has_to,
    "match on a result's class": matches_a_class,
    "a result that may be True": after_a_child(lambda m, y: y is True),
    "a result that may be a sentinel": after_a_child(lambda m, y: y is NOTHING),
    "a print": remembers(lambda m, y: print(end="")),
    "data": shifted_if(lambda m, x: x.sum() > 0),
    "random": shifted_if(lambda m, x: random.random() > 2),
    "fixed size": lambda m, x: m.conv(F.pad(x, (0, 700 - x.shape[-1]))),
    "huge stride": lambda m, x: m.conv(F.pad(x, (0, x.shape[-1] % 10**7))),
    "tensor amounts": lambda m, x: m.conv(F.pad(x, (0, (x.sum() > 0).long()))),
    "bare except": swallows_errors,
    "cache": caches_on_the_module,
    "global cache": caches_in_a_global,
    "default dtype": shifted_if(lambda m, x: torch.get_default_dtype() == torch.float64),
    "environment": shifted_if(lambda m, x: os.environ.get("SHIFT")),
    "clock": shifted_if(lambda m, x: time.time() < 0),
    "numpy's random numbers": shifted_if(lambda m, x: np.random.rand() > 2),
    "a tag on the input": shifted_if(lambda m, x: getattr(x, "shift", False)),
    "a subclass of Tensor": shifted_if(lambda m, x: isinstance(x, nn.Parameter)),
    "deque": remembers(lambda m, y: m.state.history.append(y)),
    "nested object": remembers(lambda m, y: setattr(m.state, "last", y)),
    "set": remembers(lambda m, y: m.state.seen.add(1)),
    "array": remembers(lambda m, y: m.state.counts.fill(1)),
    "a child's attribute": remembers(lambda m, y: setattr(m.conv, "last", y)),
    "a new buffer": remembers(lambda m, y: m.register_buffer("last", y)),
    "a change of mode": remembers(lambda m, y: m.conv.eval()),
    "a tag on a weight": remembers(lambda m, y: setattr(m.conv.weight, "used", True)),
    "a warning": remembers(lambda m, y: warnings.warn("padded", stacklevel=1)),
    "closure": counts_in_a_closure(),
    "class attribute": counts_on_a_class,
    "global": counts_in_a_global,
    "autograd.Function": lambda m, x: Doubling.apply(m.conv(pad_same(x, 3, 2))),
    "a result's type": after_a_child(lambda m, y: isinstance(y, tuple)),
    "a result that may be None": after_a_child(lambda m, y: y is None),
    "an item that may be None": after_a_child(lambda m, y: y[0] is None),
    "a result's attribute": after_a_child(lambda m, y: hasattr(y, "sample")),
    "a result's length": after_a_child(lambda m, y: len(y) == 2),
    "match on a result": matches_a_result,
    "what a child may have changed": after_a_child(lambda m, y: m.unseen.calls > 3),
    "an endless loop on a size": lambda m, x: m.conv(F.pad(x, (len(bin(x.shape[-1])), 0))),
    "too many cases": lambda m, x: m.conv(F.pad(x, (int(x.size(2) % 97) * int(x.size(3) % 89), 0))),
}


def traces_in(model):
    """All that a proof of one of those could have changed."""
    state = [(type(part), vars(part)) for part in model.modules()], vars(model[0].conv.weight)
    process = REMEMBERED, Tally.calls, globals().get("CALLS"), np.random.get_state()[1:3]
    return repr((state, process)), random.getstate()


@pytest.mark.parametrize("case", UNPROVABLE)
def test_unproven_means_unchanged(case):
    state = types.SimpleNamespace(history=collections.deque(), seen=set(), counts=np.zeros(2))
    members = {"conv": nn.Conv2d(2, 2, 3), "unseen": Unseen(), "state": state}
    model = nn.Sequential(Apply(UNPROVABLE[case], **members), Subclass(2, 2, 3))
    before = traces_in(model)
    with pytest.raises(SamePadError, match="  0: it"):
        fx_samepad.transform(model, strict=True)
    with pytest.warns(SamePadWarning, match="  0: it") as caught:
        converted = fx_samepad.transform(model)
    assert len(caught) == 1
    assert re.search(r"[/\\]tests[/\\].*\.py:\d+\)\. [A-Z]", str(caught[0].message))
    assert conversion_of(converted[0]) is None
    assert converted[0].conv.padding == (0, 0)
    assert type(converted[1]) is nn.Conv2d
    with pytest.warns(SamePadWarning):
        gm = fx_samepad.symbolic_trace(model)
    assert type(gm.get_submodule("0")) is Apply
    assert traces_in(model) == before


class Collects(nn.Module):
    def forward(self, x, into):
        (into["all"] if isinstance(into, dict) else into).append(x)
        return x


class Replaces(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()
        self.register_buffer("last", torch.ones(()))

    def forward(self, x):
        self.act, self.last = nn.Sigmoid(), x.mean()
        return x


def fills_a_list(m, x):
    features = [x]
    m.collects(m.conv(pad_same(x, 3, 1)), features)
    return features[-1]


def fills_a_nested_list(m, x):
    state = types.SimpleNamespace(features=[x])
    m.collects(m.conv(pad_same(x, 3, 1)), into={"all": state.features})
    return state.features[-1]


def fills_an_attribute(m, x):
    return m.collects(m.conv(pad_same(x, 3, 1)), m.history)


def holds_a_buffer(m, x):
    last = m.replaces.last
    return m.replaces(m.conv(pad_same(x, 3, 1))) + last


def holds_a_module(m, x):
    act = m.replaces.act
    return act(m.replaces(m.conv(pad_same(x, 3, 1))))


def holds_a_pruned_weight(m, x):
    weight = m.pruned.weight
    return m.pruned(pad_same(x, 3, 1)) + weight.sum()


def reads_between_calls(m, x):
    y = m.collects(m.conv(pad_same(x, 3, 1)), [])
    return m.unseen(y + m.unseen.calls)


SHARES_WITH_A_CHILD = [fills_a_list, fills_a_nested_list, fills_an_attribute]
SHARES_WITH_A_CHILD += [holds_a_buffer, holds_a_module, holds_a_pruned_weight, reads_between_calls]


@pytest.mark.parametrize("function", SHARES_WITH_A_CHILD)
def test_what_a_child_changes_in_its_parents_hands_is_refused(function):
    pruned = prune.l1_unstructured(nn.Conv2d(2, 2, 3), "weight", 0.5)
    children = {"collects": Collects(), "replaces": Replaces(), "pruned": pruned}
    model = Apply(function, conv=nn.Conv2d(2, 2, 3), history=[], unseen=Unseen(), **children)
    with pytest.raises(SamePadError, match=r"passes to its child|after (a )?call|between two"):
        fx_samepad.transform(model, strict=True)


def test_a_list_that_is_made_for_a_child_alone_is_no_obstacle():
    def forward(m, x):
        features = [x]
        return m.collects(m.conv(pad_same(x, 3, 1)), features)

    model = Apply(forward, conv=nn.Conv2d(2, 2, 3), collects=Collects())
    converted = fx_samepad.transform(model, strict=True)
    assert pads_run(converted, torch.ones(1, 2, 5, 5)) == 0
    assert_same(model, converted)


def test_a_slow_refusal_is_not_repeated_for_each_layer():
    def forward(m, x):
        for _ in range(200):
            x = x + m.index
        return m.conv(F.pad(x, (0, int(x.max()))))

    layers = [Apply(forward, conv=nn.Conv2d(2, 2, 3), index=index) for index in range(20)]
    with proofs_made() as proofs:
        report = fx_samepad.explain(nn.Sequential(*layers))
    assert report.summary() == "20 sites: 20 unchanged." and len(proofs) < 15


def test_a_branch_on_the_rank_is_kept():
    model = Apply(shifted_if(lambda m, x: x.dim() == 3), conv=nn.Conv2d(2, 2, 3))
    inputs = [torch.randn(2, 7, 8), torch.randn(1, 2, 7, 8)]
    assert_same(model, fx_samepad.transform(model), inputs)
    assert_same(model, fx_samepad.symbolic_trace(model), inputs)


@pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning")
def test_a_root_that_branches_on_training_is_not_frozen():
    class Branching(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, (2, 0) if self.training else (1, 1)))

    model, x = Branching(2, 2, 3), torch.randn(1, 2, 7, 8)
    gm = fx_samepad.symbolic_trace(model)
    assert_same(model, gm, [x])
    with pytest.raises(AssertionError, match="mode in which it was traced"):
        gm.eval()(x)


def test_padding_assigned_in_forward_is_reported():
    class Assigns(nn.Conv2d):
        def forward(self, x):
            self.padding = tuple(total(n, 3, 2) // 2 for n in x.shape[2:])
            return super().forward(x)

    model = nn.Sequential(Assigns(2, 2, 3, 2))
    with pytest.warns(SamePadWarning, match="writes to the module"):
        gm = fx_samepad.symbolic_trace(model)
    assert model[0].padding == (0, 0)
    assert_same(model, gm)


def pads_to_a_size(m, x):
    return F.pad(x, (0, 20 - x.shape[-1])) if x.shape[-1] < 20 else x


def pads_a_mask(m, x):
    mask = F.pad(x.new_ones(1), (0, x.shape[-1] - 3))
    y = m.conv(x)
    return y * mask if y.sum() > 0 else y


def pads_after_the_op(m, x):
    with torch.no_grad():
        m.calls = getattr(m, "calls", 0) + 1
    return F.pad(m.conv(x), (0, int(x.abs().max())))


class Lazy:
    """A proxy for a package that is not installed."""

    def __getattr__(self, name):
        raise ImportError("the optional package is missing")


optional = Lazy()
HARMLESS = {
    "a pad that is returned": lambda: Apply(pads_to_a_size),
    "a mask": lambda: Apply(pads_a_mask, conv=nn.Conv2d(2, 2, 3)),
    "a pad after the op": lambda: Apply(pads_after_the_op, conv=nn.Conv2d(2, 2, 3)),
    "a lazy import": lambda: Apply(lambda m, x: optional.pad(x) if m.on else x + 1, on=False),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_padding_that_reaches_no_op_gets_no_warning(case):
    model = nn.Sequential(HARMLESS[case](), nn.Identity())
    converted = fx_samepad.transform(model, strict=True)
    assert len(fx_samepad.explain(model)) == 0 and conversion_of(converted[0]) is None
    assert_same(model, converted)


def test_such_a_module_is_a_leaf_only_if_it_cannot_be_traced():
    untraceable = nn.Sequential(Apply(pads_to_a_size))
    assert_same(untraceable, fx_samepad.symbolic_trace(untraceable, strict=True))
    traceable = nn.Sequential(Apply(lambda m, x: F.pad(x, (0, 20 - x.shape[-1]))))
    assert is_plain_torch(fx_samepad.symbolic_trace(traceable, strict=True))


def test_an_unproved_pad_is_reported_once_a_parent_hands_it_to_an_op():
    (row,) = fx_samepad.explain(nn.Sequential(Apply(pads_to_a_size), nn.Conv2d(2, 2, 3)))
    assert (row.name, row.becomes) == ("0", "unchanged")
