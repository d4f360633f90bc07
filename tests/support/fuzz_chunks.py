"""Random networks, run in tiny chunks and compared with themselves.

python tests/support/fuzz_chunks.py FIRST_SEED COUNT
"""

import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import fx_samepad

CHANNELS = 4
MODES = ("constant", "reflect", "replicate", "circular")


class Network(nn.Module):
    """Each step takes the latest tensor and an earlier one. Some tensors are returned as well."""

    def __init__(self, rng, rank, steps=None):
        super().__init__()
        self.rng, self.rank, self.layers = rng, rank, nn.ModuleList()
        self.steps = [rng.choice(steps or STEPS)(self) for _ in range(rng.randint(2, 9))]
        self.earlier = [rng.randint(0, index) for index in range(len(self.steps))]
        self.returned = rng.sample(range(1, len(self.steps)), rng.choice((0, 0, 1)))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.4)

    def forward(self, x):
        tensors = [x * 1]
        for step, earlier in zip(self.steps, self.earlier, strict=True):
            tensors.append(step(tensors[-1], tensors[earlier]))
        return tensors[-1], [tensors[index] for index in self.returned]

    def each(self, least, most):
        return tuple(self.rng.randint(least, most) for _ in range(self.rank))

    def dim(self):
        return -self.rng.randint(1, self.rank)

    def layer(self, name, *args, **kwargs):
        layer = getattr(nn, name.replace("#", str(self.rank)))(*args, **kwargs)
        index = len(self.layers)
        self.layers.append(layer)
        return lambda x, _: self.layers[index](x)


def conv(net):
    geometry = net.each(1, 4), net.each(1, 2), net.each(0, 3), net.each(1, 2)
    mode = net.rng.choice(("zeros", "zeros", *MODES[1:]))
    groups = net.rng.choice((1, 2, CHANNELS))
    return net.layer("Conv#d", CHANNELS, CHANNELS, *geometry, groups, padding_mode=mode)


def same_conv(net):
    return net.layer("Conv#d", CHANNELS, CHANNELS, net.each(1, 4), padding="same")


def transposed(net):
    stride = net.each(1, 3)
    extra = tuple(net.rng.randrange(step) for step in stride)
    geometry = net.each(1, 5), stride, net.each(0, 2), extra
    return net.layer("ConvTranspose#d", CHANNELS, CHANNELS, *geometry, dilation=net.each(1, 2))


def pool(net):
    kernel, rng = net.each(1, 4), net.rng
    geometry = kernel, net.each(1, 3), tuple(rng.randint(0, size // 2) for size in kernel)
    if rng.random() < 0.5:
        return net.layer("MaxPool#d", *geometry, ceil_mode=rng.random() < 0.5)
    return net.layer("AvgPool#d", *geometry, rng.random() < 0.5, rng.random() < 0.5)


def pad(net):
    mode = net.rng.choice(MODES)
    amounts = net.each(-2 * (mode == "constant"), 3) + net.each(0, 3)
    return lambda x, _: F.pad(x, amounts, mode, 0.5 if mode == "constant" else None)


def trim(net):
    part = slice(*(net.rng.choice(each) for each in ((None, 1, 3, -6), (None, -1, -2), (1, 1, 2))))
    index = (..., part, *[slice(None)] * (-1 - net.dim()))
    return lambda x, _: x[index]


def border(net):
    dim = net.dim()
    counts = [1] * (net.rank + 2)
    counts[dim] = 2

    def step(x, _):
        last = x.narrow(dim, x.shape[dim] - 2, 2)
        return torch.cat([x.narrow(dim, 0, 1).repeat(counts), x, last.flip(dim)], dim)

    return step


def _overlap(x, other):
    index = tuple(slice(min(a, b)) for a, b in zip(x.shape, other.shape, strict=True))
    return x[index], other[index]


def residual(net):
    return lambda x, other: torch.add(*_overlap(x, other))


def skip(net):
    mix = net.layer("Conv#d", 2 * CHANNELS, CHANNELS, 1)
    return lambda x, other: mix(torch.cat(_overlap(x, other), 1), None)


def write(net):
    return net.rng.choice(
        [
            lambda x, _: x.relu_(),
            lambda x, _: F.elu(x, inplace=True),
            lambda x, other: (other.mul_(0.5), x)[1],
            lambda x, other: (other[:, :2].add_(1), x)[1],
            lambda x, other: (other[..., -1:].zero_(), x.clone())[1],
        ]
    )


def norm(net):
    return net.rng.choice(
        [
            net.layer("GroupNorm", 2, CHANNELS, eps=0.1),
            net.layer("InstanceNorm#d", CHANNELS, eps=0.1, affine=True),
            net.layer("BatchNorm#d", CHANNELS),
            lambda x, _: F.layer_norm(x.movedim(1, -1), [CHANNELS], eps=0.1).movedim(-1, 1),
            lambda x, _: F.layer_norm(x, x.shape[-1:], eps=0.1),
        ]
    )


def resample(net):
    linear = ("linear", "bilinear", "trilinear")[net.rank - 1]
    mode = net.rng.choice(("nearest", "nearest-exact", "area", linear, linear))
    factor = tuple(net.rng.choice((0.5, 1.0, 1.25, 1.5, 2.0, 3.0)) for _ in range(net.rank))
    corners = net.rng.random() < 0.2 if mode == linear else None
    if net.rng.random() < 0.3:
        return lambda x, other: F.interpolate(x, other.shape[2:], None, mode, corners)
    return lambda x, _: F.interpolate(x, None, factor, mode, corners)


def regroup(net):
    def unshuffle(x, _):
        pairs = x[..., : x.shape[-1] // 2 * 2].unflatten(-1, (-1, 2))
        return pairs.movedim(-1, 2).flatten(1, 2)[:, ::2]

    return net.rng.choice(
        [
            unshuffle,
            lambda x, _: torch.stack([x, -x], -1).flatten(-2),
            lambda x, _: x.flatten(2).tanh().view(x.shape),
            lambda x, _: x.transpose(2, -1),
            lambda x, _: torch.cat(x.chunk(2, 1)[::-1], 1).contiguous(),
        ]
    )


def not_local(net):
    dim = net.dim()
    return net.rng.choice(
        [
            lambda x, _: x.softmax(dim),
            lambda x, _: x.cumsum(dim) / 4,
            lambda x, _: x.flip(dim),
            lambda x, _: x.roll(2, dim),
            lambda x, _: x - x.mean(dim, keepdim=True),
            lambda x, _: x + torch.rand_like(x),
            lambda x, _: F.dropout(x, 0.5),
        ]
    )


STEPS = [conv, conv, same_conv, transposed, pool, pad, trim, border, residual, residual, skip]
STEPS += [write, norm, resample, regroup, not_local]


@torch.no_grad()
def check(seed):
    """Returns the number of ops that ran in chunks."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank = rng.choice((1, 1, 2, 2, 3))
    model = Network(rng, rank).eval().to(rng.choice((torch.float32, torch.float64)))
    dim, chunk_bytes = rng.choice((None, None, 0, -1, -rank)), rng.choice((1, 100, 400))
    lean, chunked_ops = fx_samepad.chunked(model, dim=dim, chunk_bytes=chunk_bytes), 0
    for _ in range(rng.choice((1, 1, 3))):
        sizes = [rng.randint(2, (60, 20, 9)[rank - 1]) for _ in range(rank)]
        x = torch.randn(rng.randint(1, 3), *sizes, CHANNELS).movedim(-1, 1)
        x = (x if rng.random() < 0.3 else x.contiguous()).to(_dtype_of(model))
        torch.manual_seed(seed)
        try:
            expected = model(x)
        except (RuntimeError, ValueError, IndexError):
            try:
                lean(x)
            except (RuntimeError, ValueError, IndexError):
                continue
            raise AssertionError(f"seed {seed}: the original rejects {x.shape}") from None
        torch.manual_seed(seed)
        scale = 1e-4 * max(1, expected[0].abs().max().item() if expected[0].numel() else 1)
        message = f"seed {seed}, {x.shape}: {{}}".format
        torch.testing.assert_close(lean(x), expected, atol=scale, rtol=1e-4, msg=message)
        chunked_ops += fx_samepad.explain_chunks(lean).chunked_ops
    return chunked_ops


def _dtype_of(model):
    return next(model.parameters(), torch.zeros(())).dtype


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", fx_samepad.SamePadWarning)
    print(sum(map(check, range(first, first + count))), "ops ran in chunks")
