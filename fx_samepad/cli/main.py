"""The arguments of the command, and what it prints."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ..api import explain, transform
from ..errors import SamePadError, describe
from ..modules.copies import sandbox
from ..modules.rehearsal import run_example
from ..options import UNEVEN
from ..verify import verify
from . import demo
from .files import UsageError, build_model, load_program, write

_TRUST = "loading a .pt2 file can run code, so it must come from a trusted source"
_EPILOG = f"""\
examples:
  fx-samepad
  fx-samepad timm:create_model tf_efficientnet_b0 --input 1,3,224,224
  fx-samepad model.pt2 --output model.onnx

Note that {_TRUST}.
exit status: 0 done; 1 a check, --strict or the export failed; 2 a mistake in the command."""


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_intermixed_args(argv)
    outcome: dict[str, Any] = {}
    status = 0
    try:
        with _quiet():
            _run(options, outcome)
    except Exception as error:
        mistake = isinstance(error, UsageError | ImportError | OSError)
        status = 2 if mistake else 1
        outcome["error"] = (
            str(error) if mistake or isinstance(error, SamePadError) else describe(error)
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
    add("--input", action="append", type=_shape, metavar="1,3,H,W", help="once for each input")
    add("--output", type=Path, metavar="FILE", help="write a .pt2 or .onnx file")
    add("--dynamic", action="store_true", help="leave the batch and spatial sizes of FILE open")
    add("--uneven", choices=UNEVEN, default="pad", help="how to run a pad that an op cannot hold")
    add("--strict", action="store_true", help="fail if any padding code is left as it was")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _shape(text: str) -> tuple[int, ...]:
    if not all(size.strip().isdecimal() for size in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1,3,224,224")
    return tuple(map(int, text.split(",")))


def _run(options: argparse.Namespace, outcome: dict[str, Any]) -> None:
    output = options.output
    if output and output.suffix not in (".pt2", ".onnx"):
        raise UsageError("--output must end in .pt2 or .onnx")
    if output and not output.parent.is_dir():
        raise UsageError(f"{output.parent}: no such folder")
    if options.dynamic and not output:
        raise UsageError("--dynamic needs --output")
    model, args = _model_and_inputs(options)
    if output and args is None:
        raise UsageError("--output needs --input")
    outcome["report"] = explain(model, uneven=options.uneven)
    converted = transform(model, uneven=options.uneven, strict=options.strict)
    if output:
        outcome["verified"] = write(model, converted, args, output, options.dynamic)
        outcome["output"] = str(output)
    else:
        outcome["verified"] = [] if args is None else verify(model, converted, args)


def _model_and_inputs(options: argparse.Namespace) -> tuple[Any, Any]:
    torch.manual_seed(0)
    args = tuple(map(torch.randn, options.input)) if options.input else None
    model: Any
    if options.model is None:
        model, args = demo.build(), args or (torch.randn(demo.INPUT_SHAPE),)
    elif options.model.endswith(".pt2"):
        if options.args:
            raise UsageError("a .pt2 file takes no ARG")
        model = load_program(Path(options.model))
        print(f"fx-samepad: note that {_TRUST}", file=sys.stderr)
        stored, keywords = model.example_inputs or (None, {})
        args = args or (None if keywords else stored)
    else:
        model = build_model(options.model, options.args)
    if args is not None:
        try:
            run_example(
                sandbox(model.module() if isinstance(model, ExportedProgram) else model), args
            )
        except SamePadError as error:
            raise UsageError(str(error)) from error
    return model, args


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


def _show(outcome: dict[str, Any], as_json: bool) -> None:
    report = outcome.pop("report", None)
    if "error" in outcome:
        print(f"fx-samepad: error: {outcome['error']}", file=sys.stderr)
    if report is None:
        return
    if as_json:
        print(json.dumps(report.to_dict() | outcome, indent=2))
        return
    print(report)
    if count := len(outcome.get("verified", ())):
        print(f"Verified: the outputs match at {count} input size{'s' if count > 1 else ''}.")
    elif "error" not in outcome:
        print("Not verified: pass --input to compare outputs.")
    if "output" in outcome:
        print(f"Wrote {outcome['output']}.")
