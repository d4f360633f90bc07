"""Three measures of memory: what autograd saves, the peak of tensors, and the process's peak."""

import itertools
import logging
import multiprocessing
import os
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from .timing import Contenders, Setup

# glibc then gives each freed tensor back at once, so the resident size follows what is in use.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536"}
# Each process is forked from a server that has imported these. It has run no op, so it has no
# pool of threads that a fork would break.
_IMPORTS = [
    "fx_samepad",
    "transformers.models.encodec.modeling_encodec",
]

Prepare = Callable[[str, Setup], Contenders]


def saved_bytes(model: nn.Module, x: torch.Tensor) -> int:
    """What autograd keeps for backward, weights aside."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(x)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    del output
    return sum(size for address, size in storages.items() if address not in weights)


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most tensor memory that is held at once, beyond what was held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    return peak_in(profile)


def peak_in(profile: torch.profiler.profile, device: str = "cpu") -> int:
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events = [e for e in events if e.device_type().name.lower() == torch.device(device).type]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def process_peak(prepare: Prepare, row: str, contender: str, setup: Setup) -> tuple[int, int]:
    """The bytes that a call of `prepare(row, setup)[contender]` adds at its peak, and returns.

    The call runs in a process of its own, and the kernels' own buffers count.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTS)
    with mock.patch.dict(os.environ, _ALLOCATOR), ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure, prepare, row, contender, setup).result()


def _measure(prepare: Prepare, row: str, contender: str, setup: Setup) -> tuple[int, int]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    run, results = prepare(row, setup)[contender], []
    rise = _resident_rise if setup.device == "cpu" else _accelerator_rise
    with torch.no_grad():
        peak = rise(lambda: results.append(run()))
    return peak, results[0].nbytes


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _resident_rise(run: Callable[[], Any]) -> int:
    """Linux only. The libraries' code that a first call pages in is left out."""
    Path("/proc/self/clear_refs").write_text("5")  # this resets the high-water mark
    resident, code = _status("VmRSS"), _status("RssFile")
    run()
    return _status("VmHWM") - resident - (_status("RssFile") - code)


def _accelerator_rise(run: Callable[[], Any]) -> int:
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    run()
    return torch.accelerator.max_memory_allocated() - before
