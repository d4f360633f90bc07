"""Run the pass over public models: `python -m benchmarks.sweep [--quick] [GROUP ...]`.

Each model is converted, refused or wrong. The exit status is 1 if any is wrong, or if a real run
gives a pad to an op that the report has no row for. The group `families` has a table of its own.
"""

import argparse
import functools
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import timm
import torch
import torchvision
from tabulate import tabulate
from torch import nn
from tqdm import tqdm

import fx_samepad

from . import codec_zoo, families, zoo
from .census import take_census, without_a_row

CODECS = codec_zoo.CODECS | codec_zoo.VAES
Builders = dict[str, Callable[[], nn.Module]]
_LARGEST = 70e6


def _cut_down(build: Callable[[], nn.Module]) -> nn.Module:
    """Build with no memory, keep two blocks of each stage of a large model, then fill it in."""
    try:
        with torch.device("meta"):
            model = build()
    except (NotImplementedError, RuntimeError):
        return build()
    if sum(parameter.numel() for parameter in model.parameters()) < _LARGEST:
        return build()
    for part in list(model.modules()):
        if isinstance(part, nn.Sequential) and len(part) > 2:
            shapes = [[p.shape for p in block.parameters()] for block in part]
            if shapes[1] and all(shape == shapes[1] for shape in shapes[1:]):
                del part[2:]
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_floating_point():
            tensor.zero_()
        elif tensor.dim() > 1:
            nn.init.normal_(tensor, std=tensor[0].numel() ** -0.5)
        else:
            nn.init.uniform_(tensor, 0.1, 0.5)
    return model


def _has_same_layers(name: str) -> bool:
    try:
        with torch.device("meta"):
            model = timm.create_model(name)
    except (NotImplementedError, RuntimeError):
        model = timm.create_model(name)
    return any(
        "Same" in type(part).__name__ or getattr(part, "dynamic_padding", False) is True
        for part in model.modules()
    )


def _timm(tensorflow: bool) -> Builders:
    names = [name for name in timm.list_models() if name.startswith("tf_") == tensorflow]
    names = names if tensorflow else [n for n in tqdm(names, "looking") if _has_same_layers(n)]
    return {n: functools.partial(_cut_down, functools.partial(timm.create_model, n)) for n in names}


def _others() -> Builders:
    import effdet
    import segmentation_models_pytorch as smp

    def unet(encoder: str) -> nn.Module:
        return smp.Unet(encoder, encoder_weights=None)

    return {
        "effdet tf_efficientdet_d0": lambda: effdet.create_model(
            "tf_efficientdet_d0", pretrained_backbone=False
        ),
        "smp Unet efficientnet-b0": lambda: unet("efficientnet-b0"),
        "smp Unet tu-tf_efficientnet_b0": lambda: unet("tu-tf_efficientnet_b0"),
    }


def _torchvision() -> Builders:
    def build(name: str) -> nn.Module:
        options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(name, **options)

    names = torchvision.models.list_models(torchvision.models)
    return {name: functools.partial(_cut_down, functools.partial(build, name)) for name in names}


GROUPS = {
    "codecs": lambda: {name: codec.build for name, codec in CODECS.items()},
    "timm-tf": functools.partial(_timm, True),
    "timm-other": functools.partial(_timm, False),
    "others": _others,
    "torchvision": _torchvision,
}


def _accepted(model: nn.Module) -> list[torch.Tensor]:
    """Inputs of mixed parity, or else of the one size that the model takes. Enlivens the model."""
    own = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))[1:]
    for sizes in (
        [(96, 96), (97, 110), (106, 99)],
        [(128, 128), (128, 256)],
        [own],
        [(299, 299)],
        [(512, 512)],
    ):
        try:
            zoo.enliven(model, (2, 3, *sizes[0]))
            inputs = [torch.randn(1, 3, *size) for size in sizes]
            model(inputs[-1])
            return inputs
        except (RuntimeError, AssertionError, ValueError):
            continue
    raise RuntimeError("the model takes none of the sizes tried")


def _lengthened(shape: tuple[int, ...]) -> list[torch.Tensor]:
    """Sounds at each remainder. A VAE takes only multiples of its stride."""
    steps = range(7) if len(shape) == 3 else (0, 8)
    return [torch.randn(*shape[:-1], shape[-1] + step) for step in steps]


def _matches(expected: list[Any], model: nn.Module, inputs: list[torch.Tensor]) -> bool:
    leaves = torch.utils._pytree.tree_leaves
    pairs = zip(leaves(expected), leaves([model(x) for x in inputs]), strict=True)
    return all(a.shape == b.shape and (a - b).abs().max() <= 5e-3 * a.abs().max() for a, b in pairs)


def _calls(graphs: list[nn.Module], word: str) -> int:
    """How many nodes of these graphs call a function or a module whose name has `word`."""
    names = []
    for gm in graphs:
        for node in gm.graph.nodes:
            called = (
                type(gm.get_submodule(node.target)) if node.op == "call_module" else node.target
            )
            names.append(getattr(called, "__name__", "").lower())
    return sum(word in name for name in names)


@torch.no_grad()
def examine(name: str, model: nn.Module) -> dict[str, Any]:
    torch.manual_seed(0)  # so that a result can be repeated
    inputs = _lengthened(CODECS[name].shape) if name in CODECS else _accepted(model)
    model.eval()
    expected = [model(x) for x in inputs]
    report = fx_samepad.explain(model)
    reasons = {row.reason for row in report if row.becomes == "unchanged"}
    forms = [fx_samepad.transform(model, uneven="auto")]
    try:
        forms += [fx_samepad.symbolic_trace(model, mirror=flag) for flag in (False, True)]
    except fx_samepad.SamePadError as error:
        reasons.add(str(error).splitlines()[0][:150])
    refused = report.to_dict()["counts"]["unchanged"]
    outcome = "refused" if refused else "converted" if len(report) else "no sites"
    fed = set().union(*(take_census(model, x).fed for x in inputs[:2]))
    if not all(_matches(expected, form, inputs) for form in forms):
        # With random weights a deep network blows float32's rounding up, in the original too.
        for form in (model, *forms):
            form.double()
        inputs = [x.double() for x in inputs]
        expected = [model(x) for x in inputs]
        outcome = outcome if all(_matches(expected, form, inputs) for form in forms) else "wrong"
    return {
        "model": name,
        "outcome": outcome,
        "sites": len(report),
        "fed ops": len(fed),
        "no row": len(without_a_row(model, fed, [row.name for row in report])),
        "traces": len(forms) > 1,
        "pads": _calls(forms[1:2], "pad"),
        "mirrored pads": _calls(forms[2:], "pad"),
        "flips": _calls(forms[2:], "flip"),
        "why": "; ".join(reasons),
    }


def sweep_families(names: Iterable[str]) -> int:
    """Prints the table, and returns the number of faults."""
    rows = [families.examine(name) for name in tqdm(names, "families")]
    print(f"\n{tabulate(rows, 'keys', 'github')}\n", flush=True)
    return sum(row["no row"] + (not row["error"] <= families.TOLERANCE) for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"families, {', '.join(GROUPS)}; by default, all")
    parser.add_argument("--quick", action="store_true", help="two small models")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    groups = ["families", "timm-tf"] if options.quick else options.groups or ["families", *GROUPS]
    wrong = 0
    if "families" in groups:
        groups.remove("families")
        wrong += sweep_families(["Encodec"] if options.quick else families.FAMILIES)
    for group in groups:
        builders = GROUPS[group]()
        names = ["tf_mobilenetv3_small_075"] if options.quick else builders
        rows = [examine(name, builders[name]()) for name in tqdm(names, group)]
        counts = Counter(row["outcome"] for row in rows)
        print(f"\n{tabulate(rows, 'keys', 'github')}\n")
        traced = [row for row in rows if row["traces"]]
        padless = [sum(not row[key] for row in traced) for key in ("pads", "mirrored pads")]
        print(f"{group}: {dict(counts)}; {len(traced)} trace")
        print(f"{padless[0]} graphs have no pad, and {padless[1]} with mirror=True", flush=True)
        unreported = sum(row["no row"] for row in rows)
        print(f"{sum(row['fed ops'] for row in rows)} ops read a pad; {unreported} have no row")
        wrong += counts["wrong"] + unreported
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
