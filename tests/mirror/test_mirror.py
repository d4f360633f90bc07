"""`mirror=True`: the same results with flips in place of pads, in every dialect."""

import copy
import io
import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from checks import (
    DIALECTS,
    Apply,
    assert_same,
    by_dynamo,
    compiled_graphs,
    count,
    export,
    named_gradients,
    past_an_exported_pool,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import fx, nn
from torch.nn.utils import parametrizations, prune

import fx_samepad
from fx_samepad import nn as same
from fx_samepad.core.orient import UPRIGHT, Choice, End, Link, orient

GRAPHS = [name for name in DIALECTS if name not in ("module", "fx")]
SIZES = [(32, 48), (33, 40), (34, 47), (39, 37), (46, 53)]
X = torch.randn(2, 2, 32, 48, dtype=torch.float64)


def inputs(sizes=SIZES):
    return [torch.randn(2, 2, *size, dtype=torch.float64) for size in sizes]


def down(channels, kernel=3, rank=2, stride=2):
    return getattr(same, f"Conv{rank}d")(channels, 16, kernel, stride, "same")


def around(between, **members):
    """`between(m, y)` has two strided convs on each side, and all of them gain from a mirror."""

    def forward(m, x):
        return m.last(between(m, m.first(x))).mean((2, 3))

    first = nn.Sequential(down(2), nn.Tanh(), down(16, stride=(2, 2)))
    last = nn.Sequential(nn.Conv2d(16, 64, 1), down(64), nn.Tanh(), down(16))
    return Apply(forward, first=first, last=last, **members).double().eval()


def plain():
    return around(lambda m, y: y)


def assert_same_with_gradients(model, mirrored, batches):
    assert_same(model, mirrored, batches, 1e-10)
    for x in batches:
        torch.testing.assert_close(named_gradients(mirrored, x), named_gradients(model, x))


def pads_and_flips(graph):
    return count(graph, "pad"), count(graph, "flip")


class UNet(nn.Module):
    """As Keras has it. With `fits`, each decoder stage takes its size from the skip."""

    def __init__(self, fits):
        super().__init__()
        self.fits, self.stem = fits, same.Conv2d(2, 16, 3, padding="same")
        self.downs = nn.ModuleList([down(16), down(16, 5)])
        self.ups = nn.ModuleList(same.ConvTranspose2d(16, 16, k, 2, "same") for k in (5, 3))
        self.merges = nn.ModuleList(same.Conv2d(32, 16, 3, padding="same") for _ in range(2))
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, x):
        skips = [self.stem(x).relu()]
        for layer in self.downs:
            skips.append(layer(skips[-1]).relu())
        y = skips.pop()
        for up, merge, skip in zip(self.ups, self.merges, skips[::-1], strict=True):
            y = up(y, output_size=skip.shape[2:]) if self.fits else up(y)
            y = merge(torch.cat([y.relu(), skip], 1)).relu()
        return self.head(y)


def one_dimensional():
    layers = [down(2, 7, 1), nn.BatchNorm1d(16), nn.ReLU(), same.MaxPool1d(3, 2, "same")]
    layers += [same.Conv1d(16, 16, 3, 2, "same", dilation=2), nn.BatchNorm1d(16)]
    layers += [same.MaxPool1d(5, 2, "same"), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    return nn.Sequential(*layers)


def inception(m, x):
    return torch.cat([m.thin(x), m.wide(x), m.pool(x)], 1)


def i3d():
    pool = same.MaxPool3d(3, 1, "same")
    mixed = Apply(inception, thin=nn.Conv3d(16, 4, 1), wide=down(16, 3, 3, 1), pool=pool)
    layers = [down(2, 7, 3), nn.BatchNorm3d(16), nn.ReLU()]
    layers += [same.MaxPool3d((1, 3, 3), (1, 2, 2), "same"), mixed, same.MaxPool3d(3, 2, "same")]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten())


NETS = {  # with their sizes, and the flips that they need
    "classifier": (plain, SIZES, 1),
    "U-Net": (lambda: UNet(False), [(16, 20), (24, 8)], 2),
    "U-Net at any size": (lambda: UNet(True), SIZES, 2),
    "1-D": (one_dimensional, [(n,) for n in (64, 65, 66, 71, 93)], 1),
    "I3D": (i3d, [(12, 32, 24), (13, 34, 27), (14, 29, 22)], 1),
}


@pytest.mark.parametrize("dialect", GRAPHS)
@pytest.mark.parametrize("net", NETS)
@pytest.mark.slow
def test_no_pad_is_left(net, dialect):
    build, sizes, flips = NETS[net]
    model, batches, graphs = build().double().eval(), inputs(sizes), []
    if dialect == "dynamo":
        assert_same(model, by_dynamo(model, graphs, mirror=True), batches[:2], 1e-10)
        assert count(graphs[0], "pad") == 0 < count(graphs[0], "flip")
        return
    mirrored = DIALECTS[dialect](model, batches[0], mirror=True)
    assert pads_and_flips(mirrored) == (0, flips)
    if dialect in ("export", "decomposed") and net in ("1-D", "I3D"):
        batches = [x.double() for x in past_an_exported_pool(batches, batches[0])]
    if dialect == "trace":
        assert_same_with_gradients(model, mirrored, batches)
    else:
        assert_same(model, mirrored, batches[:1] if dialect == "static" else batches, 1e-10)


def test_upsampling_by_a_whole_factor_is_no_border_at_any_rank():
    model = around(lambda m, y: m.up(y), up=nn.Upsample(scale_factor=2))
    model.function = lambda m, x: m.last(m.up(m.first(x))).mean((-2, -1))
    mirrored = fx_samepad.symbolic_trace(model, mirror=True)
    assert pads_and_flips(mirrored) == (0, 1)
    assert_same(model, mirrored, [X, X[0, :, 1:]], 1e-10)


def test_only_the_axes_that_gain_are_mirrored():
    model = nn.Sequential(*(down(n, stride=(1, 2)) for n in (2, 16)), nn.AdaptiveAvgPool2d(1))
    report = fx_samepad.explain(model, mirror=True)
    assert [row.mirrored for row in (*report, *report.flips)] == [(-1,)] * 3


def test_one_axis_is_mirrored_past_an_op_that_orders_the_other():
    model = around(lambda m, y: y.cumsum(2))
    mirrored = fx_samepad.symbolic_trace(model, mirror=True)
    assert_same_with_gradients(model, mirrored, inputs())
    assert count(mirrored, "pad") == 0


EVEN_ONLY = {
    "(0, 1) and k3": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(16, 16, 3, 2)),
    "k4": lambda: nn.Conv2d(16, 16, 4, 2, 1),
    "pool 2/2": lambda: nn.MaxPool2d(2),
}
ODD_ONLY = {"k1": lambda: nn.Conv2d(16, 16, 1, 2), "k3 p1": lambda: nn.Conv2d(16, 16, 3, 2, 1)}


@pytest.mark.parametrize("layer", EVEN_ONLY | ODD_ONLY)
def test_remainders_are_used_where_they_are_known_and_nowhere_else(layer):
    model = around(lambda m, y: m.layer(y), layer=(EVEN_ONLY | ODD_ONLY)[layer]())
    # The layer gets 16x32 or 15x31, and each strided conv an even size.
    even, odd = inputs([(64, 128), (60, 124)])
    fitting, other = (even, odd) if layer in EVEN_ONLY else (odd, even)
    general = fx_samepad.symbolic_trace(model, mirror=True)
    assert_same(model, general, [fitting, other], 1e-10)
    assert count(general, "flip") > 1

    special = fx_samepad.symbolic_trace(model, mirror=True, specialize_for=(fitting,))
    static = DIALECTS["static"](model, fitting, mirror=True)
    for form in (special, static):
        assert pads_and_flips(form) == (0, 1)
        assert_same(model, form, [fitting], 1e-10)
    with pytest.raises(AssertionError, match="was specialized for"):
        special(other)
    assert_same(model, DIALECTS["static"](model, other, mirror=True), [other], 1e-10)


def test_a_remainder_that_a_dynamic_program_declares_is_used():
    model = nn.Sequential(
        nn.Conv2d(2, 16, 1), EVEN_ONLY["(0, 1) and k3"](), nn.AdaptiveAvgPool2d(1)
    )
    height, width = (2 * torch.export.Dim(name, min=2, max=99) for name in "hw")
    program = torch.export.export(model.double(), (X,), dynamic_shapes=({2: height, 3: width},))
    mirrored = fx_samepad.transform(program, mirror=True)
    assert pads_and_flips(mirrored) == (0, 1)
    assert_same(model, mirrored.module(), inputs([(16, 20), (10, 14)]), 1e-10)


def written_through_a_view(m, y):
    y[..., :1].neg_()
    return y


def written_after_a_border_reads(m, y):
    before = y.cumsum(-1)
    y.mul_(2)
    return y + before + y.cumsum(-1)


def written_behind_a_view(m, y):
    view = y.view(-1)
    y.add_(1)
    return y * view[:3].sum()


def without_gradients(m, y):
    with torch.no_grad():
        frozen = y.cumsum(-1)
    return frozen + y.cumsum(-1)


def hooked():
    layer = nn.Tanh()
    layer.register_forward_hook(lambda _, args, y: args[0].cumsum_(-1) + y.detach())
    return layer


TRAPS = {
    "a write through a view": lambda: around(written_through_a_view),
    "a write between two reads": lambda: around(written_after_a_border_reads),
    "a write behind a view": lambda: around(written_behind_a_view),
    "a constant with extent": lambda: around(
        lambda m, y: F.adaptive_avg_pool2d(y, (6, 7)) * m.map + m.row,
        map=torch.randn(16, 6, 7),
        row=torch.randn(7),
    ),
    "a kernel with another user": lambda: around(lambda m, y: y * m.first[0].weight[0, 0, 0, 0]),
    "a conv on both sides of a border": lambda: around(
        lambda m, y: m.conv(m.conv(y).cumsum(-1)).cumsum(-2), conv=nn.Conv2d(16, 16, 3, 1, 1)
    ),
    "indices": lambda: around(lambda m, y: y + F.max_pool2d(y, 3, 1, 1, return_indices=True)[1]),
    "a token that is spread out": lambda: around(
        lambda m, y: (
            y
            + m.conv(
                m.token.expand(2, *[y.size(d) for d in (2, 3)], 16).permute(0, 3, 1, 2)
            ).cumsum(-1)
        ),
        token=torch.randn(16),
        conv=nn.Conv2d(16, 16, 3, 1, 1),
    ),
    "pixel_shuffle": lambda: around(lambda m, y: F.pixel_shuffle(y.repeat(1, 4, 1, 1), 2)),
    "nearest by 1.5": lambda: around(lambda m, y: F.interpolate(y, scale_factor=1.5)),
}


@pytest.mark.parametrize("dialect", ["trace", "static", "dynamo"])
@pytest.mark.parametrize("trap", TRAPS)
def test_traps(trap, dialect):
    model, batches = TRAPS[trap](), inputs([(32, 48), (35, 46)])
    if dialect == "dynamo":
        (mirrored,) = compiled_graphs(model, batches[:1], "pad", mirror=True)
    else:
        mirrored = DIALECTS[dialect](model, batches[0], mirror=True)
        assert_same_with_gradients(model, mirrored, batches[: 2 if dialect == "trace" else 1])
    assert count(mirrored, "flip")


def test_a_hook_sees_upright_tensors_and_may_write_to_them():
    model = around(lambda m, y: m.layer(y) + y, layer=hooked())
    mirrored = fx_samepad.symbolic_trace(model, mirror=True)
    assert count(mirrored, "flip")
    with torch.no_grad():
        assert_same(model, mirrored, inputs(), 1e-10)


def masked_without_gradients(m, y):
    y = y + 1
    with torch.no_grad():
        y = y.clamp_(max=1.2).tril_()
    return y


@pytest.mark.parametrize("function", [without_gradients, masked_without_gradients])
def test_a_flip_under_no_grad_cuts_no_gradient(function):
    model, graphs = around(function), []
    compiled = by_dynamo(model, graphs, mirror=True)
    actual, expected = (list(named_gradients(m, X).values()) for m in (compiled, model))
    torch.testing.assert_close(actual, expected)
    assert count(graphs[0], "flip")


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout2d])
def test_random_masks_fall_where_they_did(layer):
    model = around(lambda m, y: m.layer(y), layer=layer(0.5))
    mirrored, results = fx_samepad.symbolic_trace(model, mirror=True), []
    for form in (model, mirrored):
        torch.manual_seed(0)
        results.append(form.train()(X))
    torch.testing.assert_close(*results)
    assert count(mirrored, "flip")


def test_dim_1_of_a_single_image_is_not_taken_for_the_channels():
    def forward(m, x):
        y = m.first(x)
        return m.last(torch.cat([y, y.tanh()], 1)).mean((-2, -1))

    first, last = nn.Sequential(down(2), down(16)), same.MaxPool2d(3, 2, "same")
    model = Apply(forward, first=first, last=last).double()
    mirrored = fx_samepad.symbolic_trace(model, mirror=True)
    assert count(mirrored, "flip")
    assert_same(model, mirrored, [*inputs(), *(x[0] for x in inputs())], 1e-10)


@pytest.mark.parametrize("change", [parametrizations.weight_norm, prune.identity])
def test_a_computed_kernel_keeps_its_parameters(change):
    model = plain()
    change(model.last[1], "weight")
    mirrored = fx_samepad.symbolic_trace(model, mirror=True)
    assert count(mirrored, "flip")
    assert_same_with_gradients(model, mirrored, inputs())


def test_spectral_norm_does_not_step_during_the_pass():
    model = plain().train()
    parametrizations.spectral_norm(model.last[1])
    state = copy.deepcopy(model.state_dict())
    mirrored = fx_samepad.transform(fx_samepad.symbolic_trace(model, mirror=True))
    assert count(mirrored, "flip")
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def with_a_child(model):
    model.conv.post = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1)).double()
    model.function = lambda m, x: m.last(m.conv.post(m.conv(m.first(x)))).mean((2, 3))


RELY_ON_A_KERNEL = [
    with_a_child,
    lambda m: m.register_forward_hook(lambda root, _, y: y * root.conv.weight[0, 0, 0, 0]),
    lambda m: m.conv.weight.register_hook(lambda gradient: gradient.tril()),
]


@pytest.mark.parametrize("edit", RELY_ON_A_KERNEL)
def test_a_kernel_that_something_relies_on_stays_in_place(edit):
    model = around(lambda m, y: m.conv(y), conv=nn.Conv2d(16, 16, 3, 1, 1))
    edit(model)
    mirrored = fx_samepad.symbolic_trace(model, mirror=True)
    assert type(mirrored.conv) is nn.Conv2d and torch.equal(mirrored.conv.weight, model.conv.weight)
    assert count(mirrored, "conv") == count(fx_samepad.symbolic_trace(model), "conv") > 0
    assert_same_with_gradients(model, mirrored, inputs()[:2])


def test_a_decomposed_program_of_a_single_image():
    model = nn.Sequential(down(2), down(16), nn.AdaptiveAvgPool2d(1)).double()
    program = torch.export.export(model, (X[0],)).run_decompositions()
    mirrored = fx_samepad.transform(program, mirror=True)
    assert pads_and_flips(mirrored) == (0, 1)
    assert_same(model, mirrored.module(), [X[0]], 1e-10)


def test_a_model_with_nothing_to_gain_comes_back_unmirrored():
    for model in (nn.Sequential(down(2)), nn.Sequential(nn.Conv2d(2, 16, 3, 2, 1), nn.ReLU())):
        mirrored = fx_samepad.symbolic_trace(model, mirror=True)
        assert mirrored.code == fx_samepad.symbolic_trace(model).code
        assert list(mirrored.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("uneven", ["pad", "crop"])
def test_a_site_that_stays_follows_uneven(uneven):
    model = around(lambda m, y: m.layer(y), layer=same.Conv2d(16, 16, 4, padding="same"))
    rows = {row.name: row for row in fx_samepad.explain(model, mirror=True, uneven=uneven)}
    assert rows["layer"].becomes == {"pad": "constant pad", "crop": "crop"}[uneven]
    assert rows["last.3"].mirrored
    mirrored = fx_samepad.symbolic_trace(model, mirror=True, uneven=uneven)
    assert_same_with_gradients(model, mirrored, inputs())


def stored_forms(model):
    program = fx_samepad.transform(export(fx_samepad.transform(model), X), mirror=True)
    return fx_samepad.symbolic_trace(model, mirror=True), program.module()


def test_a_mirrored_tensor_has_a_key_of_its_own():
    model = TRAPS["a constant with extent"]()
    state = copy.deepcopy(model.state_dict())
    for mirrored in stored_forms(model):
        new = mirrored.state_dict()
        assert len(new) == len(state) and {"map_mirrored_hw", "row_mirrored_w"} <= new.keys()
        assert all(torch.equal(new[key], state[key]) for key in new.keys() & state.keys())
        with pytest.raises(RuntimeError, match="Missing key"):
            mirrored.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_kernels_are_parameters_of_plain_convs():
    model = plain()
    model.last[3].weight = model.first[2].weight
    model.first[0].weight.requires_grad_(False)
    mirrored = fx_samepad.symbolic_trace(model, mirror=True)
    convs = [part for part in mirrored.modules() if isinstance(part, nn.Conv2d)]
    assert [type(conv) for conv in convs] == [nn.Conv2d] * 5 and count(mirrored, "flip") == 1
    assert convs[1].weight is convs[4].weight and not convs[0].weight.requires_grad
    assert_same(model, mirrored, inputs(), 1e-10)


def test_each_entry_point_with_a_graph_takes_the_option():
    model = plain()
    traced = fx_samepad.symbolic_trace(model)
    result = fx_samepad.SamePadPass(mirror=True)(traced)
    assert result.modified and pads_and_flips(traced) == (4, 0)
    assert not fx_samepad.SamePadPass(mirror=True)(result.graph_module).modified
    unlifted = export(traced, X).module()
    forms = [result.graph_module, fx_samepad.transform(unlifted, mirror=True)]
    forms.append(fx_samepad.transform(traced, mirror=True, inplace=True))
    for form in forms:
        assert pads_and_flips(form) == (0, 1)
        assert_same(model, form, inputs(), 1e-10)
    assert forms[2] is traced


def test_a_plain_module_is_pointed_to_the_entry_points_with_a_graph():
    with pytest.raises(ValueError, match=r"needs a graph.*symbolic_trace.*ExportedProgram"):
        fx_samepad.transform(plain(), mirror=True)
    with pytest.raises(TypeError, match="mirror must be True or False"):
        fx_samepad.symbolic_trace(plain(), mirror="yes")


def test_a_program_with_mirrored_outputs_and_updates_is_saved_and_loaded():
    model = nn.Sequential(down(2), nn.BatchNorm2d(16), down(16), down(16)).double().train()
    program = export(fx_samepad.transform(copy.deepcopy(model)), X).run_decompositions()
    for _ in range(2):  # the second time, the pass gets a program that was loaded
        file = io.BytesIO()
        torch.export.save(program, file)
        file.seek(0)
        program = fx_samepad.transform(torch.export.load(file), mirror=True)
        assert pads_and_flips(program) == (0, 2)
    loaded = program.module()
    assert_same(model, loaded, inputs(), 1e-10)
    torch.testing.assert_close(loaded.get_buffer("1.running_var"), model[1].running_var)


def test_a_preserved_module_call_keeps_upright_tensors():
    model = plain()
    model.last.append(nn.AdaptiveAvgPool2d(1)).append(nn.Tanh())
    model = fx_samepad.transform(model)
    program = torch.export.export(model, (X,), preserve_module_call_signature=("last",))
    program = fx_samepad.transform(program, mirror=True)
    assert count(program, "flip")
    mirrored = torch.export.unflatten(program)
    y = model.first(X)
    torch.testing.assert_close((mirrored(X), mirrored.last(y)), (model(X), model.last(y)))


def test_the_backend_trains_the_users_own_parameters():
    model = nn.Sequential(down(2), nn.BatchNorm2d(16), down(16), nn.AdaptiveAvgPool2d(1)).double()
    reference, graphs = copy.deepcopy(model), []
    compiled = by_dynamo(model, graphs, mirror=True)
    for form in (reference, compiled):
        optimizer = torch.optim.SGD(form.parameters(), 0.1)
        for x in (X, X[..., 1:]):
            optimizer.zero_grad()
            form(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert pads_and_flips(graphs[0]) == (0, 3)


def test_the_report_shows_sites_flips_and_cells():
    model = around(lambda m, y: y.roll(1, -1))
    report = fx_samepad.explain(export(fx_samepad.transform(model), X), mirror=True)
    assert [row.mirrored for row in report] == [(-2, -1)] * 4
    reasons = [flip.reason for flip in report.flips]
    assert reasons == ["the input", "roll at roll", "roll at roll"]
    pads = 2 * (2 * 32 * 48 + 16 * 16 * 24 + 64 * 8 * 12 + 16 * 4 * 6)
    flips = 2 * (2 * 32 * 48 + 2 * 16 * 8 * 12)
    assert report.copied_cells == (pads, flips)
    assert f"4 mirrored, with 3 flips. Copied cells: {pads:,} -> {flips:,}." in repr(report)
    assert "forced by" in repr(report) and "roll" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["copied_cells"] == [pads, flips]
    assert fx_samepad.explain(model).copied_cells is None


def test_a_custom_op_with_a_known_name_is_a_border():
    @torch.library.custom_op("samepad_tests::relu", mutates_args=())
    def relu(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(-1)

    model = around(lambda m, y: torch.ops.samepad_tests.relu.default(y))
    mirrored = fx_samepad.transform(fx.symbolic_trace(fx_samepad.transform(model)), mirror=True)
    assert count(mirrored, "flip") > 1
    with torch.no_grad():
        assert_same(model, mirrored, inputs(), 1e-10)


OPS = st.integers(-1, 5)  # -1 stands for a border


@given(
    st.lists(st.tuples(st.integers(0, 9), st.none() | st.integers(0, 9)), min_size=6, max_size=6),
    st.lists(st.tuples(st.integers(1, 6), st.lists(OPS, min_size=2, max_size=4)), max_size=8),
)
def test_the_cut_is_as_cheap_as_the_best_of_all_mirrorings(prices, tensors):
    axis = frozenset({0})
    choices = [Choice(axis, {UPRIGHT: upright, axis: flipped}.get) for upright, flipped in prices]
    ends = [End(choice, (-1,)) for choice in choices] + [End()]
    links = [Link(cells, [ends[op] for op in ops]) for cells, ops in tensors]

    def cost(flags):
        sites = [pair[flag] for pair, flag in zip(prices, flags, strict=True)]
        flips = [cells for cells, ops in tensors if len({(*flags, 0)[op] for op in ops}) > 1]
        return (float("inf") if None in sites else sum(sites + flips)), sum(flags)

    mirrorings = orient(choices, links, [axis])
    best = min(map(cost, itertools.product((0, 1), repeat=6)))
    assert cost([len(mirrorings[choice]) for choice in choices]) == best
