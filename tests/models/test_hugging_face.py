"""Conversions before and after the hooks of accelerate and diffusers, and `save_pretrained`."""

import copy
import json
import warnings

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers import AutoencoderKLWan, ConfigMixin, DiffusionPipeline, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting, layerwise_casting
from torch import nn
from wrappers import Block, Subclass

import fx_samepad

CPU, X = torch.device("cpu"), torch.randn(1, 2, 64, 65)
HOOKS = {
    "as a whole": lambda m, _: accelerate.cpu_offload_with_hook(m, CPU),
    "sequential": lambda m, _: accelerate.cpu_offload(m, CPU),
    "disk": lambda m, folder: accelerate.disk_offload(m, folder, CPU),
    "groups": lambda m, folder: apply_group_offloading(
        m, CPU, offload_type="leaf_level", offload_to_disk_path=str(folder)
    ),
    "casting": lambda m, _: apply_layerwise_casting(m, torch.float16, torch.float32),
}
CALLS = {
    "transform": fx_samepad.transform,
    "compile": lambda model: fx_samepad.compile(model, backend="eager"),
    "chunked": lambda model: fx_samepad.chunked(model, chunk_bytes=1024),
}


def network():
    layers = [Subclass(2, 2, 3, 2), Block(3, 1), nn.Conv2d(2, 2, 3, padding="same")]
    return nn.Sequential(*layers).half().float().eval()


def messages_of(run):
    with warnings.catch_warnings(record=True) as seen, torch.no_grad():
        warnings.simplefilter("always")
        result = run()
    return result, [str(w.message) for w in seen if w.category is fx_samepad.SamePadWarning]


@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("hooks", HOOKS)
def test_each_order_is_right_and_gains_or_names_the_order(hooks, call, converts_first, tmp_path):
    torch.compiler.reset()
    model = network()
    expected = model(X)

    def run():
        if not converts_first:
            HOOKS[hooks](model, tmp_path)
        result = CALLS[call](model)
        if converts_first:
            HOOKS[hooks](result, tmp_path)
        torch.testing.assert_close([result(X), result(X), model(X)], [expected] * 3)
        return result

    result, messages = messages_of(run)
    is_whole = hooks == "as a whole"
    gains = converts_first and is_whole if call == "chunked" else converts_first or is_whole
    if not gains:
        (message,) = messages
        assert len(message.splitlines()) <= 2 and " first, and " in message
    elif call == "chunked":
        assert not messages and not fx_samepad.explain_chunks(result).why_whole
    else:
        assert not messages and not any(type(part) is Subclass for part in result.modules())


def test_a_model_converts_once_its_hooks_are_removed():
    model = network()
    accelerate.cpu_offload(model, CPU)
    accelerate.hooks.remove_hook_from_submodules(model)
    result = fx_samepad.transform(model, strict=True)
    assert result[2].padding == (1, 1)
    torch.testing.assert_close(result(X), model(X))


def test_converting_runs_no_hook_and_warns_in_one_line(monkeypatch):
    calls = []
    hook = layerwise_casting.LayerwiseCastingHook
    monkeypatch.setattr(hook, "pre_forward", lambda *call, **_: calls.append(call))
    model = nn.ModuleList([AutoencoderKLWan(base_dim=8), network()])
    apply_layerwise_casting(model, torch.float16, torch.float32)
    before = copy.deepcopy(model.state_dict())
    _, (message,) = messages_of(lambda: fx_samepad.transform(model))
    assert len(message.splitlines()) == 2 and "more: its forward is wrapped by a hook" in message
    torch.testing.assert_close(model.state_dict(), before)
    assert not calls


def test_a_trace_does_not_drop_a_hook_on_the_root():
    model = network()
    accelerate.cpu_offload_with_hook(model, CPU)
    with pytest.raises(fx_samepad.SamePadError, match="Trace the model first"):
        fx_samepad.symbolic_trace(model)


class Down(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, width=2):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 5, stride=2)

    def forward(self, x):
        return self.conv(F.pad(x, (1 + x.size(-1) % 2, 2))).relu()


class Pipe(DiffusionPipeline):
    def __init__(self, vae):
        super().__init__()
        self.register_modules(vae=vae)


@pytest.mark.parametrize("call", CALLS)
def test_a_pipeline_saves_the_users_class(call, tmp_path):
    model = Down()
    pipe = Pipe(model)
    pipe.vae = CALLS[call](model)
    assert not any(type(part) is Down for part in pipe.vae.modules())
    pipe.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["vae"] == [__name__, "Down"]
    torch.testing.assert_close(Down.from_pretrained(tmp_path / "vae")(X), model(X))


@pytest.mark.parametrize("call", CALLS)
def test_a_model_of_transformers_saves_and_traces_as_it_is(call, tmp_path):
    config = transformers.MobileNetV2Config(depth_multiplier=0.35, initializer_range=0.4)
    model = transformers.MobileNetV2ForImageClassification(config).eval()
    CALLS[call](model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    x = torch.randn(1, 3, 65, 48)
    torch.testing.assert_close(fx_samepad.symbolic_trace(loaded)(x)["logits"], model(x).logits)
