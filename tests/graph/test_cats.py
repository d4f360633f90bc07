"""A pad that is spelled with `cat` gets a row, and in a graph becomes what `F.pad` would."""

import pytest
import torch
import torch.nn.functional as F
from checks import DIALECTS, checked_graph, count
from torch import nn
from torch.export import Dim

import fx_samepad

CATS = ("cat", "concat", "concatenate")


class Padded(nn.Module):
    def __init__(self, pad, rank=1, **options):
        super().__init__()
        self.pad, self.conv = pad, getattr(nn, f"Conv{rank}d")(2, 3, 3, **options)

    def forward(self, x):
        return self.conv(self.pad(x))


def ops(graph):
    names = [getattr(node.target, "__name__", node.target) for node in graph.nodes]
    calls = [node.op.startswith("call") for node in graph.nodes]
    return [name.split(".")[0] for name, is_call in zip(names, calls, strict=True) if is_call]


def has_cat(graph):
    return any(name in CATS for name in ops(graph))


def inputs(rank, lengths=(5, 8, 11)):
    return [torch.randn(2, 2, *range(n, n + rank)) for n in lengths]


def assert_same(model, result, xs):
    for x in xs:
        x = x.clone().requires_grad_()
        expected, actual = model(x), result(x)
        torch.testing.assert_close(actual, expected)
        weights = torch.randn_like(expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, x, weights) for y in (actual, expected))
        )


def zeros_on_both_sides(x):
    zeros = x.new_zeros(x.size(0), x.size(1), 1)
    return torch.cat([zeros, x, zeros], 2)


def zeros_all_around(x):
    column = torch.zeros_like(x[..., :1])
    x = torch.cat([column, x, column], dim=-1)
    row = torch.zeros_like(x[..., :1, :])
    return torch.cat([row, x, row], dim=-2)


# Each with the rank of its convolution, and the arguments of the equal `F.pad`.
AT_EVERY_SIZE = {
    "even zeros": (zeros_on_both_sides, 1, ((1, 1),)),
    "zeros on two axes": (zeros_all_around, 2, ((1, 1, 1, 1),)),
    "causal zeros": (
        lambda x: torch.cat((x.new_zeros(x.shape[:-1] + (2,)), x), -1),  # noqa: RUF005
        1,
        ((2, 0),),
    ),
    "zeros of its dtype": (
        lambda x: torch.cat([x, torch.zeros((x.size(0), 2, 2), dtype=x.dtype, device=x.device)], 2),
        1,
        ((0, 2),),
    ),
    "another fill": (
        lambda x: torch.cat([x.new_full((x.size(0), 2, 2), -1.5), x], axis=2),
        1,
        ((2, 0), "constant", -1.5),
    ),
    "repeated edge": (
        lambda x: torch.concatenate([x[:, :, :1].repeat((1, 1, 2, 1, 1)), x], dim=2),
        3,
        ((0, 0, 0, 0, 2, 0), "replicate"),
    ),
    "expanded edges": (
        lambda x: torch.concat([x[..., :1].expand(-1, -1, 2), x, x[..., -1:]], -1),
        1,
        ((2, 1), "replicate"),
    ),
    "listed edge": (lambda x: torch.cat([x[:, :, :1]] * 2 + [x], 2), 1, ((2, 0), "replicate")),
    "interleaved edge": (
        lambda x: torch.cat([x, x[..., -1:].repeat_interleave(2, dim=-1)], -1),
        1,
        ((0, 2), "replicate"),
    ),
    "indexed edges": (
        lambda x: torch.cat([x[..., 0].unsqueeze(-1), x, x[..., -1].unsqueeze(-1)], -1),
        1,
        ((1, 1), "replicate"),
    ),
    "selected edge": (
        lambda x: torch.cat([x.select(2, 0).unsqueeze(2).repeat(1, 1, 2, 1, 1), x], 2),
        3,
        ((0, 0, 0, 0, 2, 0), "replicate"),
    ),
    "edge with a new axis": (
        lambda x: torch.cat([x, x[..., -1, None, :]], -2),
        2,
        ((0, 0, 0, 1), "replicate"),
    ),
    "narrowed edge": (lambda x: torch.cat([x.narrow(-1, 0, 1), x], -1), 1, ((1, 0), "replicate")),
    "wrap of one": (
        lambda x: torch.cat([x[..., -1:], x, x[..., :1]], -1),
        2,
        ((1, 1, 0, 0), "circular"),
    ),
}
IF_LONG_ENOUGH = {
    "reflection": lambda x: torch.cat([x[..., 1:3].flip(-1), x, x[..., -3:-1].flip(-1)], -1),
    "wrap": lambda x: torch.cat([x[:, :, -2:], x, x[:, :, :2]], 2),
    "zeros like a slice": lambda x: torch.cat([torch.zeros_like(x[..., :3]), x], -1),
}


@pytest.mark.parametrize("name", AT_EVERY_SIZE)
def test_it_becomes_what_the_same_pad_would(name):
    pad, rank, arguments = AT_EVERY_SIZE[name]
    model, twin = Padded(pad, rank), Padded(lambda x: F.pad(x, *arguments), rank)
    gm, expected = fx_samepad.symbolic_trace(model), fx_samepad.symbolic_trace(twin)
    assert ops(gm.graph) == ops(expected.graph)
    assert gm.conv.padding == expected.conv.padding
    assert_same(model, gm, inputs(rank))


# Decomposed, an interleaved edge is a chain of views, and a circular pad would be a `cat` again.
DECOMPOSED = [name for name in AT_EVERY_SIZE if name not in ("interleaved edge", "wrap of one")]


@pytest.mark.parametrize(
    ("name", "decomposed"), [(n, False) for n in AT_EVERY_SIZE] + [(n, True) for n in DECOMPOSED]
)
def test_a_program_loses_it_too(name, decomposed):
    pad, rank, _ = AT_EVERY_SIZE[name]
    model, xs = Padded(pad, rank), inputs(rank)
    program = torch.export.export(model, (xs[1],), dynamic_shapes=({2: Dim.DYNAMIC},))
    program = program.run_decompositions() if decomposed else program
    assert has_cat(program.graph)
    result = fx_samepad.transform(program)
    assert not has_cat(result.graph)
    assert_same(model, result.module(), [torch.randn(2, 2, n, *xs[1].shape[3:]) for n in (5, 11)])


@pytest.mark.parametrize("name", [*AT_EVERY_SIZE, *IF_LONG_ENOUGH])
def test_a_module_has_a_row_and_no_warning(name):
    pad, rank = AT_EVERY_SIZE[name][:2] if name in AT_EVERY_SIZE else (IF_LONG_ENOUGH[name], 1)
    model = Padded(pad, rank)
    (row,) = fx_samepad.explain(model)
    assert row.was == "cat"
    assert_same(model, fx_samepad.transform(model, strict=True), inputs(rank))


@pytest.mark.parametrize("name", IF_LONG_ENOUGH)
def test_a_slice_that_may_be_short_needs_known_sizes(name):
    model = Padded(IF_LONG_ENOUGH[name])
    gm = fx_samepad.symbolic_trace(model)
    assert has_cat(gm.graph)
    assert "short input" in fx_samepad.explain(gm).rows[0].reason
    assert_same(model, gm, inputs(1, (2, 3, 9)))
    x = torch.randn(2, 2, 9)
    program = fx_samepad.export(model, (x,))
    assert not has_cat(program.graph)
    assert_same(model, program.module(), [x])


def written_border(x):
    border = x.new_zeros(x.size(0), 2, 1)
    border.add_(1)
    return torch.cat([border, x, border], 2)


def written_source(x):
    x = x.clone()
    edge = x[..., :1].repeat(1, 1, 2)
    x.mul_(2)
    return torch.cat([edge, x], -1)


NO_PADS = {
    "written border": written_border,
    "written source": written_source,
    "flip with the edge": lambda x: torch.cat([x[..., :2].flip(-1), x], -1),
    "flip of the channels": lambda x: torch.cat([x[..., 1:3].flip(1), x], -1),
    "two modes": lambda x: torch.cat([x.new_zeros(x.size(0), 2, 1), x, x[..., -1:]], -1),
    "far edge, repeated": lambda x: torch.cat([x[..., -1:].repeat(1, 1, 2), x], -1),
    "indexed middle": lambda x: torch.cat([x[..., 2].unsqueeze(-1), x], -1),
    "indexed edge of another": lambda x: torch.cat([x.relu()[..., 0, None], x], -1),
    "detached edge": lambda x: torch.cat([x[..., :1].detach(), x], -1),
    "edge of another": lambda x: torch.cat([x.relu()[..., :1], x], -1),
}


@pytest.mark.parametrize("name", NO_PADS)
def test_what_no_pad_equals_stays(name):
    model, xs = Padded(NO_PADS[name]), inputs(1)
    gm, program = fx_samepad.symbolic_trace(model), fx_samepad.export(model, (xs[0],))
    assert has_cat(gm.graph)
    assert has_cat(program.graph)
    assert fx_samepad.explain(gm).rows[0].reason.startswith("it stays a cat")
    assert_same(model, gm, xs)
    assert_same(model, program.module(), xs[:1])


def test_a_border_that_promotes_its_input_stays():
    model = Padded(lambda x: torch.cat([torch.zeros((x.size(0), 2, 2)), x], 2))
    x = torch.randint(9, (2, 2, 7))
    for result in (fx_samepad.symbolic_trace(model), fx_samepad.export(model, (x,)).module()):
        torch.testing.assert_close(result(x), model(x))
    assert not has_cat(fx_samepad.export(model, (x.float(),)).graph)


def test_an_axis_that_depends_on_the_rank_stays():
    model = Padded(lambda x: torch.cat([x[:, :, :1], x], 2), rank=2)
    assert_same(model, fx_samepad.symbolic_trace(model), [torch.randn(2, 5, 6), *inputs(2)])
    assert not has_cat(fx_samepad.export(model, (torch.randn(2, 5, 6),)).graph)


@pytest.mark.parametrize("name", AT_EVERY_SIZE)
def test_it_is_right_for_one_item_without_a_batch(name):
    """A traced graph cannot tell from `dim=2` whether its input has a batch."""
    pad, rank, _ = AT_EVERY_SIZE[name]
    model, x = Padded(pad, rank), inputs(rank)[0]
    gm = fx_samepad.symbolic_trace(model)
    assert_same(model, gm, [x])
    try:
        model(x[0])
    except (IndexError, RuntimeError):
        return
    assert_same(model, gm, [x[0]])


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "module"])
@pytest.mark.parametrize("name", ["indexed edges", "selected edge", "narrowed edge"])
def test_it_becomes_a_pad_in_each_kind_of_graph(name, dialect):
    pad, rank, _ = AT_EVERY_SIZE[name]
    graph = checked_graph(Padded(pad, rank), dialect, inputs(rank))
    assert not has_cat(graph.graph) and count(graph, "pad") == 1


def test_narrow_may_count_from_the_end():
    model = Padded(lambda x: torch.cat([x, x.narrow(-1, -1, 1)], -1))
    assert not has_cat(checked_graph(model, "trace", inputs(1)).graph)


def test_an_edge_that_comes_back_on_another_axis_stays():
    model = Padded(lambda x: torch.cat([x[..., 0, :].unsqueeze(-1), x], -1), rank=2)
    x = torch.randn(2, 2, 5, 5)
    for gm in (fx_samepad.symbolic_trace(model), fx_samepad.export(model, (x,)).module()):
        assert has_cat(gm.graph)
        assert_same(model, gm, [x])


@pytest.mark.parametrize("edge", [lambda x: x[:, :, 0, None], lambda x: x[:, :, :1, ...]])
def test_none_or_dots_in_an_index_do_not_show_a_batch(edge):
    model = Padded(lambda x: torch.cat([edge(x), x], 2), rank=2)
    assert_same(model, fx_samepad.symbolic_trace(model), [torch.randn(2, 5, 6), *inputs(2)])


def test_a_cat_of_channels_has_no_row():
    model = Padded(lambda x: torch.cat([x[:, :1], x[:, :1]], -2))
    assert not fx_samepad.explain(model)
    assert not fx_samepad.explain(torch.fx.symbolic_trace(model))


def test_a_later_view_still_finds_its_strides():
    class Flat(Padded):
        def forward(self, x):
            return super().forward(x).view(x.size(0), -1)

    model = Flat(lambda x: torch.cat([x[..., :1].repeat(1, 1, 1, 2), x], -1), rank=2)
    x = torch.randn(2, 2, 5, 6).contiguous(memory_format=torch.channels_last)
    for gm in (fx_samepad.symbolic_trace(model), fx_samepad.export(model, (x,)).module()):
        assert not has_cat(gm.graph)
        torch.testing.assert_close(gm(x), model(x))


def test_the_backend_takes_it_in():
    model = Padded(zeros_on_both_sides)
    assert_same(model, torch.compile(model, backend=fx_samepad.backend("eager")), inputs(1))


def test_a_cache_in_an_attribute_has_a_row_and_no_warning():
    class Streaming(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.past = nn.Conv1d(2, 3, 3), torch.zeros(2, 2, 2)

        def forward(self, x):
            x = torch.cat([self.past, x], -1)
            self.past = x[..., -2:]
            return self.conv(x)

    (row,) = fx_samepad.explain(Streaming())
    assert (row.name, row.was) == ("conv", "cat")
    fx_samepad.transform(Streaming(), strict=True)


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: torch.cat([torch.zeros_like(x[..., :2]), x], -1),
        lambda x: torch.cat([x[..., 1:2], x, x[..., -2:-1]], -1),
        lambda x: torch.cat([x[..., -2:], x], -1),
    ],
)
def test_a_slice_of_two_cells_is_shorter_at_length_one(pad):
    """torch records every open size as 2 or more, and does not check that."""
    model, x = Padded(pad, padding=1), torch.randn(2, 2, 12)
    program = torch.export.export(model, (x,), dynamic_shapes=({2: Dim.DYNAMIC},))
    assert_same(model, fx_samepad.transform(program).module(), inputs(1, (1, 3, 9)))
    longer = torch.export.export(model, (x,), dynamic_shapes=({2: Dim("n", min=3)},))
    assert not has_cat(fx_samepad.transform(longer).graph)


def test_an_edge_that_is_repeated_by_keyword():
    model = Padded(lambda x: torch.cat([x[..., :1].repeat_interleave(repeats=2, dim=-1), x], -1))
    traced = fx_samepad.symbolic_trace(model)
    assert not has_cat(traced.graph)
    assert_same(model, traced, inputs(1))


def test_the_row_has_the_cats_of_both_axes():
    def pad(x):
        batch, channels, height, width = x.shape
        x = torch.cat([x, x.new_zeros(batch, channels, 1, width)], 2)
        return torch.cat([x, x.new_zeros(batch, channels, height + 1, 1)], 3)

    assert [row.pads for row in fx_samepad.explain(Padded(pad, 2))] == ["(0,1)"]


def test_a_cat_that_stays_has_a_row_beside_one_that_goes():
    def pad(x):
        x = torch.cat([x[..., -2:], x], -1)
        return torch.cat([x[..., :1, :], x], -2)

    pads = " ".join(row.pads for row in fx_samepad.explain(Padded(pad, 2)))
    assert "circular" in pads and "replicate" in pads


def test_a_cat_of_any_amount_gives_no_warning():
    model = Padded(lambda x: torch.cat([x.new_zeros(x.shape), x], -1))
    shapes = ({2: Dim.DYNAMIC},)
    program = fx_samepad.export(model, (torch.randn(2, 2, 9),), dynamic_shapes=shapes, strict=True)
    assert_same(model, program.module(), inputs(1))
