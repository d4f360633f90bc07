"""ONNX files of dynamic size in onnxruntime."""

import functools
import io
from collections.abc import Iterator
from typing import Any

import onnx
import onnxruntime
import onnxscript.optimizer
import onnxslim
import torch

import fx_samepad

from . import zoo
from .models import NAMES, SMALL
from .timing import Record, Setup, against, race


def session_of(proto: onnx.ModelProto, device: str = "cpu") -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # An idle session's spinning threads would take the cores from the one being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, [provider])


def run(session: onnxruntime.InferenceSession, x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def by_torchscript(model: Any, x: torch.Tensor) -> onnx.ModelProto:
    file = io.BytesIO()
    torch.onnx.export(
        model, (x,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": [0, 2, 3]}
    )
    return onnx.load_from_string(file.getvalue())


def onnx_runtime(setup: Setup) -> Iterator[Record]:
    """onnxruntime at dynamic size: time relative to the twin."""
    for name in setup.pick(NAMES, SMALL):
        model, twin = zoo.with_twin(name)
        x, shapes = torch.randn(2, 3, 224, 224), ({0: "batch", 2: "height", 3: "width"},)
        # The default exporter takes minutes on the original, so it gets the TorchScript one.
        protos = {
            "original": by_torchscript(model, x),
            "onnxslim": onnxslim.slim(by_torchscript(model, x)),
            "onnxscript": onnxscript.optimizer.optimize(by_torchscript(model, x)),
            "export_onnx": fx_samepad.export_onnx(model, (x,), dynamic_shapes=shapes).model_proto,
            "twin": torch.onnx.export(twin, (x,), dynamic_shapes=shapes, verbose=False).model_proto,
        }
        sessions = {key: session_of(proto, setup.device) for key, proto in protos.items()}
        nodes = "/".join(str(len(proto.graph.node)) for proto in protos.values())
        for batch in setup.pick((1, 8), (1,)):
            x = torch.randn(batch, 3, 224, 224)
            times = race(
                {key: functools.partial(run, s, x) for key, s in sessions.items()}, setup, 5
            )
            yield {"model": name, "batch": batch} | against(times, "twin") | {"nodes": nodes}
