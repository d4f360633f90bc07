"""Models against runtimes, before and after: `make runtimes`, which has LiteRT's environment.

It rewrites the second table in docs/consumers.md. A program is exported at 96x96. With open sizes
it is run at 97x130.
"""

import argparse
import functools
import itertools
import logging
import warnings

import torch
from tabulate import tabulate
from torch import nn
from torch.export import Dim, ExportedProgram
from tqdm import tqdm

import fx_samepad

from . import zoo
from .consumers import CAP, MODELS, agrees, outcome_within, rewrite_table
from .converters import CONVERTERS, Converted

TITLES = {
    "executorch": "ExecuTorch",
    "coreml": "Core ML",
    "openvino": "OpenVINO",
    "litert": "LiteRT",
}
PORTS = {
    "`padding='same'`, even kernel": MODELS["`padding='same'`, even kernel"],
    "timm tf_efficientnet_lite0": lambda: zoo.build("tf_efficientnet_lite0"),
    "transformers MobileNetV2": MODELS["transformers MobileNetV2"],
}
SIZES = {
    "fixed": None,
    "open": ({2: Dim("height", min=64, max=512), 3: Dim("width", min=64, max=512)},),
}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _summary(converted: Converted) -> str:
    if not converted.delegates:
        return _counted(converted.pads, "pad")
    summary = _counted(converted.delegates, "delegate")
    if converted.ops:
        summary += f" + {_counted(converted.ops.total(), 'op')}"
    return summary


def _cell(target: str, model: nn.Module, program: ExportedProgram | str, x: torch.Tensor) -> str:
    def convert() -> str:
        converted = CONVERTERS[target](program)
        if converted.run and not agrees(converted.run(x), model(x)):
            return "**wrong**"
        return _summary(converted)

    return program if isinstance(program, str) else outcome_within(10 * CAP, convert)


def _row(model: nn.Module, sizes: str) -> dict[str, str]:
    x, shapes = torch.randn(1, 3, 96, 96), SIZES[sizes]
    tried = torch.randn(1, 3, 97, 130) if shapes else x
    before = outcome_within(CAP, lambda: torch.export.export(model, (x,), dynamic_shapes=shapes))
    export = functools.partial(fx_samepad.export, model, (x,), dynamic_shapes=shapes)
    cells = {}
    for target, title in TITLES.items():
        programs = before, export(target=target)
        cells[title] = " → ".join(_cell(target, model, program, tried) for program in programs)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.runtimes", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small row; leave the page alone")
    quick = parser.parse_args().quick
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    cases = list(itertools.product(PORTS, SIZES))[: 1 if quick else None]
    rows = [
        {"model": name, "sizes": sizes} | _row(PORTS[name](), sizes) for name, sizes in tqdm(cases)
    ]
    text = tabulate(rows, "keys", "github")
    print(text)
    if not quick:
        rewrite_table(1, text)


if __name__ == "__main__":
    main()
