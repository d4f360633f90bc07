"""The files that the command reads: sharded weights, and that it overwrites none."""

import json
import os
import sys

import pytest
import safetensors.torch
import torch
from checks import assert_same
from torch import nn

from fx_samepad.cli import main

NETWORK = ["test_files:network", "--input", "1,2,8,8"]
FORMATS = {"safetensors": safetensors.torch.save_file, "bin": torch.save}


def network(*_paths):
    return nn.Sequential(nn.Conv2d(2, 2, 4, padding="same"), nn.Conv2d(2, 2, 1))


def trained():
    model = network()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def save_sharded(model, folder, suffix="safetensors"):
    """One tensor in each shard. Returns the index."""
    state, names = model.state_dict(), {}
    for number, (key, value) in enumerate(state.items(), 1):
        names[key] = f"model-{number:05}-of-{len(state):05}.{suffix}"
        FORMATS[suffix]({key: value}, folder / names[key])
    index = folder / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": names}))
    return index


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("form", ["index", "folder", "folder with one file"])
def test_weights_by_their_index_or_their_folder(form, suffix, tmp_path):
    model, weights, output = trained(), tmp_path, tmp_path / "model.pt2"
    torch.save({}, tmp_path / "training_args.bin")
    if form == "folder with one file":
        FORMATS[suffix](model.state_dict(), tmp_path / f"model.{suffix}")
    else:
        index = save_sharded(model, tmp_path, suffix)
        weights = index if form == "index" else tmp_path
    assert main([*NETWORK, "--weights", str(weights), "--output", str(output)]) == 0
    assert_same(model, torch.export.load(output).module(), [torch.randn(1, 2, 8, 8)])


def shard(index, number):
    return index.with_name(f"model-{number:05}-of-00004.safetensors")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda index: shard(index, 2).unlink(), "00002-of-00004.safetensors, which is missing"),
        (lambda index: shard(index, 1).write_bytes(shard(index, 2).read_bytes()), "puts 0.weight"),
        (lambda index: index.write_text("[]"), "is not the index of a checkpoint"),
        (lambda index: index.unlink(), "but not their index"),
        (lambda index: save_sharded(trained(), index.parent, "bin"), "model.bin.index.json, model"),
        (lambda index: index.with_name("other.safetensors").touch(), "several checkpoints"),
        (lambda index: [file.unlink() for file in index.parent.iterdir()], "holds no .safetensors"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(spoil, words, tmp_path, capsys):
    spoil(save_sharded(trained(), tmp_path))
    assert main([*NETWORK, "--weights", str(tmp_path)]) == 2
    assert words in capsys.readouterr().err


def assert_refused(words, output, source, capsys):
    before = source.read_bytes()
    assert main([*words, "--output", str(output)]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert source.read_bytes() == before


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_program_is_not_overwritten(link, tmp_path, monkeypatch, capsys):
    source = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(network(), (torch.randn(1, 2, 8, 8),)), source)
    monkeypatch.chdir(tmp_path)
    if link:
        link(source, "link.pt2")
    assert_refused([str(source)], "link.pt2" if link else "./model.pt2", source, capsys)


@pytest.mark.parametrize("part", ["index", "shard", "source", "argument"])
def test_no_other_input_is_overwritten(part, tmp_path, monkeypatch, capsys):
    index, code, argument = save_sharded(trained(), tmp_path), tmp_path / "own.py", tmp_path / "a"
    code.write_text("from test_files import network")
    argument.write_text("settings")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own", raising=False)
    source = {"index": index, "shard": shard(index, 3), "source": code, "argument": argument}[part]
    os.link(source, tmp_path / "model.pt2")
    words = ["own:network", str(argument), *NETWORK[1:], "--weights", str(tmp_path)]
    assert_refused(words, tmp_path / "model.pt2", source, capsys)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_weights_are_not_overwritten_by_an_onnx_file_or_its_data(name, tmp_path, capsys):
    torch.save(trained().state_dict(), tmp_path / name)
    words = [*NETWORK, "--weights", str(tmp_path / name)]
    assert_refused(words, tmp_path / "model.onnx", tmp_path / name, capsys)
