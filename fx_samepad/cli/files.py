"""Reading the command line's model, and writing a checked artefact."""

from __future__ import annotations

import ast
import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ..api import transform
from ..errors import describe, require
from ..integrations.onnx import capture, export_onnx
from ..verify import Shape, verify


class UsageError(Exception):
    """A mistake on the command line. The message is one line."""


def load_program(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    try:
        return torch.export.load(path)
    except Exception as error:
        raise UsageError(f"{path} is damaged, or was not written by torch.export.save") from error


def build_model(spec: str, words: list[str]) -> nn.Module:
    """Call `package.module:factory`. A word is a literal, a string, or `key=` one of those."""
    home, _, name = spec.partition(":")
    if not home or not name:
        raise UsageError(f"{spec!r} is neither package.module:factory nor a .pt2 file")
    sys.path.append(os.getcwd())
    try:
        factory: Any = importlib.import_module(home)
        for part in name.split("."):
            factory = getattr(factory, part)
    except Exception as error:
        raise UsageError(f"cannot import {spec}: {describe(error)}") from error
    named = [word for word in words if "=" in word and word.partition("=")[0].isidentifier()]
    args = [_literal(word) for word in words if word not in named]
    kwargs = {key: _literal(value) for key, _, value in (word.partition("=") for word in named)}
    try:
        model = factory if isinstance(factory, nn.Module) else factory(*args, **kwargs)
    except Exception as error:
        raise UsageError(f"{spec} failed: {describe(error)}") from error
    if not isinstance(model, nn.Module):
        raise UsageError(f"{spec} returned a {type(model).__name__}, not an nn.Module")
    return model.eval()


def _literal(word: str) -> Any:
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return word


def write(
    original: Any, converted: Any, args: tuple[Any, ...], path: Path, dynamic: bool
) -> list[Shape]:
    """The file appears under its name only after it has been read back and verified."""
    shapes = None
    if isinstance(converted, ExportedProgram):
        if dynamic and not converted.range_constraints:
            raise UsageError("--dynamic cannot free a .pt2 that was exported at one size")
        dynamic = bool(converted.range_constraints)
    elif dynamic:
        names = [
            {0: "batch"} | {d: f"size{i}_{d}" for d in range(2, x.dim())}
            for i, x in enumerate(args)
        ]
        shapes = tuple(names)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, path.name)
        save = _save_onnx if path.suffix == ".onnx" else _save_program
        written = save(converted, args, shapes, draft)
        compared = verify(original if dynamic else _only_at(original, args), written, args)
        os.replace(draft, path)
    return compared


def _save_program(model: Any, args: tuple[Any, ...], shapes: Any, path: Path) -> Callable[..., Any]:
    if not isinstance(model, ExportedProgram):
        model = transform(capture(model, args, None, shapes))
    torch.export.save(model, path)
    return torch.export.load(path).module()


def _save_onnx(model: Any, args: tuple[Any, ...], shapes: Any, path: Path) -> Callable[..., Any]:
    require("onnx", "onnxruntime")
    import onnxruntime

    export_onnx(model, args, path, dynamic_shapes=shapes, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        feed = {
            entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)
        }
        return [torch.as_tensor(y) for y in session.run(None, feed)]

    return run


def _only_at(model: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
    """The model, rejecting other sizes, so that `verify` does not ask a fixed file for those."""
    module = model.module() if isinstance(model, ExportedProgram) else model

    def run(*inputs: Any) -> Any:
        if any(
            getattr(x, "shape", None) != getattr(y, "shape", None)
            for x, y in zip(inputs, args, strict=True)
        ):
            raise ValueError("another size")
        return module(*inputs)

    return run
