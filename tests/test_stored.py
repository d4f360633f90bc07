"""What users stored and wrote with earlier releases still runs. `data/format_1` stands for it."""

import copy
import pickle
from pathlib import Path

import pytest
import stored
import torch
import torch.nn.functional as F

import fx_samepad

DATA = Path(__file__).parent / "data"
MODELS = torch.load(DATA / "format_1" / "models.pt", weights_only=False)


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
        torch.jit.script(module),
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
    for model in (fresh, saved["module"], saved["graph"], torch.jit.script(saved["module"])):
        assert_recorded(model, saved)
    first, second = saved["inputs"]
    torch.testing.assert_close(saved["specialized"](first), saved["outputs"][0])
    with pytest.raises(fx_samepad.SamePadError, match="was specialized for"):
        saved["specialized"](second)
    pooled = F.max_pool2d(saved["outputs"][0], 3, 1, 1)
    torch.testing.assert_close(saved["layers"](fresh[:5](first)), pooled)
