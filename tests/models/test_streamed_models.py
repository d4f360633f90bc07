"""Public codecs, vocoders and video decoders stream as they are, and their steps export."""

import functools

import diffusers
import onnxruntime
import pytest
import torch
import transformers
from stream_checks import assert_near, assert_pushes, assert_steps, nested
from torch.utils._pytree import tree_leaves
from transformers.models.dac import modeling_dac as dac
from transformers.models.encodec import modeling_encodec as encodec
from transformers.models.mimi import modeling_mimi as mimi

import fx_samepad
from benchmarks import converters

SEANET = {"num_filters": 4, "hidden_size": 16, "upsampling_ratios": [5, 4, 2]}
ENCODEC = functools.partial(transformers.EncodecConfig, codebook_dim=16, **SEANET)
MIMI = functools.partial(transformers.MimiConfig, upsample_groups=16, **SEANET)
DAC = functools.partial(
    transformers.DacConfig,
    encoder_hidden_size=4,
    decoder_hidden_size=32,
    downsampling_ratios=[2, 4],
)


def hifi_gan():
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=32, initializer_range=0.1)
    return transformers.SpeechT5HifiGan(config)


# Each with the shape of a chunk, and its axis.
MODELS = {
    "Encodec's encoder": (lambda: encodec.EncodecEncoder(ENCODEC()), (1, 1, 120), -1),
    "Encodec's decoder": (lambda: encodec.EncodecDecoder(ENCODEC()), (1, 16, 3), -1),
    "a centred encoder": (
        lambda: encodec.EncodecEncoder(ENCODEC(use_causal_conv=False)),
        (2, 1, 120),
        -1,
    ),
    "Mimi's encoder": (lambda: mimi.MimiEncoder(MIMI()), (1, 1, 80), -1),
    "Mimi's decoder": (lambda: mimi.MimiDecoder(MIMI()), (1, 16, 1), -1),
    "DAC's encoder": (lambda: dac.DacEncoder(DAC()), (1, 1, 32), -1),
    "DAC's decoder": (lambda: dac.DacDecoder(DAC()), (1, DAC().hidden_size, 4), -1),
    "HiFi-GAN": (hifi_gan, (1, 4, 80), 1),
}


def drawn(shape, dim, length):
    shape = list(shape)
    shape[dim] = length
    return torch.randn(shape)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_streams_unchanged(name):
    build, shape, dim = MODELS[name]
    model, chunk = build().eval(), shape[dim]
    stream = fx_samepad.stream(model, (torch.randn(shape),), dim=dim)
    for length in (chunk, 11 * chunk + 1):
        assert_pushes(stream, model, drawn(shape, dim, length), chunk // 2 + 1, dim, -1)
    assert assert_steps(stream, model, drawn(shape, dim, 16 * chunk), chunk, dim, -1) > 10


@torch.no_grad()
def test_a_stream_goes_on_past_the_greatest_size_of_its_proof():
    model = mimi.MimiConv1d(MIMI(), 1, 1, kernel_size=10, stride=5).eval()
    stream, piece = fx_samepad.stream(model, (torch.randn(1, 1, 5),)), torch.randn(1, 1, 5 * 2**18)
    for _ in range(13):
        stream.push(piece)
    ending = torch.cat([stream.push(piece[..., :23]), stream.finish()], -1)
    assert 13 * piece.size(-1) > 2**24
    assert_near([ending], [model(torch.cat([piece[..., -10:], piece[..., :23]], -1))[..., 2:]])


def test_a_causal_video_decoder_streams_frame_by_frame():
    widths = {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4}
    depths = {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4, decoder_causal=True, **widths, **depths
    )
    model, latents = vae.decoder.eval(), torch.randn(1, 4, 4, 2, 2)
    stream = fx_samepad.stream(model, (latents[:, :, :1],), dim=2)
    assert stream.push(latents[:, :, :1]).size(2) == 1
    assert_pushes(stream, model, latents, 1, dim=2)
    assert assert_steps(stream, model, latents, 1, dim=2) == 25


@pytest.fixture(scope="module")
def encoder():
    """It has reflected starts, an LSTM and a delay."""
    torch.manual_seed(0)
    model = MODELS["a centred encoder"][0]().eval()
    return model, fx_samepad.stream(model, (torch.randn(1, 1, 120),))


def in_onnxruntime(step, inputs):
    program = fx_samepad.export_onnx(step, inputs)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [entry.name for entry in session.get_inputs()]
    return lambda *tensors: session.run(
        None, {n: x.numpy() for n, x in zip(names, tensors, strict=True)}
    )


def in_executorch(step, inputs):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    program = fx_samepad.export(step, inputs, target="executorch", strict=True)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    loaded = Runtime.get().load_program(edge.to_executorch().buffer)
    return lambda *tensors: loaded.load_method("forward").execute(list(tensors))


def in_openvino(step, inputs):
    import openvino

    converted = openvino.convert_model(
        fx_samepad.export(step, inputs, target="openvino", strict=True)
    )
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda *tensors: compiled([x.numpy() for x in tensors]).to_tuple()


def for_coreml(step, inputs):
    """Its converter has to take the program, which then runs in torch."""
    program = fx_samepad.export(step, inputs, target="coreml", strict=True)
    converters.coreml_program(program)
    return lambda chunk, *state: tree_leaves(program.module()(chunk, state))


def in_inductor(step, _):
    compiled = torch.compile(step, fullgraph=True)
    return lambda chunk, *state: tree_leaves(compiled(chunk, state))


@pytest.mark.parametrize(
    "runtime", [in_onnxruntime, in_executorch, in_openvino, for_coreml, in_inductor]
)
def test_a_step_runs_in_each_runtime(encoder, runtime):
    model, stream = encoder
    run = runtime(stream.step, (torch.randn(1, 1, 120), stream.initial_state()))
    assert assert_steps(stream, model, torch.randn(1, 1, 2400), 120, step=nested(run)) > 40
