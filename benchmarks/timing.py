"""Interleaved timing. A machine's noise drifts, so only ratios within a round are kept."""

import contextlib
import gc
import math
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

Contenders = dict[str, Callable[[], Any]]
Record = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    device: str
    quick: bool
    only: str = ""  # a pattern for the names of the rows to run
    rounds: int | None = None  # the least number, in place of each suite's own
    batch: int = 1  # of the models that run in chunks
    without: tuple[str, ...] = ()  # rivals of chunks to leave out

    def pick(self, full: Any, quick: Any) -> Any:
        return quick if self.quick else full

    def selected(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if re.search(self.only, name, re.IGNORECASE)]


def thread_counts(setup: Setup) -> list[int]:
    every = torch.get_num_threads()
    return sorted({1, every}) if setup.device == "cpu" else [every]


@contextlib.contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_agreement(results: dict[str, torch.Tensor]) -> None:
    """Every contender but the twins, which compute something else, must match the first."""
    expected, *others = (result for name, result in results.items() if "twin" not in name)
    for result in others:
        scale = float(expected.detach().abs().max())
        torch.testing.assert_close(result, expected, atol=5e-3 * scale, rtol=0)


def race(
    contenders: Contenders,
    setup: Setup,
    seconds: float,
    least_rounds: int = 9,
    are_checked: bool = False,
) -> dict[str, list[float]]:
    """Seconds a call, by round. Each round runs everyone once, in a rotating order.

    Rounds are added to fill `seconds`. Give 0 for calls so long that the least number will do.
    The contenders are first run once and compared, unless they `are_checked` already.
    """

    def clock(run: Callable[[], Any], repeats: int) -> float:
        if setup.device != "cpu":
            torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if setup.device != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / repeats

    if not are_checked:
        check_agreement({name: run() for name, run in contenders.items()})
    repeats, rounds = 1, setup.rounds or least_rounds
    if seconds:
        once = sum(clock(run, 1) for run in contenders.values())
        repeats = math.ceil(0.004 * len(contenders) / once)
        rounds = max(rounds, int(seconds / (once * repeats)))
    names, times = list(contenders), {name: [] for name in contenders}
    gc.collect()
    gc.disable()
    try:
        for index in range(setup.pick(rounds, 2)):
            order = names[index % len(names) :] + names[: index % len(names)]
            for name in order if index // len(names) % 2 else reversed(order):
                times[name].append(clock(contenders[name], repeats))
    finally:
        gc.enable()
    return times


def ratio(times: list[float], base: list[float]) -> Record:
    """The median of the rounds' ratios, and half of their interquartile range."""
    ratios = [a / b for a, b in zip(times, base, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4) if len(ratios) > 1 else ratios * 3
    return {"median": round(median, 3), "spread": round((high - low) / 2, 3)}


def against(times: dict[str, list[float]], base: str) -> Record:
    ratios = {name: ratio(values, times[base]) for name, values in times.items() if name != base}
    return {f"{base} ms": round(1e3 * statistics.median(times[base]), 2), **ratios}
