"""A torch.fx pass that turns "same" padding into plain convolution padding."""

from . import migration, nn
from .api import (
    SamePadPass,
    chunked,
    compile,
    explain,
    explain_chunks,
    stream,
    symbolic_trace,
    transform,
)
from .errors import SamePadError, SamePadWarning
from .integrations.compile import backend
from .integrations.export.driver import export
from .integrations.onnx.export import export_onnx
from .integrations.opacus import register_opacus
from .mirror.copy_back import copy_back
from .verification.verify import verify

__all__ = [
    "SamePadError",
    "SamePadPass",
    "SamePadWarning",
    "backend",
    "chunked",
    "compile",
    "copy_back",
    "explain",
    "explain_chunks",
    "export",
    "export_onnx",
    "nn",
    "register_opacus",
    "stream",
    "symbolic_trace",
    "transform",
    "verify",
]

migration.install()
