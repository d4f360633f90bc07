"""ONNX as a target of `export.driver`, behind the arguments of `torch.onnx.export`."""
