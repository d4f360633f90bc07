"""Whole models in eager mode and under inductor, relative to the symmetric twin."""

import copy
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

import fx_samepad

from . import zoo
from .footprint import peak_bytes, saved_bytes
from .timing import Record, Setup, against, race, ratio

NAMES = ["tf_efficientnet_b0", "tf_efficientnet_lite0", "tf_mobilenetv3_large_100", "tf_mixnet_s"]
FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
SHAPES = ((1, "contiguous"), (8, "contiguous"), (8, "channels_last"))  # batch sizes and formats
SMALL = ["tf_mobilenetv3_small_minimal_100"]


def cases(
    setup: Setup, names: list[str], shapes: Sequence[tuple[int, str]] = SHAPES
) -> Iterator[tuple[Record, dict[str, nn.Module], torch.Tensor]]:
    for name in setup.selected(setup.pick(names, SMALL)):
        model, twin = zoo.with_twin(name)
        for batch, layout in setup.pick(shapes, [(2, "channels_last")]):
            place = {"device": setup.device, "memory_format": FORMATS[layout]}
            models = {"original": model.to(**place), "twin": twin.to(**place)}
            size = setup.pick(224, 64)
            x = torch.randn(batch, 3, size, size).to(**place)
            yield {"model": name, "batch": batch, "format": layout}, models, x


def _forms(models: dict[str, nn.Module], training: bool) -> dict[str, nn.Module]:
    """The modules, and the graphs. A trace keeps the mode that it was made in."""
    model, twin = (models[name].train(training) for name in ("original", "twin"))
    return {
        "original": model,
        "converted": fx_samepad.transform(model),
        "twin": twin,
        "mirror": fx_samepad.symbolic_trace(model, mirror=True),
        "traced twin": fx_samepad.symbolic_trace(twin),
        "second twin": fx_samepad.symbolic_trace(copy.deepcopy(twin)),
    }


def forward_and_backward(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    y = model(x)
    torch.autograd.grad(y.square().mean(), list(model.parameters()))
    return y


def _eager(setup: Setup, training: bool) -> Iterator[Record]:
    for label, models, x in cases(setup, NAMES):
        run = forward_and_backward if training else nn.Module.__call__
        contenders = {n: functools.partial(run, m, x) for n, m in _forms(models, training).items()}
        with torch.set_grad_enabled(training):
            times = race(contenders, setup, 12 if training else 8)
        modules = {name: times[name] for name in ("twin", "original", "converted")}
        yield (
            label
            | against(modules, "twin")
            | {
                "mirror": ratio(times["mirror"], times["traced twin"]),
                "control": ratio(times["second twin"], times["traced twin"]),
                "mirror/original": ratio(times["mirror"], times["original"]),
            }
        )


def inference(setup: Setup) -> Iterator[Record]:
    """Eager inference: time relative to the twin in the same form."""
    return _eager(setup, training=False)


def training(setup: Setup) -> Iterator[Record]:
    """Eager forward and backward: time relative to the twin in the same form."""
    return _eager(setup, training=True)


def memory(setup: Setup) -> Iterator[Record]:
    """Memory relative to the twin: what is saved for backward, and the peak of inference."""
    for label, models, x in cases(setup, NAMES, SHAPES[1:2]):
        saved = {name: saved_bytes(form, x) for name, form in _forms(models, True).items()}
        with torch.no_grad():
            forms = _forms(models, False)
            peak = {name: peak_bytes(functools.partial(form, x)) for name, form in forms.items()}
        record = {"model": label["model"], "twin saves MB": round(saved["twin"] / 1e6)}
        for measure, sizes in (("saved", saved), ("peak", peak)):
            for name, base in (
                ("original", "twin"),
                ("converted", "twin"),
                ("mirror", "traced twin"),
            ):
                record[f"{measure}: {name}"] = round(sizes[name] / sizes[base], 3)
        yield record


def _compiled(setup: Setup, names: list[str], batch: int, training: bool) -> Iterator[Record]:
    for label, models, x in cases(setup, names, [(batch, "channels_last")]):
        if setup.quick:  # compiling a whole network takes minutes
            models = {name: model.conv_stem for name, model in models.items()}
        model, twin = (models[name].train(training) for name in ("original", "twin"))
        torch.compiler.reset()
        compile_ = functools.partial(torch.compile, dynamic=False)
        compiled = {
            "samepad": compile_(model, backend=fx_samepad.backend(mirror=False)),
            "mirror": compile_(model, backend=fx_samepad.backend(mirror=True)),
            "twin": compile_(twin),
            "second twin": compile_(copy.deepcopy(twin)),
        }
        run = forward_and_backward if training else nn.Module.__call__
        with torch.set_grad_enabled(training):
            times = race({n: functools.partial(run, m, x) for n, m in compiled.items()}, setup, 15)
        gain = ratio(times["mirror"], times["samepad"])
        del label["format"]  # inductor chooses the convolutions' layout itself
        yield label | against(times, "twin") | {"mirror/samepad": gain}


def inductor(setup: Setup) -> Iterator[Record]:
    """Compiled inference: time relative to the twin under inductor."""
    yield from _compiled(setup, NAMES, 8, training=False)
    yield from _compiled(setup, NAMES[1:2], 1, training=False)


def inductor_training(setup: Setup) -> Iterator[Record]:
    """Compiled forward and backward: time relative to the twin under inductor."""
    return _compiled(setup, NAMES[1:3], 8, training=True)
