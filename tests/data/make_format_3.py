"""Wrote format_3/ with the `fx_samepad` of commit 50bd1d3, and `tests/support` on the path.

The folder stands for what users have saved. Never write it again: add another.
"""

import pickle
import sys
from pathlib import Path

import stored
import torch
from make_format_2 import entry, program_of, recorded
from torch import nn
from torch.nn.utils import parametrize

import fx_samepad


def pickled_entry(model):
    """Each form is a pickle of its own, so that a test can see what it names."""
    record = entry(model)
    forms = record["forms"] | {"default": fx_samepad.transform(model)}
    return record | {
        "forms": {name: pickle.dumps(form) for name, form in forms.items()},
        "specialized": pickle.dumps(record["specialized"]),
    }


def lone_entry():
    conv = stored.reflecting().eval()
    layer = fx_samepad.transform(conv, uneven="auto")
    assert type(layer) is fx_samepad.nn.Conv2d
    return recorded(conv) | {"layer": pickle.dumps(layer)}


def parametrized_entries():
    """torch pickles such a model only once its parametrizations are removed."""
    entries = {}
    for kind, build in stored.PARAMETRIZED.items():
        model = build().eval()
        record, converted = recorded(model), fx_samepad.transform(model, inplace=True)
        state_dict = {key: value.clone() for key, value in converted.state_dict().items()}
        for module in list(filter(parametrize.is_parametrized, converted.modules())):
            parametrize.remove_parametrizations(module, "weight")
        entries[kind] = record | {"state_dict": state_dict, "removed": pickle.dumps(converted)}
    return entries


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    models = {kind: nn.Sequential(build()).eval() for kind, build in stored.FORMAT_3.items()}
    entries = {kind: pickled_entry(model) for kind, model in models.items()}
    torch.save(entries, folder / "models.pt")
    torch.save(lone_entry(), folder / "lone_conv.pt")
    torch.save(parametrized_entries(), folder / "parametrized.pt")
    program = program_of(models["generated"], entries["generated"]["inputs"][0])
    (folder / "generated.pt2").write_bytes(program)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
