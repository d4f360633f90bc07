"""The peers that keep a cache in each conv: transformers' own for Mimi, and cached_conv."""

import functools

import cached_conv
from torch import Tensor, nn

from .plain import PaddedConv, Stateless, Sum, TrimmedConvTranspose, plain
from .players import Player


def with_padding_cache(encoder: nn.Module) -> Player:
    """Play Mimi's encoder with the cache that transformers has for it."""
    from transformers.models.mimi.modeling_mimi import MimiConv1d, MimiConv1dPaddingCache

    convs = [module for module in encoder.modules() if isinstance(module, MimiConv1d)]
    convs.sort(key=lambda conv: conv.layer_idx)
    cache = MimiConv1dPaddingCache(
        len(convs),
        [conv.padding_total for conv in convs],
        [conv.pad_mode for conv in convs],
        [conv.in_channels for conv in convs],
    )
    return Player(functools.partial(encoder, padding_cache=cache))


def with_cached_conv(model: nn.Module) -> Player:
    """Play the same net, built from cached_conv's layers."""
    cached_conv.use_cached_conv(True)
    net, delay = _rebuilt(plain(model), 0)
    return Player(net, delay, has_exact_start=False)


def _rebuilt(module: nn.Module, delay: int) -> tuple[nn.Module, int]:
    """The cached form of a plain module and its result's delay, given that of its input."""
    if isinstance(module, nn.Sequential):
        layers = []
        for child in module:
            layer, delay = _rebuilt(child, delay)
            layers.append(layer)
        return nn.Sequential(*layers), delay
    if isinstance(module, Sum):
        branches, delays = zip(*(_rebuilt(branch, 0) for branch in module), strict=True)
        aligned = cached_conv.AlignBranches(*branches, delays=delays)
        return nn.Sequential(aligned, Stateless(lambda ys: sum(ys[1:], ys[0]))), delay + max(delays)
    if isinstance(module, PaddedConv):
        layer = _conv(module.conv, module.pads, delay)
        return layer, layer.cumulative_delay
    if isinstance(module, TrimmedConvTranspose):
        return _transposed(module.conv), delay * module.conv.stride[0] + module.trims[0]
    if hasattr(module, "lstm"):
        return _CarriedLSTM(module.lstm), delay
    return module, delay


def _conv(conv: nn.Conv1d, pads: tuple[int, int], delay: int) -> nn.Module:
    sizes = (conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride)
    layer = cached_conv.Conv1d(*sizes, padding=pads, dilation=conv.dilation, cumulative_delay=delay)
    layer.load_state_dict(conv.state_dict())
    return layer


def _transposed(conv: nn.ConvTranspose1d) -> nn.Module:
    """cached_conv carries an even number of cells over, so an odd overlap gets a tap of zeros."""
    overlap = conv.kernel_size[0] - conv.stride[0]
    weight = nn.functional.pad(conv.weight, (0, overlap % 2))
    sizes = (conv.in_channels, conv.out_channels, weight.size(-1), conv.stride)
    layer = cached_conv.ConvTranspose1d(*sizes, padding=(overlap + 1) // 2)
    layer.load_state_dict({"weight": weight, "bias": conv.bias})
    return layer


class _CarriedLSTM(nn.Module):
    """Encodec's LSTM block, keeping its state. cached_conv has no recurrent layer."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.lstm, self.state = lstm, None

    def forward(self, x: Tensor) -> Tensor:
        y, self.state = self.lstm(x.permute(2, 0, 1), self.state)
        return y.permute(1, 2, 0) + x
