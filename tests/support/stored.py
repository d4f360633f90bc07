"""The originals of the stored models in data/, which name the classes in this file.

Those files stand for what users have saved. Never write one again: add another beside it. Here,
add classes and change none.
"""

import math
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import fx_samepad


def pad_same(x, swap=False):
    h, w = (max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[-2:])
    h, w = (w, h) if swap else (h, w)
    return F.pad(x, [w // 2, w - w // 2, h // 2, h - h // 2])


class Swapped(nn.Conv2d):
    def forward(self, x):
        return super().forward(pad_same(x, swap=True))


class Scaled(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(pad_same(x), self.weight * 2, self.bias, 2)


class PadOnly(nn.Module):
    def forward(self, x):
        return pad_same(x)


def original():
    return nn.Sequential(
        Swapped(2, 2, 3, 2),
        Scaled(2, 2, 3),
        PadOnly(),
        nn.BatchNorm2d(2),
        nn.Conv2d(2, 2, 2, padding="same", padding_mode="reflect"),
        fx_samepad.nn.ConvTranspose2d(2, 2, 3, 2, "same"),
        fx_samepad.nn.MaxPool2d(3, 2, "same"),
        fx_samepad.nn.AvgPool2d(3, 2, ((0, 1), (2, 1))),
    ).eval()


def contents():
    model, inputs = original(), [torch.randn(1, 2, 16, 19), torch.randn(1, 2, 13, 14)]
    return {
        "module": fx_samepad.transform(model, uneven="auto"),
        "specialized": fx_samepad.transform(model, specialize_for=(inputs[0],)),
        "layers": model[5:] + nn.Sequential(fx_samepad.nn.MaxPool2d(3, 1, 1)),
        "graph": fx_samepad.symbolic_trace(model),
        "state_dict": fx_samepad.transform(model).state_dict(),
        "inputs": inputs,
        "outputs": [model(x).detach() for x in inputs],
    }


class Holder(nn.Module):
    """Format 1 moved the padding of such a module into its child."""

    def __init__(self, child, amounts=None, **fill):
        super().__init__()
        self.child, self.amounts, self.fill = child, amounts, fill

    def pad(self, x):
        h, w = (-int(n) % 2 for n in x.shape[-2:])
        return F.pad(x, self.amounts or [w, 1, h, 1], **self.fill)


class Parent(Holder):
    def forward(self, x):
        return self.child(self.pad(x)).tanh()


class TwoPads(Holder):
    def forward(self, x):
        return self.child(self.pad(F.pad(x, [1, 0, 0, 1], mode="reflect")))


class ReadsPadding(Holder):
    def forward(self, x):
        return self.child(F.pad(x, [self.child.padding[0]] * 4))


class Cropping(Holder):
    def forward(self, x):
        return self.child(x)[..., 1:-1, 1:-2]


class Stack(Holder):
    """Only the first conv and the last are behind a pad. It may call them through a plain list."""

    def __init__(self, is_listed):
        super().__init__(nn.ModuleList(nn.Conv2d(2, 2, 3, s, 1) for s in (2, 1, 1)))
        self.listed = list(self.child) if is_listed else None

    def forward(self, x):
        first, second, third = self.listed or self.child
        return third(F.pad(second(first(self.pad(x))), [1, 1, 1, 1]))


class Delegating(Parent):
    """The pad in front of `after` is the work of another module, so format 1 left it there."""

    def __init__(self):
        super().__init__(nn.Conv2d(2, 2, 3, 2))
        self.inner = nn.Sequential(nn.Tanh(), nn.ZeroPad2d(1))
        self.after = nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x):
        return self.after(self.inner(super().forward(x)))


class Masked(Parent):
    def forward(self, x, mask=None):
        return F.dropout(super().forward(x if mask is None else x * mask), 0.5, self.training)


def scaled_forward(self, x):
    return F.conv2d(pad_same(x), self.weight * 2, self.bias, 2)


def patched(conv):
    conv.forward = types.MethodType(scaled_forward, conv)
    return conv


PARENTS = {
    "own padding": lambda: Parent(nn.Conv2d(2, 2, 3, 2, (1, 2))),
    "symmetric": lambda: Parent(nn.Conv2d(2, 2, 3, 1, 1), [1, 1, 2, 2]),
    "reflect": lambda: Parent(nn.Conv2d(2, 2, 3, 2), mode="reflect"),
    "not folded": lambda: Parent(nn.Conv2d(2, 2, 3, 2, 1), mode="reflect"),
    "a layer": lambda: Parent(fx_samepad.nn.Conv2d(2, 2, 3, 2, "same")),
    "ceil_mode": lambda: Parent(nn.MaxPool2d(3, 2, 1, ceil_mode=True), value=-math.inf),
    "average": lambda: Parent(nn.AvgPool2d(3, 2, 1)),
    "two pads": lambda: TwoPads(nn.Conv2d(2, 2, 3, 2, 1), [1, 1, 1, 1]),
    "reads padding": lambda: ReadsPadding(nn.Conv2d(2, 2, 3, padding=1)),
    "transposed": lambda: Cropping(nn.ConvTranspose2d(2, 2, 4, 2, 1, 1)),
    "stack": lambda: Stack(False),
    "listed": lambda: Stack(True),
    "delegating": Delegating,
    "masked": lambda: Masked(nn.Conv2d(2, 2, 3, 2)),
    "helpers": lambda: Scaled(2, 2, 3),
}
# Format 1 did not store the forward of these.
PATCHED = {"torch's": lambda: patched(nn.Conv2d(2, 2, 3)), "own": lambda: patched(Swapped(2, 2, 3))}


class Framed(nn.Module):
    """It pads to a whole number of hops, which an integer buffer holds."""

    def __init__(self):
        super().__init__()
        self.hop, self.conv = nn.Buffer(torch.tensor(4)), nn.Conv2d(2, 2, (1, 8), (1, 4))

    def forward(self, x):
        return self.conv(F.pad(x, (self.hop, -x.shape[-1] % self.hop)))


class Bounded(Holder):
    """It pads a short input in another way."""

    def forward(self, x):
        return self.child(F.pad(x, (2, 2, 2, 2), "reflect" if x.shape[-1] > 2 else "constant"))


def strided():
    return nn.Sequential(*(Parent(nn.Conv2d(2, 2, 2, 2)) for _ in range(2)))


def mirrorable():
    stages = [(PadOnly(), nn.Conv2d(2, 2, 3, 2), nn.ReLU()) for _ in range(3)]
    return nn.Sequential(*(part for stage in stages for part in stage))


FORMAT_2 = {
    "network": original,
    "generated": strided,
    "masked": PARENTS["masked"],
    "transposed": PARENTS["transposed"],
    "own forward": PATCHED["own"],
    "integer buffer": Framed,
    "bounds": lambda: Bounded(nn.Conv2d(2, 2, 3)),
}


class Causal(nn.Conv2d):
    """Its pad traces as it is, so format 3 gave it a class that only deferred the pad."""

    def forward(self, x):
        return super().forward(F.pad(x, (2, 0, 2, 0), "replicate")).tanh()


def with_old_weight_norm(conv):
    conv = nn.utils.weight_norm(conv)
    conv.weight = conv.weight.detach()
    return conv


def reflecting():
    return nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")


# Format 3 ran these with their pads deferred. All but the first got a class that did no more.
DEFERRING = {
    "parent": lambda: Parent(nn.Conv2d(2, 2, 3), [2, 0, 2, 0], mode="reflect"),
    "subclass": lambda: Causal(2, 2, 3),
    "sequential": lambda: nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(2, 2, 3)),
    "padding_mode": lambda: nn.Sequential(reflecting(), nn.Tanh()),
    "old weight norm": lambda: with_old_weight_norm(Causal(2, 2, 3)),
}
FORMAT_3 = FORMAT_2 | DEFERRING
PARAMETRIZED = {
    "child": lambda: Parent(spectral_norm(nn.Conv2d(2, 2, 3)), [2, 0, 2, 0], mode="reflect"),
    "subclass": lambda: spectral_norm(Causal(2, 2, 3)),
}
