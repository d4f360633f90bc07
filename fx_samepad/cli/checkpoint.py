"""Reading a checkpoint without running any of its code."""

from __future__ import annotations

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import describe, require
from ..introspection.references import walk
from .old_format import read_old_format
from .usage import UsageError, require_file

State = dict[str, Any]

_IS_PLACEHOLDER = "_samepad_placeholder"


class _Placeholder:
    """What is built in place of any class or function that `weights_only` does not allow.

    It gives an OrderedDict, since torch lets a pickle put both items and attributes into one.
    """

    def __new__(cls, *_args: object) -> Any:
        placeholder: OrderedDict[str, object] = OrderedDict()
        setattr(placeholder, _IS_PLACEHOLDER, True)
        return placeholder


class _NumpyPlaceholder:
    """The placeholder for numpy's objects, whose state is a tuple that no OrderedDict takes."""

    def __init__(self, *_args: object) -> None:
        setattr(self, _IS_PLACEHOLDER, True)

    def __setstate__(self, _state: object) -> None:
        pass


def _placeholder_for(name: str) -> type:
    return _NumpyPlaceholder if name.startswith("numpy.") else _Placeholder


def read_checkpoint(path: Path) -> object:
    """Load a file's tensors, numbers, strings and containers, with placeholders for the rest."""
    require_file(path)
    with path.open("rb") as file:  # safetensors begins with a length, and then JSON
        is_safetensors = file.read(10)[8:] == b'{"' or path.suffix == ".safetensors"
    if is_safetensors:
        require("safetensors", "safetensors")
    try:
        if is_safetensors:
            from safetensors.torch import load_file

            return load_file(path)
        return _read_pickle(path)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is damaged, or holds an object whose loading could run code. "
            "Save the model's state_dict() alone, with torch.save's defaults."
        ) from error
    except Exception as error:
        raise UsageError(f"{path} cannot be read as weights: {describe(error)}") from error


def _read_pickle(path: Path) -> object:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return read_old_format(file, _placeholder_for)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    placeholders: list[Any] = [(_placeholder_for(name), name) for name in names]
    with torch.serialization.safe_globals(placeholders):
        return torch.load(path, map_location="cpu", weights_only=True)


def holds_placeholder(value: object) -> bool:
    return any(hasattr(part, _IS_PLACEHOLDER) for part, _ in walk([value]))


def dicts_in(stored: object) -> Iterator[tuple[str, State]]:
    """Each dict in a checkpoint with its dotted path. A whole module comes as its state_dict."""
    pending, seen = [("", stored)], set()
    for path, value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        members: list[tuple[object, object]] = []
        if isinstance(value, dict) and hasattr(value, "_modules"):
            yield path, dict(_state_of_module(value))
        elif isinstance(value, dict):
            yield path, value
            members = [*value.items(), *getattr(value, "__dict__", {}).items()]
        elif isinstance(value, list | tuple):
            members = list(enumerate(value))
        pending += [(f"{path}.{key}".removeprefix("."), member) for key, member in members]


def _state_of_module(placeholder: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    unsaved = getattr(placeholder, "_non_persistent_buffers_set", ())
    for name, tensor in (*placeholder._parameters.items(), *placeholder._buffers.items()):
        if tensor is not None and name not in unsaved:
            yield prefix + name, tensor
    for name, child in placeholder._modules.items():
        if hasattr(child, "_modules"):
            yield from _state_of_module(child, f"{prefix}{name}.")
