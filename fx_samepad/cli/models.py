"""The command line's model: a factory's, or an exported program."""

from __future__ import annotations

import ast
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ..errors import describe
from .usage import UsageError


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
