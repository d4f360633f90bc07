"""One padded conv on a large input, in each rank and mode, relative to its symmetric twin."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import fx_samepad

from .footprint import process_peak, saved_bytes
from .layers import with_backward
from .timing import Contenders, Record, Setup, against, race, ratio

CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
KERNELS = {1: 7, 2: 3, 3: 3}
SHAPES = {1: (32, 540_000), 2: (32, 736, 736), 3: (16, 17, 256, 256)}  # 69 to 71 MB
MODES = ("causal zeros", "reflect", "replicate", "circular", "cache")


class Layer(NamedTuple):
    rank: int
    mode: str
    depthwise: bool = False
    memory_format: torch.memory_format = torch.contiguous_format


LAYERS = {f"{rank}-D {mode}": Layer(rank, mode) for rank in CONVS for mode in MODES} | {
    "1-D causal zeros, depthwise": Layer(1, "causal zeros", depthwise=True),
    "2-D reflect, channels-last": Layer(2, "reflect", memory_format=torch.channels_last),
}


class PaddedConv(nn.Module):
    def __init__(self, conv: nn.Module, amounts: tuple[int, ...], mode: str) -> None:
        super().__init__()
        self.conv, self.amounts, self.mode = conv, amounts, mode

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(F.pad(x, self.amounts, self.mode))


class CachedConv(nn.Module):
    """The last frames of an earlier chunk come first. The conv pads the other axes itself."""

    def __init__(self, conv: nn.Module, cache: torch.Tensor) -> None:
        super().__init__()
        self.conv = conv
        self.register_buffer("cache", cache)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(torch.cat([self.cache, x], dim=2))


def _forms(name: str, setup: Setup) -> tuple[dict[str, nn.Module], torch.Tensor]:
    rank, mode, depthwise, memory_format = LAYERS[name]
    torch.manual_seed(0)
    channels, *sizes = SHAPES[rank]
    sizes[-1] //= setup.pick(1, 5)  # a fifth is still large enough for slabs
    half, groups = KERNELS[rank] // 2, channels if depthwise else 1
    conv = functools.partial(CONVS[rank], channels, channels, KERNELS[rank], groups=groups)
    if mode == "cache":
        cache = torch.randn(setup.batch, channels, 2 * half, *sizes[1:])
        model = CachedConv(conv(padding=(0, *[half] * (rank - 1))), cache)
    elif mode == "causal zeros":
        model = PaddedConv(conv(), (*[half, half] * (rank - 1), 2 * half, 0), "constant")
    else:
        model = PaddedConv(conv(), (half, half) * rank, mode)
    place = {"device": setup.device, "memory_format": memory_format}
    model, twin = model.to(**place), conv(padding=half).to(**place)
    x = torch.randn(setup.batch, channels, *sizes).to(**place)
    return {"original": model, "converted": fx_samepad.transform(model), "twin": twin}, x


def _calls(name: str, setup: Setup) -> Contenders:
    forms, x = _forms(name, setup)
    return {key: functools.partial(form, x) for key, form in forms.items()}


def _relative(measure: str, sizes: dict[str, int]) -> Record:
    return {
        f"{measure}: {key}": round(sizes[key] / sizes["twin"], 2)
        for key in ("original", "converted")
    }


def _inference(name: str, setup: Setup) -> Record:
    calls = _calls(name, setup)
    peaks = {key: process_peak(_calls, name, key, setup) for key in calls}
    with torch.no_grad():
        times = against(race(calls, setup, 0, least_rounds=5), "twin")
    return (
        {"twin MB": round(peaks["twin"] / 1e6)}
        | _relative("peak", peaks)
        | {"twin ms": times.pop("twin ms")}
        | {f"time: {key}": value for key, value in times.items()}
    )


def _training(name: str, setup: Setup) -> Record:
    """The input gets a gradient too, as it does inside a network."""
    forms, x = _forms(name, setup)
    x.requires_grad_()
    saved = {key: saved_bytes(form, x) for key, form in forms.items()}
    steps = {
        key: functools.partial(with_backward, functools.partial(form, x), x, *form.parameters())
        for key, form in forms.items()
    }
    times = race(steps, setup, 0, least_rounds=3)
    return _relative("saved", saved) | {
        f"step: {key}": ratio(times[key], times["twin"]) for key in ("original", "converted")
    }


def large_layers(setup: Setup) -> Iterator[Record]:
    """One large layer, relative to the twin: peak and time of inference, and a training step."""
    for name in setup.selected(setup.pick(LAYERS, ["1-D reflect"])):
        yield {"layer": name} | _inference(name, setup) | _training(name, setup)
