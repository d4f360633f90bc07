"""Wrote format_1/parents.pt with the `fx_samepad` of commit eeea857, and `tests/stored.py`.

It holds parents whose padding that release moved into their children. Each is a pickle of its own,
so that a test can load it alone. Never write the file again: add another.
"""

import pickle
import sys

import stored
import torch

import fx_samepad


def entry(model):
    example = (torch.randn(1, 2, 16, 19),)
    options = {"pad": {}, "auto": {"uneven": "auto"}, "specialized": {"specialize_for": example}}
    forms = {name: fx_samepad.transform(model, **own) for name, own in options.items()}
    return {name: pickle.dumps(form) for name, form in forms.items()}


def main(path):
    torch.manual_seed(0)
    builders = stored.PARENTS | stored.PATCHED
    torch.save({kind: entry(build().eval()) for kind, build in builders.items()}, path)


if __name__ == "__main__":
    main(sys.argv[1])
