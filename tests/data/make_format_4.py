"""Wrote format_4/ with the `fx_samepad` of version 0.2.0, and `tests/support` on the path.

The folder stands for what users have saved. Never write it again: add another.
"""

import sys
from pathlib import Path

import stored
import torch
from make_format_3 import pickled_entry
from torch import nn


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    models = {kind: nn.Sequential(build()).eval() for kind, build in stored.FORMAT_3.items()}
    torch.save({kind: pickled_entry(model) for kind, model in models.items()}, folder / "models.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
