"""The arguments of the command, and what it prints."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ..api import explain
from ..copying.copies import sandbox
from ..copying.rehearsal import run_example
from ..errors import SamePadError, describe
from ..explaining.explain import Model
from ..integrations.export.target import Target
from ..integrations.export.targets import TARGETS
from ..options import UNEVEN, Options
from ..report import Report
from ..verification.inputs import dynamic_sizes
from ..verification.verify import Coverage
from . import demo
from .convert import Command
from .inputs import Examples, Input, examples_for, parse_input, parse_opening
from .models import build_model, files_named, load_program
from .progress import Progress, showing_progress
from .shards import files_of
from .steps import StreamCommand
from .usage import UsageError
from .weights import load_weights

Outcome = dict[str, Any]  # what is printed at the end, under the keys of --json

_TRUST = "loading a .pt2 file can run code, so it must come from a trusted source"
_NO_WEIGHTS = "The file has the weights that the factory gave. Pass --weights to load your own."
_EPILOG = f"""\
examples:
  fx-samepad
  fx-samepad timm:create_model tf_efficientnet_b0 --input 1,3,224,224
  fx-samepad timm:create_model tf_efficientnet_b0 --weights b0.safetensors \\
      --input image=1,3,224,224 --open batch --output b0.onnx
  fx-samepad my.models:decoder --input 1,512,2 --stream --output step.onnx
  fx-samepad model.pt2 --target executorch --output phone.pt2

Note that {_TRUST}.
exit status: 0 done; 1 a check, --strict or the export failed; 2 a mistake in the command."""


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_intermixed_args(argv)
    outcome: Outcome = {}
    status = 0
    try:
        with _quiet(), showing_progress() as progress:
            _run(options, outcome, progress)
    except Exception as error:
        mistake = isinstance(error, UsageError | ImportError | OSError)
        status = 2 if mistake else 1
        outcome["error"] = (
            str(error) if mistake or isinstance(error, SamePadError) else _root_cause(error)
        )
    _show(outcome, options.json)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fx-samepad",
        description="Convert a model's padding, report on each site, and verify the result.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", nargs="?", help="package.module:factory or a .pt2 file; by default, a demo")
    add("args", nargs="*", metavar="ARG", help="for the factory: a value, or key=value")
    add("--weights", type=Path, metavar="PATH", help="a checkpoint, its index or its folder")
    add("--weights-key", metavar="NAME", help="which weights to load, if PATH has several sets")
    add(
        "--input",
        action="append",
        type=parse_input,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="once for each input, as in 1,3,224,224 or mask=1,64:bool",
    )
    add("--output", type=Path, metavar="FILE", help="write a .pt2 or .onnx file")
    add("--dynamic", action="store_true", help="leave the batch and spatial sizes of FILE open")
    add(
        "--open",
        action="append",
        default=[],
        type=parse_opening,
        metavar="[NAME=]AXES",
        help="leave these axes open, as in batch,height,width or image=2,3",
    )
    add("--stream", action="store_true", help="write a step that takes --input as one chunk")
    add("--dim", type=int, metavar="N", help="the dim of that chunk to stream along; -1 by default")
    add("--target", choices=TARGETS, help="the runtime that a .pt2 is for")
    add("--opset", type=int, metavar="N", help="the opset of an .onnx file")
    add(
        "--mirror",
        action=argparse.BooleanOptionalAction,
        help="run the graph flipped in place of pads; by default, as the target prefers",
    )
    add("--uneven", choices=UNEVEN, help="how to run a pad that an op cannot hold")
    add("--strict", action="store_true", help="fail if any padding code is left as it was")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _run(options: Namespace, outcome: Outcome, progress: Progress) -> None:
    _check_flags(options)
    progress.show("loading the model")
    if options.output:
        _check_output_is_no_input(options)
    model, examples = _model_and_examples(options, progress)
    if examples is None and (options.output or options.target):
        raise UsageError(f"{'--output' if options.output else '--target'} needs --input")
    if options.stream:
        if examples is None or isinstance(model, ExportedProgram):
            raise UsageError("--stream needs a factory, and an --input that is one chunk")
        dim = -1 if options.dim is None else options.dim
        steps = StreamCommand(model, examples, dim, options.target, options.opset, progress)
        _run_stream(steps, options, outcome)
    else:
        _run_conversion(_command(model, examples, options, progress), options, outcome)
    if options.output:
        outcome["output"] = str(options.output)
        has_weights = options.weights or isinstance(model, ExportedProgram)
        outcome.setdefault("warnings", []).extend([] if has_weights else [_NO_WEIGHTS])


def _command(
    model: Model, examples: Examples | None, options: Namespace, progress: Progress
) -> Command:
    if isinstance(model, ExportedProgram):
        if options.open or (options.dynamic and not dynamic_sizes(model)):
            raise UsageError("a .pt2 keeps the sizes that it was exported with")
    elif examples and (options.dynamic or options.open):
        examples = examples.opened(options.open, options.dynamic)
    settings = Options(uneven=options.uneven, strict=options.strict, mirror=bool(options.mirror))
    return Command(model, examples, settings, _target(options), options.opset, progress)


def _run_conversion(command: Command, options: Namespace, outcome: Outcome) -> None:
    def keep(report: Report, notes: Sequence[str]) -> None:
        outcome.update(report=report, warnings=list(notes))

    try:
        coverage, limits = command.run(options.output, keep)
    except Exception:
        if "report" not in outcome:  # what can be converted may show why this failed
            outcome["report"] = explain(command.model, uneven=options.uneven)
        raise
    outcome["verified"] = coverage.compared
    if coverage.compared:
        outcome["verified_in"] = _runtime(options)
        outcome["rejected"] = [skip.shape for skip in coverage.rejected]
        outcome["warnings"] += _gaps(coverage)
    if limits:
        outcome["limits"] = limits


def _run_stream(command: StreamCommand, options: Namespace, outcome: Outcome) -> None:
    outcome["report"] = command.stream.report
    outcome.update(verified_chunks=command.run(options.output), verified_in=_runtime(options))
    outcome.update(inputs=command.input_names, outputs=command.output_names)
    outcome.update(delay=command.stream.delay, limits=command.in_words())


def _runtime(options: Namespace) -> str:
    return "onnxruntime" if options.output and options.output.suffix == ".onnx" else "PyTorch"


def _gaps(coverage: Coverage) -> list[str]:
    """Warnings on what the count of verified sizes does not tell."""
    gaps = []
    if rejected := coverage.rejected:
        gaps.append(
            f"The result raises an error at {len(rejected)} of the sizes that the model takes, "
            f"such as {rejected[0].shape}: {rejected[0].detail}"
        )
    if coverage.unvaried:
        axes = ", ".join(map(str, coverage.unvaried))
        why = coverage.why_not(coverage.unvaried[0])
        gaps.append(f"Only the example's size was compared on {axes}: {why}.")
    return gaps


def _check_flags(options: Namespace) -> None:
    output = options.output
    is_onnx = bool(output) and output.suffix == ".onnx"
    if output and output.suffix not in (".pt2", ".onnx"):
        raise UsageError("--output must end in .pt2 or .onnx")
    if output and not output.parent.is_dir():
        raise UsageError(f"{output.parent}: no such folder")
    if output and output.is_dir():
        raise UsageError(f"--output: {output} is a folder")
    if (options.dynamic or options.open) and not (output or options.target):
        raise UsageError(f"{'--dynamic' if options.dynamic else '--open'} needs --output")
    if options.dim is not None and not options.stream:
        raise UsageError("--dim needs --stream")
    for flag in ("dynamic", "open", "mirror", "uneven", "strict") if options.stream else ():
        if getattr(options, flag):
            raise UsageError(f"--{flag} does not apply to --stream")
    if options.stream and options.target and not output:
        raise UsageError("with --stream, --target needs --output")
    if options.weights_key is not None and not options.weights:
        raise UsageError("--weights-key needs --weights")
    if options.opset is not None and not is_onnx:
        raise UsageError("--opset needs an --output that ends in .onnx")
    if options.target and is_onnx:
        raise UsageError("--target is for a .pt2 file. An .onnx file has one form for all runtimes")


def _check_output_is_no_input(options: Namespace) -> None:
    written = [options.output]
    if options.output.suffix == ".onnx":  # where the weights of a large model go
        written.append(Path(f"{options.output}.data"))
    read = files_named(options.model, options.args) if options.model else []
    read += files_of(options.weights) if options.weights else []
    for output, source in itertools.product(written, read):
        if os.path.exists(output) and os.path.exists(source) and output.samefile(source):
            raise UsageError(
                f"--output would overwrite {source}, which is an input. Choose another name."
            )


def _target(options: Namespace) -> Target | None:
    if not (options.target or (options.output and options.output.suffix == ".pt2")):
        return None
    target = TARGETS[options.target or "torch"]
    return target if options.mirror is None else target.with_mirror(options.mirror)


def _model_and_examples(options: Namespace, progress: Progress) -> tuple[Model, Examples | None]:
    torch.manual_seed(0)
    model, inputs = _model(options, progress), options.input
    if options.model is None:
        inputs = inputs or [Input(None, demo.INPUT_SHAPE, torch.float32)]
    if inputs:
        examples = examples_for(model, inputs)
    elif isinstance(model, ExportedProgram) and model.example_inputs:
        args, kwargs = model.example_inputs
        examples = Examples((*args, *kwargs.values()), keywords=list(kwargs))
    else:
        return model, None
    if options.stream:  # one chunk may be too short for the model
        return model, examples
    try:
        run_example(sandbox(examples.caller(model)), examples.values)
    except SamePadError as error:
        raise UsageError(str(error)) from error
    return model, examples


def _root_cause(error: BaseException) -> str:
    """One line on the error that torch's exporter wrapped, with the first of its details."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__ is not None:
        error = error.__cause__
    details = [line.strip() for line in str(error).splitlines() if line.lstrip()[:2] == "- "]
    return " ".join([describe(error), *details[:1]])


def _model(options: Namespace, progress: Progress) -> Model:
    if options.model and options.model.endswith(".pt2"):
        if options.args or options.weights:
            raise UsageError("a .pt2 file takes no ARG and no --weights")
        program = load_program(Path(options.model))
        progress.say(f"note that {_TRUST}")
        return program
    model = build_model(options.model, options.args) if options.model else demo.build()
    if options.weights:
        progress.show("loading the weights")
        progress.say(load_weights(model, options.weights, options.weights_key))
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keep torch's logs and the model's prints out of the report, which says what matters."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _show(outcome: Outcome, as_json: bool) -> None:
    """Print the outcome. What matters most comes last, where no long table hides it."""
    if (report := outcome.pop("report", None)) is not None:
        for warning in outcome.get("warnings", ()):
            print(f"fx-samepad: warning: {warning}", file=sys.stderr)
        if as_json:
            print(json.dumps(report.to_dict() | outcome, indent=2), flush=True)
        else:
            print(report, *_last_lines(outcome), sep="\n", flush=True)
    if "error" in outcome:
        print(f"fx-samepad: error: {outcome['error']}", file=sys.stderr)


def _last_lines(outcome: Outcome) -> Iterator[str]:
    if count := len(outcome.get("verified", ())):
        sizes = f"{count} input size{'s' if count > 1 else ''}"
        yield f"Verified: the outputs match at {sizes}, in {outcome['verified_in']}."
    elif chunks := outcome.get("verified_chunks"):
        yield f"Verified: {chunks} steps match the whole run, in {outcome['verified_in']}."
    elif "error" not in outcome:
        yield "Not verified: pass --input to compare outputs."
    if "output" in outcome:
        yield f"Wrote {outcome['output']}."
    yield from outcome.get("limits", ())
