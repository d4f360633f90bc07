"""Each row of the mirror's table is checked against its op: flip, run, and compare."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

from fx_samepad.axes import table
from fx_samepad.graph.analysis import Analysis
from fx_samepad.mirror.facts import RecordedFacts
from fx_samepad.mirror.inferred import InferredFacts

aten = torch.ops.aten
CHANNELS = 4
SHAPE = (2, CHANNELS, 5, 6, 7)  # each rank takes as many of these as it has dims


def by_name(name):
    return getattr(F, name, None) or getattr(torch, name, None) or getattr(operator, name)


def call(name, *args, **kwargs):
    return lambda x, w: by_name(name)(x, *args, **kwargs)


def method(name, *args, **kwargs):
    return lambda x, w: getattr(x, name)(*args, **kwargs)


def with_two(name):
    return lambda x, w: by_name(name)(x, x.mean(-1, keepdim=True) * w[:, None, None])


def standardised(x, w):
    kernel = (w[:, None] * w.tanh()[None]).exp().reshape(2, 2, 2, 2).cumsum(-1)
    return F.batch_norm(kernel.reshape(1, 2, -1), None, None, training=True).reshape_as(kernel)


BINARY = "add sub rsub mul div truediv pow maximum minimum clamp_min clamp_max gt ge lt le eq ne"
BINARY += " atan2 floordiv mod remainder"
METHODS = "clone contiguous detach float double half bfloat16 long int byte bool"
# Each takes a batch of images and one number for each channel. A name that is missing here is
# called as a function of the batch alone.
SAMPLES = {
    **{name: [with_two(name)] for name in f"{BINARY} logical_and logical_or".split()},
    **{name: [method(name)] for name in METHODS.split()},
    **{name: [call(name, -1), call(name, 1)] for name in ("softmax", "log_softmax", "cumsum")},
    **{name: [call(name, -0.2, 0.3)] for name in ("clamp", "clip")},
    **{
        name: [call(name, dim=(2, 3)), call(name, dim=1), call(name, dim=-1, keepdim=True)]
        for name in "sum mean amax amin logsumexp var std norm".split()
    },
    **{name: [lambda x, w, n=name: getattr(x, n)(2)[0]] for name in ("max", "min")},
    **{
        name: [call(name, 1), call(name, -1, keepdim=True), method(name)]
        for name in ("argmax", "argmin")
    },
    **{
        name: [lambda x, w, n=name, d=dim: by_name(n)([x, x.sin()], d) for dim in (1, 2, -1)]
        for name in ("cat", "concat", "concatenate", "stack")
    },
    **{
        name: [lambda x, w, n=name: getattr(operator, f"{n}_")(x > 0, x[0] < 1)]
        for name in ("and", "or")
    },
    **{name: [call(name, 1, -1)] for name in ("swapdims", "swapaxes", "movedim", "moveaxis")},
    **{name: [call(name, 0.0, False)] for name in ("dropout2d",)},
    "dropout1d": [lambda x, w: F.dropout1d(x[0], 0.0, False)],
    "dropout3d": [lambda x, w: F.dropout3d(x[None], 0.0, False)],
    **{name: [method(name, (1, 2, 1, 3))] for name in ("repeat", "tile")},
    "log_sigmoid": [call("logsigmoid")],
    "invert": [lambda x, w: ~(x > 0)],
    "type": [method("type", torch.float32)],
    "threshold": [call("threshold", 0.1, 2.0)],
    "mT": [lambda x, w: aten.mT.default(x)],
    "matmul": [lambda x, w: x.permute(0, 2, 3, 1) @ (w[None] * w[:, None].exp())],
    "cdist": [
        lambda x, w: torch.cdist(x.permute(0, 2, 3, 1), w[None] * w[:3, None].exp()),
        lambda x, w: torch.cdist(x, x[:, :, :2].sin()),
    ],
    "unbind": [lambda x, w: x.unbind(1)[2]],
    "unflatten": [call("unflatten", 1, (2, 2))],
    "repeat_interleave": [call("repeat_interleave", 2, -1)],
    "pixel_shuffle": [call("pixel_shuffle", 2)],
    "pixel_unshuffle": [lambda x, w: F.pixel_unshuffle(x[:, :, 1:], 2)],
    "lerp": [lambda x, w: torch.lerp(x, x.sin(), x[0])],
    "addcmul": [lambda x, w: torch.addcmul(x, x.sin(), x[0])],
    "where": [lambda x, w: torch.where(x > 0, x, x[0, 0, 0])],
    "masked_fill": [lambda x, w: x.masked_fill(x[0, 0] > 0, 2.0)],
    "to": [method("to", torch.float32), lambda x, w: x.float().to(w)],
    "type_as": [lambda x, w: x.float().type_as(w)],
    "alias": [lambda x, w: aten.alias.default(x)],
    "full_like": [call("full_like", 2.0)],
    "flip": [call("flip", [2])],
    "dropout": [call("dropout", 0.5, False), call("dropout", 0.5, True), call("dropout", 0.0)],
    "batch_norm": [
        lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w, w),
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        standardised,
    ],
    "native_batch_norm": [
        lambda x, w: aten.native_batch_norm.default(x, w, w, None, None, True, 0.1, 1e-5)[0]
    ],
    "_native_batch_norm_legit_functional": [
        lambda x, w: aten._native_batch_norm_legit_functional.default(
            x, w, w, w.detach(), w.detach().exp(), True, 0.1, 1e-5
        )[0]
    ],
    "group_norm": [lambda x, w: F.group_norm(x, 2, w)],
    "instance_norm": [lambda x, w: F.instance_norm(x, weight=w)],
    "local_response_norm": [call("local_response_norm", 2)],
    "prelu": [F.prelu],
    "linear": [
        lambda x, w: F.linear(x.permute(0, 2, 3, 1), w[None] * w[:, None].exp(), w),
        lambda x, w: F.linear(x.permute(0, 2, 3, 1), w),
        lambda x, w: F.linear(x.permute(0, 2, 3, 1), w[None], x[0, 0, 0, :, None].sin()),
    ],
    "layer_norm": [lambda x, w: F.layer_norm(x.permute(0, 2, 3, 1), [CHANNELS], w)],
    "rms_norm": [lambda x, w: F.rms_norm(x.permute(0, 2, 3, 1), [CHANNELS], w)],
    "narrow": [call("narrow", 1, 1, 2), call("narrow", -1, 1, 2)],
    "glu": [call("glu", 1), call("glu")],
    "split": [lambda x, w: torch.split(x, 1, dim=1)[1], lambda x, w: x.split([1, 4], 2)[1]],
    "chunk": [lambda x, w: x.chunk(2, 1)[1], lambda x, w: x.chunk(2, -1)[0]],
    "select": [call("select", 1, 0), call("select", -1, 0)],
    "getitem": [
        lambda x, w, index=index: x[index]
        for index in [0, (..., 0), (slice(None), None, 1), (..., slice(1, None), slice(None), None)]
    ],
    "unsqueeze": [call("unsqueeze", dim) for dim in (0, 2, -1, -2)],
    "permute": [method("permute", 0, 2, 3, 1), call("permute", (3, 0, -2, 1))],
    "transpose": [call("transpose", 2, 3), call("transpose", 1, -1)],
    "expand": [lambda x, w: x[:, :1, :1].expand(3, -1, 2, 5, -1)],
    "expand_as": [lambda x, w: x[0, :, :1].expand_as(x)],
    "view": [lambda x, w: x.contiguous().view(4, 2, 5, 6), lambda x, w: x.view(2, 4, 6, 5)],
    "reshape": [call("reshape", (8, 5, 6)), call("reshape", (2, 20, 6))],
    "view_as": [lambda x, w: x.view_as(x.transpose(0, 1))],
    "reshape_as": [lambda x, w: x.reshape_as(x.transpose(1, 2))],
    "flatten": [call("flatten", 0, 1), call("flatten", 2)],
    "squeeze": [lambda x, w: x[:, :1].squeeze(1)],
    "pad": [call("pad", (1, 1, 2, 0)), call("pad", (2, 2, 1, 1), "circular")],
    "interpolate": [
        call("interpolate", size, factor, mode, corners, antialias=smooths)
        for size, factor in [(None, (2, 3)), (None, (1.5, 41)), ((1, 4), None), ((10, 13), None)]
        for mode, corners, smooths in [
            *((mode, None, False) for mode in ("nearest", "nearest-exact", "area")),
            *((mode, corners, False) for mode in ("bilinear", "bicubic") for corners in (0, 1)),
            ("bilinear", None, True),
        ]
        for corners in [None if corners is None else bool(corners)]
    ],
}
# These take a batch of any spatial rank.
IN_EACH_RANK = [
    lambda x, rank: by_name(f"adaptive_avg_pool{rank}d")(x, 3),
    lambda x, rank: by_name(f"adaptive_max_pool{rank}d")(x, 4),
    lambda x, rank: F.interpolate(x, scale_factor=3),
    lambda x, rank: F.interpolate(x, scale_factor=2, mode="nearest-exact"),
    lambda x, rank: F.interpolate(x, 9, mode=("linear", "bilinear", "trilinear")[rank - 1]),
]
MODULE_ARGUMENTS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "GLU"), (1,)),
    **dict.fromkeys(("BatchNorm", "SyncBatchNorm", "PReLU"), (CHANNELS,)),
    **dict.fromkeys(("AdaptiveAvgPool", "AdaptiveMaxPool", "LocalResponseNorm"), (2,)),
    **dict.fromkeys(("ZeroPad", "ReflectionPad", "ReplicationPad", "CircularPad"), (1,)),
    **dict.fromkeys(("Upsample", "UpsamplingNearest", "UpsamplingBilinear"), (None, 2)),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), (6,)),
    "InstanceNorm": (CHANNELS, 1e-5, 0.1, True),
    "ConstantPad": (1, 2.0),
    "Dropout": (0.0,),
    **dict.fromkeys(("Dropout1d", "Dropout2d", "Dropout3d"), (0.5,)),
    "Softmax2d": (),
    "GroupNorm": (2, CHANNELS),
    "Linear": (6, 3),
}


class Samples(nn.Module):
    """Calls everything in the table. The convolutions give a traced graph its ranks."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(CHANNELS))
        self.stems = nn.ModuleList(
            getattr(nn, f"Conv{rank}d")(CHANNELS, CHANNELS, 1) for rank in (1, 2, 3)
        )
        self.layers = nn.ModuleDict()
        for kind in table.MODULES:
            stem = kind.__name__[:-2] if kind.__name__[-2].isdigit() else kind.__name__
            arguments = MODULE_ARGUMENTS.get(kind.__name__, MODULE_ARGUMENTS.get(stem, ()))
            self.layers[kind.__name__] = kind(*arguments)
        for parameter in self.layers.parameters():
            nn.init.normal_(parameter)

    def forward(self, line, image, volume):
        inputs = [stem(x) for stem, x in zip(self.stems, (line, image, volume), strict=True)]
        torch._assert(inputs[1].ndim == 4, "a batch")
        results = [sample(x, rank) for rank, x in enumerate(inputs, 1) for sample in IN_EACH_RANK]
        for name in table.FUNCTIONS:
            is_unary = hasattr(F, name) or hasattr(torch, name)
            is_unary = is_unary and table.FUNCTIONS[name].rule.__name__ in (
                "pointwise",
                "unary",
                "softmax",
            )
            default = [call(name)] if is_unary and name[0] != "_" else []
            results += [sample(inputs[1], self.w) for sample in SAMPLES.get(name, default)]
        for name, layer in self.layers.items():
            results.append(layer(inputs[int(name[-2]) - 1 if name[-2].isdigit() else 1]))
        return results


def run(interpreter, nodes, values):
    torch.manual_seed(0)
    interpreter.env = dict(values)
    for node in nodes:
        interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env


def check_passages(gm, facts, inputs):
    """Try each flip that the table lets through. Returns the names that let any through."""
    interpreter, checked = fx.Interpreter(gm, garbage_collect_values=False), set()
    interpreter.run(*inputs)
    values = dict(interpreter.env)
    for node in gm.graph.nodes:
        passage = facts.passage(node)
        if passage is None or not all(torch.is_tensor(values[o]) for o in passage.operands):
            continue
        nodes = [node, *passage.inner, *passage.results]
        upright = run(interpreter, nodes, values)
        for dim in set(range(-max(values[o].dim() for o in passage.operands), 0)) - passage.blocked:
            flips = {o: values[o].flip(dim) for o in passage.operands if -dim <= values[o].dim()}
            flips = {o: torch.empty_like(values[o]).copy_(flip) for o, flip in flips.items()}
            mirrored = run(interpreter, nodes, values | flips)
            for result in passage.results:
                moved = passage.after(dim)
                expected = upright[result].flip(moved) if moved else upright[result]
                tolerances = {"atol": 1e-6, "rtol": 1e-6, "equal_nan": True}
                complaint = f"a flip of dim {dim} changes {node.name}, so it has to be `blocked`"
                torch.testing.assert_close(mirrored[result], expected, **tolerances, msg=complaint)
                checked.add(table.look_up(gm, node).name)
    return checked


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
@pytest.mark.slow
def test_every_row_of_the_table_commutes_with_a_flip():
    model = Samples().double().train()
    model.layers["SyncBatchNorm"].eval()
    inputs = tuple(torch.randn(SHAPE[: rank + 2], dtype=torch.float64) for rank in (1, 2, 3))
    traced = fx.symbolic_trace(model)
    checked = check_passages(
        traced, InferredFacts(Analysis(traced, traced.graph), {}, None), inputs
    )
    program = torch.export.export(model.eval(), inputs)
    for form in (program, program.run_decompositions()):
        gm = form.module()
        checked |= check_passages(
            gm, RecordedFacts(Analysis(gm, gm.graph, is_recorded=True)), inputs
        )
    rows = table.FUNCTIONS.keys() | {kind.__name__ for kind in table.MODULES}
    only_for_chunks = {"lstm", "gru", "rnn_tanh", "rnn_relu", "embedding"}
    assert rows - checked == only_for_chunks, "each other name in the table needs `SAMPLES`"


@pytest.mark.parametrize("factor", [*range(1, 17), 32, 64, 256])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_repeats_each_cell_at_the_factors_that_the_table_takes(factor, mode):
    x = torch.arange(20_000.0).view(1, 1, -1)
    for size, scale in ((None, factor), (factor * 20_000, None)):
        assert torch.equal(F.interpolate(x, size, scale, mode), x.repeat_interleave(factor, -1))
