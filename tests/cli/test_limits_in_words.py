"""What the command says of the sizes that its file rejects, and of its progress."""

import json

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from checks import Apply
from wrappers import Subclass

from fx_samepad.cli import main, progress

# Whether the model goes the example's way, at a height and a width.
BRANCHES = {
    "long": lambda h, w: w >= 9,
    "short": lambda h, w: w <= 5000,
    "gap": lambda h, w: w != 19,
    "even": lambda h, w: w % 2 == 0,
    "rare": lambda h, w: w % 1920 != 0,
    "whole": lambda h, w: w % 8 == 0,
    "halved": lambda h, w: w // 2 % 2 == 0,
    "flat": lambda h, w: w >= h,
}


def branching(name):
    def forward(m, x):
        return m.conv(x) * (2 if BRANCHES[name](*x.shape[2:]) else 3)

    return Apply(forward, conv=Subclass(2, 2, 3))


def in_blocks():
    return Apply(lambda m, x: F.pixel_unshuffle(m.conv(x), 4), conv=Subclass(2, 2, 3))


def command(output, *factory, axes="width"):
    home = "test_limits_in_words"
    flags = ["--input", "1,2,12,16", "--output", str(output), *(["--open", axes] if axes else [])]
    return [f"{home}:{factory[0]}", *factory[1:], *flags]


def file_takes(path, width):
    x = torch.randn(1, 2, 12, width)
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        run, x = lambda x: session.run(None, {session.get_inputs()[0].name: x}), x.numpy()
    else:
        run = torch.export.load(path).module()
    try:
        run(x)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize(
    ("factory", "words", "taken", "rejected"),
    [
        (["branching", "long"], "a width below 9", 9, 8),
        (["branching", "short"], "a width above 5,000", 5000, 5001),
        (["branching", "gap"], "a width of 19", 20, 19),
    ],
)
def test_the_last_lines_name_what_it_rejects(
    factory, words, taken, rejected, suffix, tmp_path, capsys
):
    output = tmp_path / f"model{suffix}"
    assert main(command(output, *factory)) == 0
    last = capsys.readouterr().out.partition(f"Wrote {output}.\n")[2].splitlines()
    assert last[:2] == ["It takes only the input shape (1, 2, 12, width).", f"It rejects {words}."]
    assert file_takes(output, taken) and not file_takes(output, rejected)


def test_a_fixed_file_names_its_one_shape(tmp_path, capsys):
    assert main(command(tmp_path / "model.pt2", "in_blocks", axes=None)) == 0
    assert capsys.readouterr().out.endswith("It takes only the input shape (1, 2, 12, 16).\n")


def test_multiples_that_the_model_needs_too_are_no_failure(tmp_path, capsys):
    assert main([*command(tmp_path / "model.pt2", "in_blocks"), "--json"]) == 0
    limits = json.loads(capsys.readouterr().out)["limits"]
    assert "It rejects every width that is not a multiple of 4." in limits


@pytest.mark.parametrize(
    ("name", "suffix", "words"),
    [
        ("even", ".pt2", "every width that is odd"),
        ("rare", ".pt2", "every width that is a multiple of 1,920, though the model takes a width"),
        ("rare", ".onnx", "every width that is a multiple of 1,920"),
        ("whole", ".onnx", "every width that is not a multiple of 8"),
        ("halved", ".pt2", "every width that leaves 2 or 3 when divided by 4"),
        ("flat", ".pt2", "all other sizes that break"),
    ],
)
def test_rejecting_a_recurring_size_is_a_failure(name, suffix, words, tmp_path, capsys):
    axes = "height,width" if name == "flat" else "width"
    assert main(command(tmp_path / f"model{suffix}", "branching", name, axes=axes)) == 1
    printed = capsys.readouterr()
    assert words in printed.err.splitlines()[-1]
    assert "Verified" not in printed.out and not list(tmp_path.iterdir())


def test_progress_goes_to_stderr(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(progress, "_INTERVAL_IN_A_LOG", 0)
    assert main([*command(tmp_path / "model.pt2", "in_blocks"), "--json"]) == 0
    printed = capsys.readouterr()
    count = len(json.loads(printed.out)["verified"])
    for step in ("loading the model", "exporting", f"verifying input size {count}"):
        assert step in printed.err
