"""Whole models in eager mode and under inductor, relative to the symmetric twin."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import nn

import fx_samepad

from . import zoo
from .timing import Record, Setup, against, race, ratio

NAMES = ["tf_efficientnet_b0", "tf_efficientnet_lite0", "tf_mobilenetv3_large_100", "tf_mixnet_s"]
FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
SMALL = ["tf_mobilenetv3_small_minimal_100"]


def cases(
    setup: Setup, names: list[str]
) -> Iterator[tuple[Record, dict[str, nn.Module], torch.Tensor]]:
    for name in setup.pick(names, SMALL):
        model, twin = zoo.with_twin(name)
        for batch, layout in setup.pick(itertools.product((1, 8), FORMATS), [(2, "channels_last")]):
            place = {"device": setup.device, "memory_format": FORMATS[layout]}
            models = {"original": model.to(**place), "twin": twin.to(**place)}
            size = setup.pick(224, 64)
            x = torch.randn(batch, 3, size, size).to(**place)
            yield {"model": name, "batch": batch, "format": layout}, models, x


def _converted(model: nn.Module) -> dict[str, nn.Module]:
    return {uneven: fx_samepad.transform(model, uneven=uneven) for uneven in ("pad", "auto")}


def _step(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    y = model(x)
    torch.autograd.grad(y.square().mean(), list(model.parameters()))
    return y


def _eager(setup: Setup, training: bool) -> Iterator[Record]:
    for label, models, x in cases(setup, NAMES):
        models |= _converted(models["original"])
        run = _step if training else nn.Module.__call__
        contenders = {n: functools.partial(run, m.train(training), x) for n, m in models.items()}
        with torch.set_grad_enabled(training):
            times = race(contenders, setup, 12 if training else 6)
        yield (
            label
            | against(times, "twin")
            | {"auto/original": ratio(times["auto"], times["original"])}
        )


def inference(setup: Setup) -> Iterator[Record]:
    """Eager inference: time relative to the twin."""
    return _eager(setup, training=False)


def training(setup: Setup) -> Iterator[Record]:
    """Eager forward and backward: time relative to the twin."""
    return _eager(setup, training=True)


def _saved_bytes(model: nn.Module, x: torch.Tensor) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(x)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    del output
    return sum(size for address, size in storages.items() if address not in weights)


def peak_bytes(run: functools.partial) -> int:
    """The most tensor memory that is held at once, beyond what was held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def memory(setup: Setup) -> Iterator[Record]:
    """Memory relative to the twin: saved for backward, and the peaks of a step and of inference."""
    for label, models, x in cases(setup, NAMES):
        models["auto"] = fx_samepad.transform(models["original"], uneven="auto")
        saved = {name: _saved_bytes(model.train(), x) for name, model in models.items()}
        step = {
            name: peak_bytes(functools.partial(_step, model, x)) for name, model in models.items()
        }
        with torch.no_grad():
            alone = {name: peak_bytes(functools.partial(m.eval(), x)) for name, m in models.items()}
        yield (
            label
            | {"twin saves MB": round(saved["twin"] / 1e6)}
            | {
                f"{measure}: {name}": round(sizes[name] / sizes["twin"], 3)
                for measure, sizes in (
                    ("saved", saved),
                    ("step peak", step),
                    ("inference peak", alone),
                )
                for name in ("original", "auto")
            }
        )


def inductor(setup: Setup) -> Iterator[Record]:
    """Compiled inference: time relative to the twin under inductor."""
    for label, models, x in cases(setup, [NAMES[1], NAMES[2]]):
        if setup.quick:  # compiling a whole network takes minutes
            models = {name: model.conv_stem for name, model in models.items()}
        elif (label["batch"], label["format"]) in ((1, "channels_last"), (8, "contiguous")):
            continue  # inductor chooses the convolutions' layout itself
        torch.compiler.reset()
        compiled = {name: torch.compile(model, dynamic=False) for name, model in models.items()}
        compiled["samepad"] = torch.compile(models["original"], backend="samepad", dynamic=False)
        with torch.no_grad():
            times = race({name: functools.partial(m, x) for name, m in compiled.items()}, setup, 10)
        gain = ratio(times["samepad"], times["original"])
        yield label | against(times, "twin") | {"samepad/original": gain}
