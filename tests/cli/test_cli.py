"""The command line."""

import argparse
import collections
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, count, export, images, proofs_made
from torch import nn
from torch.optim.swa_utils import AveragedModel
from wrappers import Subclass

from fx_samepad.cli import main

WRAPPER = ["wrappers:Subclass", "2", "2", "3", "stride=2", "--input", "1,2,16,16"]


def unprovable():
    return Apply(lambda m, x: m.conv(F.pad(x, (0, 700 - x.shape[-1]))), conv=nn.Conv2d(2, 2, 3))


def frozen_by_export():
    return Apply(lambda m, x: x + 1 if torch.compiler.is_exporting() else x)


@pytest.mark.slow
def test_the_demo_runs_as_a_module():
    done = subprocess.run(
        [sys.executable, "-m", "fx_samepad"], capture_output=True, text=True, check=True
    )
    assert "5 sites: 3 symmetric" in done.stdout and "Verified" in done.stdout


def test_a_factory_and_json(capsys):
    assert (
        main(["timm:create_model", "tf_mobilenetv3_small_075", "--input", "1,3,64,64", "--json"])
        == 0
    )
    outcome = json.loads(capsys.readouterr().out)
    assert outcome["counts"]["size-dependent pad"] == 5 and len(outcome["verified"]) > 10


def test_strict_fails_on_a_refusal(capsys):
    assert main(["test_cli:unprovable"]) == 0
    assert main(["test_cli:unprovable", "--strict"]) == 1
    assert "could not be converted" in capsys.readouterr().err


@pytest.mark.parametrize("dynamic", [[], ["--dynamic"]])
@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_output(name, dynamic, tmp_path, capsys):
    assert main([*WRAPPER, "--output", str(tmp_path / name), "--json", *dynamic]) == 0
    assert (len(json.loads(capsys.readouterr().out)["verified"]) > 1) == bool(dynamic)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_program_in_and_out(tmp_path, capsys):
    model, source = nn.Sequential(nn.Conv2d(2, 2, 4, padding="same")), tmp_path / "in.pt2"
    torch.export.save(export(model, images()[0]), source)
    assert main([str(source), "--output", str(tmp_path / "out.onnx"), "--dynamic"]) == 0
    assert main([str(source), "--output", str(tmp_path / "out.pt2")]) == 0
    assert "trusted source" in capsys.readouterr().err
    assert_same(model, torch.export.load(tmp_path / "out.pt2").module())


def test_a_file_that_fails_its_check_is_not_written(tmp_path, capsys):
    target = tmp_path / "model.pt2"
    target.write_text("before")
    assert main(["test_cli:frozen_by_export", "--input", "1,2,4,4", "--output", str(target)]) == 1
    assert "differ" in capsys.readouterr().err
    assert target.read_text() == "before" and list(tmp_path.iterdir()) == [target]


def test_mistakes_get_one_line(tmp_path, capfd):
    torch.export.save(export(Subclass(2, 2, 3), images()[0], None), tmp_path / "whole.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "whole.pt2").read_bytes()[:900])
    with zipfile.ZipFile(tmp_path / "foreign.pt2", "w") as archive:
        archive.writestr("readme", "hello")
    torch.save({}, tmp_path / "weights.pt2")
    for words in (
        *([str(tmp_path / f"{name}.pt2")] for name in ("missing", "cut", "foreign", "weights")),
        ["nonsense"],
        ["no_such_package:make"],
        ["wrappers:nothing"],
        ["wrappers:Subclass"],
        ["wrappers:halves", "3"],
        [*WRAPPER[:-1], "1,5,16,16"],
        [*WRAPPER, "--dynamic"],
        [*WRAPPER, "--weights", str(tmp_path / "missing.pt")],
        [*WRAPPER, "--weights", str(tmp_path / "cut.pt2")],
        [*WRAPPER, "--opset", "20"],
        [*WRAPPER, "--target", "coreml", "--output", "model.onnx"],
        [*WRAPPER, "--open", "7", "--output", "model.pt2"],
        [*WRAPPER, "--open", "mask=0", "--output", "model.pt2"],
        [*WRAPPER, "--output", "model.txt"],
        [*WRAPPER, "--output", str(tmp_path / "no" / "model.pt2")],
        [*WRAPPER[:-2], "--output", "model.pt2"],
    ):
        assert main(words) == 2, words
        (line,) = capfd.readouterr().err.splitlines()
        assert line.startswith("fx-samepad: error: ")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = Subclass(2, 2, 3, 2), nn.BatchNorm2d(2)
        self.again = self.conv

    def forward(self, image, scale=None, classes=None):
        y = self.norm(self.conv(image))
        return y if classes is None else y * classes[:, :, None, None]


def trained():
    model = Gated()
    model(torch.randn(4, 2, 8, 8) * 3)
    nn.init.normal_(model.conv.weight)
    return model.eval()


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


class Settings(dict):
    """As Lightning's AttributeDict."""


def lightning(state):
    return {
        "state_dict": state | {"criterion.weight": torch.ones(5)},
        "hyper_parameters": Settings(lr=np.float64(0.1), root=Path("data"), act=nn.ReLU()),
        "callbacks": {Gated: collections.defaultdict(list, best=[np.ones(2)])},
    }


def timm(model):
    return {"state_dict": model.state_dict(), "args": argparse.Namespace(), "metric": np.float32(1)}


def saver(contents, **options):
    return lambda model, path: torch.save(contents(model), path, **options)


def with_compiled_child(model):
    return {key.replace("norm.", "norm._orig_mod."): x for key, x in model.state_dict().items()}


GATED = ["test_cli:Gated", "--input", "1,2,16,16"]
SAVERS = {
    "bare.pt": lambda model, path: torch.save(model.state_dict(), path),
    "parallel.pth": lambda model, path: torch.save(nn.DataParallel(model).state_dict(), path),
    "trainer.ckpt": lambda model, path: torch.save(
        {"epoch": 3, "best": torch.ones(1), "state_dict": prefixed("model.", model)}, path
    ),
    "nested.pt": lambda model, path: torch.save({"model": prefixed("module.", model)}, path),
    "tied.safetensors": lambda model, path: safetensors.torch.save_model(model, path),
    "lightning.ckpt": saver(lambda model: lightning(prefixed("net.", model))),
    "flat.ckpt": saver(lambda model: lightning(model.state_dict())),
    "averaged.pt": saver(lambda model: AveragedModel(model).state_dict()),
    "timm.pth.tar": saver(timm),
    "compiled.pt": saver(lambda model: prefixed("module._orig_mod.", model)),
    "compiled child.pt": saver(with_compiled_child),
    "whole.pt": saver(lambda model: {"model": model}),
    "old.pth": saver(timm, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_weights_as_people_save_them(name, tmp_path, capsys):
    model, output = trained(), tmp_path / "model.pt2"
    SAVERS[name](model, str(tmp_path / name))
    assert main([*GATED, "--weights", str(tmp_path / name), "--output", str(output)]) == 0
    assert "factory" not in capsys.readouterr().err
    assert_same(model, torch.export.load(output).module(), [torch.randn(1, 2, 16, 16)])


SEVERAL = {
    "state_dict_ema": lambda a, b: {"state_dict": a.state_dict(), "state_dict_ema": b.state_dict()},
    "model_ema": lambda a, b: {"model": a.state_dict(), "model_ema": AveragedModel(b).state_dict()},
    "state_dict.ema": lambda a, b: {"state_dict": prefixed("model.", a) | prefixed("ema.", b)},
    "ema": lambda a, b: {"state_dict": a.state_dict(), "ema": b},
    ".": lambda a, b: b.state_dict() | prefixed("ema.", a),
}


@pytest.mark.parametrize("key", SEVERAL)
def test_the_user_picks_among_several_sets_of_weights(key, tmp_path, capsys):
    plain, picked, output = trained(), trained(), tmp_path / "model.pt2"
    torch.save(SEVERAL[key](plain, picked), tmp_path / "weights.pt")
    command = [*GATED, "--weights", str(tmp_path / "weights.pt"), "--output", str(output)]
    assert main(command) == 2 and main([*command, "--weights-key", "nothing"]) == 2
    assert capsys.readouterr().err.count(f"'{key}") >= 2 and not output.exists()
    assert main([*command, "--weights-key", key]) == 0
    assert_same(picked, torch.export.load(output).module(), [torch.randn(1, 2, 16, 16)])


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_of_a_checkpoint_runs(tmp_path):
    contents = {"state_dict": trained().state_dict(), "extra": Touch(tmp_path / "touched")}
    torch.save(contents, tmp_path / "weights.pt")
    assert main([*GATED, "--weights", str(tmp_path / "weights.pt")]) == 0
    assert (
        not (tmp_path / "touched").exists() and Touch not in torch.serialization.get_safe_globals()
    )


def test_a_file_without_weights_says_so(tmp_path, capsys):
    assert main([*GATED, "--output", str(tmp_path / "model.pt2")]) == 0
    assert "the weights that the factory gave" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop("norm.bias"), "it lacks norm.bias"),
        (lambda state: state.update(head=torch.ones(1)), "the model has no head"),
        (lambda state: state.update({"norm.bias": torch.ones(3)}), "mismatch for norm.bias"),
        (
            lambda state: state.update({"head.weight": torch.ones(1)}),
            "the model has no head.weight",
        ),
        (lambda state: state.update({"norm.bias": np.ones(2)}), "norm.bias could run code"),
        (lambda state: state.clear(), "has no state_dict"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, words, tmp_path, capsys):
    state = trained().state_dict()
    change(state)
    torch.save(state, tmp_path / "weights.pt")
    assert main([*GATED, "--weights", str(tmp_path / "weights.pt")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--open", "batch"], [["batch", 2, 16, 16], ["batch", 2]]),
        (["--open", "pixels=-1"], [[1, 2, 16, "width"], [1, 2]]),
        (["--dynamic", "--mirror"], [["batch", 2, "height", "width"], ["batch", 2]]),
    ],
)
def test_names_dtypes_and_open_axes_reach_the_onnx_file(flags, expected, tmp_path, capsys):
    inputs = ["--input", "pixels=1,2,16,16", "--input", "classes=1,2:int64"]
    output = ["--output", str(tmp_path / "model.onnx"), "--opset", "21", "--json"]
    assert main(["test_cli:Gated", *inputs, *flags, *output]) == 0
    assert len(json.loads(capsys.readouterr().out)["verified"]) > 1
    pixels, classes = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()
    assert (pixels.name, classes.name, classes.type) == ("pixels", "classes", "tensor(int64)")
    assert [pixels.shape, classes.shape] == expected
    assert onnx.load(tmp_path / "model.onnx").opset_import[0].version == 21


def test_a_program_with_only_its_batch_open(tmp_path):
    assert main([*WRAPPER, "--open", "batch", "--output", str(tmp_path / "model.pt2")]) == 0
    run = torch.export.load(tmp_path / "model.pt2").module()
    assert run(torch.randn(5, 2, 16, 16)).shape == (5, 2, 8, 8)
    with pytest.raises((AssertionError, RuntimeError)):
        run(torch.randn(1, 2, 18, 16))


@pytest.mark.parametrize(
    ("flags", "pads"),
    [
        (["--target", "coreml"], 0),
        (["--target", "openvino", "--no-mirror"], 1),
        (["--target", "torch"], 1),
    ],
)
def test_a_target(flags, pads, tmp_path):
    assert main([*WRAPPER, "--dynamic", "--output", str(tmp_path / "model.pt2"), *flags]) == 0
    assert count(torch.export.load(tmp_path / "model.pt2"), "pad") == pads


def test_the_mirror_with_no_file(capsys):
    assert main(["--mirror", "--json"]) == 0
    outcome = json.loads(capsys.readouterr().out)
    assert outcome["copied_cells"] and outcome["verified"]


@pytest.mark.parametrize("name", [None, "model.pt2", "model.onnx"])
def test_it_converts_once(name, tmp_path):
    with proofs_made() as proofs:
        assert main([*WRAPPER, *(["--output", str(tmp_path / name)] if name else [])]) == 0
    assert len([proof for proof in proofs if proof.graph]) == 1


def behind_a_conv(function, **members):
    return Apply(lambda m, x: function(m, m.conv(x)), conv=Subclass(2, 2, 3), **members)


def one_image_size():
    """As effdet, it exports with open sizes and then takes only what rounds up to one size."""

    def resampled(m, y):
        y = F.max_pool2d(y, 1, 2)
        if isinstance(y.size(2), int) and y.shape[2:] != (8, 8):
            raise ValueError("the anchors do not fit")
        return y

    return behind_a_conv(resampled)


def multiples_of_32():
    return behind_a_conv(lambda m, y: F.pixel_unshuffle(y, 32))


def faded():
    return behind_a_conv(lambda m, y: 1 + 1e-9 * y)


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_an_open_axis_that_cannot_be_verified_fails(name, tmp_path, capsys):
    command = ["test_cli:one_image_size", "--input", "1,2,16,16", "--output", str(tmp_path / name)]
    assert main([*command, "--dynamic"]) == 1
    printed = capsys.readouterr()
    assert "Verified" not in printed.out and not list(tmp_path.iterdir())
    assert "anchors do not fit" in printed.err
    assert main([*command, "--open", "batch"]) == 0


def test_the_one_size_that_a_model_takes_is_named(capsys):
    assert main(["test_cli:one_image_size", "--input", "1,2,16,16"]) == 0
    assert "the model itself rejects every other size" in capsys.readouterr().err


def test_a_model_that_takes_only_multiples_is_verified(tmp_path, capsys):
    output = ["--output", str(tmp_path / "model.pt2"), "--dynamic", "--json"]
    assert main(["test_cli:multiples_of_32", "--input", "1,2,64,64", *output]) == 0
    batches, _, heights, widths = zip(*json.loads(capsys.readouterr().out)["verified"], strict=True)
    assert all(len(set(sizes)) > 1 for sizes in (batches, heights, widths))


def with_a_file_that(change, monkeypatch):
    """Have the written file behave as `change(run, x)` does."""
    load = torch.export.load

    def changed(path):
        run = load(path).module()
        return lambda x: change(run, x)

    monkeypatch.setattr(
        torch.export, "load", lambda path: load(path) if path.name == "in.pt2" else changed(path)
    )


def rejecting(condition):
    def change(run, x):
        if condition(x):
            raise RuntimeError("outside its limits")
        return run(x)

    return change


@pytest.mark.parametrize("from_program", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (rejecting(lambda x: len(x) != 2), "axis 0 of input 0 only at 2"),
        (rejecting(lambda x: x.size(3) != 16), "outside its limits"),
        (lambda run, x: run(x) + (len(x) > 2), "differ"),
        (lambda run, x: run(x) + (x.size(3) < 5), "differ"),
    ],
)
def test_each_open_axis_is_checked(change, words, from_program, tmp_path, monkeypatch, capsys):
    source, output = [*WRAPPER[:-1], "2,2,16,16", "--dynamic"], tmp_path / "out.pt2"
    if from_program:
        assert main([*source, "--output", str(tmp_path / "in.pt2")]) == 0
        source = [str(tmp_path / "in.pt2")]
    with_a_file_that(change, monkeypatch)
    assert main([*source, "--output", str(output)]) == 1
    assert words in capsys.readouterr().err and not output.exists()


def test_sizes_that_a_file_rejects_are_not_counted(tmp_path, monkeypatch, capsys):
    with_a_file_that(rejecting(lambda x: x.size(3) == 17), monkeypatch)
    assert main([*WRAPPER, "--dynamic", "--output", str(tmp_path / "out.pt2"), "--json"]) == 0
    outcome = json.loads(capsys.readouterr().out)
    assert 17 not in {shape[3] for shape in outcome["verified"]}
    assert [1, 2, 16, 17] in outcome["rejected"] and "(1, 2, 16, 17)" in outcome["limits"][-1]
    assert "outside its limits" in str(outcome["warnings"])


def test_a_runtime_that_rejects_recurring_sizes_is_a_failure(tmp_path, monkeypatch, capsys):
    with_a_file_that(rejecting(lambda x: x.size(3) % 2), monkeypatch)
    assert main([*WRAPPER, "--dynamic", "--output", str(tmp_path / "out.pt2")]) == 1
    assert "(1, 2, 16, 17)" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_file_must_reject_what_the_model_rejects(tmp_path, monkeypatch, capsys):
    with_a_file_that(lambda run, x: run(x[..., : x.size(3) // 32 * 32]), monkeypatch)
    output = ["--output", str(tmp_path / "out.pt2"), "--open", "3"]
    assert main(["test_cli:multiples_of_32", "--input", "1,2,64,64", *output]) == 1
    assert "the original rejects that input" in capsys.readouterr().err


def test_an_output_that_has_faded_is_not_verified(capsys):
    assert main(["test_cli:faded", "--input", "1,2,8,8"]) == 1
    assert "untrained weights" in capsys.readouterr().err
