"""Whole decoders on a large clip, before and after."""

import functools
from collections.abc import Iterator

import torch

import fx_samepad

from .decoder_zoo import DECODERS, SMALL
from .footprint import process_peak
from .timing import Contenders, Record, Setup, against, race


def _calls(name: str, setup: Setup) -> Contenders:
    build, shape = setup.pick(DECODERS, SMALL)[name]
    torch.manual_seed(0)
    model = build().eval().to(setup.device)
    x = torch.randn(setup.batch, *shape[1:], device=setup.device)
    forms = {"original": model, "converted": fx_samepad.transform(model)}
    return {key: functools.partial(form, x) for key, form in forms.items()}


def decoders(setup: Setup) -> Iterator[Record]:
    """Inference on a large clip: the process's peak and the time, relative to the original."""
    for name in setup.selected(setup.pick(DECODERS, SMALL)):
        calls = _calls(name, setup)
        with torch.no_grad():
            times = against(race(calls, setup, 0, least_rounds=5), "original")
        before, after = (process_peak(_calls, name, key, setup) for key in calls)
        yield {
            "model": name,
            "original MB": round(before / 1e6),
            "peak": round(after / before, 2),
            "original ms": round(times["original ms"]),
            "time": times["converted"],
        }
