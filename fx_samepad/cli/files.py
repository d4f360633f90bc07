"""Writing the command's file, and running one."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..errors import require

_FATAL = 4


@contextlib.contextmanager
def atomic_output(output: Path | None) -> Iterator[Path | None]:
    """Give a temporary path, whose file becomes `output` only if the block ends well."""
    if output is None:
        yield None
        return
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as folder:
        draft = Path(folder, output.name)
        yield draft
        # ONNX keeps weights of over 2 GB in a second file, whatever it is told.
        for file in sorted(Path(folder).iterdir(), key=lambda file: file == draft):
            os.replace(file, output.with_name(file.name))


def in_onnxruntime(path: Path) -> Callable[..., list[Tensor]]:
    """The file as a function of its inputs, in their order."""
    require("onnx", "onnxruntime")
    import onnxruntime

    quiet = onnxruntime.SessionOptions()
    quiet.log_severity_level = _FATAL  # it would log each size that it rejects
    session = onnxruntime.InferenceSession(path, quiet, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        entries = zip(session.get_inputs(), inputs, strict=True)
        feed = {entry.name: x.numpy() for entry, x in entries}
        return [torch.as_tensor(y) for y in session.run(None, feed)]

    return run
