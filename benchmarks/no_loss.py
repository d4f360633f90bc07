"""Models that have little to gain from a conversion, and must lose nothing by it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch import nn

import fx_samepad

from . import codec_costs, zoo
from .footprint import peak_bytes
from .layers import with_backward
from .models import FORMATS, NAMES, SMALL, forward_and_backward
from .timing import Contenders, Record, Setup, against, on_threads, race, thread_counts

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


def _peak(calls: Contenders) -> Record:
    """The converted model's peak of tensor memory, relative to the original's."""
    return {"peak": round(peak_bytes(calls["converted"]) / peak_bytes(calls["original"]), 3)}


def never_slower(setup: Setup) -> Iterator[Record]:
    """Eager inference: time and peak relative to the original. The control is a copy of it."""
    counts = thread_counts(setup)
    # One call of the largest codec takes seconds, so the codecs may get fewer rounds.
    for cases, batches, least_rounds in ((_classifiers, (1, 8), 5), (_codecs, (1,), 3)):
        for name, forms, shape in cases(setup):
            for batch, threads in itertools.product(batches, counts):
                x = torch.randn(batch, *shape, device=setup.device)
                calls = {key: functools.partial(form, x) for key, form in forms.items()}
                with torch.no_grad(), on_threads(threads):
                    times = race(calls, setup, 4, least_rounds)
                    peak = _peak(calls)
                label = {"model": name, "batch": batch, "threads": threads}
                yield label | against(times, "original") | peak


def training_step(setup: Setup) -> Iterator[Record]:
    """Eager forward and backward at batch 8: time and peak relative to the original."""
    for name, forms, shape in _classifiers(setup):
        for layout, memory_format in FORMATS.items():
            x = torch.randn(8, *shape).to(setup.device, memory_format=memory_format)
            for form in forms.values():
                form.train().to(memory_format=memory_format)
            steps = {
                key: functools.partial(forward_and_backward, form, x) for key, form in forms.items()
            }
            times = race(steps, setup, 18, least_rounds=5)
            yield {"model": name, "format": layout} | against(times, "original") | _peak(steps)


class Wrapper(NamedTuple):
    """A subclass of a conv that pads, and so becomes a layer. Every axis has the same pad."""

    rank: int
    kernel: int
    stride: int
    pad: tuple[int, int]
    is_depthwise: bool

    def build(self) -> nn.Module:
        amounts = self.pad * self.rank

        class Padded(getattr(nn, f"Conv{self.rank}d")):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return super().forward(F.pad(x, amounts))

        groups = _CHANNELS if self.is_depthwise else 1
        return Padded(_CHANNELS, _CHANNELS, self.kernel, self.stride, groups=groups)


_CHANNELS = 32
# A small input and a large one, as the batch and the sizes.
_SIZES = {
    1: [(1, 256), (4, 32_768)],
    2: [(1, 16, 16), (4, 160, 160)],
    3: [(1, 4, 8, 8), (2, 16, 48, 48)],
}
_WINDOWS = {
    "1-D causal": (1, 4, 1, (3, 0)),
    "1-D causal, stride 2": (1, 4, 2, (2, 0)),
    "1-D symmetric, kernel 7": (1, 7, 1, (3, 3)),
    "1-D symmetric, kernel 31": (1, 31, 1, (15, 15)),
    "2-D causal": (2, 3, 1, (2, 0)),
    "2-D same, stride 2": (2, 3, 2, (0, 1)),
    "3-D causal": (3, 3, 1, (2, 0)),
    "3-D same, stride 2": (3, 3, 2, (0, 1)),
    "3-D symmetric": (3, 3, 1, (1, 1)),
}
WRAPPERS = {
    f"{name}, {kind}": Wrapper(*window, kind == "depthwise")
    for name, window in _WINDOWS.items()
    for kind in ("dense", "depthwise")
}


def _inputs(rank: int, setup: Setup) -> Iterator[tuple[Record, torch.Tensor]]:
    for size, (batch, *sizes) in zip(("small", "large"), _SIZES[rank], strict=True):
        x = torch.randn(batch, _CHANNELS, *sizes, device=setup.device)
        yield {"input": size, "format": "contiguous"}, x
        channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
        yield {"input": size, "format": "channels_last"}, channels_last


def _call(form: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """With gradients on, the input gets one too, as it does inside a network."""
    if not torch.is_grad_enabled():
        return form(x)
    return with_backward(functools.partial(form, x), x, form.weight)


def wrappers(setup: Setup) -> Iterator[Record]:
    """One wrapper that becomes a layer: time and peak relative to the original, with a control."""
    for name in setup.selected(setup.pick(WRAPPERS, ["1-D causal, depthwise"])):
        forms = _forms(WRAPPERS[name].build, setup)
        for (label, x), trains in itertools.product(
            _inputs(WRAPPERS[name].rank, setup), (False, True)
        ):
            x = x.detach().requires_grad_(trains)
            calls = {key: functools.partial(_call, form, x) for key, form in forms.items()}
            with torch.set_grad_enabled(trains):
                measured = against(race(calls, setup, 0.3), "original") | _peak(calls)
            yield {"wrapper": name} | label | {"trains": trains} | measured
