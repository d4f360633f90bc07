"""Audio codecs and video VAEs: tiny configurations of the real classes."""

import functools
import io

import onnxruntime
import pytest
import torch
from checks import assert_same, count
from torch import nn
from torch.export import Dim

import fx_samepad
from benchmarks import codec_zoo
from benchmarks.census import take_census, without_a_row
from benchmarks.codec_zoo import CODECS
from fx_samepad.modules.conversion import conversion_of

SHIPPED = [name for name in CODECS if name.startswith(("Encodec", "Mimi", "SEANet"))]


@functools.cache
def built(name):
    torch.manual_seed(0)
    return CODECS[name].build().eval()


def sounds(name, lengths=None):
    """By default, at every remainder of the total stride."""
    *front, usual = CODECS[name].shape
    return [torch.randn(*front, length) for length in lengths or range(usual, usual + 8)]


def open_length(name):
    return ({2: Dim("length", min=CODECS[name].shape[-1] // 2)},)


@pytest.mark.parametrize("name", CODECS)
def test_it_converts_and_traces(name):
    model = built(name)
    converted = fx_samepad.transform(model, strict=True)
    assert any(
        type(a) is not type(b) for a, b in zip(model.modules(), converted.modules(), strict=True)
    )
    assert_same(model, converted, sounds(name))
    assert_same(model, fx_samepad.symbolic_trace(model, strict=True), sounds(name))


@pytest.mark.parametrize("name", SHIPPED)
def test_short_lengths(name):
    model = built(name)
    assert_same(model, fx_samepad.transform(model, strict=True), sounds(name, range(1, 44)))


@pytest.mark.parametrize("name", CODECS)
def test_each_pad_that_a_run_gives_to_an_op_has_one_row(name):
    model = built(name)
    names = [row.name for row in fx_samepad.explain(model) if "crop" not in row.was]
    fed = take_census(model, sounds(name)[1]).fed
    assert len(names) == len(fed) and not without_a_row(model, fed, names)


@pytest.mark.parametrize("name", SHIPPED)
def test_it_exports_at_an_open_length_and_saves(name):
    model, inputs, file = built(name), sounds(name), io.BytesIO()
    program = fx_samepad.export(model, (inputs[0],), dynamic_shapes=open_length(name), strict=True)
    torch.export.save(program, file)
    assert_same(model, torch.export.load(file).module(), inputs)


@pytest.mark.parametrize("name", SHIPPED)
def test_onnxruntime_is_right_at_other_lengths(name):
    model, inputs = built(name), sounds(name)
    program = fx_samepad.export_onnx(model, (inputs[0],), dynamic_shapes=open_length(name))
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (entry,) = session.get_inputs()
    assert_same(
        model, lambda x: torch.tensor(session.run(None, {entry.name: x.numpy()})[0]), inputs
    )


@pytest.mark.parametrize("name", SHIPPED)
def test_it_compiles_to_one_graph(name):
    graphs = []

    def backend(gm, _inputs):
        graphs.append(gm)
        return gm

    torch.compiler.reset()
    converted = fx_samepad.transform(built(name))
    compiled = torch.compile(converted, backend=backend, fullgraph=True, dynamic=True)
    assert_same(built(name), compiled, sounds(name))
    assert len(graphs) == 1


@pytest.mark.parametrize("target", ["executorch", "coreml", "openvino"])
def test_a_causal_codec_goes_to_the_runtimes(target):
    from benchmarks.converters import CONVERTERS

    name = "Mimi encoder"
    inputs, shapes = sounds(name), ({2: Dim("length", min=48, max=4096)},)
    program = fx_samepad.export(built(name), (inputs[0],), dynamic_shapes=shapes, target=target)
    assert_same(built(name), CONVERTERS[target](program).run or program.module(), inputs)


def test_mimi_is_plain_torch_once_its_cache_is_none():
    model = built("Mimi encoder")
    graph = fx_samepad.symbolic_trace(model, concrete_args={"padding_cache": None}, strict=True)
    assert count(graph, "pad") == 6
    assert not any(type(part).__name__.startswith("Mimi") for part in list(graph.modules())[1:])
    assert_same(model, graph, sounds("Mimi encoder"))


def assert_streams_alike(model, new_cache, chunks):
    converted = fx_samepad.transform(model, strict=True, uneven="auto")
    assert len(fx_samepad.explain(model)) > 0
    caches = new_cache(), new_cache()
    with torch.no_grad():
        for chunk in chunks:
            torch.testing.assert_close(converted(chunk, caches[0]), model(chunk, caches[1]))
            torch.testing.assert_close(converted(chunk), model(chunk))


def test_mimi_streams():
    from transformers.models.mimi.modeling_mimi import MimiConv1dPaddingCache

    model = built("Mimi encoder")
    convs = [model.get_submodule(name) for name in model._conv1d_layer_names]
    settings = zip(*[(c.padding_total, c.pad_mode, c.in_channels) for c in convs], strict=True)
    new_cache = functools.partial(MimiConv1dPaddingCache, len(convs), *map(list, settings))
    assert_streams_alike(model, new_cache, [torch.randn(1, 1, n) for n in (6, 12, 6)])


def test_vibevoice_streams():
    from transformers.models.vibevoice_acoustic_tokenizer import (
        modeling_vibevoice_acoustic_tokenizer as source,
    )

    model = source.VibeVoiceAcousticTokenizerCausalConv1d(2, 2, 8, "key", stride=4)
    chunks = [torch.randn(1, 2, n) for n in (4, 8, 12)]
    assert_streams_alike(model, source.VibeVoiceAcousticTokenizerConv1dPaddingCache, chunks)


def test_nemotron_streams():
    from transformers.models.nemotron_asr_streaming import modeling_nemotron_asr_streaming as source

    new_cache = source.NemotronAsrStreamingEncoderCausalConvPaddingCache
    flat = source.NemotronAsrStreamingEncoderCausalConv1d(2, 2, 5, "key")
    assert_streams_alike(flat, new_cache, [torch.randn(1, 2, n) for n in (1, 6, 3)])
    square = source.NemotronAsrStreamingEncoderCausalConv2D(2, 2, 3, "key", stride=2)
    assert_streams_alike(square, new_cache, [torch.randn(1, 2, n, 9) for n in (4, 2, 6)])


def test_wan_streams():
    model, video = codec_zoo.WanVae().eval(), torch.randn(1, 3, 9, 16, 24)
    converted = fx_samepad.transform(model, strict=True)
    assert any(map(conversion_of, converted.modules()))
    with torch.no_grad():
        assert_same(model, converted, [video])


def test_the_image_vae_pads_no_input_in_a_graph_that_crops():
    model, inputs = codec_zoo.image_vae().eval(), [torch.randn(1, 3, 32, n) for n in (32, 45)]
    assert len(take_census(model, inputs[0]).fed) == 2
    for x in inputs:
        program = fx_samepad.export(model, (x,), strict=True, uneven="auto")
        assert count(program, "pad") == 0
        assert_same(model, program.module(), [x])


def test_gemma_converts_before_its_first_run():
    from transformers.models.gemma4.modeling_gemma4 import Gemma4AudioCausalConv1d

    model = nn.Sequential(Gemma4AudioCausalConv1d(2, 2, 5))
    graph = fx_samepad.symbolic_trace(model, strict=True)
    assert len(fx_samepad.explain(model)) == 1
    assert_same(model, graph, [torch.randn(1, 2, n) for n in (1, 9)])


def test_a_model_that_names_its_own_class_still_converts():
    from diffusers import AutoencoderKLQwenImage

    model = AutoencoderKLQwenImage(base_dim=4, z_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    assert {row.becomes for row in fx_samepad.explain(model)} == {"symmetric", "constant pad"}
