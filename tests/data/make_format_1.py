"""Wrote format_1/ at commit eeea857, with that commit's `fx_samepad` and `tests/` on the path.

The folder stands for what users have saved and written. Never write it again: add another.
"""

import io
import re
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from wrappers import KINDS, Masked, inputs_for

import fx_samepad

OPTIONS = {"pad": {}, "auto": {"uneven": "auto"}}


def more_kinds():
    return {
        "pad taken in": lambda: nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3)),
        "pad shrunk": lambda: nn.Sequential(nn.ZeroPad2d((1, 2, 1, 2)), nn.Conv2d(2, 2, 4)),
        "string": lambda: nn.Conv2d(2, 2, 4, padding="same"),
        "transposed layer": lambda: fx_samepad.nn.ConvTranspose2d(2, 2, 3, 2, "same"),
        "pool layer": lambda: fx_samepad.nn.AvgPool2d(3, 2, "same"),
        "reads training": Masked,
    }


def entry(kind, build):
    model, inputs = nn.Sequential(build()).eval(), inputs_for(kind)[:2]
    forms = {name: fx_samepad.transform(model, **options) for name, options in OPTIONS.items()}
    forms["graph"] = fx_samepad.symbolic_trace(model)
    return {
        "forms": forms,
        "specialized": fx_samepad.transform(model, specialize_for=(inputs[0],)),
        "inputs": inputs,
        "outputs": [model(x).detach() for x in inputs],
    }


def saved(save, value):
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


def main(folder):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    folder.mkdir()
    models = {kind: entry(kind, build) for kind, build in (KINDS | more_kinds()).items()}
    torch.save(models, folder / "models.pt")

    block = models["block"]
    sizes = ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        block["forms"]["pad"], (block["inputs"][0],), None, dynamic_shapes=sizes
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine
    (folder / "block.pt2").write_bytes(saved(torch.export.save, program))

    root = Path(fx_samepad.__file__).parent.parent
    for page in (root / "README.md", *root.glob("docs/*.md")):
        if blocks := re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()):
            (folder / f"{page.stem.lower()}.txt").write_text("\n".join(blocks))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
