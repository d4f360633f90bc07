"""Public codecs and VAEs, built small, in chunks."""

import copy

import pytest
import torch
from chunk_checks import compared

import fx_samepad
from benchmarks import codec_zoo
from benchmarks.decoder_zoo import Decoding

NARROW = {
    "block_out_channels": (8, 8, 16, 16),
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 4,
}
LTX = {
    "latent_channels": 4,
    "block_out_channels": (8,) * 4,
    "decoder_block_out_channels": (16,) * 4,
    "decoder_layers_per_block": (1,) * 5,
}
MOCHI = {
    "latent_channels": 4,
    "encoder_block_out_channels": (32,) * 4,
    "decoder_block_out_channels": (32,) * 4,
    "layers_per_block": (1,) * 5,
}
BLOCKS = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
}
# Each with its config, its frames, and the ops that may stop its chunks at the full resolution.
VAES = {
    "Tiny": ({"decoder_block_out_channels": (8,) * 4}, (), set()),
    "KL": (NARROW | BLOCKS, (), {"group_norm"}),
    "KLLTXVideo": (LTX, (2,), set()),
    "KLHunyuanVideo": (NARROW, (2,), {"group_norm"}),
    "KLMochi": (MOCHI, (2,), {"group_norm"}),
    "KLCogVideoX": (NARROW, (5,), {"group_norm"}),
    "KLWan": ({"base_dim": 8, "z_dim": 4, "num_res_blocks": 1}, (3,), set()),
}


@pytest.mark.parametrize("name", codec_zoo.CODECS)
def test_a_codec(name):
    build, (batch, channels, length) = codec_zoo.CODECS[name]
    inputs = [torch.randn(batch, channels, n) for n in (4 * length, 5 * length + 1, 7 * length + 2)]
    report = compared(build().eval(), *inputs, chunk_bytes=1000)
    assert report.chunked_ops > 3 and {stop.op for stop in report} <= {"group_norm"}


def test_encodec_with_its_lstm():
    from transformers.models.encodec import modeling_encodec as source

    config = source.EncodecConfig(num_filters=4, hidden_size=8, codebook_dim=8)
    inputs = [torch.randn(1, 1, n) for n in (9000, 12_345, 20_001)]
    report = compared(source.EncodecEncoder(config).eval(), *inputs, dim=None, chunk_bytes=2000)
    assert report.chunked_ops > 40 and not report.stops


@torch.no_grad()
@pytest.mark.parametrize("name", VAES)
def test_a_vae_with_its_decoder_replaced(name):
    config, frames, may_stop = VAES[name]
    model = Decoding(name, **config).eval()
    lean = copy.deepcopy(model)
    lean.vae.decoder = fx_samepad.chunked(lean.vae.decoder, dim=-2, chunk_bytes=30_000)
    for size in ((6, 4), (7, 3), (9, 5)):
        latents = torch.randn(1, 4, *frames, *size)
        result, expected = lean(latents), model(latents)
        torch.testing.assert_close(result, expected, atol=2e-4, rtol=0, check_stride=True)
    report = fx_samepad.explain_chunks(lean.vae.decoder)
    late = {stop.op for stop in report if "mid_block" not in stop.name}
    assert report.chunked_ops > 10 and late == may_stop
