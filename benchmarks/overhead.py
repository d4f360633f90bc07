"""What the pass itself costs, and what it saves in torch.export."""

import functools
import io
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from timm.layers import Conv2dSame
from torch import nn

import fx_samepad

from . import zoo
from .models import SMALL
from .timing import Record, Setup, check_agreement


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def in_fresh_process(code: str, timeout: float | None = None) -> float:
    """Run code that prints one number, in a fresh process."""
    root = Path(__file__).parent.parent
    command = [sys.executable, "-W", "ignore", "-c", code]
    return float(
        subprocess.check_output(command, timeout=timeout, cwd=root, stderr=subprocess.DEVNULL)
    )


def _down_and_up() -> nn.Module:
    return nn.Sequential(Conv2dSame(2, 2, 3, 2), nn.Upsample(scale_factor=2))


def the_pass(setup: Setup) -> Iterator[Record]:
    """The pass itself. Medians of three."""
    rounds = range(setup.pick(3, 1))
    model = zoo.build(setup.pick("tf_efficientnet_b0", "timm_pools"))
    few = setup.pick(100, 2)
    stacks = [nn.Sequential(*(_down_and_up() for _ in range(n))) for n in (few, 10 * few)]
    entries = {
        "transform": fx_samepad.transform,
        "symbolic_trace": fx_samepad.symbolic_trace,
        "mirror=True": functools.partial(fx_samepad.symbolic_trace, mirror=True),
    }
    for name, convert in entries.items():
        took = statistics.median(seconds(lambda c=convert: c(model)) for _ in rounds)
        yield {"measure": f"{name} of tf_efficientnet_b0, seconds", "value": round(took, 2)}
        pairs = [[seconds(lambda c=convert, s=stack: c(s)) for stack in stacks] for _ in rounds]
        growth = statistics.median(large / small for small, large in pairs)
        yield {"measure": f"{name}: time of 1,000 wrappers over 100", "value": round(growth, 1)}
    code = "import time, torch; t = time.time(); import fx_samepad; print(time.time() - t)"
    took = statistics.median(in_fresh_process(code) for _ in rounds)
    yield {"measure": "import fx_samepad after torch, seconds", "value": round(took, 2)}


def export_dynamic(model: nn.Module) -> torch.export.ExportedProgram:
    axes = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, (torch.randn(1, 3, 224, 224),), dynamic_shapes=(axes,))


def export(setup: Setup) -> Iterator[Record]:
    """Dynamic-size torch.export, each in a fresh process: sympy's caches would favour the later."""
    name = setup.pick("tf_efficientnet_b0", SMALL[0])
    model, _ = zoo.with_twin(name)
    file, x = io.BytesIO(), torch.randn(1, 3, 193, 250)
    torch.export.save(export_dynamic(fx_samepad.transform(model)), file)
    file.seek(0)
    check_agreement({"original": model(x), "loaded": torch.export.load(file).module()(x)})

    def timed(subject: str, timeout: float | None = None) -> float:
        return in_fresh_process(
            "from benchmarks.overhead import *\n"
            f"model, twin = zoo.with_twin({name!r})\n"
            f"print(seconds(lambda: export_dynamic({subject})))",
            timeout,
        )

    pairs = [(timed("twin"), timed("fx_samepad.transform(model)")) for _ in range(setup.pick(3, 1))]
    cap = setup.pick(120, 1)
    try:
        original = f"{timed('model', cap):.0f}"
    except subprocess.TimeoutExpired:
        original = f"stopped at {cap}"
    twin, ours = (round(statistics.median(times), 1) for times in zip(*pairs, strict=True))
    slowdown = round(statistics.median(b / a for a, b in pairs), 2)
    yield {
        "model": name,
        "twin s": twin,
        "transform + export s": ours,
        "ratio": slowdown,
        "original s": original,
    }
