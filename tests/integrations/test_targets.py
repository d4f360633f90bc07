"""`fx_samepad.export`, with each target's program run by torch."""

import io

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, count, targets
from runtime_cases import EVEN, ODD, OPEN, SITES, between_convs, images_of, three_strided
from torch import nn
from torch.export import Dim
from wrappers import Masked, Subclass

import fx_samepad
from fx_samepad import SamePadError, SamePadWarning
from fx_samepad.integrations.export.targets import TARGETS

GUARD_OPS = ("unflatten", "unsqueeze", "view", "select", "narrow", "slice", "assert")


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file).module()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_each_site_computes_the_same_at_a_fixed_size(target):
    for build in SITES.values():
        model, (x,) = between_convs(build()), images_of(ODD)
        assert_same(model, reloaded(fx_samepad.export(model, (x,), target=target)), [x])


@pytest.mark.parametrize("target", TARGETS)
def test_open_sizes_stay_open(target):
    model, inputs = three_strided(), images_of(EVEN, ODD, (1, 2, 26, 29))
    program = fx_samepad.export(model, (inputs[0],), dynamic_shapes=OPEN, target=target)
    assert count(program, "pad") == (3 if target == "torch" else 0)
    assert_same(model, reloaded(program), inputs)
    assert all(type(part) is Subclass for part in model[::2])


def test_an_option_overrides_the_target():
    model, inputs = three_strided(), images_of(EVEN, ODD)

    def exported(**options):
        program = fx_samepad.export(model, (inputs[0],), dynamic_shapes=OPEN, **options)
        assert_same(model, program.module(), inputs)
        return count(program, "pad"), count(program, "mod")

    assert exported(target="torch", mirror=True) == (0, 0)
    assert exported(target="openvino", mirror=False) == (3, 0)
    assert exported(target="torch")[1] > 0


def test_it_takes_what_torch_export_takes():
    model, x, mask = Masked().eval(), *images_of(EVEN, EVEN)
    shapes = {"x": OPEN[0], "mask": OPEN[0]}
    for options in ({}, {"strict_capture": True}, {"preserve_module_call_signature": ("conv",)}):
        program = fx_samepad.export(model, (x,), {"mask": mask}, dynamic_shapes=shapes, **options)
        y, other = images_of(ODD, ODD)
        torch.testing.assert_close(program.module()(y, mask=other), model(y, other))


def test_a_root_that_is_a_wrapper_keeps_the_name_of_its_argument():
    model, inputs = Subclass(2, 2, 3, 2), images_of(EVEN, ODD)
    program = fx_samepad.export(model, (), {"x": inputs[0]}, dynamic_shapes={"x": OPEN[0]})
    assert_same(model, lambda x: program.module()(x=x), inputs)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"target": "tensorrt"}, ValueError, "choose from torch, executorch"),
        ({"inplace": True}, ValueError, "inplace"),
        ({"miror": True}, TypeError, "unknown option 'miror'"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        fx_samepad.export(Subclass(2, 2, 3), tuple(images_of(EVEN)), **options)


def test_a_site_that_a_target_cannot_express_fails_strict():
    model = nn.Sequential(nn.Identity(), Subclass(2, 2, 3, 3))
    with pytest.raises(SamePadError, match=r"Core ML .* 1 keeps one.*Export at a fixed size"):
        fx_samepad.export(
            model, tuple(images_of(EVEN)), dynamic_shapes=OPEN, target="coreml", strict=True
        )


@pytest.mark.parametrize(
    ("build", "shape", "words"),
    [
        (SITES["crop"], EVEN, "gets 0 wrong: it fixes the sizes of slice"),
        (lambda: nn.Upsample(scale_factor=2), EVEN, "fixes the sizes of upsample"),
        (lambda: Apply(lambda _, x: x / x.size(3)), EVEN, "the size that div computes with"),
        (lambda: nn.MaxPool2d(3, 2, ceil_mode=True), EVEN, "ceil_mode"),
        (lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(2, 2, 3, 2)), EVEN, "SAME"),
        (three_strided, ODD, "SAME.*a multiple of the total stride"),
    ],
)
def test_litert_gets_nothing_that_it_would_fix_at_the_examples_size(build, shape, words):
    model, args = nn.Sequential(build()), tuple(images_of(shape))
    with pytest.raises(SamePadError, match=words):
        fx_samepad.export(model, args, dynamic_shapes=OPEN, target="litert")
    assert_same(model, fx_samepad.export(model, args, target="litert").module(), args)


def test_litert_does_not_rest_on_multiples():
    model, shapes = nn.Sequential(Subclass(2, 2, 3, 3)), ({3: 3 * Dim("columns", min=2, max=64)},)
    with pytest.raises(SamePadError, match=r"(?s)checks no multiples.*0 keeps one.*fixed size"):
        fx_samepad.export(
            model, (torch.randn(1, 2, 9, 12),), dynamic_shapes=shapes, target="litert"
        )


def test_each_target_names_the_narrowed_sizes():
    model = Apply(lambda _, x: x + 1 if x.size(2) % 2 else x * 2)
    args, shapes = tuple(images_of(EVEN)), ({2: Dim.AUTO},)
    with pytest.warns(SamePadWarning, match="In torch the result fails"):
        fx_samepad.export(model, args, dynamic_shapes=shapes)
    with pytest.warns(SamePadWarning, match=r"(?s)In OpenVINO the result fails.* % 2\)? == 0"):
        fx_samepad.export(model, args, dynamic_shapes=shapes, target="openvino")


def test_a_failed_export_names_the_padding_that_was_left():
    def to_a_length(m, x):
        return m.conv(F.pad(x, (0, 700 - int(x.shape[-1]))))

    model = nn.Sequential(Apply(to_a_length, conv=nn.Conv2d(2, 2, 3)))
    with pytest.raises(Exception, match="padding code of 0 was not converted"):
        fx_samepad.export(model, tuple(images_of(EVEN)), dynamic_shapes=OPEN)


def test_core_ml_is_warned_of_a_size_dependent_pad_that_feeds_no_op():
    def match_sizes(_, x):
        y = F.interpolate(x[..., 1::2], scale_factor=(1, 2))
        return x + F.pad(y, (0, x.size(3) - y.size(3)))

    model, args = Apply(match_sizes), (torch.randn(1, 2, 8, 17),)
    with pytest.warns(SamePadWarning, match="Core ML takes no size-dependent pad, and pad keeps"):
        fx_samepad.export(model, args, dynamic_shapes=({3: Dim.AUTO},), target="coreml")
    for sizes in (None, ({2: Dim.AUTO},)):  # the pad is constant, and a warning would be an error
        fx_samepad.export(model, args, dynamic_shapes=sizes, target="coreml")


def test_an_op_that_is_no_site_is_not_adapted():
    model, (x,) = nn.Sequential(nn.AvgPool2d(3, 1, 1), SITES["even average"]()), images_of(EVEN)
    program = fx_samepad.export(model, (x,), target="executorch")
    assert [name.partition(".")[0] for name in targets(program)] == [
        "avg_pool2d",
        "pad",
        "avg_pool2d",
    ]


ROUTES = {
    "module, by torch": lambda m, x: torch.export.export(
        fx_samepad.transform(m, specialize_for=(x,)), (x,)
    ),
    "graph": lambda m, x: fx_samepad.export(
        fx_samepad.symbolic_trace(m, specialize_for=(x,)), (x,)
    ),
    "option": lambda m, x: fx_samepad.export(m, (x,), specialize_for=(x,)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_nothing_of_a_guard_is_left_at_a_fixed_size(route):
    model, (x,) = three_strided(), images_of(EVEN)
    program = ROUTES[route](model, x)
    assert not [name for name in targets(program) if any(word in name for word in GUARD_OPS)]
    assert_same(model, program.module(), [x])


@pytest.mark.parametrize("stride", [2, 3])
def test_multiples_of_the_stride_leave_no_pad_that_varies(stride):
    model = nn.Sequential(Subclass(2, 2, 3, stride), Subclass(2, 2, 5, stride))
    block = stride**2
    shapes = ({2: block * Dim("rows", min=2, max=64), 3: block * Dim("columns", min=2, max=64)},)
    inputs = images_of((1, 2, 4 * block, 5 * block), (1, 2, 7 * block, 2 * block))
    program = fx_samepad.export(model, (inputs[0],), dynamic_shapes=shapes)
    assert not count(program, "mod")
    assert_same(model, program.module(), inputs)


class WithoutGradients(nn.Sequential):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("target", TARGETS)
def test_a_forward_under_no_grad(target):
    model, (x,) = WithoutGradients(Subclass(2, 2, 5, 2)), images_of(EVEN)
    program = fx_samepad.export(model, (x,), target=target)
    assert_same(model, reloaded(program), [x])


def test_openvino_does_not_rest_on_multiples():
    model, (x, odd) = three_strided(), images_of((1, 2, 32, 40), (1, 2, 33, 35))
    shapes = ({2: 8 * Dim("rows", min=2, max=64), 3: 8 * Dim("columns", min=2, max=64)},)
    program = fx_samepad.export(model, (x,), dynamic_shapes=shapes, target="openvino")
    assert not count(program, "pad")
    assert_same(model, program.module(check_guards=False).forward, [x, odd])


def test_a_model_that_cannot_be_copied_is_exported_with_a_warning():
    model, (x,) = nn.Sequential(nn.Conv2d(2, 2, 3, padding="same")), images_of(EVEN)
    scope = {"model": model}
    exec("def hook(*_):\n    model.training", scope)
    model[0].register_forward_hook(scope["hook"])
    with pytest.warns(SamePadWarning, match="cannot be copied"):
        program = fx_samepad.export(model, (x,))
    assert_same(model, program.module(), [x])
