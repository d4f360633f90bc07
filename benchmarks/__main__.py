"""Run the timed suites and print a Markdown table for each."""

import argparse
import json
import logging
import platform
import warnings
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from . import codec_costs, decoders, layers, models, no_loss, overhead, runtime, saved
from .streams.suites import stream_runtimes, stream_steps
from .timing import Record, Setup

SUITES = {
    suite.__name__: suite
    for suite in (
        *(models.inference, models.training, models.memory, models.inductor),
        *(models.inductor_training, runtime.onnx_runtime),
        *(layers.rule, layers.pad_cost, overhead.the_pass, overhead.export),
        *(decoders.chunks, decoders.chunks_small, decoders.chunks_long, saved.saved_for_backward),
        *(no_loss.never_slower, no_loss.training_step, no_loss.wrappers),
        codec_costs.codec_export,
        *(stream_steps, stream_runtimes),
    )
}


def cell(value: Any) -> Any:
    return f"{value['median']:.2f} ±{value['spread']:.2f}" if isinstance(value, dict) else value


def table(records: list[Record]) -> str:
    rows = [{key: cell(value) for key, value in record.items()} for record in records]
    return tabulate(rows, "keys", "github")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default, all")
    parser.add_argument("--quick", action="store_true", help="tiny cases, to check that it runs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="only the models and layers so named"
    )
    parser.add_argument("--rounds", type=int, metavar="N", help="time at least N rounds")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="for chunks")
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        choices=("inductor", "tiling"),
        help="for chunks and stream_steps",
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    for name in set(options.suites) - SUITES.keys():
        parser.error(f"unknown suite {name}")
    if options.batch < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--batch and --rounds must be at least 1")
    if options.device != "cpu" and not torch.accelerator.is_available():
        parser.error(f"no {options.device} device is available")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    machine = {
        "torch": torch.__version__,
        "platform": platform.platform(),
        "device": options.device,
    }
    results: dict[str, Any] = {"machine": machine | {"threads": torch.get_num_threads()}}
    setup = Setup(
        options.device,
        options.quick,
        options.only,
        options.rounds,
        options.batch,
        tuple(options.without),
    )
    for name in options.suites or SUITES:
        suite = SUITES[name]
        results[name] = []
        for record in tqdm(suite(setup), name, unit=" rows"):
            results[name].append(record)
            if options.json:  # a suite may take an hour
                options.json.write_text(json.dumps(results, indent=1))
        print(f"\n{suite.__doc__}\n\n{table(results[name])}\n", flush=True)


if __name__ == "__main__":
    main()
