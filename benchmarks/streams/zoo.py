"""The models that are streamed, each with a chunk of about 80 ms, and with random weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..decoder_zoo import _transformers, hifi_gan


class TemporalBlock(nn.Module):
    """Two causal convs and a residual. Each conv pads both sides, and its end is cut off."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv1d(width, width, 3, padding=2 * dilation, dilation=dilation) for _ in range(2)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for conv in self.convs:
            y = conv(y)[..., : -conv.padding[0]].relu()
        return (x + y).relu()


def tcn(features: int = 80, width: int = 256, depth: int = 6) -> nn.Module:
    """A TCN after Bai et al. (2018), for frames of 10 ms."""
    blocks = (TemporalBlock(width, 2**level) for level in range(depth))
    return nn.Sequential(nn.Conv1d(features, width, 1), *blocks)


def _encodec_without_lstm(part: str) -> nn.Module:
    model = _transformers("Encodec", part)
    model.layers = nn.ModuleList(layer for layer in model.layers if not hasattr(layer, "lstm"))
    return model


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of a chunk
    dim: int = -1  # of time in a chunk; in a result, it is the last
    timed_steps: int = 200
    is_compiled: bool = False  # whether inductor takes part, which is slow to start

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().eval()

    def signal(self, chunks: int) -> torch.Tensor:
        """A random input of so many chunks."""
        shape = list(self.shape)
        shape[self.dim] *= chunks
        return torch.randn(shape)


def _codec(family: str, part: str, **config: object) -> Callable[[], nn.Module]:
    return functools.partial(_transformers, family, part, **config)


# Encodec and Mimi are at 24 kHz, DAC at 44.1 kHz with a stride of 512, and HiFi-GAN has 62.5
# frames a second.
RELEASED = {
    "Encodec encoder": Workload(_codec("Encodec", "Encoder"), (1, 1, 1920)),
    "Encodec decoder": Workload(_codec("Encodec", "Decoder"), (1, 128, 6)),
    "Mimi encoder": Workload(_codec("Mimi", "Encoder"), (1, 1, 1920), is_compiled=True),
    "Mimi decoder": Workload(_codec("Mimi", "Decoder"), (1, 512, 2), is_compiled=True),
    "DAC encoder": Workload(_codec("Dac", "Encoder"), (1, 1, 7 * 512), timed_steps=30),
    "DAC decoder": Workload(_codec("Dac", "Decoder"), (1, 1024, 7), timed_steps=30),
    "HiFi-GAN": Workload(hifi_gan, (1, 5, 80), dim=1, timed_steps=50),
    "TCN": Workload(tcn, (1, 80, 8)),
}

# No window is exact behind an LSTM, so Encodec is also timed without it.
TIMED = RELEASED | {
    f"Encodec {part.lower()}, no LSTM": RELEASED[f"Encodec {part.lower()}"]._replace(
        build=functools.partial(_encodec_without_lstm, part)
    )
    for part in ("Encoder", "Decoder")
}

# At its real width, DAC takes over a minute for a long run in each runtime.
DEPLOYED = {name: workload for name, workload in RELEASED.items() if "DAC" not in name} | {
    "DAC encoder, 1/8 width": Workload(
        _codec("Dac", "Encoder", encoder_hidden_size=8), (1, 1, 7 * 512)
    ),
    "DAC decoder, 1/16 width": Workload(
        _codec("Dac", "Decoder", decoder_hidden_size=96), (1, 1024, 7)
    ),
}

_TINY = {"num_filters": 4, "hidden_size": 16, "upsampling_ratios": [4]}
QUICK = {"Mimi encoder, tiny": Workload(_codec("Mimi", "Encoder", **_TINY), (1, 1, 16))}
