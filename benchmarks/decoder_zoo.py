"""Video decoders, narrow and with one layer in each block, and Encodec as it was released."""

import torch
from torch import nn

from .codec_zoo import Codec

NARROW = {
    "block_out_channels": (16, 16, 32, 32),
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 4,
}


class Decoding(nn.Module):
    """A VAE's own `decode`, with whatever chunks and caches it uses."""

    def __init__(self, name: str, **config: object) -> None:
        import diffusers

        super().__init__()
        self.vae = getattr(diffusers, f"AutoencoderKL{name}")(**config)

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(latents).sample


def hunyuan_video() -> nn.Module:
    return Decoding("HunyuanVideo", mid_block_add_attention=False, **NARROW)


def mochi() -> nn.Module:
    """Its norms have 32 groups, so it can be no narrower."""
    return Decoding(
        "Mochi",
        encoder_block_out_channels=(32, 32, 32, 32),
        decoder_block_out_channels=(32, 32, 64, 64),
        layers_per_block=(1,) * 5,
        add_attention_block=(False,) * 5,
    )


def ltx_video() -> nn.Module:
    """Its last conv has 48 outputs, which would set the peak of a narrower model."""
    return Decoding(
        "LTXVideo",
        latent_channels=16,
        block_out_channels=(8,) * 4,
        decoder_block_out_channels=(48,) * 4,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
    )


def wan() -> nn.Module:
    """No option removes the attention of its middle block, which sees only the latents' size."""
    return Decoding("Wan", base_dim=16, z_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1)


def cogvideox() -> nn.Module:
    return Decoding("CogVideoX", **NARROW)


def encodec(part: str) -> nn.Module:
    """The default config is that of the 24 kHz model, with its LSTM."""
    from transformers.models.encodec import modeling_encodec as source

    return getattr(source, f"Encodec{part}")(source.EncodecConfig())


DECODERS = {
    "HunyuanVideo, 9 frames of 320x320": Codec(hunyuan_video, (1, 4, 3, 40, 40)),
    "Mochi, 7 frames of 224x224": Codec(mochi, (1, 12, 2, 28, 28)),
    "LTX-Video, 17 frames of 512x512": Codec(ltx_video, (1, 16, 3, 16, 16)),
    # Tall, since torch runs a 3-D conv with few channels and few rows on a far slower kernel.
    "Wan, 9 frames of 896x224": Codec(wan, (1, 4, 3, 112, 28)),
    "CogVideoX, 9 frames of 320x320": Codec(cogvideox, (1, 4, 3, 40, 40)),
    "Encodec encoder, 60 s": Codec(lambda: encodec("Encoder"), (1, 1, 60 * 24_000)),
    "Encodec decoder, 60 s": Codec(lambda: encodec("Decoder"), (1, 128, 60 * 75)),
}
SMALL = {"Wan, 5 frames of 32x32": Codec(wan, (1, 4, 2, 4, 4))}
