"""Whole models in chunks, beside the other ways to run a large input."""

import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

import fx_samepad

from .decoder_zoo import QUICK, WORKLOADS, Decoding, Workload
from .footprint import peak_in, process_peak
from .timing import Contenders, Record, Setup, against, on_threads, race, thread_counts

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def _built(workload: Workload, setup: Setup, dtype: torch.dtype = torch.float32) -> nn.Module:
    torch.manual_seed(0)
    return workload.build().eval().to(setup.device, dtype)


def _with(wrap: Callable[[nn.Module], nn.Module], model: nn.Module) -> nn.Module:
    """A VAE keeps its `decode`, and has its decoder replaced."""
    if not isinstance(model, Decoding):
        return wrap(model)
    model = copy.deepcopy(model)
    model.vae.decoder = wrap(model.vae.decoder)
    return model


def _tiled(model: nn.Module, tiles: dict[str, int]) -> nn.Module:
    model = copy.deepcopy(model)
    model.vae.enable_tiling(**tiles)
    return model


def _input(workload: Workload, setup: Setup, scale: float = 1) -> torch.Tensor:
    """`scale` stretches a sound, or both sides of a picture."""
    shape = [setup.batch, *workload.shape[1:]]
    for dim in (-2, -1) if workload.time_dim is None else (workload.time_dim,):
        shape[dim] = max(round(shape[dim] * scale), 2)
    return torch.randn(shape, device=setup.device)


class Profiled(NamedTuple):
    result: torch.Tensor
    peak: int
    in_convs: float  # the share of the time


def _profiled(call: Callable[[], Any], setup: Setup) -> Profiled:
    with torch.profiler.profile(profile_memory=True) as profile:
        start = time.perf_counter_ns()
        result = call()
        duration = time.perf_counter_ns() - start
    events = profile.profiler.kineto_results.events()
    convs = sum(event.duration_ns() for event in events if event.name() == "aten::convolution")
    return Profiled(result.float(), peak_in(profile, setup.device), convs / duration)


def _error(result: torch.Tensor, expected: torch.Tensor) -> str:
    return f"{(result - expected).abs().max() / expected.abs().max():.0e}"


def _compared(workload: Workload, dtype: torch.dtype, setup: Setup) -> Record:
    model, x = _built(workload, setup, dtype), _input(workload, setup).to(dtype)
    forms = {"original": model, "chunked": _with(fx_samepad.chunked, model)}
    if "inductor" not in setup.without:
        torch.compiler.reset()
        forms["inductor"] = _with(fx_samepad.compile, model)
    if workload.tiles is not None and "tiling" not in setup.without:
        forms["tiling"] = _tiled(model, workload.tiles)
    calls = {name: functools.partial(form, x) for name, form in forms.items()}
    # This first call captures or compiles, which holds no real tensor.
    runs = {name: _profiled(call, setup) for name, call in calls.items()}
    times = against(race(calls, setup, 0, least_rounds=3, are_checked=True), "original")
    original, seconds = runs.pop("original"), times.pop("original ms") / 1e3
    record = {"original MB": round(original.peak / 1e6), "original s": round(seconds, 1)}
    record["floor"] = round(original.in_convs, 2)
    for name, run in runs.items():
        record[f"{name} peak"] = round(run.peak / original.peak, 3)
        record[f"{name} time"] = times[name]
        record[f"{name} error"] = _error(run.result, original.result)
    return record


def chunks(setup: Setup) -> Iterator[Record]:
    """A large input: peak, time and greatest error, relative to the original."""
    workloads = setup.pick(WORKLOADS, QUICK)
    dtypes, counts = setup.pick(DTYPES, ["float32"]), thread_counts(setup)
    for name, dtype, threads in itertools.product(
        workloads, dtypes, setup.pick(counts, counts[:1])
    ):
        label = f"{name}, {dtype}, threads: {threads}"
        if setup.selected([label]):
            with torch.no_grad(), on_threads(threads):
                yield {"model": label} | _compared(workloads[name], DTYPES[dtype], setup)


def chunks_small(setup: Setup) -> Iterator[Record]:
    """An input that is too small to cut: peak and time after the first call, to the original's."""
    workloads = setup.pick(WORKLOADS, QUICK)
    for name in setup.selected(workloads):
        workload = workloads[name]
        model = _built(workload, setup)
        x = _input(workload, setup, 1 / 16 if workload.time_dim is None else 1 / 100)
        forms = {"original": model, "chunked": _with(fx_samepad.chunked, model)}
        calls = {key: functools.partial(form, x) for key, form in forms.items()}
        with torch.no_grad():
            times = against(race(calls, setup, 2, least_rounds=3), "original")
            before, after = (_profiled(call, setup).peak for call in calls.values())
        label = {"model": name.partition(",")[0], "input": "x".join(map(str, x.shape))}
        yield label | times | {"peak": round(after / before, 2)}


def _long_calls(name: str, setup: Setup) -> Contenders:
    workload = setup.pick(WORKLOADS, QUICK)[name]
    lean = fx_samepad.chunked(_built(workload, setup))
    inputs = {"once": _input(workload, setup), "ten times": _input(workload, setup, 10)}
    for x in (*inputs.values(), inputs["once"]):
        fx_samepad.explain_chunks(lean, (x,))  # so that no capture counts
    return {key: functools.partial(lean, x) for key, x in inputs.items()}


def chunks_long(setup: Setup) -> Iterator[Record]:
    """A sound in chunks at two lengths: the rise of resident memory, and the output's share."""
    workloads = setup.pick(WORKLOADS, QUICK)
    for name in setup.selected(name for name in workloads if workloads[name].time_dim):
        record: Record = {"model": name}
        for key in ("once", "ten times"):
            peak, output = process_peak(_long_calls, name, key, setup)
            record |= {f"{key} MB": round(peak / 1e6), f"{key}, output": round(output / 1e6)}
        yield record
