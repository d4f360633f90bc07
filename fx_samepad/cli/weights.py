"""`--weights`: a checkpoint as people save them."""

from __future__ import annotations

import copy
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from ..errors import describe, require
from .usage import UsageError

State = dict[str, Tensor]

_ENTRIES = ("state_dict", "model", "model_state_dict")
# What DataParallel, torch.compile and trainers put in front of each key.
_PREFIXES = ("module.", "_orig_mod.", *(f"{entry}." for entry in _ENTRIES))
_MOST_KEYS_SHOWN = 8


def load_weights(model: nn.Module, path: Path) -> None:
    wanted = model.state_dict(keep_vars=True)
    candidates = [bare for state in _states_in(_read(path)) for bare in _unprefixed(state)]
    if not candidates:
        raise UsageError(f"{path} has no state_dict, bare or under {' or '.join(_ENTRIES)}")
    state = max(candidates, key=lambda candidate: len(candidate.keys() & wanted.keys()))
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        _heading, *misfits = (line.strip() for line in str(error).splitlines())
        raise UsageError(f"{path} does not fit the model: {_listed(misfits)}") from error

    # safetensors stores a tied tensor under only one of its keys.
    loaded = {id(wanted[key]) for key in wanted.keys() & state.keys()}
    missing = [key for key in missing if id(wanted.get(key)) not in loaded]
    faults = {"it lacks": missing, "the model has no": unexpected}
    listing = "; ".join(f"{fault} {_listed(keys)}" for fault, keys in faults.items() if keys)
    if listing:
        raise UsageError(f"{path} does not fit the model: {listing}")


def _read(path: Path) -> object:
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    with path.open("rb") as file:  # safetensors begins with a length, and then JSON
        is_safetensors = file.read(10)[8:] == b'{"' or path.suffix == ".safetensors"
    if is_safetensors:
        require("safetensors", "safetensors")
    try:
        if is_safetensors:
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+) was not an allowed", str(error)):
            cause = f"holds a {named[1]}, whose loading could run code"
        else:
            cause = "is damaged, or in a pickle protocol that torch cannot load safely"
        raise UsageError(
            f"{path} {cause}. Save the model's state_dict() alone, with torch.save's defaults."
        ) from error
    except Exception as error:
        raise UsageError(f"{path} cannot be read as weights: {describe(error)}") from error


def _states_in(stored: object) -> Iterator[State]:
    if not isinstance(stored, dict):
        return
    if any(isinstance(value, Tensor) for value in stored.values()):
        yield stored
    for entry in _ENTRIES:
        yield from _states_in(stored.get(entry))


def _unprefixed(state: State) -> Iterator[State]:
    """The state as it is, and without each prefix that all of its keys have."""
    yield state
    for prefix in _PREFIXES:
        if all(str(key).startswith(prefix) for key in state):
            # A copy of the keys and of the modules' versions, around the same tensors.
            shorter = copy.deepcopy(state, {id(value): value for value in state.values()})
            consume_prefix_in_state_dict_if_present(shorter, prefix)
            yield from _unprefixed(shorter)


def _listed(keys: Sequence[str]) -> str:
    more = len(keys) - _MOST_KEYS_SHOWN
    return ", ".join(keys[:_MOST_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")
