"""Labelling a convolution in an exported graph as coming from torch's own layer.

PT2E quantizers find convolutions by that label, and leave any other in float without a word.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import traceback

KEY = "source_fn_stack"

_numbers = itertools.count()


def label(name: str, rank: int) -> list[tuple[str, Any]]:
    return [(name, getattr(torch.nn, f"Conv{rank}d"))]


def is_recording() -> bool:
    """Whether a non-strict export is running. Dynamo writes a label of its own."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


@contextlib.contextmanager
def labelled(rank: int) -> Iterator[None]:
    # Leaving this context puts the earlier meta back.
    with traceback.preserve_node_meta():
        traceback.get_current_meta()[KEY] = label(f"samepad_conv_{next(_numbers)}", rank)
        yield
