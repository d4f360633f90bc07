"""One layer at a time: the cost rule, and what an explicit pad costs."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import fx_samepad

from .models import FORMATS
from .timing import Record, Setup, against, race, ratio

# Input channels, output channels and groups. No groups means a max pool.
CHANNELS = [
    (3, 32, 1),
    (32, 32, 1),
    (32, 128, 1),
    (128, 32, 1),
    (32, 32, 32),
    (96, 96, 96),
    (64, 64, 0),
]
WINDOWS = [(3, 2), (5, 2), (4, 1)]


def rule(setup: Setup) -> Iterator[Record]:
    """One layer, batch 4: crop relative to pad, and "auto" relative to the better of the two."""
    grid = itertools.product(CHANNELS, WINDOWS, (14, 56, 112), FORMATS)
    for (inputs, outputs, groups), (k, s), size, layout in setup.pick(
        grid, itertools.islice(grid, 2)
    ):
        place = {"device": setup.device, "memory_format": FORMATS[layout]}
        x, contenders = torch.randn(4, inputs, size, size).to(**place), {}
        for uneven in ("pad", "crop", "auto"):
            torch.manual_seed(0)
            layer = fx_samepad.nn.MaxPool2d(k, s, "same", uneven=uneven)
            if groups:
                layer = fx_samepad.nn.Conv2d(
                    inputs, outputs, k, s, "same", 1, groups, uneven=uneven
                )
            contenders[uneven] = functools.partial(layer.to(**place), x)
        with torch.no_grad():
            times = race(contenders, setup, 0.6)
        crop = ratio(times["crop"], times["pad"])
        best = ratio(times["auto"], times["crop" if crop["median"] < 1 else "pad"])
        kind = f"conv {inputs}>{outputs}/{groups}" if groups else f"max pool {inputs}"
        label = {"layer": kind, "k/s": f"{k}/{s}", "size": size, "format": layout}
        yield label | {"crop/pad": crop, "auto/best": best}


def with_backward(run: Callable[[], torch.Tensor], *leaves: torch.Tensor) -> torch.Tensor:
    y = run()
    torch.autograd.grad(y, leaves, y)
    return y


def pad_cost(setup: Setup) -> Iterator[Record]:
    """'same' at stride 1, batch 4, 32 channels: time relative to torch's own padding='same'."""
    sizes = setup.pick({1: (4096,), 2: (64, 64), 3: (16, 16, 16)}, {1: (64,)})
    for (rank, size), groups, k in itertools.product(sizes.items(), (1, 32), (3, 4)):
        x = torch.randn(4, 32, *size, device=setup.device, requires_grad=True)
        w = torch.randn(32, 32 // groups, *[k] * rank, device=setup.device, requires_grad=True)
        conv, ours = (getattr(home, f"conv{rank}d") for home in (F, fx_samepad.nn.functional))
        amounts = [(k - 1) // 2, k // 2] * rank
        forward = {
            "torch": functools.partial(conv, x, w, padding="same", groups=groups),
            "F.pad": lambda c=conv, x=x, w=w, a=amounts, g=groups: c(F.pad(x, a), w, groups=g),
            "crop": functools.partial(ours, x, w, padding="same", groups=groups, uneven="crop"),
        }
        with torch.no_grad():
            alone = against(race(forward, setup, 1), "torch")
        both = {name: functools.partial(with_backward, run, x, w) for name, run in forward.items()}
        step = against(race(both, setup, 1.5), "torch")
        label = {"conv": f"{rank}-D {'depthwise' if groups > 1 else 'dense'}", "kernel": k}
        yield label | {
            f"{name}, {phase}": result[name]
            for phase, result in (("forward", alone), ("with backward", step))
            for name in ("F.pad", "crop")
        }
