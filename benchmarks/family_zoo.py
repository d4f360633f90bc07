"""Families of audio, image and video models that pad a copy: the real classes, whole and tiny."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from .codec_zoo import RATIOS, WanVae


class Family(NamedTuple):
    """Audio has an open length, and the others an open height and width."""

    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    step: int = 1  # its open sizes are multiples of this
    indices: int = 0  # it takes integers below this

    @property
    def open_dims(self) -> range:
        rank = len(self.shape)
        return range(rank - (2 if rank > 3 else 1), rank)

    def example(self, steps: int = 0) -> torch.Tensor:
        """Each further open axis grows by one step more, so that height and width differ."""
        shape = list(self.shape)
        for index, dim in enumerate(self.open_dims):
            shape[dim] += self.step * (steps + index if steps else 0)
        return torch.randint(self.indices, shape) if self.indices else torch.randn(shape)


class Through(nn.Module):
    """Some parts of a model, one after the other, as a module of one tensor."""

    def __init__(self, model: nn.Module, *parts: str) -> None:
        super().__init__()
        self.model, self.parts = model, parts

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for part in self.parts:
            result = getattr(self.model, part)(x)
            x = result if isinstance(result, torch.Tensor) else result[0]
        return x


class Vae(nn.Module):
    def __init__(self, name: str, **config: object) -> None:
        import diffusers

        super().__init__()
        self.vae = getattr(diffusers, f"AutoencoderKL{name}")(**config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(self.vae.encode(x).latent_dist.mode()).sample


def _transformers(model: str, config: str, **settings: object) -> nn.Module:
    import transformers

    return getattr(transformers, model)(getattr(transformers, config)(**settings))


def encodec() -> nn.Module:
    sizes = {"hidden_size": 8, "codebook_dim": 8, "codebook_size": 16, "num_filters": 4}
    return _transformers("EncodecModel", "EncodecConfig", upsampling_ratios=RATIOS, **sizes)


def mimi() -> nn.Module:
    sizes = {"hidden_size": 8, "num_filters": 4, "intermediate_size": 8, "upsample_groups": 8}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    codes = {"codebook_dim": 8, "codebook_size": 16, "num_quantizers": 2}
    codes["vector_quantization_hidden_dimension"] = 8
    settings = sizes | heads | codes
    return _transformers("MimiModel", "MimiConfig", upsampling_ratios=RATIOS, **settings)


def dac() -> nn.Module:
    sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "codebook_size": 16}
    return _transformers(
        "DacModel", "DacConfig", downsampling_ratios=[2, 4], n_codebooks=2, **sizes
    )


def vibevoice() -> nn.Module:
    name = "VibeVoiceAcousticTokenizer"
    sizes = {"hidden_size": 8, "num_filters": 4, "downsampling_ratios": [2, 3], "depths": [1, 1, 1]}
    return _transformers(
        f"{name}Model", f"{name}Config", initializer_range=0.3, vae_std=0.0, **sizes
    )


def code2wav() -> nn.Module:
    from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as source

    sizes = {"hidden_size": 8, "intermediate_size": 8, "decoder_dim": 16, "codebook_size": 16}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = source.Qwen3OmniMoeCode2WavConfig(
        num_quantizers=2, upsample_rates=(3, 2), initializer_range=0.3, **sizes, **heads
    )
    return source.Qwen3OmniMoeCode2Wav(config)


def bigvgan() -> nn.Module:
    from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as source

    config = source.Qwen2_5OmniBigVGANConfig(
        mel_dim=4,
        upsample_initial_channel=16,
        upsample_rates=RATIOS,
        upsample_kernel_sizes=[7, 4],
        initializer_range=0.1,
    )
    return source.Qwen2_5OmniToken2WavBigVGANModel(config)


class Ecapa(nn.Module):
    """It takes time before the channels."""

    def __init__(self) -> None:
        from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as source

        super().__init__()
        config = source.Qwen2_5OmniDiTConfig(mel_dim=4, enc_channels=[8, 8, 8, 8, 24])
        self.model = source.ECAPA_TimeDelayNet(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x.transpose(1, 2))


def hdemucs() -> nn.Module:
    from torchaudio.models import HDemucs

    return HDemucs(["voice"], channels=8, nfft=256, depth=4, norm_groups=1, dconv_depth=1)


def emu3() -> nn.Module:
    """Its norms have 32 groups."""
    sizes = {"base_channels": 32, "hidden_size": 32, "channel_multiplier": [1, 1, 1]}
    model = _transformers(
        "Emu3VQVAE", "Emu3VQVAEConfig", num_res_blocks=1, codebook_size=16, **sizes
    )
    return model.encoder


def mamba(name: str, **settings: object) -> nn.Module:
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "use_cache": False}
    return _transformers(f"{name}Model", f"{name}Config", state_size=4, **sizes, **settings)


def wav2vec2() -> nn.Module:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    convs = {"conv_dim": [4, 4], "conv_stride": [3, 2], "conv_kernel": [5, 3]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    settings = sizes | convs | positions
    return _transformers("Wav2Vec2Model", "Wav2Vec2Config", num_hidden_layers=1, **settings)


def moonshine() -> nn.Module:
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8}
    layers = {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
    heads = {"encoder_num_attention_heads": 2, "decoder_num_attention_heads": 2}
    return _transformers("MoonshineModel", "MoonshineConfig", **sizes, **layers, **heads).encoder


TINY = {"block_out_channels": (4, 4, 4, 4), "layers_per_block": 1, "norm_num_groups": 2}


def image_vae() -> nn.Module:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4}
    return Vae("", up_block_types=("UpDecoderBlock2D",) * 4, **blocks, **TINY)


def mochi() -> nn.Module:
    """Its norms have 32 groups."""
    widths = dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (32,) * 4)
    return Vae("Mochi", layers_per_block=(1,) * 5, add_attention_block=(False,) * 5, **widths)


def ltx_video() -> nn.Module:
    widths = dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (8,) * 4)
    layers = dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1,) * 5)
    return Vae("LTXVideo", latent_channels=4, patch_size=1, **widths, **layers)


SOUND, CLIP = (1, 1, 200), (1, 3, 9, 24, 32)
FAMILIES = {
    "Encodec": Family(lambda: Through(encodec(), "encoder", "decoder"), SOUND),
    "Mimi": Family(mimi, SOUND),
    "DAC": Family(dac, SOUND),
    "VibeVoice's tokenizer": Family(vibevoice, SOUND),
    "Qwen3-Omni's code2wav": Family(code2wav, (1, 2, 20), indices=16),
    "Qwen2.5-Omni's BigVGAN": Family(bigvgan, (1, 4, 20)),
    "Qwen2.5-Omni's ECAPA": Family(Ecapa, (1, 4, 40)),
    "HDemucs": Family(hdemucs, (1, 2, 1001)),
    "wav2vec2": Family(wav2vec2, (1, 200)),
    "Moonshine's encoder": Family(moonshine, (1, 4000)),
    "Mamba": Family(lambda: mamba("Mamba"), (1, 10), indices=16),
    "Mamba2": Family(
        lambda: mamba("Mamba2", num_heads=2, head_dim=8, n_groups=1, chunk_size=4),
        (1, 10),
        indices=16,
    ),
    "AutoencoderKL": Family(image_vae, (1, 3, 24, 32), step=8),
    "Emu3's encoder": Family(emu3, (1, 4, 3, 24, 32), step=4),
    "Wan": Family(WanVae, CLIP, step=8),
    "CogVideoX": Family(lambda: Vae("CogVideoX", latent_channels=4, **TINY), CLIP, step=8),
    "HunyuanVideo": Family(lambda: Vae("HunyuanVideo", latent_channels=4, **TINY), CLIP, step=8),
    "Mochi": Family(mochi, (1, 3, 7, 24, 32), step=8),
    "LTX-Video": Family(ltx_video, CLIP, step=8),
    "EasyAnimate": Family(lambda: Vae("Magvit", latent_channels=4, **TINY), CLIP, step=8),
}
