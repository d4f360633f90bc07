"""Each model of the zoo rewritten from a few plain layers, as cached_conv and tract need it.

The weights are the model's. All pads are fixed and are zeros, so Encodec's start differs.
"""

import torch
from torch import Tensor, nn


class PaddedConv(nn.Module):
    """A conv's weights with these pads in place of its own."""

    def __init__(self, conv: nn.Conv1d, before: int, after: int) -> None:
        super().__init__()
        self.conv, self.pads = conv, (before, after)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        x = nn.functional.pad(x, self.pads) if any(self.pads) else x
        return nn.functional.conv1d(x, conv.weight, conv.bias, conv.stride, 0, conv.dilation)


class TrimmedConvTranspose(nn.Module):
    """A transposed conv's weights with these trims in place of its own."""

    def __init__(self, conv: nn.ConvTranspose1d, before: int, after: int) -> None:
        super().__init__()
        self.conv, self.trims = conv, (before, after)

    def forward(self, x: Tensor) -> Tensor:
        conv, (before, after) = self.conv, self.trims
        y = nn.functional.conv_transpose1d(x, conv.weight, conv.bias, conv.stride, before)
        return y[..., : before - after] if after > before else y


class Sum(nn.ModuleList):
    """The sum of branches that read the same input."""

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self)
        return sum(others, first)


class Stateless(nn.Module):
    """A function that reads no other moment than the one that it computes."""

    def __init__(self, function) -> None:
        super().__init__()
        self.forward = function


def plain(module: nn.Module) -> nn.Module:
    """Rewrite a model or one of its parts. Activations and Encodec's LSTM stay as they are."""
    match type(module).__name__:
        case "Conv1d":
            return PaddedConv(module, *module.padding * 2)
        case "ConvTranspose1d":
            return TrimmedConvTranspose(module, *module.padding * 2)
        case "EncodecConv1d" | "MimiConv1d":
            return PaddedConv(module.conv, int(module.padding_total), 0)
        case "EncodecConvTranspose1d" | "MimiConvTranspose1d":
            conv = module.conv
            return TrimmedConvTranspose(conv, 0, conv.kernel_size[0] - conv.stride[0])
        case "EncodecResnetBlock" | "MimiResnetBlock":
            return Sum([plain(module.shortcut), _chain(*module.block)])
        case "DacResidualUnit":
            return _residual(*module.children())
        case "Snake1d":
            alpha = module.alpha.detach()
            inverse = (alpha + 1e-9).reciprocal()
            return Stateless(lambda x: x + inverse * torch.sin(alpha * x).pow(2))
        case "TemporalBlock":
            first, second = (PaddedConv(conv, conv.padding[0], 0) for conv in module.convs)
            return nn.Sequential(_residual(first, nn.ReLU(), second, nn.ReLU()), nn.ReLU())
        case "HifiGanResidualBlock":
            relu = nn.LeakyReLU(module.leaky_relu_slope)
            pairs = zip(module.convs1, module.convs2, strict=True)
            return nn.Sequential(*(_residual(relu, one, relu, two) for one, two in pairs))
        case "SpeechT5HifiGan":
            return _hifi_gan(module)
        case name if name.endswith(("coder", "coderBlock", "ModuleList", "Sequential")):
            return _chain(*module.children())  # these define their children in the order of use
    return module


def _chain(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(*map(plain, layers))


def _residual(*layers: nn.Module) -> nn.Module:
    return Sum([nn.Identity(), _chain(*layers)])


def _hifi_gan(model: nn.Module) -> nn.Module:
    count = model.num_kernels
    layers = [Stateless(lambda x: ((x - model.mean) / model.scale).transpose(1, 2)), model.conv_pre]
    for level, upsampler in enumerate(model.upsampler):
        blocks = Sum(map(plain, model.resblocks[level * count : (level + 1) * count]))
        layers += [nn.LeakyReLU(model.config.leaky_relu_slope), upsampler]
        layers += [blocks, Stateless(lambda x: x / count)]
    return _chain(*layers, nn.LeakyReLU(), model.conv_post, Stateless(lambda x: x.tanh()[:, 0]))
