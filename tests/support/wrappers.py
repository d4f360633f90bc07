"""Padding wrappers in the styles of public code. Many differ from TensorFlow on purpose.

The stored models in data/ name these classes and functions, so add to them and rename none.
"""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def total(n, k, s, d=1):
    return max((math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n, 0)


def halves(amount):
    return [amount // 2, amount - amount // 2]


def pad_same(x, k, s, d=1, **fill):
    h, w = x.size()[-2:]
    return F.pad(x, halves(total(w, k, s, d)) + halves(total(h, k, s, d)), **fill)


class Subclass(nn.Conv2d):
    def forward(self, x):
        x = pad_same(x, self.weight.shape[-1], self.stride[0], self.dilation[0])
        return F.conv2d(x, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)


class Conditional(nn.Conv2d):
    def amount(self, n, axis):
        return total(int(n), self.kernel_size[axis], self.stride[axis])

    def forward(self, x):
        rows, columns = self.amount(x.size(2), 0), self.amount(x.size(3), 1)
        if rows > 0 or columns > 0:
            x = F.pad(x, halves(columns) + halves(rows))
        return super().forward(x)


class HomeMade(nn.Module):
    def __init__(self, k, s):
        super().__init__()
        self.weight, self.stride = nn.Parameter(torch.randn(2, 2, k, k)), s

    def forward(self, x):
        return F.conv2d(
            pad_same(x, self.weight.size(2), self.stride), self.weight, stride=self.stride
        )


class PaddingArgument(nn.Conv2d):
    def forward(self, x):
        rows, columns = (total(x.shape[i + 2], self.kernel_size[i], self.stride[i]) for i in (0, 1))
        if rows % 2 != 0 or columns % 2 != 0:
            x = F.pad(x, [0, int(columns % 2 != 0), 0, int(rows % 2 != 0)])
        return F.conv2d(x, self.weight, self.bias, self.stride, (rows // 2, columns // 2))


class Standardised(nn.Conv2d):
    def forward(self, x):
        var, mean = torch.var_mean(self.weight, (1, 2, 3), keepdim=True)
        weight = (self.weight - mean) / torch.sqrt(var + 1e-5)
        return F.conv2d(
            pad_same(x, weight.shape[-1], self.stride[0]), weight, self.bias, self.stride
        )


class PerSample(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 36))

    def forward(self, x):
        b, c, h, w = x.shape
        weight = (x.mean((2, 3)) @ self.weight).view(b * 2, 2, 3, 3)
        y = F.conv2d(pad_same(x.reshape(1, b * c, h, w), 3, 2), weight, stride=2, groups=b)
        return y.view(b, 2, y.shape[-2], y.shape[-1])


class Block(nn.Module):
    def __init__(self, k=3, s=2, pad=pad_same, dilation=1):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, k, s, dilation=dilation)
        self.norm, self.act = nn.BatchNorm2d(2), nn.ReLU(inplace=True)
        self.unused, self.pad, self.k, self.s = nn.Parameter(torch.ones(1)), pad, k, s

    def forward(self, x):
        return self.act(self.norm(self.conv(self.pad(x, self.k, self.s))))


class PadOnly(nn.Module):
    def __init__(self, k, s, value=0.0):
        super().__init__()
        self.k, self.s, self.value = k, s, value

    def forward(self, x):
        return pad_same(x, self.k, self.s, value=self.value)


class Prebuilt(nn.Module):
    def __init__(self, holder):
        super().__init__()
        self.pads = holder([nn.ConstantPad1d((0, 1), 0.0), nn.ConstantPad1d((1, 1), 0.0)])
        self.conv = nn.Conv1d(2, 2, 3, 2)

    def forward(self, x):
        return self.conv(self.pads[x.size(-1) % 2](x))


class Static(nn.Conv2d):
    def __init__(self, pad):
        super().__init__(2, 2, 3, 2)
        self.static = pad

    def forward(self, x):
        return F.conv2d(self.static(x), self.weight, self.bias, self.stride)


class Pool(nn.MaxPool2d):
    value = -math.inf

    def forward(self, x):
        return super().forward(pad_same(x, self.kernel_size, self.stride, value=self.value))


class ZeroFilledPool(Pool):
    value = 0.0


class ScaledPool(nn.Module):
    def forward(self, x):
        return 2 * F.avg_pool2d(pad_same(x, 3, 2), 3, 2)


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 4, 2)

    def forward(self, x):
        x = x.transpose(1, 2)
        amount = total(x.size(1), 4, 2)
        return self.conv(F.pad(x.transpose(1, 2), halves(amount))).transpose(1, 2)


class AnyRank(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x):
        amounts = []
        for axis in range(len(x.size()) - 2):
            k, s = self.conv.kernel_size[axis], self.conv.stride[axis]
            amounts = halves(total(x.shape[axis + 2], k, s)) + amounts
        return self.conv(F.pad(x, amounts))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, 2)

    def forward(self, x, mask=None, scale: float = 2.0):
        y = self.conv(pad_same(x if mask is None else x * mask, 3, 2))
        return scale * F.dropout(y, 0.5, self.training)


def with_numpy(x, k, s):
    amounts = [
        np.maximum((np.ceil(float(n) / s).astype(int) - 1) * s + k - n, 0) for n in x.shape[2:]
    ]
    return F.pad(x, halves(amounts[1]) + halves(amounts[0]))


def by_remainder(x, k, s):
    h, w = (int(n) for n in x.shape[-2:])
    rows = max(k - s, 0) if h % s == 0 else max(k - h % s, 0)
    columns = max(k - s, 0) if w % s == 0 else max(k - w % s, 0)
    return nn.ZeroPad2d((int(columns / 2.0), math.ceil(columns / 2), *halves(rows)))(x)


def extra_in_front(x, k, s):
    *_, h, w = x.shape
    return F.pad(x, halves(total(w, k, s))[::-1] + halves(total(h, k, s))[::-1])


def unclamped(x, k, s):
    rows, columns = (((n + s - 1) // s - 1) * s + k - n for n in (x.size(-2), x.size(-1)))
    return F.pad(x, halves(columns) + halves(rows))


def swapped(x, k, s):
    _, _, h, w = x.size()
    return F.pad(x, halves(total(h, k, s)) + halves(total(w, k, s)))


cached_total = functools.lru_cache(total)


def memoised(x, k, s):
    assert isinstance(x.shape[-1], int) and x.size(1) == 2, f"bad shape {x.shape}"
    return F.pad(
        x, halves(cached_total(x.shape[-1], k, s)) + halves(cached_total(x.shape[-2], k, s))
    )


KINDS = {
    "subclass": lambda: Subclass(2, 2, 3, 2),
    "symmetric subclass": lambda: Subclass(2, 2, 3, dilation=2, groups=2),
    "even subclass": lambda: Subclass(2, 2, 4, 2, bias=False),
    "stride 16": lambda: Conditional(2, 2, 16, 16),
    "conditional": lambda: Conditional(2, 2, (3, 5), (2, 3)),
    "never pads": lambda: Conditional(2, 2, 1, 2),
    "home-made base": lambda: HomeMade(3, 2),
    "padding argument": lambda: PaddingArgument(2, 2, (3, 6), (2, 3)),
    "standardised": lambda: Standardised(2, 2, 3, 2),
    "per-sample": PerSample,
    "block": Block,
    "symmetric block": lambda: Block(3, 1),
    "sibling": lambda: nn.Sequential(PadOnly(3, 2), nn.Conv2d(2, 2, 3, 2)),
    "distant sibling": lambda: nn.Sequential(PadOnly(3, 2), nn.Tanh(), nn.Conv2d(2, 2, 3, 2)),
    "static": lambda: Static(nn.ZeroPad2d((0, 1, 1, 2))),
    "static identity": lambda: Static(nn.Identity()),
    "max pool": lambda: Pool(3, 2),
    "zero-filled max pool": lambda: ZeroFilledPool(3, 2),
    "functional pool": ScaledPool,
    "numpy": lambda: Block(5, 3, with_numpy),
    "by remainder": lambda: Block(5, 3, by_remainder),
    "extra cell in front": lambda: Block(3, 2, extra_in_front),
    "no clamp": lambda: Block(1, 3, unclamped),
    "swapped": lambda: Block(3, 2, swapped),
    "memoised": lambda: Block(3, 2, memoised),
    "dilation ignored": lambda: Block(3, 2, dilation=2),
    "dilation twice": lambda: Block(3, 2, functools.partial(pad_same, d=4), 2),
    "reflect": lambda: Block(4, 2, functools.partial(pad_same, mode="reflect")),
    "1-D list": lambda: Prebuilt(list),
    "1-D ModuleList": lambda: Prebuilt(nn.ModuleList),
    "1-D transposes": TimeMajor,
    "1-D any rank": lambda: AnyRank(nn.Conv1d(2, 2, 3, 2)),
    "3-D any rank": lambda: AnyRank(nn.Conv3d(2, 2, (2, 3, 3), (1, 2, 2))),
}


def inputs_for(kind):
    sizes = [(8, 12), (9, 12), (10, 7), (11, 13), (17, 32)]
    if kind.startswith("1-D"):
        sizes = [(n,) for n in (8, 9, 10, 11)]
    if kind.startswith("3-D"):
        sizes = [(3, *size) for size in sizes]
    return [torch.randn(2, 2, *size) for size in sizes]
