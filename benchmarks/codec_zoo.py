"""Audio codecs and video VAEs: the real classes, tiny unless a width is given."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

RATIOS = [3, 2]


class Codec(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of an input


def encodec(part: str, width: int = 4, ratios: list[int] = RATIOS, **options) -> nn.Module:
    """Without its LSTM, which torch unrolls and so exports at one length only."""
    from transformers.models.encodec import modeling_encodec as source

    options = {"hidden_size": 8, "codebook_dim": 8, "num_lstm_layers": 1} | options
    config = source.EncodecConfig(num_filters=width, upsampling_ratios=ratios, **options)
    model = getattr(source, f"Encodec{part}")(config)
    for index, layer in enumerate(model.layers):
        if isinstance(layer, source.EncodecLSTM):
            model.layers[index] = nn.Identity()
    return model


def mimi(part: str, ratios: list[int] = RATIOS, **options) -> nn.Module:
    from transformers.models.mimi import modeling_mimi as source

    config = source.MimiConfig(num_filters=4, hidden_size=8, upsampling_ratios=ratios, **options)
    return getattr(source, f"Mimi{part}")(config)


def seanet(part: str, **options) -> nn.Module:
    from encodec import modules

    options = {"dimension": 8, "n_filters": 4, "ratios": RATIOS, "lstm": 0} | options
    return getattr(modules, f"SEANet{part}")(**options)


def dac(part: str) -> nn.Module:
    from transformers.models.dac import modeling_dac as source

    config = source.DacConfig(
        encoder_hidden_size=4, decoder_hidden_size=16, downsampling_ratios=[2, 4]
    )
    return getattr(source, f"Dac{part}")(config)


def bigvgan_filters() -> nn.Module:
    from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as source

    return nn.Sequential(
        source.Qwen2_5OmniUpSample1d(2, 12), nn.Tanh(), source.Qwen2_5OmniDownSample1d(2, 12)
    )


def image_vae(widths: tuple[int, ...] = (4, 4, 8), groups: int = 2) -> nn.Module:
    """The encoder of diffusers' AutoencoderKL."""
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        norm_num_groups=groups,
    ).encoder


class WanVae(nn.Module):
    """It encodes and decodes a video in chunks of frames, with a cache for each convolution."""

    def __init__(self, width: int = 4) -> None:
        from diffusers import AutoencoderKLWan

        super().__init__()
        self.vae = AutoencoderKLWan(
            base_dim=width, z_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1
        )

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(self.vae.encode(video).latent_dist.mode()).sample


class _ConstantPad(nn.Module):
    def __init__(self, wrapper: nn.Module) -> None:
        super().__init__()
        self.conv, self.mode = wrapper.conv, wrapper.pad_mode
        conv = next(part for part in wrapper.modules() if isinstance(part, nn.Conv1d))
        self.cells = (conv.kernel_size[0] - 1) * conv.dilation[0] + 1 - conv.stride[0]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(nn.functional.pad(x, (self.cells, 0), self.mode))


def with_constant_pads(codec: nn.Module) -> nn.Module:
    """Make a causal encoder its twin, which does not pad to a whole number of frames."""
    for path, part in list(codec.named_modules()):
        if hasattr(part, "pad_mode"):
            codec.set_submodule(path, _ConstantPad(part))
    return codec


CENTRED = {"use_causal_conv": False, "norm_type": "time_group_norm"}
SOUND, LATENTS = (2, 1, 96), (2, 8, 16)
CODECS = {
    "Encodec encoder, causal": Codec(lambda: encodec("Encoder"), SOUND),
    "Encodec decoder, causal": Codec(lambda: encodec("Decoder"), LATENTS),
    "Encodec encoder, centred": Codec(lambda: encodec("Encoder", **CENTRED), SOUND),
    "Encodec decoder, centred": Codec(lambda: encodec("Decoder", **CENTRED), LATENTS),
    "Mimi encoder": Codec(lambda: mimi("Encoder"), SOUND),
    "Mimi decoder": Codec(lambda: mimi("Decoder"), LATENTS),
    "SEANet encoder": Codec(lambda: seanet("Encoder"), SOUND),
    "SEANet decoder": Codec(lambda: seanet("Decoder"), LATENTS),
    "SEANet encoder, causal": Codec(lambda: seanet("Encoder", causal=True), SOUND),
    "SEANet decoder, causal": Codec(lambda: seanet("Decoder", causal=True), LATENTS),
    "DAC encoder": Codec(lambda: dac("Encoder"), SOUND),
    "DAC decoder": Codec(lambda: dac("Decoder"), (2, 16, 16)),
    "BigVGAN filters": Codec(bigvgan_filters, (2, 3, 16)),
}
VAES = {
    "AutoencoderKL encoder": Codec(image_vae, (1, 3, 16, 16)),
    "Wan VAE": Codec(WanVae, (1, 3, 9, 16, 16)),
}
