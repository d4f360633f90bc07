"""The command line's model: a factory's, or an exported program."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ..errors import describe
from .usage import UsageError, require_file


def load_program(path: Path) -> ExportedProgram:
    require_file(path)
    try:
        return torch.export.load(path)
    except Exception as error:
        raise UsageError(f"{path} is damaged, or was not written by torch.export.save") from error


def build_model(spec: str, words: list[str]) -> nn.Module:
    """Call `package.module:factory`. A word is a literal, a string, or `key=` one of those."""
    _, factory = _import_factory(spec)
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


def files_named(spec: str, words: list[str]) -> list[Path]:
    """The paths that a model is read from: a .pt2, or a factory's source and its arguments."""
    if spec.endswith(".pt2"):
        return [Path(spec)]
    home, factory = _import_factory(spec)
    sources = [getattr(module, "__file__", None) for module in (home, inspect.getmodule(factory))]
    values = [_literal(text) for word in words for text in (word, word.partition("=")[2])]
    return [Path(path) for path in (*sources, *values) if path and isinstance(path, str)]


def _import_factory(spec: str) -> tuple[ModuleType, Any]:
    """The module that `spec` names, and the factory in it."""
    home, _, name = spec.partition(":")
    if not home or not name:
        raise UsageError(f"{spec!r} is neither package.module:factory nor a .pt2 file")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(home)
        return module, functools.reduce(getattr, name.split("."), module)
    except Exception as error:
        raise UsageError(f"cannot import {spec}: {describe(error)}") from error


def _literal(word: str) -> Any:
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return word
