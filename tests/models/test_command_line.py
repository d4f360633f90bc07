"""The command line on public models."""

import onnxruntime
import pytest
import torch
from transformers import MimiConfig, MimiModel, ResNetConfig, ResNetModel

from fx_samepad.cli import main


def mimi():
    """With its real strides, and codebooks that are not all zero."""
    small = {"num_filters": 4, "num_hidden_layers": 1, "num_quantizers": 2, "codebook_size": 32}
    model = MimiModel(MimiConfig(**small)).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):
            buffer.normal_()
    return model


@pytest.mark.parametrize(("name", "example"), [("mimi.pt2", 24000), ("mimi.onnx", 48000)])
@torch.no_grad()
def test_mimi_takes_every_length(name, example, tmp_path, capsys):
    model, weights, output = mimi(), tmp_path / "weights", tmp_path / name
    model.save_pretrained(weights, max_shard_size="20MB")  # under the keys of an older release
    words = ["test_command_line:mimi", "--weights", str(weights), "--output", str(output)]
    assert main([*words, "--input", f"sound=1,1,{example}", "--open", "length"]) == 0
    *_, shape, bound = capsys.readouterr().out.splitlines()
    assert shape == "It takes only the input shape (1, 1, length)."
    assert bound.startswith("It rejects a length above 16,77")  # where float32 miscounts samples
    is_onnx = output.suffix == ".onnx"
    file = onnxruntime.InferenceSession(output) if is_onnx else torch.export.load(output).module()
    for sound in (torch.randn(1, 1, n) for n in (1, 960, 1920, 1921, 48000, 48001, 96000)):
        audio = file.run(None, {"sound": sound.numpy()})[1] if is_onnx else file(sound).audio_values
        expected = model(sound).audio_values
        torch.testing.assert_close(torch.as_tensor(audio), expected, rtol=1e-3, atol=1e-3)


def resnet():
    return ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])).eval()


@pytest.mark.parametrize("shard_size", ["2KB", "1GB"])
def test_the_folder_of_save_pretrained(shard_size, tmp_path):
    torch.manual_seed(1)
    model, x, output = resnet(), torch.randn(1, 3, 32, 32), tmp_path / "resnet.pt2"
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    words = ["test_command_line:resnet", "--input", "1,3,32,32", "--weights", str(tmp_path)]
    assert main([*words, "--output", str(output)]) == 0
    torch.testing.assert_close(torch.export.load(output).module()(x)[0], model(x)[0])
