"""Checking a rewritten model against its original, at sizes that reach every residue."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import ExportedProgram

from ..copying.copies import sandbox
from ..copying.rehearsal import RandomState, is_only_thread, rehearse, run_example
from ..errors import SamePadError, describe, failed_a_guard
from ..options import check_example_inputs
from ..trees import map_leaves
from .inputs import Args, InputDim, dynamic_sizes, outputs_on
from .outputs import Leaf, Noise, capped, difference, leaves_in, noise_among, nothing_to_compare
from .rounding import FACTORS, Rescaled
from .variations import Shape, Sizes, Strides, Variations, leading_shape


def verify(original: Any, rewritten: Any, args: Args) -> list[Shape]:
    """Check that two models give the same outputs, at even and odd sizes.

    It runs both on `args`, on larger inputs that reach every remainder at every stride, and on
    larger batches. It skips the sizes that the original rejects, and those that `specialize_for`,
    a program's guards or a fixed batch exclude. Each model runs as a copy, so only what it reaches
    through a global can change.

    Tensors, arrays and numbers are compared, also inside tuples, lists, dataclasses and mappings.
    A value may be off by 2e-4 of its scale (1e-9 in float64, 3e-2 in 16 bits). Its scale is its own
    magnitude, but at least the lesser of the tensor's largest magnitude and 32 times the median of
    its distinct ones. So one huge value, such as a mask's, hides no error beside it.

    A GPU may round more coarsely than the dtype says, as cuDNN does by default with TF32. So where
    the outputs differ, `verify` measures how far the rounding in the original's convolutions moves
    its output, and allows four times that. A size that needs more than 3e-2 this way counts as not
    compared, which is an error for the example. `verify` changes none of torch's settings.

    Args:
        original: A module, an ExportedProgram or any callable.
        rewritten: The same, to compare with `original`.
        args: A tuple of example inputs.

    Returns:
        The input shapes at which the two were compared.

    Raises:
        SamePadError: The outputs differ, or their agreement would show nothing. That is so for an
            output that is empty, has no finite value, is of another type or does not depend on
            the input, and for a program's dynamic axis that could be tried at only one size.

    Example:
        >>> model = torch.nn.Sequential(fx_samepad.nn.Conv2d(3, 8, 3, 2, "same")).eval()
        >>> x = torch.randn(1, 3, 32, 32)
        >>> (1, 3, 33, 32) in fx_samepad.verify(model, fx_samepad.symbolic_trace(model), (x,))
        True
    """
    check_example_inputs("args", args)
    contract = Contract()
    if isinstance(rewritten, ExportedProgram):
        # Exporting a module may narrow its sizes, but the pass may not narrow a program's.
        guards = () if isinstance(original, ExportedProgram) else (AssertionError,)
        contract = Contract(dynamic_sizes(rewritten), may_raise=guards)
    return compare(original, rewritten, args, contract).compared


class Contract(NamedTuple):
    """What the rewritten model promises."""

    open_axes: Collection[InputDim] | None = None  # None where it does not say
    may_raise: tuple[type[Exception], ...] = ()  # at a size outside its limits
    rejects_alike: bool = False  # it takes no larger size that the original rejects


class Cause(enum.Enum):
    """Why a size was not compared. Where several hold for an axis, the first says the most."""

    LIMITS = "the converted model rejects the other sizes that the original takes"
    NO_OUTPUT = "at the other sizes there is nothing to compare"
    ORIGINAL = "the model itself rejects every other size that was tried"


class Skipped(NamedTuple):
    cause: Cause
    shape: Shape
    detail: str
    axes: frozenset[InputDim] = frozenset()  # those that differed from the example's


@dataclass
class Coverage:
    compared: list[Shape] = field(default_factory=list)
    unvaried: list[InputDim] = field(
        default_factory=list
    )  # open or spatial, and met at one size only
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def rejected(self) -> list[Skipped]:
        """The sizes that the original takes and the rewritten model does not."""
        return [skip for skip in self.skipped if skip.cause is Cause.LIMITS]

    def why_not(self, axis: InputDim) -> str:
        tried = [skip for skip in self.skipped if axis in skip.axes]
        skip = min(tried, key=lambda skip: list(Cause).index(skip.cause))
        return f"{skip.cause.value} (at input shape {skip.shape}, {skip.detail})"


def compare(original: Any, rewritten: Any, args: Args, contract: Contract) -> Coverage:
    """Compare the two at the example and at its variations, and return what that covered."""
    pair = _ModelPair(original, rewritten)
    with Strides() as strides:  # on a copy of its own, so that the two stay in step
        run_example(_runnable(original, "original"), args)
    start = RandomState.now()
    try:
        # The example goes first, since a program's open axes belong to inputs that it accepts.
        pair.compare_example(args)
        variations = Variations(args, contract.open_axes, strides)
        coverage = _Sweep(pair, variations, contract).run(leading_shape(args))
        if contract.open_axes and coverage.unvaried:
            raise SamePadError(_unverified(coverage, variations.example))
        _check_depends_on_input(original, args, variations)
    finally:
        if pair.draws or is_only_thread():
            start.restore()
    return coverage


def _unverified(coverage: Coverage, example: Sizes) -> str:
    listing = ", ".join(f"{axis} only at {example[axis]}" for axis in coverage.unvaried)
    return (
        f"sizes are left open that could not be verified ({listing}): "
        f"{coverage.why_not(coverage.unvaried[0])}. Leave open only the axes that can vary."
    )


def _check_depends_on_input(original: object, args: Args, variations: Variations) -> None:
    """Raise if the output ignores the input, as one does that has faded to the last bias."""

    def output(inputs: Args) -> list[Leaf]:
        return list(leaves_in(rehearse(_runnable(original, "original"), inputs)))

    def amplified(x: object) -> object:
        return 1 - 3 * x if isinstance(x, Tensor) and x.is_floating_point() else x

    usual, redrawn = output(args), variations.inputs({}, redraw=True)
    for inputs in (redrawn, map_leaves(amplified, redrawn)):
        try:
            if difference(usual, output(inputs)):
                return
        except Exception:  # it tells these values from the example's
            return
    raise SamePadError(
        "there is nothing to compare: the original gives the same output for other input values, "
        "so a fault would not show. That is usual with untrained weights; load trained ones."
    )


class _Sweep:
    def __init__(self, pair: _ModelPair, variations: Variations, contract: Contract) -> None:
        self._pair, self._variations, self._contract = pair, variations, contract
        self._coverage = Coverage()
        self._tried: list[Sizes] = [{}]
        self._varied: set[InputDim] = set()

    def run(self, example: Shape) -> Coverage:
        variations, contract = self._variations, self._contract
        self._coverage.compared.append(example)
        self._try_each(variations.remainders(), contract)
        if contract.open_axes is None:  # so its batch may be fixed, but must not be wrong
            self._try_each(variations.batches(), contract._replace(may_raise=(Exception,)))
        else:
            self._try_each(variations.batches(), contract)
            self._try_each(variations.smaller(), contract)
        needed = sorted(contract.open_axes or variations.spatial_axes)
        for axis in needed:
            for sizes in variations.fallbacks(axis):
                if axis not in self._varied:
                    self._try_each([sizes], contract)
        self._coverage.unvaried = [axis for axis in needed if axis not in self._varied]
        return self._coverage

    def _try_each(self, candidates: Iterable[Sizes], contract: Contract) -> None:
        example = self._variations.example
        for candidate in candidates:
            sizes = {axis: size for axis, size in candidate.items() if size != example[axis]}
            if sizes in self._tried or min(sizes.values()) < 1:
                continue
            self._tried.append(sizes)
            if any(size < example[axis] for axis, size in sizes.items()):
                self._try(sizes, _for_smaller_input(contract))
            else:
                self._try(sizes, contract)

    def _try(self, sizes: Sizes, contract: Contract) -> None:
        inputs = self._variations.inputs(sizes)
        if skipped := self._pair.compare(inputs, contract):
            self._coverage.skipped.append(skipped._replace(axes=frozenset(sizes)))
        else:
            self._coverage.compared.append(leading_shape(inputs))
            self._varied.update(sizes)


def _for_smaller_input(contract: Contract) -> Contract:
    """Let the rewritten model reject a size below the example's, or take one more.

    A proof may have a least size, and runtimes differ on an input shorter than a kernel.
    """
    return contract._replace(may_raise=(Exception,), rejects_alike=False)


class _ModelPair:
    def __init__(self, original: object, rewritten: object) -> None:
        self._original = original
        self._first = _runnable(original, "original")
        self._second = _runnable(rewritten, "rewritten")
        self.draws = False  # they draw random numbers, so both have to start from one state

    def compare_example(self, args: Args) -> None:
        if skipped := self.compare(args, Contract()):
            problem = {
                Cause.ORIGINAL: "the model rejects the example inputs",
                Cause.LIMITS: "the rewritten model fails",
                Cause.NO_OUTPUT: "there is nothing to compare",
            }[skipped.cause]
            raise SamePadError(f"at input shape {skipped.shape} {problem}: {skipped.detail}")

    def compare(self, inputs: Args, contract: Contract) -> Skipped | None:
        """Run both, and raise if they differ. Returns None, or why they could not be compared."""
        shape, before = leading_shape(inputs), RandomState.now()
        where = f"at input shape {shape}"
        try:
            output = rehearse(self._first, inputs)
        except Exception as error:
            if contract.rejects_alike and outputs_on(self._second, (inputs, {})) is not None:
                raise SamePadError(
                    f"{where} the rewritten model gives an output, and the original rejects that "
                    f"input: {describe(error)}"
                ) from error
            return Skipped(Cause.ORIGINAL, shape, describe(error))
        expected = list(leaves_in(output))
        if self.draws:
            before.restore()
        try:
            output = rehearse(self._second, inputs)
        except Exception as error:
            if failed_a_guard(error) or isinstance(error, contract.may_raise):
                return Skipped(Cause.LIMITS, shape, describe(error))
            raise SamePadError(f"{where} the rewritten model fails: {describe(error)}") from error
        actual = list(leaves_in(output))
        if emptiness := nothing_to_compare(expected):
            return Skipped(Cause.NO_OUTPUT, shape, emptiness)
        problem = difference(expected, actual)
        if problem and not self.draws and RandomState.now() != before:
            self.draws = True
            return self.compare(inputs, contract)
        if not problem:
            return None
        noise = self._rounding_noise(inputs, before)
        if problem := difference(expected, actual, noise):
            raise SamePadError(f"{where} the outputs differ: {problem}")
        if problem := difference(expected, actual, capped(noise)):
            detail = f"{problem}, and the original's own rounding moves it about as far"
            return Skipped(Cause.NO_OUTPUT, shape, f"{detail}. On a GPU, turn TF32 off")
        return None

    def _rounding_noise(self, inputs: Args, start: RandomState) -> Noise:
        """Run fresh copies of the original, each of which rounds in another way."""
        runs = []
        for factor in FACTORS:
            model = _runnable(self._original, "original")
            if self.draws:
                start.restore()
            try:
                with Rescaled(factor):
                    output = rehearse(model, inputs)
            except Exception:  # a fresh copy lacks the state that these inputs need
                return {}
            runs.append(list(leaves_in(output)))
        return noise_among(runs)


def _runnable(model: object, role: str) -> Callable[..., object]:
    model = model.module() if isinstance(model, ExportedProgram) else model
    if not callable(model):
        raise TypeError(f"{role} must be a model or a callable, not {type(model).__name__}")
    return sandbox(model)
