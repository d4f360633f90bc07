"""Small models with one kind of site each, for the tests that run real converters."""

import torch
import torch.nn.functional as F
from checks import Apply
from torch import nn
from torch.export import Dim
from wrappers import Pool, Subclass, pad_same

from fx_samepad import nn as layers

OPEN = ({2: Dim("height", min=24, max=256), 3: Dim("width", min=24, max=256)},)
EVEN, ODD = (1, 2, 32, 40), (1, 2, 33, 47)


def cropped(front, back):
    up = nn.ConvTranspose2d(2, 2, 3, 2)
    return Apply(lambda m, x: m.up(x)[..., front:-back, front:-back], up=up)


def three_strided():
    return nn.Sequential(*(part for k in (3, 5, 3) for part in (Subclass(2, 2, k, 2), nn.ReLU())))


CONVS = {
    "even kernel": lambda: nn.Conv2d(2, 2, 4, padding="same"),
    "mixed kernel": lambda: nn.Conv2d(2, 2, (2, 3), padding="same", dilation=(3, 1)),
    "three strided": three_strided,
    "depthwise": lambda: Subclass(2, 2, 5, 2, groups=2),
    "layer": lambda: layers.Conv2d(2, 2, (5, 4), (2, 3), "same"),
}
SITES = CONVS | {
    "max pool": lambda: Pool(3, 2),
    "average": lambda: Apply(lambda _, x: F.avg_pool2d(pad_same(x, 5, 2), 5, 2)),
    "even average": lambda: nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, 1)),
    "crop": lambda: cropped(2, 1),
}


def between_convs(site):
    """An op that a runtime does not take then splits the model in two."""
    return nn.Sequential(nn.Conv2d(2, 2, 1), site, nn.Conv2d(2, 2, 1)).eval()


def images_of(*shapes):
    return [torch.randn(shape) for shape in shapes]
