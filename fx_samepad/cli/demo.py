"""A small model with one site of each outcome."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

INPUT_SHAPE = (1, 3, 32, 32)


class SameConv2d(nn.Conv2d):
    """TensorFlow's padding, the way that ports of its models write it."""

    def forward(self, input: Tensor) -> Tensor:
        amounts: list[int] = []
        for size, kernel, stride in zip(
            input.shape[-2:], self.kernel_size, self.stride, strict=True
        ):
            total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
            amounts = [total // 2, total - total // 2, *amounts]
        return super().forward(F.pad(input, amounts))


def build() -> nn.Module:
    model = nn.Sequential()
    model.stem = SameConv2d(3, 8, 3, stride=2)
    model.odd = nn.Conv2d(8, 8, 3, padding="same")
    model.even = nn.Conv2d(8, 8, 4, padding="same")
    model.wrapped = SameConv2d(8, 8, 5)
    model.pad = nn.ZeroPad2d(1)
    model.head = nn.Conv2d(8, 4, 3, padding="valid")
    return model.eval()
