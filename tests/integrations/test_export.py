"""`transform` on ExportedPrograms, and TorchScript."""

import io
import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from checks import (
    DYNAMIC,
    Apply,
    assert_same,
    count,
    export,
    images,
    jit_traced,
    past_an_exported_pool,
    scripted,
    targets,
)
from torch import nn
from torch.export import Dim
from wrappers import AnyRank, Block, PadOnly, Pool, Subclass, pad_same

import fx_samepad
from benchmarks import zoo
from fx_samepad import SamePadError

INPUTS = images([(40, 44), (41, 44), (42, 39), (47, 50), (45, 53)])


def net():
    return nn.Sequential(
        Subclass(2, 2, 3, 2),
        nn.Conv2d(2, 2, 3, padding="same"),
        nn.Conv2d(2, 2, 4, padding="same"),
        Pool(3, 2),
        nn.ZeroPad2d(1),
        nn.Conv2d(2, 2, 3, padding="valid"),
        nn.Flatten(),
    ).eval()


def saved(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("uneven", ["pad", "crop"])
@pytest.mark.parametrize("dynamic", [DYNAMIC, None])
@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.slow
def test_programs(decompose, dynamic, uneven):
    model, inputs = net(), past_an_exported_pool(INPUTS, INPUTS[0]) if dynamic else INPUTS[:1]
    program = export(model, inputs[0], dynamic)
    program = program.run_decompositions() if decompose else program
    before = str(program)
    result = fx_samepad.transform(program, strict=True, uneven=uneven)
    result.validate()
    assert str(program) == before
    assert not [name for name in targets(result) if name.endswith(".padding") or name == "ceil"]
    if uneven == "pad":
        assert count(result, "pad") == 3
        assert fx_samepad.transform(result).graph_module.code == result.graph_module.code
    if decompose:
        assert "pad.default" not in targets(result)
    loaded = torch.export.load(saved(result))
    for form in (
        program,
        result,
        loaded,
        result.run_decompositions(),
        fx_samepad.transform(loaded),
    ):
        assert_same(model, form.module(), inputs)
    assert_same(model, torch.export.unflatten(result), inputs)


def test_math_ceil_stops_saving_until_the_pass_has_run():
    def forward(m, x):
        y = m.conv(x)
        return y.view(2, 2, y.size(2) * y.size(3))

    model = Apply(forward, conv=Subclass(2, 2, 3, 2))
    program = export(model, INPUTS[0])
    with pytest.raises(Exception, match="ceil"):
        saved(program)
    stored = io.BytesIO()
    torch.save(
        (saved(fx_samepad.transform(program)).getvalue(), INPUTS[3], model(INPUTS[3])), stored
    )
    code = (
        "import io, sys, torch; sys.modules['fx_samepad'] = None\n"
        "file, x, y = torch.load(io.BytesIO(sys.stdin.buffer.read()))\n"
        "torch.testing.assert_close(torch.export.load(io.BytesIO(file)).module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", code], input=stored.getvalue(), check=True)


def test_nested_graphs():
    def forward(m, x):
        with torch.no_grad():
            x = m.first(x)
        with torch.autocast("cpu", enabled=False):
            x = m.second(x)
        return torch.cond(x.sum() > 0, lambda x: m.third(x).sum(), lambda x: x.sum(), (x,))

    third = nn.Conv2d(2, 2, 3, padding="same")
    model = Apply(forward, first=Subclass(2, 2, 3, 2), second=Subclass(2, 2, 3), third=third)
    result = fx_samepad.transform(export(model, INPUTS[0]), strict=True)
    assert count(result, "pad") == 1 and "ceil" not in targets(result)
    assert_same(model, torch.export.load(saved(result)).module(), INPUTS, 1e-3)


def test_outputs_and_preserved_calls_keep_their_names():
    model = nn.Sequential(PadOnly(3, 2), nn.Conv2d(2, 2, 3, 2), Subclass(2, 2, 4))
    program = torch.export.export(
        model,
        (INPUTS[0],),
        dynamic_shapes=({2: DYNAMIC, 3: DYNAMIC},),
        preserve_module_call_signature=("0", "2"),
    )
    result = fx_samepad.transform(program, uneven="crop")
    assert_same(model, result.module(), INPUTS)
    assert_same(model, torch.export.unflatten(result), INPUTS)


def test_the_report_says_what_rests_on_guards():
    rows = fx_samepad.explain(export(net(), INPUTS[0], None)).rows
    assert (rows[0].name, rows[0].holds_for) == ("0", "under this program's guards")
    assert (rows[1].name, rows[1].holds_for) == ("1", "every size")


def test_a_programs_module_keeps_its_fake_values():
    model = net()
    gm = fx_samepad.transform(export(model, INPUTS[0]).module(), strict=True)
    assert all("val" in node.meta for node in gm.graph.nodes if node.op == "call_function")
    assert_same(model, gm, INPUTS)


def test_specializing_a_program():
    model = net()
    result = fx_samepad.transform(export(model, INPUTS[0]), specialize_for=(INPUTS[0],))
    for form in (result, torch.export.load(saved(result))):
        assert_same(model, form.module(), images([(40, 44), (64, 32)]))
        with pytest.raises(RuntimeError, match="0 was specialized for"):
            form.module()(INPUTS[1])


@pytest.mark.slow
def test_b0_exports_at_dynamic_size_with_short_shapes():
    model = zoo.build("tf_efficientnet_b0")
    inputs = images([(96, 96), (97, 130), (110, 75)], channels=3, batch=1)
    program = export(fx_samepad.transform(model), inputs[0])
    shapes = [
        str(node.meta["val"].shape[-1])
        for node in program.graph.nodes
        if "conv" in str(node.target)
    ]
    assert max(map(len, shapes)) < 40
    assert_same(model, torch.export.load(saved(program)).module(), inputs, 2e-3)


@pytest.mark.torchscript
def test_a_graph_with_postponed_annotations_scripts():
    class Annotated(nn.Sequential):
        def forward(self, x: "torch.Tensor", shift: "torch.Tensor | None" = None) -> "Tensor":  # noqa: F821
            return self[0](x)

    model = Annotated(Subclass(2, 2, 3, 2))
    assert_same(model, torch.jit.script(fx_samepad.symbolic_trace(model)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("uneven", ["pad", "crop"])
@pytest.mark.torchscript
def test_torchscript_is_right_at_other_sizes(uneven):
    model = nn.Sequential(Block(), Subclass(2, 2, 4, 2), *net()).eval()
    for convert in (fx_samepad.symbolic_trace, fx_samepad.transform):
        converted = convert(model, uneven=uneven)
        assert_same(model, torch.jit.script(converted), INPUTS)
        assert_same(model, torch.jit.trace(converted, INPUTS[0]), INPUTS)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("convert", [fx_samepad.symbolic_trace, fx_samepad.transform])
def test_a_guard_survives_torchscript_and_export(convert):
    model = nn.Sequential(
        Apply(lambda m, x: F.conv2d(pad_same(x, 3, 2), m.w, None, 2), w=torch.randn(2, 2, 3, 3))
    )
    fixed = convert(model, specialize_for=(INPUTS[0],))
    exported = export(fixed, INPUTS[0], torch.export.Dim.AUTO).module()
    for form in (*scripted(fixed), *jit_traced(fixed, INPUTS[0]), exported):
        assert_same(model, form, images([(40, 44), (20, 26)]))
        with pytest.raises((RuntimeError, AssertionError, torch.jit.Error)):
            form(INPUTS[1])


@pytest.mark.parametrize(
    ("mode", "stem"), [("replicate", "replication"), ("reflect", "reflection")]
)
@pytest.mark.parametrize(
    ("rank", "amounts", "shape"),
    [
        (1, (1, 2, 0, 0), (2, 2, 9)),
        (2, (1, 2, 1, 1, 0, 0), (2, 2, 8, 9)),
        (2, (1, 2), (2, 8, 9)),
        (3, (1, 2, 1, 1), (2, 6, 8, 9)),
    ],
)
def test_a_pad_op_of_another_rank_than_the_conv(rank, amounts, shape, mode, stem):
    conv = getattr(nn, f"Conv{rank}d")(2, 2, 3, 2)
    model, x = Apply(lambda m, x: m.conv(F.pad(x, amounts, mode)), conv=conv), torch.randn(shape)
    table = torch.export.default_decompositions()
    table.pop(getattr(torch.ops.aten, f"{stem}_pad{len(amounts) // 2}d").default, None)
    result = fx_samepad.transform(export(model, x, None).run_decompositions(table))
    if x.dim() == rank + 2:  # decomposing puts an `unsqueeze` between an unbatched pad and conv
        assert f"{stem}_pad{rank}d.default" in targets(result)
    assert_same(model, result.module(), [x])


def strided(rank):
    return nn.Sequential(AnyRank(getattr(nn, f"Conv{rank}d")(2, 2, 3, 2))).eval()


def specialized_program(model, x):
    program = torch.export.export(model, (x,), dynamic_shapes=([torch.export.Dim.AUTO] * x.dim(),))
    return fx_samepad.transform(program, specialize_for=(x,)).module()


SPECIALIZED = {
    "layer": lambda model, x: fx_samepad.transform(as_layer(model), specialize_for=(x,)),
    "module": lambda model, x: fx_samepad.transform(model, specialize_for=(x,)),
    "graph": lambda model, x: fx_samepad.symbolic_trace(model, specialize_for=(x,)),
    "program": specialized_program,
}
CONSUMERS = {
    "eager": lambda model, x: model,
    "jit.script": lambda model, x: torch.jit.script(model),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
    "export": lambda model, x: torch.export.export(
        model, (x,), dynamic_shapes=([torch.export.Dim.AUTO] * x.dim(),)
    ).module(),
}


def as_layer(model):
    conv = model[0].conv
    layer = getattr(fx_samepad.nn, type(conv).__name__)(2, 2, 3, 2, "same")
    layer.load_state_dict(conv.state_dict(), assign=True)
    return nn.Sequential(layer)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("form", "consumer"),
    [*itertools.product(list(SPECIALIZED)[:3], CONSUMERS), ("program", "eager")],
)
@pytest.mark.slow
def test_a_guard_passes_any_layout_and_stops_any_other_size(form, consumer, rank):
    model, x = strided(rank), torch.randn(3, 2, *(9, 8, 7)[:rank])
    fixed = CONSUMERS[consumer](SPECIALIZED[form](model, x), x)
    larger = torch.randn(4, 2, *(13, 10, 9)[:rank])
    scattered = torch.randn(larger.shape[::-1]).permute(*reversed(range(x.dim())))
    inputs = [x, larger, larger[:1], larger[::2], scattered, x[:1].expand_as(x)]
    if form != "program" and consumer != "export":  # export itself rules out an empty batch
        inputs.append(larger[:0])
    for good in inputs:
        torch.testing.assert_close(fixed(good), model(good))
    for bad in (larger, larger[:1], larger[:0]):
        with pytest.raises((RuntimeError, AssertionError, torch.jit.Error, SamePadError)):
            fixed(bad[..., 1:])


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("form", SPECIALIZED)
def test_a_guard_keeps_channels_last(form, batch):
    model, x = strided(2), torch.randn(2, 2, 9, 9)
    if batch == 1:  # a view loses the stride of an axis of one cell, so the weight has to say it
        model.to(memory_format=torch.channels_last)
    fixed, last = SPECIALIZED[form](model, x), x[:batch].to(memory_format=torch.channels_last)
    assert fixed(last).stride() == model(last).stride()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", ["layer", "module"])
def test_a_guard_vanishes_from_an_export_at_a_fixed_size(form, strict):
    model, x = strided(2), torch.randn(2, 2, 9, 9)
    fixed = SPECIALIZED[form](model, x)
    program = torch.export.export(fixed, (x,), strict=strict)
    assert targets(program) == ["conv2d.default"]
    assert_same(model, program.module(), [x])
    with pytest.raises(Exception, match="was specialized for"):
        torch.export.export(fixed, (x[..., 1:],), strict=strict)


def _centred(x):
    return x - x.mean(0) if x.size(0) > 1 else x


@pytest.mark.parametrize("batch", [Dim.DYNAMIC, Dim.AUTO, Dim("b"), Dim("b", min=2, max=8)])
def test_a_branch_on_a_size_of_one_is_guarded(batch):
    model = nn.Sequential(Subclass(2, 2, 3, 2), Apply(lambda _, x: _centred(x))).eval()
    x, stored = torch.randn(3, 2, 8, 8), io.BytesIO()
    program = fx_samepad.export(model, (x,), dynamic_shapes=({0: batch},))
    torch.export.save(program, stored)
    for run in (program.module(), torch.export.load(stored).module()):
        torch.testing.assert_close(run(x[:2]), model(x[:2]))
        with pytest.raises(AssertionError, match="Guard failed"):
            run(x[:1])
    plain = fx_samepad.export(model[0], (x,), dynamic_shapes=({0: batch},))
    torch.testing.assert_close(plain.module()(x[:1]), model[0](x[:1]))


def test_a_branch_on_a_single_block_is_guarded():
    model = nn.Sequential(Subclass(2, 2, 3, 4), Apply(lambda _, x: x * 2 if x.size(3) > 1 else x))
    shapes = ({3: 4 * Dim("blocks", min=1, max=8)},)
    with pytest.warns(fx_samepad.SamePadWarning, match=r"rules out input.size\(3\)=4"):
        run = fx_samepad.export(model, (torch.randn(1, 2, 8, 12),), dynamic_shapes=shapes).module()
    with pytest.raises(AssertionError, match="Guard failed"):
        run(torch.randn(1, 2, 8, 4))
