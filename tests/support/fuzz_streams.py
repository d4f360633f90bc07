"""Random networks, fed in random pieces and in steps, and compared with their whole run.

python tests/support/fuzz_streams.py FIRST_SEED COUNT
"""

import collections
import random
import re
import sys
import traceback
import warnings

import fuzz_chunks
import torch
import torch.nn.functional as F
from fuzz_chunks import CHANNELS, Network
from stream_checks import assert_pushes, assert_steps
from torch.utils._pytree import tree_leaves

import fx_samepad
from fx_samepad import SamePadError


def causal(net):
    kernel, stride, dilation = (net.rng.randint(1, most) for most in (5, 2, 3))
    conv = net.layer("Conv#d", CHANNELS, CHANNELS, kernel, stride, dilation=dilation)
    mode, extent = net.rng.choice(fuzz_chunks.MODES[:3]), (kernel - 1) * dilation + 1

    def step(x, _):
        amounts = [max(extent - stride, 0), -x.size(-1) % stride] + [extent, 0] * (net.rank - 1)
        return conv(F.pad(x, amounts, mode if net.rank == 1 else "constant"), None)

    return step


def recurrent(net):
    kind = net.rng.choice(("LSTM", "GRU", "RNN"))
    layer = net.layer(kind, CHANNELS, CHANNELS, net.rng.randint(1, 2), batch_first=True)
    return lambda x, _: layer(x.mT, None)[0].mT if x.dim() == 3 else x


def pointwise(net):
    return net.rng.choice(
        [
            lambda x, _: x.relu_(),
            lambda x, _: F.normalize(x, dim=1, eps=0),  # NaN in front of the input
            lambda x, _: x + x.new_ones(x.shape),
            lambda x, _: torch.cat([x.new_full((*x.shape[:-1], 2), 3).cumsum(-1), x], -1),
            net.layer("BatchNorm#d", CHANNELS),
        ]
    )


def residual(net):
    first, second = fuzz_chunks.same_conv(net), fuzz_chunks.same_conv(net)
    return lambda x, _: x + second(first(x, None).tanh(), None)


def front(net):
    return lambda x, _: torch.cat([x[..., :1].expand(*x.shape[:-1], 2), x], -1).sin()


STEPS = [causal, causal, recurrent, pointwise, pointwise, residual, residual, front]
STEPS += [fuzz_chunks.conv, fuzz_chunks.transposed, fuzz_chunks.pool, fuzz_chunks.pad] * 2
STEPS += [fuzz_chunks.trim, fuzz_chunks.skip, fuzz_chunks.resample, fuzz_chunks.regroup]


def with_a_step(model, example):
    """A stream whose chunk is a multiple of the stride, which the error for any other names."""
    try:
        return fx_samepad.stream(model, (example(1),)), 1
    except SamePadError as error:
        if not (stride := re.search(r"total stride of (\d+)", str(error))):
            raise
    chunk = int(stride[1]) * random.Random(stride[1]).randint(1, 3)
    return fx_samepad.stream(model, (example(chunk),)), chunk


@torch.no_grad()
def check(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank = rng.choice((1, 1, 1, 2))
    model = Network(rng, rank, STEPS).eval().double()
    shape, scale = (rng.randint(1, 2), CHANNELS, *[24] * (rank - 1)), rng.choice((1, 1, 2, 5))

    def example(length):
        return torch.randn(*shape, length, dtype=torch.float64)

    try:
        model(example(512))
        stream, chunk = with_a_step(model, lambda length: example(length * scale))
    except SamePadError:
        return "refused"
    except (RuntimeError, ValueError, IndexError):
        if "fx_samepad" in traceback.format_exc():
            raise
        return "invalid"
    axes = {y.shape.index(0) - y.dim() for y in tree_leaves(stream.push(example(0)))}
    if len(axes) > 1:
        return "results on several axes"
    (axis,) = axes
    for length in (rng.randint(1, 12), rng.randint(13, 60), rng.randint(61, 200)):
        x, lengths = example(length), []
        while sum(lengths) < length:
            lengths.append(min(rng.choice((0, 1, 1, 2, 3, 7, 30)), length - sum(lengths)))
        try:
            model(x)
        except (RuntimeError, ValueError, IndexError):
            continue
        assert_pushes(stream, model, x, lengths, result_dim=axis)
    try:
        stream.initial_state()
    except SamePadError:
        return "no step"
    chunk *= scale
    assert_steps(
        stream, model, example(chunk * max(150 // chunk, 4) + rng.randint(0, 1)), chunk, -1, axis
    )
    return "streamed"


def run(seeds):
    outcomes = collections.Counter()
    for seed in seeds:
        try:
            outcomes[check(seed)] += 1
        except Exception:
            print(f"seed {seed}\n{traceback.format_exc(-3)}", flush=True)
            outcomes["wrong"] += 1
    return outcomes


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(run(range(first, first + count)))
