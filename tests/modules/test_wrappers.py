"""`transform` on modules: what converts, and what must stay as it was."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from checks import (
    Apply,
    assert_same,
    assert_same_gradients,
    count,
    images,
    is_plain_torch,
    scripted,
)
from torch import fx, nn
from torch.nn.utils import parametrizations, prune
from wrappers import KINDS, Block, Masked, PadOnly, Standardised, Subclass, inputs_for

import fx_samepad
from fx_samepad import SamePadWarning

pytestmark = pytest.mark.usefixtures("proved_code")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_converts(kind):
    model, inputs = nn.Sequential(KINDS[kind]()), inputs_for(kind)
    converted = fx_samepad.transform(model, strict=True)
    converted.load_state_dict(model.state_dict(), strict=True)
    memory = [[p.data_ptr() for p in form.parameters()] for form in (model, converted)]
    assert memory[0] == memory[1]
    assert_same_gradients(model, converted, inputs)
    assert_same_gradients(model, fx_samepad.transform(model, uneven="crop"), inputs)
    assert repr(fx_samepad.transform(converted, strict=True)) == repr(converted)
    model.eval(), converted.eval()
    gm = fx_samepad.symbolic_trace(model, strict=True)
    assert is_plain_torch(gm) and list(gm.state_dict()) == list(model.state_dict())
    assert fx_samepad.transform(gm).code == gm.code
    for form in (
        gm,
        fx.symbolic_trace(converted),
        copy.deepcopy(converted),
        pickle.loads(pickle.dumps(converted)),
        *scripted(converted, gm),
    ):
        assert_same(model, form, inputs)


def test_classes_after_conversion():
    model = nn.Sequential(*(KINDS[kind]() for kind in ("symmetric subclass", "subclass", "block")))
    model[1].note = "kept"
    symmetric, strided, block = fx_samepad.transform(model)
    assert type(symmetric) is nn.Conv2d and symmetric.padding == (2, 2)
    assert type(strided) is fx_samepad.nn.Conv2d and (strided.padding, strided.note) == (
        "same",
        "kept",
    )
    assert isinstance(block, Block) and repr(block) == repr(model[2])


@pytest.mark.parametrize(
    "kind", ["never pads", "static identity", "symmetric block", "1-D transposes"]
)
def test_graphs_of_wrappers_are_minimal(kind):
    gm = fx_samepad.symbolic_trace(nn.Sequential(KINDS[kind]()))
    assert count(gm, "size") == 0 and count(gm, "pad") == (kind == "1-D transposes")
    assert any(type(part) in (nn.Conv1d, nn.Conv2d) for part in gm.modules())


def test_optional_arguments_and_modes_keep_working():
    model, x = Masked(), images()[1]
    converted = fx_samepad.transform(model, strict=True)
    for training in (True, False):
        for args in ((x,), (x, x.sign()), (x, None, 3.0)):
            results = []
            for form in (model, converted, *scripted(converted)):
                torch.manual_seed(1)
                results.append(form.train(training)(*args))
            torch.testing.assert_close(results[1:], results[:1] * len(results[1:]))
    gm = fx_samepad.symbolic_trace(nn.Sequential(model).train())
    assert_same(model.eval(), gm.eval())


def test_a_conv_that_other_code_calls_keeps_its_padding():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.other = Block(3, 1), Block(3, 1)
            self.alias = self.other.conv

        def forward(self, x):
            return self.block(x).sum() + self.block.conv(x) + self.other(x).sum() + self.alias(x)

    model = Outer()
    assert_same(model, fx_samepad.transform(model, strict=True))
    assert_same(model, fx_samepad.symbolic_trace(model, strict=True))


def test_a_class_that_does_more_than_forward_is_kept():
    class Counted(Subclass):
        def get_extra_state(self):
            return 7

    converted = fx_samepad.transform(Counted(2, 2, 3), strict=True)
    assert isinstance(converted, Counted) and converted.state_dict()["_extra_state"] == 7


@pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning")
@pytest.mark.parametrize("convert", [fx_samepad.transform, fx_samepad.symbolic_trace])
def test_hooks_see_what_they_saw(convert):
    model = nn.Sequential(Subclass(2, 2, 3, 2), Block(), Block(), PadOnly(3, 1), nn.Conv2d(2, 2, 3))
    seen = []
    for part in (model, model[0], model[1], model[2].conv, model[3]):
        part.register_forward_hook(
            lambda _, args, y: seen.append((args[0].shape, y.shape)) or y + 1
        )
    converted = convert(model)
    assert not seen
    assert_same(model, converted, images()[-1:])
    assert len(seen) == 10 and seen[:5] == seen[5:]


@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        lambda conv: prune.l1_unstructured(conv, "weight", 0.3),
    ],
)
@pytest.mark.parametrize("convert", [fx_samepad.transform, fx_samepad.symbolic_trace])
def test_reparametrized_weights_stay_live(reparametrize, convert):
    convs = (
        Subclass(2, 2, 3, 2),
        Subclass(2, 2, 3),
        Standardised(2, 2, 3, 2),
        nn.Conv2d(2, 2, 2, padding="same"),
    )
    for conv in convs:
        model = nn.Sequential(reparametrize(conv)).eval()
        before = copy.deepcopy(model.state_dict())
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore" if hasattr(conv, "parametrizations") else "error", SamePadWarning
            )
            converted = convert(model)
        torch.testing.assert_close(converted.state_dict(), before, atol=0, rtol=0)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter))
        assert_same(model, converted, tolerance=1e-3)


def test_lazy_modules():
    model = nn.Sequential(nn.LazyConv2d(2, 3, padding="same"), nn.LazyConv2d(2, 2, padding="same"))
    with pytest.warns(SamePadWarning, match="1: it has lazy parameters"):
        converted = fx_samepad.transform(model)
    assert converted[0].padding == (1, 1) and model[0].has_uninitialized_params()
    converted(images()[0])
    model.load_state_dict(converted.state_dict())
    assert_same(model, converted)


def test_meta_device_and_unusual_batches():
    with torch.device("meta"):
        model = nn.Sequential(Subclass(2, 2, 3, 2), Standardised(2, 2, 3, 2))
        assert fx_samepad.symbolic_trace(model, strict=True)(torch.empty(1, 2, 9, 12)).shape[
            2:
        ] == (3, 3)
    model = nn.Sequential(Subclass(2, 2, 3, 2), Standardised(2, 2, 5, 2))
    inputs = [torch.randn(2, 7, 8), torch.randn(0, 2, 7, 8), torch.randn(1, 2, 1, 2)]
    for convert in (fx_samepad.transform, fx_samepad.symbolic_trace):
        assert_same(model, convert(model, uneven="crop"), inputs)


def test_the_argument_is_untouched():
    model = nn.Sequential(
        Block(), nn.Dropout(), Subclass(2, 2, 3), nn.Conv2d(2, 2, 2, padding="same")
    )
    example = (images()[0],)
    before, rng = pickle.dumps([vars(part) for part in model.modules()]), torch.get_rng_state()
    for convert in (fx_samepad.transform, fx_samepad.symbolic_trace, fx_samepad.explain):
        convert(model, specialize_for=example)
    fx_samepad.verify(model, fx_samepad.transform(model), example)
    assert pickle.dumps([vars(part) for part in model.modules()]) == before
    assert torch.equal(torch.get_rng_state(), rng)


def test_modules_without_padding_code_are_left_alone():
    def gated(m, x):
        return F.conv2d(x, m.w, padding=1) if x.sum() > 0 else x

    model = nn.Sequential(Apply(gated, w=torch.randn(2, 2, 3, 3)), nn.Conv2d(2, 2, 3, padding=1))
    assert repr(fx_samepad.transform(model, strict=True)) == repr(model)
    assert len(fx_samepad.explain(model)) == 0


def test_proofs_are_shared_only_between_equal_configurations():
    model = nn.Sequential(Block(3, 2), Block(3, 2), Block(5, 1), Block(3, 1))
    model[1].s = 1
    assert_same(model, fx_samepad.transform(model), images([(33, 40), (36, 35)]))


def test_a_module_with_an_assertion_can_be_specialized():
    def forward(m, x):
        if x.size(1) != 2:
            raise ValueError("two channels")
        return m.conv(F.pad(x, (x.size(-1) % 2, 1))).relu()

    model, x = nn.Sequential(Apply(forward, conv=nn.Conv1d(2, 2, 3, 2))), torch.randn(1, 2, 8)
    converted = fx_samepad.transform(model, specialize_for=(x,), strict=True)
    torch.testing.assert_close(converted(x), model(x))
    with pytest.raises(fx_samepad.SamePadError, match="specialized"):
        converted(torch.randn(1, 2, 9))
