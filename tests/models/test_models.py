"""Real models from timm, transformers, efficientnet_pytorch and MONAI."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same, images, is_plain_torch, proofs_made
from torch import fx, nn

import fx_samepad
from benchmarks import zoo
from fx_samepad import SamePadError, SamePadWarning

SIZES = [(64, 96), (65, 67), (70, 93), (83, 76)]


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_models_convert_trace_and_match(name):
    model, inputs = zoo.build(name), images(SIZES, channels=3, batch=1)
    forms = [fx_samepad.transform(model, strict=True, uneven="auto")]
    if name == "bit":
        with pytest.raises(
            SamePadError, match=r"embedder \(BitEmbeddings\)(.|\n)*nothing to do with"
        ):
            fx_samepad.symbolic_trace(model)
    else:
        forms += [fx_samepad.symbolic_trace(model, strict=True), fx.symbolic_trace(forms[0])]
        assert is_plain_torch(forms[1])
    for form in forms[:2]:
        assert list(form.state_dict()) == list(model.state_dict())
    with torch.no_grad():
        for form in forms:
            assert_same(model, form, inputs, 2e-3)

        # The comparison can fail: shift one site's input by one cell.
        site = forms[0].get_submodule(fx_samepad.explain(model).rows[-1].name)
        site.register_forward_pre_hook(lambda _, args: (F.pad(args[0], (1, -1)), *args[1:]))
        with pytest.raises(AssertionError):
            assert_same(model, forms[0], inputs, 2e-3)


@pytest.mark.parametrize("name", ["tf_mobilenetv3_small_100", "dm_nfnet_f0", "resnetv2_same"])
def test_a_scriptable_model_stays_scriptable(name):
    model = zoo.build(name)
    scripted = torch.jit.script(fx_samepad.transform(model))
    with torch.no_grad():
        assert_same(model, scripted, images(SIZES[1:3], channels=3, batch=1), 2e-3)


def test_b0_is_uneven_at_224_and_symmetric_at_225():
    model = zoo.build("tf_efficientnet_b0")
    assert fx_samepad.explain(model).summary() == "5 sites: 5 size-dependent pad."
    for size, outcome in ((224, "constant pad"), (225, "symmetric")):
        report = fx_samepad.explain(model, specialize_for=(torch.zeros(1, 3, size, size),))
        assert report.summary().startswith(f"5 sites: 5 {outcome}. Copied bytes")
        assert all(f"%2={size % 2}" in row.holds_for for row in report)


def test_timms_caching_wrapper_is_refused():
    from timm.layers.conv2d_same import Conv2dSameExport

    model = nn.Sequential(Conv2dSameExport(2, 2, 3, 2))
    with pytest.warns(SamePadWarning, match="0: its forward writes"):
        converted = fx_samepad.transform(model)
    assert model[0].pad is None
    assert_same(model, converted)


def test_timms_patch_embedding_with_its_traceable_assertions():
    from timm.layers import PatchEmbed

    fixed = PatchEmbed(32, 4, 2, 8)
    assert type(fx_samepad.transform(fixed, strict=True)) is PatchEmbed
    padding = nn.Sequential(PatchEmbed(None, 4, 2, 8, dynamic_img_pad=True))
    assert_same(padding, fx_samepad.symbolic_trace(padding, strict=True))


def test_encodec_is_right_at_short_lengths_and_its_graph_raises():
    from transformers import EncodecConfig
    from transformers.models.encodec.modeling_encodec import EncodecConv1d

    model = nn.Sequential(EncodecConv1d(EncodecConfig(), 2, 2, 4, stride=2))
    short, *others = images([(1,), (8,), (9,)])
    assert_same(model, fx_samepad.transform(model, strict=True), [short, *others])
    graph = fx_samepad.symbolic_trace(model, strict=True)
    assert_same(model, graph, others)
    with pytest.raises(AssertionError, match="holds only for 3 <= "):
        graph(short)


def streaming_layers():
    """Each with the class of its cache, and the shape of a chunk."""
    from transformers.models.nemotron_asr_streaming import modeling_nemotron_asr_streaming as nemo
    from transformers.models.vibevoice_acoustic_tokenizer import (
        modeling_vibevoice_acoustic_tokenizer as vibe,
    )

    yield (
        vibe.VibeVoiceAcousticTokenizerCausalConv1d(2, 2, 4, "key", stride=2),
        vibe.VibeVoiceAcousticTokenizerConv1dPaddingCache,
        (1, 2, 8),
    )
    yield (
        nemo.NemotronAsrStreamingEncoderCausalConv1d(2, 2, 3, "key"),
        nemo.NemotronAsrStreamingConv1dPaddingCache,
        (1, 2, 8),
    )
    yield (
        nemo.NemotronAsrStreamingEncoderCausalConv2D(2, 2, 3, "key", stride=2),
        nemo.NemotronAsrStreamingEncoderCausalConvPaddingCache,
        (1, 2, 8, 9),
    )


def test_transformers_streaming_convs_match_with_and_without_a_cache():
    for layer, new_cache, shape in streaming_layers():
        chunks = [torch.randn(shape) for _ in range(3)]
        layer(chunks[0])  # which fills Nemotron's `cached_property`
        converted = fx_samepad.transform(layer, uneven="crop", strict=True)
        assert type(converted) is not type(layer)
        assert_same(layer, converted, chunks)
        cache, other_cache = new_cache(), new_cache()
        for chunk in chunks:
            torch.testing.assert_close(converted(chunk, other_cache), layer(chunk, cache))


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "shufflenet_v2_x0_5",
        "swin_t",
        "swin3d_t",
        "retinanet_resnet50_fpn",
        "ssd300_vgg16",
    ],
)
def test_a_model_with_no_padded_op_passes_in_silence_and_with_little_work(name):
    import torchvision

    options = {"weights_backbone": None} if name.startswith(("retinanet", "ssd")) else {}
    model = torchvision.models.get_model(name, **options)
    with proofs_made() as proofs:
        assert repr(fx_samepad.transform(model, strict=True)) == repr(model)
    assert sum(proof.work for proof in proofs) < 40_000


def test_bit_under_its_head_exports_with_named_dims():
    from transformers import BitConfig, BitForImageClassification

    small = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1], "num_groups": 4}
    config = BitConfig(**small, global_padding="SAME", embedding_dynamic_padding=True)
    model, x = BitForImageClassification(config).eval(), torch.randn(1, 3, 64, 64)
    sizes = ({dim: torch.export.Dim(f"size{dim}", min=32, max=512) for dim in (2, 3)},)
    program = fx_samepad.export(model, (x,), dynamic_shapes=sizes, strict=True)
    assert (1, 3, 65, 64) in fx_samepad.verify(model, program, (x,))
