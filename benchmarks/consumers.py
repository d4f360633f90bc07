"""Models against consumers, before and after: `python -m benchmarks.consumers [--quick]`.

It rewrites the first table in docs/consumers.md. An artefact made at 96x96 is run at 97x130.
"""

import argparse
import copy
import io
import logging
import re
import signal
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import fx, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from tqdm import tqdm

import fx_samepad

from . import runtime, zoo

PAGE = Path(__file__).parent.parent / "docs" / "consumers.md"
CAP = 40
MODELS = {
    "`padding='same'`, even kernel": lambda: nn.Sequential(
        nn.Conv2d(3, 4, 4, padding="same")
    ).eval(),
    "timm tf_efficientnet_b0": lambda: zoo.build("tf_efficientnet_b0"),
    "transformers MobileNetV2": lambda: zoo.build("mobilenet_v2"),
    "efficientnet_pytorch, `image_size=None`": lambda: zoo.build("efficientnet_pytorch_dynamic"),
    "MONAI EfficientNetBN": lambda: zoo.build("monai"),
}


class OutOfTime(BaseException):
    """Not an Exception, which exporters would catch and retry after."""


def _trace(model: nn.Module, x: torch.Tensor, after: bool) -> Any:
    return (fx_samepad if after else fx).symbolic_trace(model)


def _export(model: nn.Module, x: torch.Tensor, after: bool) -> Any:
    file, axes = io.BytesIO(), dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    model = fx_samepad.transform(model) if after else model
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=(axes,)), file)
    file.seek(0)
    return torch.export.load(file).module()


def _onnx(model: nn.Module, x: torch.Tensor, after: bool) -> Any:
    if after:
        proto = fx_samepad.export_onnx(model, (x,), dynamic_shapes=({2: "h", 3: "w"},)).model_proto
    else:
        proto = runtime.by_torchscript(model, x)
    session = runtime.session_of(proto)
    return lambda y: runtime.run(session, y)


def _script(model: nn.Module, x: torch.Tensor, after: bool) -> Any:
    return torch.jit.script(fx_samepad.symbolic_trace(model) if after else model)


def _jit_trace(model: nn.Module, x: torch.Tensor, after: bool) -> Any:
    return torch.jit.trace(fx_samepad.transform(model) if after else model, x)


def _quantize(model: nn.Module, x: torch.Tensor, after: bool) -> str:
    source = copy.deepcopy(fx_samepad.symbolic_trace(model) if after else model)
    prepared = quantize_fx.prepare_fx(source, get_default_qconfig_mapping("x86"), (x,))
    prepared(x)
    result = quantize_fx.convert_fx(prepared)
    result(x)
    done = sum(isinstance(part, torch.ao.nn.quantized.Conv2d) for part in result.modules())
    return f"{done}/{sum(isinstance(part, nn.Conv2d) for part in model.modules())} convs"


CONSUMERS = {
    "torch.fx": _trace,
    "export, saved": _export,
    "ONNX": _onnx,
    "jit.script": _script,
    "jit.trace": _jit_trace,
    "FX quantization": _quantize,
}


def outcome_within(seconds: int, work: Callable[[], Any]) -> Any:
    """What `work` returns, or the words for a cell if it fails or takes too long."""

    def stop(*_: Any) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        return work()
    except OutOfTime:
        return f"over {seconds} s"
    except Exception:
        return "fails"
    finally:
        signal.alarm(0)


def agrees(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= 5e-3 * expected.abs().max())


def attempt(consumer: Any, model: nn.Module, after: bool) -> str:
    x, other = torch.randn(1, 3, 96, 96), torch.randn(1, 3, 97, 130)

    def make_and_run() -> str:
        artefact = consumer(model, x, after)
        if isinstance(artefact, str):
            return artefact
        return "ok" if agrees(artefact(other), model(other)) else "**wrong**"

    return outcome_within(10 * CAP if after else CAP, make_and_run)


def rewrite_table(index: int, text: str) -> None:
    page = PAGE.read_text()
    table = list(re.finditer(r"(?m)(^\|.*\n)+", page))[index]
    PAGE.write_text(f"{page[: table.start()]}{text}\n{page[table.end() :]}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.consumers", description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="one small model; leave the page alone"
    )
    quick = parser.parse_args().quick
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    rows = []
    for name in tqdm(list(MODELS)[: 1 if quick else None]):
        model = MODELS[name]()
        cells = {
            title: " → ".join(attempt(consumer, model, after) for after in (False, True))
            for title, consumer in CONSUMERS.items()
        }
        rows.append({"model": name} | cells)
    text = tabulate(rows, "keys", "github")
    print(text)
    if not quick:
        rewrite_table(0, text)


if __name__ == "__main__":
    main()
