"""Running a sandbox on the user's example inputs, without disturbing anybody's random numbers.

The generators belong to the whole process. Rewinding them would make another thread repeat its
draws, so they are rewound only for a model that draws from them itself.
"""

from __future__ import annotations

import pickle
import random
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import SamePadError, describe
from ..trees import leaves_of
from .copies import sandbox


class RandomState(NamedTuple):
    python: tuple[Any, ...]
    numpy: bytes
    torch: list[list[int]]  # of the CPU, then of each GPU

    @staticmethod
    def now() -> RandomState:
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        states = [state.tolist() for state in (torch.get_rng_state(), *gpus)]
        return RandomState(random.getstate(), pickle.dumps(np.random.get_state()), states)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(pickle.loads(self.numpy))
        cpu, *gpus = (torch.tensor(state, dtype=torch.uint8, device="cpu") for state in self.torch)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus)


def is_only_thread() -> bool:
    return threading.active_count() == 1


def rehearse(run: Callable[..., object], args: tuple[object, ...]) -> object:
    with torch.no_grad():
        return run(*sandbox(args))


def run_example(run: Callable[..., object], args: tuple[object, ...]) -> None:
    before = RandomState.now()
    try:
        result = rehearse(run, args)
        # If a second run gives the same result, then it was another thread that drew.
        if RandomState.now() != before and (
            is_only_thread() or _differ(result, rehearse(run, args))
        ):
            before.restore()
    except Exception as error:
        raise SamePadError(f"the model rejects the example inputs: {describe(error)}") from error


def _differ(first: object, second: object) -> bool:
    pairs = zip(leaves_of(first), leaves_of(second), strict=False)
    return any(isinstance(a, torch.Tensor) and not torch.equal(a, b) for a, b in pairs)
