"""`--weights`: finding the model's weights in a checkpoint, wherever a trainer has put them."""

from __future__ import annotations

import copy
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from .checkpoint import State, dicts_in, holds_placeholder
from .shards import read_weights
from .usage import UsageError

_TOP = "."  # the name of weights that lie at the top of a file, with no prefix
_COMPILED = "_orig_mod."  # what torch.compile puts in the keys, also of a single child
# A trainer may keep these beside the model's own layers. No output depends on them.
_FOR_TRAINING = re.compile(r"(\w+_)?(criteri(on|a)|loss(es)?|metrics?)(_\w+)?")
_MOST_KEYS_SHOWN = 8


class _Weights(NamedTuple):
    """The entries of one dict that start with one prefix."""

    name: str
    holder: State
    prefix: str
    matches: frozenset[str]  # the holder's keys that name a tensor of the model
    score: int

    def is_part_of(self, other: _Weights) -> bool:
        return self.holder is other.holder and self.matches < other.matches


def load_weights(model: nn.Module, path: Path, key: str | None) -> str:
    """Load the weights, and return a sentence on them. `key` picks among several sets."""
    wanted = model.state_dict(keep_vars=True)
    found = list(_weights_in(_with_current_keys(read_weights(path), model), wanted))
    if not found:
        raise UsageError(f"{path} has no state_dict with the model's keys: {_listed([*wanted])}")
    chosen = _choose(found, key, path)
    rivals = [other for other in _fitting(found) if other.holder is chosen.holder]
    state, left_out = _state_dict(chosen, rivals, wanted)
    where = path if chosen.name == _TOP else f"{chosen.name} in {path}"
    if faults := _load(model, state, wanted):
        raise UsageError(f"{where} does not fit the model: {faults}")
    return f"Loaded {where}" + (f", and left out {_listed(left_out)}." if left_out else ".")


def _with_current_keys(stored: object, model: Any) -> object:
    """Have transformers map the keys of its older releases, under which it saves some models.

    Unless that gives a perfect fit, the checkpoint stays as it is, for the usual error.
    """
    base = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    if not (isinstance(model, base) and isinstance(stored, dict)):
        return stored
    is_flat = all(isinstance(value, Tensor) for value in stored.values())
    if not is_flat or stored.keys() <= model.state_dict().keys():
        return stored
    settings = {
        "config": copy.deepcopy(model.config),
        "dtype": model.dtype,
        "output_loading_info": True,
    }
    try:
        twin, faults = type(model).from_pretrained(None, state_dict=dict(stored), **settings)
    except Exception:
        return stored
    return stored if any(faults.values()) else twin.state_dict()


def _weights_in(stored: object, wanted: State) -> Iterator[_Weights]:
    own_keys = {_plain(key): key for key in wanted}
    for path, holder in dicts_in(stored):
        by_prefix: dict[str, dict[str, str]] = {}
        for key in filter(lambda key: isinstance(holder[key], Tensor), holder):
            for prefix, rest in _splits(_plain(key)):
                if rest in own_keys:
                    by_prefix.setdefault(prefix, {})[key] = own_keys[rest]
        for prefix, keys in by_prefix.items():
            name = f"{path}.{prefix}".strip(".") or _TOP
            yield _Weights(name, holder, prefix, frozenset(keys), _score(keys, holder, wanted))


def _plain(key: object) -> str:
    return str(key).replace(_COMPILED, "")


def _splits(key: str) -> Iterator[tuple[str, str]]:
    for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
        yield key[:start], key[start:]


def _score(keys: dict[str, str], holder: State, wanted: State) -> int:
    """How many tensors fit. Parameters count, if there are any: an average may have no buffers."""
    has_parameters = any(isinstance(tensor, nn.Parameter) for tensor in wanted.values())
    fitting = {
        id(own)
        for key, own in ((key, wanted[own_key]) for key, own_key in keys.items())
        if isinstance(own, nn.Parameter if has_parameters else Tensor)
        and (nn.parameter.is_lazy(own) or own.shape == holder[key].shape)
    }
    return len(fitting)


def _fitting(found: Sequence[_Weights]) -> list[_Weights]:
    """The sets that fit best, or nearly: an average may leave out the frozen layers."""
    best = max(found, key=lambda weights: (weights.score, len(weights.matches)))
    near = [w for w in found if 2 * w.score > best.score and not w.is_part_of(best)]
    return near or [best]


def _choose(found: Sequence[_Weights], key: str | None, path: Path) -> _Weights:
    named = found
    if key is not None:
        below = [weights for weights in found if weights.name.startswith(f"{key}.")]
        named = [weights for weights in found if weights.name == key] or below
    if not named:
        raise UsageError(f"{path} has no weights under {key}. It has: {_names(_fitting(found))}")
    first, *others = _fitting(named)
    if others:
        raise UsageError(
            f"{path} holds several sets of weights for this model: {_names([first, *others])}. "
            "Pick one with --weights-key NAME."
        )
    return first


def _state_dict(
    chosen: _Weights, rivals: Sequence[_Weights], wanted: State
) -> tuple[State, list[str]]:
    """The chosen entries under the model's keys, and the names of the dict's other entries."""
    own_keys = {_plain(key): key for key in wanted}
    own_parts = {key.partition(".")[0] for key in own_keys}
    inner = tuple(rival.prefix for rival in rivals if len(rival.prefix) > len(chosen.prefix))
    state: OrderedDict[str, object] = OrderedDict()
    left_out = []
    for stored_key, value in chosen.holder.items():
        whole = _plain(stored_key)
        key = whole.removeprefix(chosen.prefix)
        part = key.partition(".")[0]
        is_foreign = part not in own_parts and (
            whole.startswith(inner)
            or _FOR_TRAINING.fullmatch(part)
            or not isinstance(value, Tensor)
        )
        if whole.startswith(chosen.prefix) and not is_foreign:
            state[own_keys.get(key, key)] = value
        elif isinstance(value, Tensor):
            left_out.append(whole)
    vars(state)["_metadata"] = _versions(chosen)
    return state, left_out


def _versions(weights: _Weights) -> State:
    """Each module's version by its path. A module reads that to upgrade the keys of an old file."""
    versions = {}
    for path, version in getattr(weights.holder, "_metadata", {}).items():
        prefix = _plain(f"{path}.") if path else ""
        if prefix.startswith(weights.prefix):
            versions[prefix.removeprefix(weights.prefix).removesuffix(".")] = version
    return versions


def _load(model: nn.Module, state: State, wanted: State) -> str:
    """Load the state, and return what is wrong with it; empty if the model has it now."""
    unread = [key for key, value in state.items() if holds_placeholder(value)]
    if unread:
        return f"loading {_listed(unread)} could run code"
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        _heading, *misfits = (line.strip() for line in str(error).splitlines())
        return _listed(misfits)
    # safetensors stores a tied tensor under only one of its keys.
    loaded = {id(wanted[key]) for key in wanted.keys() & state.keys()}
    missing = [key for key in missing if id(wanted.get(key)) not in loaded]
    faults = {"it lacks": missing, "the model has no": unexpected}
    return "; ".join(f"{fault} {_listed(keys)}" for fault, keys in faults.items() if keys)


def _names(found: Iterable[_Weights]) -> str:
    return ", ".join(repr(weights.name) for weights in found)


def _listed(keys: Sequence[str]) -> str:
    more = len(keys) - _MOST_KEYS_SHOWN
    return ", ".join(keys[:_MOST_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")
