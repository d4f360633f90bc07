"""The two suites: the time of a step beside its peers, and long runs in each runtime."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import fx_samepad
from fx_samepad.streams.report import StreamReport
from fx_samepad.streams.stream import Stream

from .. import converters
from ..timing import Record, Setup, on_threads, race, ratio
from . import cached, ours, pulsed, windows
from .players import Player, Unfit, checked_error, chunks_of
from .zoo import DEPLOYED, QUICK, TIMED, Workload

Entrants = dict[str, Callable[[], Player]]


def _ours(stream: Stream, chunk: Tensor, with_inductor: bool) -> Entrants:
    entrants = {
        "push": lambda: ours.by_push(stream),
        "step": lambda: ours.by_step(stream, stream.step),
        "onnxruntime": lambda: ours.in_onnxruntime(stream, chunk),
    }
    if with_inductor:
        torch.compiler.reset()
        entrants["compiled"] = lambda: ours.compiled(stream, chunk, freezing=False)
        entrants["frozen"] = lambda: ours.compiled(stream, chunk, freezing=True)
    return entrants


def _peers(workload: Workload, chunk: Tensor, report: StreamReport) -> Entrants:
    model = _without_weight_norm(workload.model())
    entrants = {
        "windows": lambda: windows.overlapping_windows(model, chunk, workload.dim, report),
        "cached_conv": lambda: cached.with_cached_conv(model),
        "tract": lambda: pulsed.in_tract(model, chunk, workload.dim),
    }
    if type(model).__name__ == "MimiEncoder":
        entrants["padding_cache"] = lambda: cached.with_padding_cache(model)
    return entrants


def _without_weight_norm(model: nn.Module) -> nn.Module:
    """Compute each weight once, as a stream does, so that no peer pays for that at each step."""
    for module in list(model.modules()):
        if parametrize.is_parametrized(module, "weight"):
            parametrize.remove_parametrizations(module, "weight")
    return model


def _warm_up_steps(report: StreamReport) -> int:
    """Enough steps that the last few owe nothing to the start. An LSTM forgets it in time."""
    if math.isinf(report.receptive_field):
        return 40
    return 8 + math.ceil(report.receptive_field / report.chunk)


def _median_and_slowest(seconds: list[float]) -> Record:
    return {
        "steps": len(seconds),
        "median ms": round(1e3 * statistics.median(seconds), 2),
        "slowest ms": round(1e3 * max(seconds), 2),
    }


def _raced(workload: Workload, setup: Setup) -> Iterator[Record]:
    """A row for each contender. The run that checks it is also its warm-up."""
    model, chunk = workload.model(), workload.signal(1)
    stream = fx_samepad.stream(model, (chunk,), dim=workload.dim)
    signal = workload.signal(_warm_up_steps(stream.report))
    chunks, whole = chunks_of(signal, stream.report.chunk, workload.dim), model(signal)

    own = _ours(stream, chunk, workload.is_compiled and "inductor" not in setup.without)
    calls, errors = {}, {}
    for name, enter in (own | _peers(workload, chunk, stream.report)).items():
        try:
            player = enter()
        except Unfit as reason:
            yield {"contender": name, "left out": str(reason)}
            continue
        errors[name] = checked_error(name, player, chunks, whole)
        calls[name] = functools.partial(player.feed, chunk)

    times = race(calls, setup, 0, least_rounds=workload.timed_steps, are_checked=True)
    peers = [name for name in times if name not in own]
    for name, seconds in times.items():
        ratios = {f"to {peer}": ratio(seconds, times[peer]) for peer in peers if name in own}
        yield {"contender": name, "error": errors[name]} | _median_and_slowest(seconds) | ratios


def stream_steps(setup: Setup) -> Iterator[Record]:
    """One step of 80 ms on one CPU thread: its time, and ours relative to each peer's."""
    workloads = setup.pick(TIMED, QUICK)
    for name in setup.selected(workloads):
        with torch.no_grad(), on_threads(1):
            rows = list(_raced(workloads[name], setup))
        yield from ({"model": name} | row for row in rows)


def _long_run(name: str, player: Player, chunks: list[Tensor], whole: Tensor) -> Record:
    """Check a player on all the chunks, and time all but the first tenth of them."""
    seconds = []

    def feed(chunk: Tensor) -> Tensor:
        start = time.perf_counter()
        result = player.feed(chunk)
        seconds.append(time.perf_counter() - start)
        return result

    error = checked_error(name, player._replace(feed=feed), chunks, whole)
    return {"runtime": name, "error": error} | _median_and_slowest(seconds[len(chunks) // 10 :])


def _deployed(workload: Workload, count: int) -> Iterator[Record]:
    model, chunk, signal = workload.model(), workload.signal(1), workload.signal(count)
    stream = fx_samepad.stream(model, (chunk,), dim=workload.dim)
    chunks, whole = chunks_of(signal, stream.report.chunk, workload.dim), model(signal)
    yield _long_run("onnxruntime", ours.in_onnxruntime(stream, chunk), chunks, whole)
    yield _long_run("OpenVINO", ours.in_openvino(stream, chunk), chunks, whole)

    edge = ours.lowered_to_xnnpack(stream, chunk)
    ops, delegates = converters.outside_delegates(edge)
    left = ", ".join(f"{n} {op.removeprefix('aten.').split('.')[0]}" for op, n in ops.most_common())
    row = _long_run("ExecuTorch", ours.in_executorch(stream, edge), chunks, whole)
    yield row | {"delegates": delegates, "ops outside them": left}


def stream_runtimes(setup: Setup) -> Iterator[Record]:
    """1,000 steps in each runtime on one CPU thread: the error against the whole run."""
    workloads = setup.pick(DEPLOYED, QUICK)
    for name in setup.selected(workloads):
        with torch.no_grad(), on_threads(1):
            rows = list(_deployed(workloads[name], setup.pick(1000, 20)))
        yield from ({"model": name} | row for row in rows)
