"""Overlapping windows: the model runs on each chunk again with all the input that it reads."""

import math

import torch
from torch import Tensor, nn

from fx_samepad.streams.report import StreamReport

from .players import Player, Unfit


def overlapping_windows(model: nn.Module, chunk: Tensor, dim: int, report: StreamReport) -> Player:
    """Play the shortest window of whole strides that is exact."""
    if math.isinf(report.receptive_field):
        raise Unfit("no window is exact behind an LSTM")
    behind, ahead = _margins(model, chunk, dim, report)
    window = _zeros(chunk, dim, behind + report.chunk + ahead)
    rate = model(window).size(-1) / window.size(dim)
    kept = slice(round(behind * rate), round((behind + report.chunk) * rate))

    def feed(chunk: Tensor) -> Tensor:
        nonlocal window
        rest = window.narrow(dim, report.chunk, behind + ahead)
        window = torch.cat([rest, chunk], dim)
        return model(window)[..., kept]

    return Player(feed, round(ahead * rate), has_exact_start=False)


def _margins(model: nn.Module, chunk: Tensor, dim: int, report: StreamReport) -> tuple[int, int]:
    """The cells that a window needs behind its chunk and ahead of it.

    The report's receptive field is that of one cell, and a stride of cells may reach further back.
    A comparison would miss the faint effect of so far a cell, so NaNs are sent through the model.
    """
    stride = report.stride
    ahead = math.ceil(report.lookahead / stride) * stride
    behind = math.ceil((report.receptive_field - report.lookahead - stride) / stride) * stride

    def is_exact(behind: int) -> bool:
        outside = _zeros(chunk, dim, stride) + math.nan
        x = torch.cat([outside, _zeros(chunk, dim, behind + report.chunk + ahead), outside], dim)
        y = model(x)
        rate, start = y.size(-1) / x.size(dim), stride + behind
        return not y[..., round(start * rate) : round((start + report.chunk) * rate)].isnan().any()

    for margin in (behind, behind + stride):
        if is_exact(margin):
            return margin, ahead
    raise AssertionError(f"the model reads more than its report says: {report.summary()}")


def _zeros(like: Tensor, dim: int, length: int) -> Tensor:
    shape = list(like.shape)
    shape[dim] = length
    return like.new_zeros(shape)
