"""What needs TorchScript says so on a torch that has none."""

import io

import pytest
import torch

import fx_samepad


def test_the_tracing_exporter_names_what_it_lacks(monkeypatch):
    monkeypatch.delattr(torch.jit, "trace", raising=False)
    model, x = fx_samepad.nn.Conv2d(2, 2, 3, 2, "same"), torch.randn(1, 2, 8, 8)
    with pytest.raises(fx_samepad.SamePadError, match="dynamo=False needs TorchScript"):
        fx_samepad.export_onnx(model, (x,), io.BytesIO(), dynamo=False)
