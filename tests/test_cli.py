"""The command line."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, export, images
from torch import nn
from wrappers import Subclass

from fx_samepad.cli import main

WRAPPER = ["wrappers:Subclass", "2", "2", "3", "stride=2", "--input", "1,2,16,16"]


def unprovable():
    return Apply(lambda m, x: m.conv(F.pad(x, (0, 700 - x.shape[-1]))), conv=nn.Conv2d(2, 2, 3))


def frozen_by_export():
    return Apply(lambda m, x: x + 1 if torch.compiler.is_exporting() else x)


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
    assert main([str(source), "--output", str(source)]) == 0
    assert "trusted source" in capsys.readouterr().err
    assert_same(model, torch.export.load(source).module())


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
        [*WRAPPER, "--output", "model.txt"],
        [*WRAPPER, "--output", str(tmp_path / "no" / "model.pt2")],
        [*WRAPPER[:-2], "--output", "model.pt2"],
    ):
        assert main(words) == 2, words
        (line,) = capfd.readouterr().err.splitlines()
        assert line.startswith("fx-samepad: error: ")
