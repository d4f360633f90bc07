"""`--stream` writes a step, and verifies it against the whole run."""

import json

import onnxruntime
import pytest
import torch
from stream_checks import assert_steps
from torch import nn

import fx_samepad
from fx_samepad.cli import main

COMMAND = [f"{__name__}:network", "--input", "1,2,8", "--stream"]


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv1d(2, 4, 5, padding=2), nn.ELU(), nn.Conv1d(4, 2, 4, 2, 1))


def normed():
    return network().append(nn.GroupNorm(1, 2))


def loaded(path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    session = onnxruntime.InferenceSession(path)

    def step(chunk, state):
        feed = {"chunk": chunk.numpy(), "history": state[0].numpy(), "steps": state[1].numpy()}
        result, *state = session.run(["result", "next_history", "next_steps"], feed)
        return torch.tensor(result), tuple(map(torch.tensor, state))

    return step


@pytest.mark.parametrize("name", ["step.onnx", "step.pt2"])
def test_the_file_streams_the_model(name, tmp_path, capsys):
    assert main([*COMMAND, "--output", str(tmp_path / name), "--json"]) == 0
    told, stream = (
        json.loads(capsys.readouterr().out),
        fx_samepad.stream(network(), (torch.ones(1, 2, 8),)),
    )
    assert told["verified_chunks"] >= 32 and told["delay"] == stream.delay == 2
    assert (
        assert_steps(stream, network(), torch.randn(1, 2, 80), 8, step=loaded(tmp_path / name))
        == 38
    )


def test_a_wrong_step_is_not_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fx_samepad.streams.stream.Stream, "delay", 1)
    assert main([*COMMAND, "--output", str(tmp_path / "step.pt2")]) == 1
    assert "differs from the whole run" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([f"{__name__}:normed", *COMMAND[1:]], 1, "statistics over the whole axis"),
        ([COMMAND[0], "--input", "1,2,9", "--stream"], 1, "Use 8 or 10"),
        ([COMMAND[0], "--stream"], 2, "an --input that is one chunk"),
        ([*COMMAND, "--dim", "5"], 2, "out of range"),
        ([*COMMAND[:-1], "--dim", "1"], 2, "--dim needs --stream"),
        ([*COMMAND, "--mirror"], 2, "does not apply"),
    ],
)
def test_mistakes(words, status, message, capsys):
    assert main(words) == status
    assert message in capsys.readouterr().err
