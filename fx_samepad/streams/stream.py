"""The object that `fx_samepad.stream` returns."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from ..errors import SamePadError
from ..trees import leaves_of
from .report import StreamReport

if TYPE_CHECKING:
    from .model import StreamedModel  # it imports sympy, which is slow


class Stream:
    """A model that takes its input piece by piece. `fx_samepad.stream` makes one.

    Use either `push` and `finish`, which keep the state for you, or `step`, which hands it to you.
    Neither records gradients. Printing a stream shows its `report`.
    """

    def __init__(self, model: StreamedModel) -> None:
        self._model = model
        self._conditions = model.call.conditions
        self.reset()

    def reset(self, *conditions: Tensor) -> None:
        """Forget the input so far.

        Args:
            *conditions: New values for all the example's other tensors, such as a speaker's
                embedding. Without any, the stream keeps those that it has.
        """
        self._conditions = self._checked(conditions)
        self._weights = self._model.constants.of_weights()
        self._session = self._model.session(self._weights, self._conditions)
        # The model may treat a short input in another way, so it is held until each result starts.
        self._held: list[Tensor] | None = []
        self._why_closed = ""

    def copy(self) -> Stream:
        """A stream that goes on from the same point on its own, with the same weights."""
        new = object.__new__(Stream)
        vars(new).update(vars(self))
        new._session, new._held = self._session.copy(), copy.copy(self._held)
        return new

    def __copy__(self) -> Stream:
        return self.copy()

    def __deepcopy__(self, _memo: object) -> Stream:
        return self.copy()

    @torch.no_grad()
    def push(self, piece: Tensor) -> Any:
        """Take the next piece of the input, and return the cells that it determines.

        Args:
            piece: A tensor like the example, of any length along the axis.

        Returns:
            What the model returns, with only the new cells of each tensor. There may be none.

        Raises:
            ValueError: The piece has another shape, dtype or device. The stream is as it was.
            SamePadError: The stream is finished, or autocast is on.
        """
        self._check_open()
        self._model.check_piece(piece)
        self._follow_weights()
        self._why_closed = "was interrupted in the middle of a piece"
        result = self._push(piece)
        self._why_closed = ""
        return result

    def _push(self, piece: Tensor) -> Any:
        if piece.numel():
            piece = piece.clone(memory_format=torch.contiguous_format)  # the caller may refill it
            self._session.take(piece)
            if self._held is not None:
                self._held.append(piece)
        if self._session.received < self._model.least_length:
            return self._model.empty_result()
        results = self._session.advance()
        if self._held and all(self._session.returned):
            self._held = None
        return self._model.flow.captured.result_with(results)

    @torch.no_grad()
    def finish(self) -> Any:
        """End the input, and return the cells that depend on its end.

        Raises:
            SamePadError: The stream is finished already, or the model rejects an input of this
                length. You can then push more. For a very short input, the error is the model's.
        """
        self._check_open()
        self._follow_weights()
        model = self._model
        if self._held is None:
            model.check_length(self._session.received)
            result = model.flow.captured.result_with(self._session.copy().finish())
        elif self._held:
            result = model.rest_of_whole_run(self._held, self._conditions, self._session.returned)
        else:
            result = model.empty_result()
        self._why_closed = "is finished"
        return result

    @property
    def step(self) -> fx.GraphModule:
        """A module of plain torch, with `forward(chunk, state) -> (result, state)`.

        A chunk has the example's shape. Several results come as a flat tuple. The module keeps the
        weights that it was made with, so read this attribute again after you change those. It
        raises `SamePadError` for the few models that only `push` can run.
        """
        return self._model.step().module

    @torch.no_grad()
    def initial_state(self, *conditions: Tensor) -> tuple[Tensor, ...]:
        """The state for the first `step`: zeros, and then the conditions.

        Args:
            *conditions: As in `reset`.
        """
        self._model.constants.of_weights(by_checksum=True)
        return self._model.step().builder.initial_state(self._checked(conditions))

    @property
    def state_names(self) -> tuple[str, ...]:
        """A name for each tensor of the state, for the inputs of an exported step."""
        own = self._model.step().builder.names()
        taken = ("chunk", *own)
        return (*own, *(f"given_{n}" if n in taken else n for n in self._condition_names()))

    @property
    def delay(self) -> Any:
        """The cells to drop from the front of the joined results of `step`.

        It is an integer, or one for each result.
        """
        delays = tuple(-cells.start for cells in self._model.schedule().results)
        return delays[0] if torch.is_tensor(self._model.flow.captured.result) else delays

    @property
    def report(self) -> StreamReport:
        """Each layer's state, and the stream's receptive field and latency."""
        return self._model.report()

    def __repr__(self) -> str:
        return repr(self.report)

    def _check_open(self) -> None:
        if self._why_closed:
            raise SamePadError(f"this stream {self._why_closed}; call reset() to start again")
        self._model.check_autocast()

    def _follow_weights(self) -> None:
        constants = self._model.constants
        weights = constants.of_weights(by_checksum=not self._session.received)
        if weights is not self._weights:
            self._session.use(constants.with_conditions(weights, self._conditions))
            self._weights = weights

    def _checked(self, conditions: Sequence[Tensor]) -> list[Tensor]:
        if not conditions:
            return self._conditions
        expected, given = _kinds_of(self._conditions), _kinds_of(conditions)
        if given != expected:
            raise ValueError(
                f"the conditions have to be like the example's {expected}, not {given}"
            )
        return [condition.detach().clone() for condition in conditions]

    def _condition_names(self) -> list[str]:
        """A name for each condition, after the model's argument."""
        call = self._model.call
        args, kwargs = call.others
        parameters = list(inspect.signature(call.module.forward).parameters)[1:]
        parameters += [f"condition_{place}" for place in range(len(parameters), len(args))]
        names = []
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            count = sum(map(torch.is_tensor, leaves_of(value)))
            names += [name] if count == 1 else [f"{name}_{part}" for part in range(count)]
        return names


def _kinds_of(tensors: Sequence[object]) -> list[object]:
    return [
        f"{x.dtype} {tuple(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        for x in tensors
    ]
