"""What a training step saves for backward under inductor, relative to the symmetric twin."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

import fx_samepad

from . import zoo
from .footprint import saved_bytes
from .timing import Record, Setup

Case = tuple[nn.Module, nn.Module, tuple[int, ...]]  # a model, its twin, and their input's shape
CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
SHAPES = {1: (4, 32, 4096), 2: (4, 32, 64, 64), 3: (2, 16, 17, 48, 48)}


class Residual(nn.Module):
    """A conv behind a ReLU and a pad. With no `mode`, the conv pads both sides with zeros."""

    def __init__(self, rank: int, channels: int, mode: str | None) -> None:
        super().__init__()
        self.conv = CONVS[rank](channels, channels, 3, padding=0 if mode else 1)
        self.mode, self.sides = mode, (1, 1) * (rank - 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x.relu()
        if self.mode == "first frame":
            y = F.pad(torch.cat([y[:, :, :1].repeat(1, 1, 2, 1, 1), y], 2), self.sides)
        elif self.mode:
            y = F.pad(y, (*self.sides, 2, 0), self.mode)
        return x + self.conv(y)


def _stack(rank: int, mode: str) -> Case:
    shape = SHAPES[rank]
    model, twin = (
        nn.Sequential(*(Residual(rank, shape[1], each) for _ in range(4))) for each in (mode, None)
    )
    return model, twin, shape


def _classifier(name: str) -> Case:
    return *zoo.with_twin(name), (2, 3, 224, 224)


CASES: dict[str, Callable[[], Case]] = {
    "1-D causal zeros": functools.partial(_stack, 1, "constant"),
    "1-D reflect": functools.partial(_stack, 1, "reflect"),
    "2-D reflect": functools.partial(_stack, 2, "reflect"),
    "2-D circular": functools.partial(_stack, 2, "circular"),
    "3-D replicate": functools.partial(_stack, 3, "replicate"),
    "3-D first frame, by cat": functools.partial(_stack, 3, "first frame"),
    "tf_efficientnet_lite0": functools.partial(_classifier, "tf_efficientnet_lite0"),
}


def saved_for_backward(setup: Setup) -> Iterator[Record]:
    """Bytes saved for backward, weights aside, relative to the twin under `torch.compile`."""
    for name in setup.selected(setup.pick(CASES, ["1-D reflect"])):
        model, twin, shape = CASES[name]()
        model, twin = (form.train().to(setup.device) for form in (model, twin))
        x = torch.randn(shape, device=setup.device)
        torch.compiler.reset()
        forms = {
            "torch.compile": torch.compile(model, dynamic=False),
            "fx_samepad.compile": fx_samepad.compile(model, dynamic=False),
        }
        base = saved_bytes(torch.compile(twin, dynamic=False), x)
        ratios = {key: round(saved_bytes(form, x) / base, 3) for key, form in forms.items()}
        yield {"model": name, "twin MB": round(base / 1e6, 1)} | ratios
