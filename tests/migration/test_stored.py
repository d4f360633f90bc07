"""What users stored and wrote with earlier releases still runs. `data/` stands for it."""

import copy
import pickle
from pathlib import Path

import pytest
import stored
import torch
import torch.nn.functional as F
from checks import assert_same, assert_same_at_every_path, count, images, scripted
from fx_samepad.wrappers.rebuild import revive
from torch import nn

import fx_samepad

DATA = Path(__file__).parents[1] / "data"
MODELS = torch.load(DATA / "format_1" / "models.pt", weights_only=False)
PARENTS = torch.load(DATA / "format_1" / "parents.pt")
FORMAT_2 = torch.load(DATA / "format_2" / "models.pt", weights_only=False)
FORMAT_3 = torch.load(DATA / "format_3" / "models.pt", weights_only=False)
BY_FORMAT = {3: FORMAT_3, 4: torch.load(DATA / "format_4" / "models.pt", weights_only=False)}


def assert_recorded(model, entry):
    torch.testing.assert_close([model(x) for x in entry["inputs"]], entry["outputs"])


@pytest.mark.parametrize("kind", MODELS)
def test_a_stored_model_runs_and_goes_on_to_other_tools(kind):
    entry = MODELS[kind]
    for form in entry["forms"].values():
        assert_recorded(form, entry)
    module = entry["forms"]["auto"]
    for form in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        *scripted(module),
        fx_samepad.transform(module, strict=True),
        fx_samepad.symbolic_trace(module, strict=True),
    ):
        assert_recorded(form, entry)


@pytest.mark.parametrize("kind", MODELS)
def test_a_stored_specialized_model_is_right_or_raises(kind):
    entry = MODELS[kind]
    model, (declared, other) = entry["specialized"], entry["inputs"]
    torch.testing.assert_close(model(declared), entry["outputs"][0])
    try:
        torch.testing.assert_close(model(other), entry["outputs"][1])
    except fx_samepad.SamePadError as error:
        assert "was specialized for" in str(error)


def test_a_stored_forward_that_reads_training_is_not_frozen_by_tracing():
    module = copy.deepcopy(MODELS["reads training"]["forms"]["pad"]).train()
    assert_recorded(fx_samepad.symbolic_trace(module).eval(), MODELS["reads training"])


def test_a_stored_program_runs():
    program = torch.export.load(DATA / "format_1" / "block.pt2")
    for form in (program, fx_samepad.transform(program)):
        assert_recorded(form.module(), MODELS["block"])


def test_a_stored_network_and_its_state_dict():
    saved = torch.load(DATA / "stored_model.pt", weights_only=False)
    fresh = fx_samepad.transform(stored.original())
    fresh.load_state_dict(saved["state_dict"])
    for model in (fresh, saved["module"], saved["graph"], *scripted(saved["module"])):
        assert_recorded(model, saved)
    first, second = saved["inputs"]
    torch.testing.assert_close(saved["specialized"](first), saved["outputs"][0])
    with pytest.raises(fx_samepad.SamePadError, match="was specialized for"):
        saved["specialized"](second)
    pooled = F.max_pool2d(saved["outputs"][0], 3, 1, 1)
    torch.testing.assert_close(saved["layers"](fresh[:5](first)), pooled)


def load_parent(kind, form="pad"):
    """The stored model, and its original with the same weights."""
    assert b"fx_samepad.wrappers.rebuild" in PARENTS[kind][form]
    loaded, original = pickle.loads(PARENTS[kind][form]), stored.PARENTS[kind]().eval()
    original.load_state_dict(loaded.state_dict())
    return loaded, original


@pytest.mark.parametrize("form", ["pad", "auto", "specialized"])
@pytest.mark.parametrize("kind", stored.PARENTS)
def test_format_1_is_migrated_module_by_module(kind, form):
    loaded, original = load_parent(kind, form)
    assert list(dict(loaded.named_modules())) == list(dict(original.named_modules()))
    saved = pickle.dumps(loaded)
    assert b"new_module" in saved and b"fx_samepad.wrappers" not in saved
    sizes = [(16, 19)] if (kind, form) == ("a layer", "specialized") else [(16, 19), (9, 12)]
    for x in images(sizes):
        for model in (loaded, pickle.loads(saved)):
            assert_same_at_every_path(original, model, x)


def test_a_migrated_model_is_converted():
    loaded, original = load_parent("symmetric")
    graph = torch.fx.symbolic_trace(loaded)  # which fails on the original
    assert count(fx_samepad.transform(graph), "pad") == 0
    assert_same(original, graph)


EDITS = {
    "attribute": lambda model: setattr(model, "amounts", [2, 0, 1, 0]),
    "child": lambda model: setattr(model, "child", nn.MaxPool2d(2)),
    "stride": lambda model: setattr(model.child, "stride", (1, 3)),
    "hook": lambda model: model.child.register_forward_pre_hook(lambda _, args: args[0] + 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_migrated_model_follows_an_edit(edit):
    loaded, original = load_parent("own padding")
    for model in (loaded, original):
        EDITS[edit](model)
    assert_same(original, loaded)


def test_a_migrated_model_takes_other_kinds_of_argument():
    (loaded, original), (x, *_) = load_parent("masked"), images()
    for mask in (None, 2, x > 0):
        torch.testing.assert_close(loaded(x, mask=mask), original(x, mask=mask))


def revived(module, *lines):
    """As pickle loads a module of format 1, whose children are as format 1 left them."""
    loaded = revive(type(module), "\n    ".join(["def forward(self, x):", *lines]))
    loaded.__setstate__(module.__getstate__())
    return loaded


FOLDED = ("y = self.child(x)", "z = y.tanh()", "return z")


def test_the_stored_source_never_runs_and_a_graph_keeps_its_leaf():
    folded = nn.Conv2d(2, 2, 3, padding=2)
    folded.register_forward_hook(lambda _, args, y: -y)
    loaded = revived(stored.Parent(folded, [1, 1, 1, 1]), "raise SystemExit", *FOLDED)
    assert (loaded.child.padding, folded.padding) == ((1, 1), (2, 2))
    assert_same(lambda x: folded(x).tanh(), loaded)


def test_a_child_that_cannot_have_held_the_pad_raises():
    with pytest.raises(fx_samepad.SamePadError, match="padding of its child child is not known"):
        revived(stored.Parent(nn.Conv2d(2, 2, 3, padding=1), [2, 2, 2, 2]), *FOLDED)


@pytest.mark.parametrize("kind", stored.PATCHED)
def test_a_forward_that_format_1_did_not_store_raises(kind):
    with pytest.raises(fx_samepad.SamePadError, match="set on the instance"):
        pickle.loads(PARENTS[kind]["pad"])


@pytest.mark.parametrize("kind", stored.FORMAT_2)
def test_format_2_runs_and_is_still_converted(kind):
    entry, original = FORMAT_2[kind], nn.Sequential(stored.FORMAT_2[kind]()).eval()
    fresh = fx_samepad.transform(original)
    fresh.load_state_dict(entry["state_dict"])
    for form in (fresh, *entry["forms"].values()):
        assert_recorded(form, entry)
    module = entry["forms"]["auto"]
    assert b"new_module" in pickle.dumps(module)
    assert_recorded(pickle.loads(pickle.dumps(module)), entry)
    assert_same_at_every_path(original, module, entry["inputs"][1])


@pytest.mark.parametrize("kind", ["network", "generated", "masked", "own forward"])
def test_format_2_keeps_what_it_was_specialized_for(kind):
    entry = FORMAT_2[kind]
    declared, other = entry["inputs"]
    torch.testing.assert_close(entry["specialized"](declared), entry["outputs"][0])
    with pytest.raises(fx_samepad.SamePadError, match="was specialized for"):
        entry["specialized"](other)


def test_format_2_checks_its_bounds_and_its_integer_buffer():
    short = torch.randn(1, 2, 5, 2)
    bounded = FORMAT_2["bounds"]["forms"]["pad"]
    torch.testing.assert_close(bounded(short), bounded[0].child(F.pad(short, (2, 2, 2, 2))))
    framed, original = copy.deepcopy(FORMAT_2["integer buffer"]["forms"]["pad"][0]), stored.Framed()
    framed.hop.fill_(3)
    original.load_state_dict(framed.state_dict())
    assert_same(original, framed)


def test_a_program_and_a_mirrored_graph_of_format_2():
    program = torch.export.load(DATA / "format_2" / "generated.pt2")
    for form in (program, fx_samepad.transform(program)):
        assert_recorded(form.module(), FORMAT_2["generated"])
    saved = torch.load(DATA / "format_2" / "mirrored.pt", weights_only=False)
    fresh = fx_samepad.symbolic_trace(stored.mirrorable().eval(), mirror=True)
    fresh.load_state_dict(saved["state_dict"])
    assert count(saved["graph"], "flip")
    for graph in (saved["graph"], fresh):
        assert_recorded(graph, saved)


@pytest.mark.parametrize("kind", stored.FORMAT_3)
@pytest.mark.parametrize("number", BY_FORMAT)
def test_formats_3_and_4_load_whole(kind, number):
    entry, original = BY_FORMAT[number][kind], nn.Sequential(stored.FORMAT_3[kind]()).eval()
    original.load_state_dict(entry["state_dict"])
    assert_recorded(pickle.loads(entry["forms"]["graph"]), entry)
    for form, uneven in (("default", None), ("pad", "pad"), ("auto", "auto")):
        loaded = pickle.loads(entry["forms"][form])
        assert_recorded(loaded, entry)
        assert_recorded(pickle.loads(pickle.dumps(loaded)), entry)
        assert_same_at_every_path(original, loaded, entry["inputs"][1])
        assert classes(loaded) == classes(fx_samepad.transform(original, uneven=uneven))


def classes(model):
    return [(type(part).__module__, type(part).__name__) for part in model.modules()]


@pytest.mark.parametrize("kind", stored.FORMAT_3)
@pytest.mark.parametrize("number", BY_FORMAT)
def test_formats_3_and_4_keep_what_they_were_specialized_for(kind, number):
    entry = BY_FORMAT[number][kind]
    model, (declared, other) = pickle.loads(entry["specialized"]), entry["inputs"]
    torch.testing.assert_close(model(declared), entry["outputs"][0])
    if kind in ("network", "generated", "masked", "own forward"):
        with pytest.raises(fx_samepad.SamePadError, match="was specialized for"):
            model(other)
    else:
        torch.testing.assert_close(model(other), entry["outputs"][1])


@pytest.mark.parametrize("kind", ["subclass", "sequential", "padding_mode", "old weight norm"])
def test_a_class_that_only_deferred_loads_as_the_users_own(kind):
    saved = FORMAT_3[kind]["forms"]["default"]
    assert b"fx_samepad.modules.eager" in saved
    (loaded,) = pickle.loads(saved)
    assert type(loaded) is type(stored.DEFERRING[kind]())
    assert b"fx_samepad" not in pickle.dumps(loaded)


@pytest.mark.parametrize("kind", stored.PARAMETRIZED)
def test_a_parametrized_model_of_format_3(kind):
    entry = torch.load(DATA / "format_3" / "parametrized.pt")[kind]
    fresh = fx_samepad.transform(stored.PARAMETRIZED[kind]().eval())
    fresh.load_state_dict(entry["state_dict"])
    for model in (fresh, pickle.loads(entry["removed"])):
        assert_recorded(model, entry)


def test_a_program_and_a_lone_conv_of_format_3():
    program = torch.export.load(DATA / "format_3" / "generated.pt2")
    for form in (program, fx_samepad.transform(program)):
        assert_recorded(form.module(), FORMAT_3["generated"])
    entry = torch.load(DATA / "format_3" / "lone_conv.pt")
    layer = pickle.loads(entry["layer"])
    assert type(layer) is fx_samepad.nn.Conv2d
    assert_recorded(layer, entry)
