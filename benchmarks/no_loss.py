"""Models that have little to gain from a conversion, and must lose nothing by it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import timm
import torch
from torch import nn

import fx_samepad

from . import codec_costs, zoo
from .models import FORMATS, NAMES, SMALL, forward_and_backward
from .timing import Record, Setup, against, race

Case = tuple[str, dict[str, nn.Module], tuple[int, ...]]  # the shape is that of one item


def _forms(build: Callable[[], nn.Module], setup: Setup) -> dict[str, nn.Module]:
    """Each has its own copy of the weights, so that none finds them in the processor's cache."""

    def built() -> nn.Module:
        torch.manual_seed(0)
        return build().eval().to(setup.device)

    return {"original": built(), "control": built(), "converted": fx_samepad.transform(built())}


def _classifier(name: str) -> nn.Module:
    if name != "MobileNetV2":
        return zoo.enliven(timm.create_model(name, num_classes=10))
    return zoo.enliven(zoo.from_transformers(name, depth_multiplier=1.0))


def _classifiers(setup: Setup) -> Iterator[Case]:
    full = [*((name, 224) for name in NAMES), ("MobileNetV2", 224), ("MobileNetV2", 96)]
    rows = {f"{name} at {size}": (name, size) for name, size in setup.pick(full, [(SMALL[0], 64)])}
    for label in setup.selected(rows):
        name, size = rows[label]
        yield label, _forms(functools.partial(_classifier, name), setup), (3, size, size)


def _codecs(setup: Setup) -> Iterator[Case]:
    codecs = setup.pick(codec_costs.LARGE, codec_costs.SMALL)
    for name in setup.selected(codecs):
        yield name, _forms(codecs[name].build, setup), codecs[name].shape[1:]


@contextlib.contextmanager
def _on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def never_slower(setup: Setup) -> Iterator[Record]:
    """Eager inference: time relative to the original. The control is a second copy of it."""
    every = torch.get_num_threads()
    counts = sorted({1, every}) if setup.device == "cpu" else [every]
    # One call of the largest codec takes seconds, so the codecs may get fewer rounds.
    for cases, batches, least_rounds in ((_classifiers, (1, 8), 5), (_codecs, (1,), 3)):
        for name, forms, shape in cases(setup):
            for batch, threads in itertools.product(batches, counts):
                x = torch.randn(batch, *shape, device=setup.device)
                calls = {key: functools.partial(form, x) for key, form in forms.items()}
                with torch.no_grad(), _on_threads(threads):
                    times = race(calls, setup, 4, least_rounds)
                label = {"model": name, "batch": batch, "threads": threads}
                yield label | against(times, "original")


def training_step(setup: Setup) -> Iterator[Record]:
    """Eager forward and backward at batch 8: time relative to the original, with a control."""
    for name, forms, shape in _classifiers(setup):
        for layout, memory_format in FORMATS.items():
            x = torch.randn(8, *shape).to(setup.device, memory_format=memory_format)
            for form in forms.values():
                form.train().to(memory_format=memory_format)
            steps = {
                key: functools.partial(forward_and_backward, form, x) for key, form in forms.items()
            }
            times = race(steps, setup, 18, least_rounds=5)
            yield {"model": name, "format": layout} | against(times, "original")
