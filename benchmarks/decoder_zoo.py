"""Codecs, vocoders and decoders at the widths that were released, with random weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Decoding(nn.Module):
    """A VAE's own `decode`, with whatever caches it uses."""

    def __init__(self, name: str, **config: object) -> None:
        import diffusers

        super().__init__()
        self.vae = getattr(diffusers, f"Autoencoder{name}")(**config)
        self.vae.encoder = None

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(latents).sample


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of an input
    is_sound: bool = False
    time_dim: int = -1
    tiles: dict[str, int] | None = None  # settings of a VAE under which this input has several


def _transformers(family: str, part: str, **config: object) -> nn.Module:
    import transformers

    source = getattr(getattr(transformers.models, family.lower()), f"modeling_{family.lower()}")
    return getattr(source, family + part)(getattr(transformers, f"{family}Config")(**config))


def hifi_gan() -> nn.Module:
    """Its default weights are so small that the output would not depend on the input."""
    import transformers

    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(initializer_range=0.05))


class SuperResolution(nn.Module):
    """The layout of Real-ESRGAN's compact model for video: 16 convs of 64 channels, and 4x."""

    def __init__(self, width: int = 64, depth: int = 16, scale: int = 4) -> None:
        super().__init__()
        self.scale, self.body = scale, nn.Sequential()
        for channels in [3] + [width] * depth:
            self.body.extend([nn.Conv2d(channels, width, 3, padding=1), nn.PReLU(width)])
        self.body.extend([nn.Conv2d(width, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale)])

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.body(image) + F.interpolate(image, scale_factor=self.scale)


def stable_diffusion() -> nn.Module:
    return Decoding(
        "KL",
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )


def _codec(family: str, part: str, shape: tuple[int, ...], **config: object) -> Workload:
    return Workload(functools.partial(_transformers, family, part, **config), shape, is_sound=True)


def _vae(name: str, shape: tuple[int, ...], **config: object) -> Workload:
    return Workload(functools.partial(Decoding, name, **config), shape)


WORKLOADS = {
    "Encodec encoder, 60 s": _codec("Encodec", "Encoder", (1, 1, 60 * 24_000)),
    "Encodec decoder, 60 s": _codec("Encodec", "Decoder", (1, 128, 60 * 75)),
    "Mimi encoder, 30 s": _codec("Mimi", "Encoder", (1, 1, 30 * 24_000)),
    "Mimi decoder, 30 s": _codec("Mimi", "Decoder", (1, 512, 30 * 25)),
    "DAC encoder, 15 s": _codec("Dac", "Encoder", (1, 1, 15 * 44_100)),
    "DAC decoder, 15 s": _codec("Dac", "Decoder", (1, 1024, 15 * 86)),
    "HiFi-GAN, 60 s": Workload(hifi_gan, (1, 3750, 80), is_sound=True, time_dim=1),
    "TAESD, 1024x1024": _vae("Tiny", (1, 4, 128, 128)),
    "Super-resolution, 720x1280": Workload(SuperResolution, (1, 3, 720, 1280)),
    "LTX-Video, 25x512x768": _vae("KLLTXVideo", (1, 128, 4, 16, 24)),
    "Stable Diffusion, 512x512": Workload(stable_diffusion, (1, 4, 64, 64)),
    "HunyuanVideo, 5x128x256": _vae("KLHunyuanVideo", (1, 16, 2, 16, 32)),
    "Mochi, 7x128x256": _vae("KLMochi", (1, 12, 2, 16, 32)),
    "CogVideoX, 9x128x256": _vae("KLCogVideoX", (1, 16, 3, 16, 32)),
    "Wan, 9x128x256": _vae("KLWan", (1, 16, 3, 16, 32)),
}
