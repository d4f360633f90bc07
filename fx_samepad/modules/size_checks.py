"""Checking at a call that its sizes are ones that were proved, without narrowing an export."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..capture.proof import Proof
from ..nn.dynamo import is_exporting
from ..nn.values import shape_of

# The arguments of `is_within`, with the index of an input in place of the tensor.
InputBound = tuple[int, int, int, int | None, str]


def bounds_of(proof: Proof, class_name: str) -> list[InputBound]:
    inputs = proof.graph.find_nodes(op="placeholder") if proof.graph else []
    names = [node.target for node in inputs]
    bounds = []
    for bound in proof.bounds:
        complaint = (
            f"a trace or export of {class_name} holds only for {bound}; "
            "the module from fx_samepad.transform takes every size"
        )
        bounds.append((names.index(bound.argument), bound.dim, bound.least, bound.most, complaint))
    return bounds


def require(holds: bool, complaint: str, call_original: Callable[[], object]) -> None:
    """Make one of the user's checks on sizes. If it fails, the user's code raises its error."""
    if not passes(holds, complaint):
        call_original()
        raise AssertionError(complaint)


def is_within(x: Tensor, dim: int, least: int, most: int | None, complaint: str) -> bool:
    """Whether a size is one that was proved. A graph cannot fall back, so it gets an assertion."""
    if isinstance(x, fx.Proxy):
        size = x.size(dim)
        for holds in _comparisons(size, least, most):
            torch._assert(holds, complaint)
        return True
    shape = shape_of(x)
    if not -len(shape) <= dim < len(shape):
        return False
    for holds in _comparisons(shape[dim], least, most):
        # Export takes each size to be two or more, but a program does not check that.
        if not passes(holds, complaint, trusts_ranges=least != 2):
            return False
    return True


def passes(holds: bool, complaint: str, trusts_ranges: bool = False) -> bool:
    """Whether a condition on sizes holds. An export that leaves it open gets an assertion."""
    if not is_exporting():
        return bool(holds)
    from torch.fx.experimental import symbolic_shapes  # slow to import

    if symbolic_shapes.statically_known_false(holds) or _fails_for_the_example(holds):
        return False
    is_settled = trusts_ranges or isinstance(holds, bool)
    if not (is_settled and symbolic_shapes.statically_known_true(holds)):
        _assert_without_guard(holds, complaint)
    return True


def _fails_for_the_example(holds: Any) -> bool:
    """A program that rejected its own example would be of no use."""
    is_readable = not torch.compiler.is_dynamo_compiling() and isinstance(holds, torch.SymBool)
    return is_readable and holds.node.has_hint() and not holds.node.hint


def _assert_without_guard(holds: Any, complaint: str) -> None:
    """A guard would narrow the sizes that the user left open, which export rejects."""
    if torch.compiler.is_dynamo_compiling():
        torch._assert_scalar(holds, complaint)
        return
    with holds.node.shape_env.suppress_guards():
        torch._assert_scalar(holds, complaint)


def _comparisons(size: int, least: int, most: int | None) -> list[bool]:
    comparisons = [size >= least] if least else []
    return comparisons if most is None else [*comparisons, size <= most]
