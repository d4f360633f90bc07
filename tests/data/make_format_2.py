"""Wrote format_2/ with the `fx_samepad` of commit 8bb989f, and `tests/stored.py` on the path.

The folder stands for what users have saved. Never write it again: add another.
"""

import io
import sys
from pathlib import Path

import stored
import torch
from torch import nn

import fx_samepad

SIZES = [(16, 20), (13, 15)]


def recorded(model):
    inputs = [torch.randn(1, 2, *size) for size in SIZES]
    return {"inputs": inputs, "outputs": [model(x).detach() for x in inputs]}


def entry(model):
    record = recorded(model)
    forms = {uneven: fx_samepad.transform(model, uneven=uneven) for uneven in ("pad", "auto")}
    return record | {
        "forms": forms | {"graph": fx_samepad.symbolic_trace(model)},
        "specialized": fx_samepad.transform(model, specialize_for=(record["inputs"][0],)),
        "state_dict": forms["pad"].state_dict(),
    }


def mirrored_entry(model):
    graph = fx_samepad.symbolic_trace(model, mirror=True)
    return recorded(model) | {"graph": graph, "state_dict": graph.state_dict()}


def program_of(model, x):
    sizes = ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)
    program = fx_samepad.export(model, (x,), dynamic_shapes=sizes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    models = {kind: nn.Sequential(build()).eval() for kind, build in stored.FORMAT_2.items()}
    entries = {kind: entry(model) for kind, model in models.items()}
    torch.save(entries, folder / "models.pt")
    torch.save(mirrored_entry(stored.mirrorable().eval()), folder / "mirrored.pt")
    program = program_of(models["generated"], entries["generated"]["inputs"][0])
    (folder / "generated.pt2").write_bytes(program)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
