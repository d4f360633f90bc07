"""Codecs, vocoders and decoders at the widths that were released, with random weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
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
    time_dim: int | None = None  # of a sound
    tiles: dict[str, int] | None = None  # for a VAE's `enable_tiling`, so that it makes several


def _transformers(family: str, part: str, **config: object) -> nn.Module:
    import transformers

    source = getattr(getattr(transformers.models, family.lower()), f"modeling_{family.lower()}")
    return getattr(source, family + part)(getattr(transformers, f"{family}Config")(**config))


def hifi_gan() -> nn.Module:
    """Its default weights are so small that the output would not depend on the input."""
    import transformers

    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(initializer_range=0.05))


class EDSR(nn.Module):
    """The baseline of Lim et al. (2017) for 4x super-resolution: 16 blocks of 64 channels."""

    def __init__(self, width: int = 64, depth: int = 16) -> None:
        super().__init__()
        conv = functools.partial(nn.Conv2d, kernel_size=3, padding=1)
        self.head, self.join = conv(3, width), conv(width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(width, width), nn.ReLU(inplace=True), conv(width, width))
            for _ in range(depth)
        )
        doublings = [[conv(width, 4 * width), nn.PixelShuffle(2)] for _ in range(2)]
        self.tail = nn.Sequential(*doublings[0], *doublings[1], conv(width, 3))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = features = self.head(image)
        for block in self.blocks:
            x = x + block(x)
        return self.tail(self.join(x) + features)


def _codec(family: str, part: str, shape: tuple[int, ...], **config: object) -> Workload:
    return Workload(functools.partial(_transformers, family, part, **config), shape, time_dim=-1)


def _vae(name: str, shape: tuple[int, ...], tiles: dict[str, int], **config: object) -> Workload:
    return Workload(functools.partial(Decoding, name, **config), shape, tiles=tiles)


def _tiles(size: int, stride: int) -> dict[str, int]:
    settings = {"min": size, "stride": stride}
    sides = ("height", "width")
    return {f"tile_sample_{key}_{side}": n for key, n in settings.items() for side in sides}


STABLE_DIFFUSION = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "sample_size": 256,  # of a tile
}
COG_TILES = {"tile_sample_min_height": 96, "tile_sample_min_width": 160}

WORKLOADS = {
    "Encodec encoder, 60 s": _codec("Encodec", "Encoder", (1, 1, 60 * 24_000)),
    "Encodec decoder, 60 s": _codec("Encodec", "Decoder", (1, 128, 60 * 75)),
    "Mimi encoder, 30 s": _codec("Mimi", "Encoder", (1, 1, 30 * 24_000)),
    "Mimi decoder, 30 s": _codec("Mimi", "Decoder", (1, 512, 30 * 25)),
    "DAC encoder, 15 s": _codec("Dac", "Encoder", (1, 1, 15 * 44_100)),
    "DAC decoder, 15 s": _codec("Dac", "Decoder", (1, 1024, 15 * 86)),
    "HiFi-GAN, 40 s": Workload(hifi_gan, (1, 2500, 80), time_dim=1),
    "TAESD, 1024x1024": _vae("Tiny", (1, 4, 128, 128), {}),
    "EDSR, 270x480": Workload(EDSR, (1, 3, 270, 480)),
    "LTX-Video, 17x512x512": _vae("KLLTXVideo", (1, 128, 3, 16, 16), _tiles(256, 224)),
    "Stable Diffusion, 512x512": _vae("KL", (1, 4, 64, 64), {}, **STABLE_DIFFUSION),
    "HunyuanVideo, 5x128x256": _vae("KLHunyuanVideo", (1, 16, 2, 16, 32), _tiles(128, 96)),
    "Mochi, 7x128x256": _vae("KLMochi", (1, 12, 2, 16, 32), _tiles(128, 96)),
    "CogVideoX, 9x128x256": _vae("KLCogVideoX", (1, 16, 3, 16, 32), COG_TILES),
    "Wan, 9x128x256": _vae("KLWan", (1, 16, 3, 16, 32), _tiles(128, 96)),
}
_NARROW = {"decoder_block_out_channels": (8,) * 4, "num_decoder_blocks": (1,) * 4}
QUICK = {
    "Mimi decoder, 1 s": _codec("Mimi", "Decoder", (1, 512, 25), upsampling_ratios=[8, 6]),
    "TAESD, 576x576": _vae("Tiny", (1, 4, 72, 72), {}, **_NARROW),
}
