"""The files behind `--weights`: one checkpoint, or the shards that Hugging Face's index lists."""

from __future__ import annotations

import json
import re
from pathlib import Path

from .checkpoint import State, read_checkpoint
from .usage import UsageError, require_file

# A variant's name, such as fp16, stands in front of the last suffix.
_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
_WEIGHTS = re.compile(r".+\.safetensors|.*model.*\.bin")  # and not a trainer's optimizer.bin
_SHARD = re.compile(r"-\d+-of-\d+\.")


def files_of(path: Path) -> list[Path]:
    """All the files that `read_weights` reads."""
    entry = _entry(path)
    return [entry, *(_shards(entry) if entry.suffix == ".json" else ())]


def read_weights(path: Path) -> object:
    """The contents of a checkpoint, of an index with its shards, or of a folder with either."""
    entry = _entry(path)
    if entry.suffix != ".json":
        return read_checkpoint(entry)
    state: State = {}
    for shard, keys in _shards(entry).items():
        if not shard.is_file():
            raise UsageError(f"{entry} lists the shard {shard.name}, which is missing")
        stored = read_checkpoint(shard)
        for key in keys:
            if not isinstance(stored, dict) or key not in stored:
                raise UsageError(f"{entry} puts {key} in {shard.name}, which lacks it")
            state[key] = stored[key]
    return state


def _entry(path: Path) -> Path:
    """The path itself, or the one index or checkpoint in a folder."""
    if not path.is_dir():
        return path
    files = sorted(path.iterdir())
    indexes = [file for file in files if _INDEX.fullmatch(file.name)]
    listed = {shard for index in indexes for shard in _shards(index)}
    unlisted = [file for file in files if _WEIGHTS.fullmatch(file.name) and file not in listed]
    found = indexes + [file for file in unlisted if not _SHARD.search(file.name)]
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise UsageError(f"{path} holds several checkpoints: {names}. Pass one of these files.")
    if not found and unlisted:
        raise UsageError(f"{path} holds shards such as {unlisted[0].name}, but not their index")
    if not found:
        raise UsageError(f"{path} holds no .safetensors file, no pytorch_model.bin and no index")
    return found[0]


def _shards(index: Path) -> dict[Path, list[str]]:
    """Each shard with the keys that it holds."""
    require_file(index)
    shards: dict[Path, list[str]] = {}
    try:
        for key, name in json.loads(index.read_bytes())["weight_map"].items():
            shards.setdefault(index.parent / name, []).append(key)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{index} is not the index of a checkpoint: JSON with a weight_map from keys to files"
        ) from error
    return shards
