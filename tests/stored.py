"""The model behind data/stored_model.pt, which names the classes in this file.

That file stands for what users have saved. Never write it again: add another beside it.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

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
