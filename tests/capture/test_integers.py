"""Sizes in integer tensors, and the bounds of a proof."""

import copy
import io
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, count
from torch import nn
from torch.export import Dim

import fx_samepad
from fx_samepad import SamePadWarning

pytestmark = pytest.mark.usefixtures("proved_code")

WAVES = [torch.randn(2, 2, length) for length in range(1, 30)]


class Framed(nn.Module):
    """It pads to a whole number of hops, by a formula on its buffer."""

    def __init__(self, extra, hop=4):
        super().__init__()
        self.extra, self.hop = extra, nn.Buffer(torch.tensor(hop))
        self.conv = nn.Conv1d(2, 2, 2 * hop, hop)

    def forward(self, x):
        return self.conv(F.pad(x, (self.hop, self.extra(x.shape[-1], self.hop))))


def by_ceil(n, hop):
    return torch.ceil(n / hop).to(torch.int64) * hop - n


def by_tensor_quotient(n, hop):
    return ((n - hop) / hop + 1).ceil().long() * hop - n


def in_place(n, hop):
    frames = torch.div(n + hop - 1, hop, rounding_mode="floor")
    frames *= hop
    frames -= n
    return frames


FORMULAS = {
    "ceil": by_ceil,
    "a quotient of tensors": by_tensor_quotient,
    "remainder": lambda n, hop: -n % hop,
    "item": lambda n, hop: -n % hop.item(),
    "int": lambda n, hop: int(-torch.as_tensor(n, device=hop.device) % hop),
    "math.ceil": lambda n, hop: math.ceil(torch.tensor(n) / hop) * hop - n,
    "clamp": lambda n, hop: torch.clamp(hop - 1 - (n - 1) % hop, min=0),
    "a vector": lambda n, hop: (
        (torch.stack([hop, hop * 0 + n]) % hop).flip(0).tolist()[1] + -n % hop
    ),
    "double": lambda n, hop: (torch.tensor(n).double() / hop).ceil().int() * hop - n,
    "in place": in_place,
}


def rows(model):
    return fx_samepad.explain(model).rows


@pytest.mark.parametrize("hop", [2, 3, 5])
@pytest.mark.parametrize("formula", FORMULAS)
def test_arithmetic_on_a_buffer_is_proved(formula, hop):
    model = Framed(FORMULAS[formula], hop)
    converted = fx_samepad.transform(model, strict=True)
    assert [row.becomes for row in rows(model)] == ["constant pad"]
    assert_same(model, converted, WAVES)
    graph = torch.fx.symbolic_trace(converted)
    assert not count(graph, "ceil")
    assert_same(model, graph, WAVES)


def test_a_shape_in_a_tensor():
    def forward(m, x):
        extra = -torch.tensor(x.shape[-2:]) % m.stride
        return m.conv(F.pad(x, (1, int(extra[1]) + 1, 1, int(extra[0]) + 1)))

    model = Apply(forward, conv=nn.Conv2d(2, 2, 3, 2))
    model.stride = torch.tensor([2, 2])
    assert [row.becomes for row in rows(model)] == ["symmetric"]
    assert_same(model, fx_samepad.symbolic_trace(model, strict=True))


def test_a_reciprocal_that_rounds_up_is_refused():
    model = Framed(by_ceil, 7)
    assert by_ceil(21, model.hop) == 7  # and not 0
    assert "floating-point rounding" in rows(model)[0].reason
    with pytest.warns(SamePadWarning):
        assert_same(model, fx_samepad.transform(model), WAVES)


@pytest.mark.parametrize("hop", [2, 3, 5, 6, 7, 320])
def test_float32_is_exact_up_to_the_bound(hop):
    (row,) = rows(Framed(by_tensor_quotient, hop))
    most = int(row.holds_for.rpartition("<= ")[2])
    lengths = torch.arange(most - 2**22, most + 1)
    assert most >= 2**23 - hop
    assert torch.equal(by_tensor_quotient(lengths, torch.tensor(hop)), -lengths % hop)


def test_past_the_bound_the_users_code_runs():
    model, x = Framed(by_ceil), torch.randn(1, 2, 2**24 + 1)
    assert by_ceil(x.size(-1), model.hop) == -1  # exactly, it would be 3
    with torch.no_grad():
        assert_same(model, fx_samepad.transform(model), [x])
    with pytest.raises(AssertionError, match=r"x.size\(-1\) <= 16777216"):
        fx_samepad.symbolic_trace(model)(x)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.hop.fill_(3),
        lambda m: m.hop.data.fill_(3),
        lambda m: setattr(m, "hop", torch.tensor(3)),
        lambda m: m.load_state_dict(m.state_dict() | {"hop": torch.tensor(3)}),
    ],
)
def test_a_changed_value_is_noticed(edit):
    model = Framed(FORMULAS["item"])
    converted = copy.deepcopy(fx_samepad.transform(model))
    edit(model), edit(converted)
    assert_same(model, converted, WAVES[8:])


def test_an_export_reads_the_values_of_its_day():
    model, x = Framed(FORMULAS["remainder"]), WAVES[20]
    converted = fx_samepad.transform(model)
    program = torch.export.export(converted, (x,), dynamic_shapes=({2: Dim("n", min=16)},))
    assert_same(model, program.module(), WAVES[16:])
    model.hop.fill_(3)
    assert_same(model, torch.export.export(converted, (x,)).module(), [x])


def test_compiled_code_checks_the_values():
    model = Framed(by_ceil)
    compiled = torch.compile(
        fx_samepad.transform(model), backend="eager", fullgraph=True, dynamic=True
    )
    assert_same(model, compiled, WAVES[16:])
    model.hop.fill_(3)
    with pytest.raises(RuntimeError, match="changed after"):
        compiled(WAVES[20])


def test_modules_that_differ_in_a_value_share_no_proof():
    first, second = Framed(by_ceil), Framed(by_ceil)
    second.hop.fill_(3)
    model = nn.Sequential(first, second)
    first_row, second_row = rows(model)
    assert (first_row.padding, first_row.pads) != (second_row.padding, second_row.pads)
    assert_same(model, fx_samepad.symbolic_trace(model, strict=True), WAVES[24:])


def test_an_integer_buffer_that_is_data_stays_a_tensor():
    def forward(m, x):
        return m.conv(F.pad(x[:, m.order] * (m.scale + 1), (m.cells, m.cells)))

    model = Apply(forward, conv=nn.Conv1d(2, 2, 3))
    for name, value in {"order": [1, 0], "scale": 2, "cells": 1}.items():
        model.register_buffer(name, torch.tensor(value))
    converted = fx_samepad.transform(model, strict=True)
    assert [row.becomes for row in rows(model)] == ["symmetric"]
    model.scale.fill_(5), model.order.copy_(torch.tensor([0, 0]))
    assert_same(model, converted, WAVES)


def test_a_buffer_that_the_code_changes_is_no_constant():
    def forward(m, x):
        cells = m.cells.to(torch.int64)
        cells += 1
        return m.conv(F.pad(x, (m.cells, 0)))

    model = Apply(forward, conv=nn.Conv1d(2, 2, 1))
    model.register_buffer("cells", torch.tensor(1))
    with pytest.warns(SamePadWarning):
        converted = fx_samepad.transform(copy.deepcopy(model))
    assert_same(model, converted, WAVES[:3])


class Reflecting(nn.Module):
    """An input that is too short to reflect is first extended with zeros."""

    def __init__(self, cells=6, short=6):
        super().__init__()
        self.cells, self.short, self.conv = cells, short, nn.Conv1d(2, 2, cells + 1)

    def forward(self, x):
        extra = 0
        if x.shape[-1] <= self.short:
            extra = self.short + 1 - x.shape[-1]
            x = F.pad(x, (0, extra))
        padded = F.pad(x, (self.cells, 0), "reflect")
        return self.conv(padded[..., : padded.shape[-1] - extra])


@pytest.mark.parametrize("cells", [1, 6, 20])
def test_a_branch_for_short_inputs_bounds_the_proof(cells):
    model = Reflecting(cells, cells)
    assert [row.holds_for for row in rows(model)] == [f"x.size(-1) >= {cells + 1}"]
    converted = fx_samepad.transform(model, strict=True)
    assert_same(model, converted, WAVES)
    assert_same(model, pickle.loads(pickle.dumps(converted)), WAVES)
    graph = fx_samepad.symbolic_trace(model, strict=True)
    assert not count(graph, "getitem")
    assert_same(model, graph, WAVES[cells:])


def test_a_graph_and_a_program_raise_below_the_bound():
    model = Apply(
        lambda m, x: m.conv(F.pad(x, (1, 9 if x.size(2) < 5 else 1))), conv=nn.Conv1d(2, 2, 3)
    )
    with pytest.warns(fx_samepad.SamePadWarning, match="n >= 5"):
        program = fx_samepad.export(model, (WAVES[9],), dynamic_shapes=({2: Dim("n")},))
    torch.export.save(program, file := io.BytesIO())
    for graph in (fx_samepad.symbolic_trace(model), torch.export.load(file).module()):
        assert_same(model, graph, WAVES[4:])
        with pytest.raises((AssertionError, RuntimeError), match=">= 5"):
            graph(WAVES[3])


def test_a_short_input_is_exported_by_the_users_code_at_a_fixed_size():
    model = Reflecting()
    assert_same(model, fx_samepad.export(model, (WAVES[2],)).module(), [WAVES[2]])


def test_a_pad_up_to_a_least_length():
    model = Apply(
        lambda m, x: m.conv(F.pad(x, (0, max(0, 7 - x.size(-1))))), conv=nn.Conv1d(2, 2, 7)
    )
    assert [(row.becomes, row.holds_for) for row in rows(model)] == [
        ("symmetric", "x.size(-1) >= 7")
    ]
    assert_same(model, fx_samepad.transform(model), WAVES)


def test_only_the_axis_with_a_branch_is_bounded():
    def forward(m, x):
        return m.conv(F.pad(x, (x.size(3) % 2, 1, 1, 4 if x.size(2) < 9 else 1)))

    model = Apply(forward, conv=nn.Conv2d(2, 2, 3))
    assert rows(model)[0].holds_for == "x.size(2) >= 9"
    assert_same(model, fx_samepad.transform(model))


@pytest.mark.parametrize("condition", [lambda x: x.size(-1) < 500, lambda x: x.size(0) == 1])
def test_a_branch_on_long_inputs_or_on_the_batch_still_refuses(condition):
    model = Apply(
        lambda m, x: m.conv(F.pad(x, (1, 2 if condition(x) else 1))), conv=nn.Conv1d(2, 2, 3)
    )
    assert rows(model)[0].becomes == "unchanged"


def test_a_pad_for_short_inputs_alone_has_a_row_with_its_bound():
    def forward(m, x):
        return m.conv(F.pad(x, (0, 7 - x.size(-1))) if x.size(-1) < 7 else x)

    (row,) = rows(Apply(forward, conv=nn.Conv1d(2, 2, 7)))
    assert row.holds_for == "x.size(-1) >= 7"


def test_a_bounded_pad_that_feeds_no_op_keeps_every_size_in_a_graph():
    pad = Apply(lambda m, x: F.pad(x, (3, 0), "reflect" if x.size(-1) > 3 else "constant"))
    assert_same(nn.Sequential(pad), fx_samepad.symbolic_trace(nn.Sequential(pad)), WAVES)
    (row,) = rows(nn.Sequential(pad, nn.Conv1d(2, 2, 4)))
    assert row.holds_for == "x.size(-1) >= 4"


def test_a_write_through_a_view_refuses():
    def forward(m, x):
        m.both.add_(1)
        return m.conv(F.pad(x, (1, m.first % 3)))

    model = Apply(forward, conv=nn.Conv1d(2, 2, 3))
    model.both = torch.tensor([3, 3])
    model.first = model.both[0]
    assert rows(model)[0].becomes == "unchanged"
