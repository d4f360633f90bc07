"""Hostile code around a fuzzed pad: odd arguments, odd children, state, hooks and later edits.

Two copies of one model are built. One is converted, and then both get the same edits and the same
calls. They have to return the same, and to end in the same state.
"""

import copy
import pickle
import sys
import textwrap
import types

import torch
from fuzz_graphs import UNEVEN, attributes, build
from torch import nn

import fx_samepad
from fx_samepad.modules.conversion import conversion_of

PRELUDE = """
import collections
import types

CALLS, GAIN = [], 1.0

class Cache:
    tail = 0.0
    def extend(self, x):
        x, self.tail = x + self.tail, x.detach().mean()
        return x

class Pair(nn.Module):
    def forward(self, x):
        return x * 2, x

class Nothing(nn.Module):
    def forward(self, x):
        return None

class Named(nn.Module):
    def forward(self, x):
        return {"y": x - 1, "extra": None}

class Counting(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.calls, self.shared = 0, shared
    def forward(self, x):
        global GAIN
        self.calls += 1
        self.shared.count += 1
        GAIN += 1
        return x
"""
# A parameter, the code before the pad and after the op, and the keywords that a caller may pass.
ARGUMENTS = [
    ("skip=None", "", "y = y if skip is None else y + skip", {"skip": [None, 0.5, "tensor"]}),
    ("cache=None", "x = x if cache is None else cache.extend(x)", "", {"cache": [None, "cache"]}),
    ("past=None", "if isinstance(past, torch.Tensor): x = x + past", "", {"past": ["tensor", 2]}),
    ("gain=False", "", "y = y * (gain or 1)", {"gain": [True, False, 3.0, 0, None]}),
    ("flip=True", "", "y = -y if flip is True else y", {"flip": [True, False, 1, "no"]}),
    ("scale=2.0", "", "y = y * abs(scale) ** 2", {"scale": [2.0, -3.0, 3, "tensor"]}),
    ("steps=1", "", "for _ in range(steps): y = y + 1", {"steps": [0, 1, 2, True]}),
    ("act='tanh'", "", "y = getattr(y, act)()", {"act": ["tanh", "neg"]}),
    ("unread=None", "", "", {"unread": [None, "cache", 3]}),
]
STARRED = [
    ("*rest", "", "y = y + len(rest)", {}),
    ("**more", "", "y = y + more.get('shift', 0)", {"shift": [1, 2]}),
    ("**more", "", "", {"shift": [1]}),
]
# What the constructor adds, and the code after the op.
CHILDREN = [
    ("self.pair = Pair()", "y, _ = self.pair(y)"),
    ("self.pair = Pair()", "y = self.pair(y)[1]"),
    ("self.pair = Pair()", "y = self.pair(y)\ny = y[0] if isinstance(y, tuple) else y"),
    ("self.none = Nothing()", "z = self.none(y)\ny = y if z is None else z"),
    ("self.none = Nothing()", "y = y + (self.none(y) is None)"),
    ("self.none = Nothing()", "self.none(y)"),
    ("self.named = Named()", "y = self.named(y)['y']"),
    ("self.named = Named()", "z = self.named(y)\ny = z['y'] if z['extra'] is None else y"),
    ("self.named = Named()", "z = self.named(y)\ny = z['y'] if hasattr(z, 'keys') else z"),
    ("self.same = nn.Identity()", "y = y + (self.same(y) is y)"),
    ("self.optional = None", "if self.optional is not None: y = self.optional(y)"),
    ("self.alias = self.op", "y = y + self.alias(x).sum()"),
    ("self.listed = [self.op]", "y = y * self.listed[0](x).mean()"),
    ("self.drop = nn.Dropout(1.0)\nself.late = lambda y: self.drop(y)", "y = y + self.late(y)"),
]
STATE = [
    (
        "self.history = collections.deque(maxlen=2)",
        "self.history.append(1)\ny = y + len(self.history)",
    ),
    ("self.count = 0", "self.count += 1\ny = y * self.count"),
    ("", "CALLS.append(1)\ny = y + len(CALLS)"),
    ("self.register_buffer('total', torch.zeros(()))", "y = y + self.total.add_(1)"),
    ("self.counting = Counting(self.shared)", "y = self.counting(y) + self.counting.calls"),
    ("self.counting = Counting(self.shared)", "y = self.counting(y) + self.shared.count"),
    ("self.counting = Counting(self.shared)", "y = self.counting(y) * GAIN"),
    ("self.counting = Counting(self.shared)", "y = self.counting(y + self.counting.calls)"),
    ("", "y = y * GAIN + self.shared.count"),
    ("", "y = y * self.factors[0] + getattr(self, 'offset', 0)"),
    ("", "y = y + torch.is_grad_enabled()"),
    ("", "y = y * 3 if self.training else y"),
]
HOOKS = [
    ("self.op.register_forward_pre_hook(lambda _, args: args[0] + 1)", ""),
    ("self.op.register_forward_hook(lambda _, args, y: (y, args[0]))", "y = y[0]"),
    (
        "self.op.register_forward_hook(lambda _, a, y: self.kept.update(y=y))",
        "y = y + self.kept['y']",
    ),
    (
        "self.op.register_forward_hook(lambda *_: self.factors.insert(0, 2))",
        "y = y * len(self.factors)",
    ),
    ("self.register_forward_hook(lambda _, args, y: y + args[0].sum())", ""),
]
CALLERS = [
    "self.block(x, *args, **kwargs)",
    "self.block(x=x, **kwargs)",
    "self.block.forward(x, **kwargs)",
    "self.block(x, **kwargs), self.block.op(x)",
    "self.block(x, **kwargs), self.other(x)",
]
EDITS = [
    "block.op = LAYER",
    "block.op.stride = tuple(step + 1 for step in block.op.stride)",
    "block.op.padding = (1,) * len(block.op.stride)",
    "block.op = nn.Sequential(block.op, nn.Tanh())",
    "block.op.register_forward_hook(lambda _, args, y: y + args[0].sum())",
    "block.op.forward = lambda x: x",
    "block.pad = nn.ConstantPad1d((1, 2), 0.5)",
    "block.pad.register_forward_hook(lambda _, args, y: y + 1)",
    "block.optional = nn.Tanh()",
    "block.offset = 2",
    "block.factors[0] = 5",
    "block.shared.count = 7",
    "block.train()",
    "scope['GAIN'] = 4.0",
    "scope['sides'] = lambda n, k, s, d: (k, k + n % 2)",
]


class Scene:
    def __init__(self, writer):
        self.writer, self.random = writer, writer.random
        writer.shape, writer.hidden = "composite", None
        self.arguments = self.some(ARGUMENTS, 0, 1, 1, 2, 3) + self.some(STARRED, 0, 0, 0, 1)
        self.edits = self.some(EDITS, 0, 1, 1, 2)
        channels = "2, 2, " * (writer.kind == "Conv")
        dilation = f", dilation={writer.dilation}" * (writer.kind != "AvgPool")
        geometry = f"{channels}{writer.kernel}, {writer.stride}{dilation}"
        self.layer = f"nn.{writer.kind}{writer.rank}d({geometry})"
        self.source = self.write()

    def some(self, options, *counts):
        return self.random.sample(options, self.random.choice(counts))

    def write(self):
        features = self.some(HOOKS, 0, 0, 0, 1) + self.some(CHILDREN, 0, 1, 1, 2)
        features += self.some(STATE, 0, 0, 1)
        pad = self.random.choice(("nn.Identity()", f"nn.ZeroPad{self.writer.rank}d(1)"))
        setup = [f"self.op, self.pad = {self.layer}, {pad}", "self.factors, self.kept = [1], {}"]
        setup += ["self.shared = types.SimpleNamespace(count=0)", *(line for line, _ in features)]
        body = [before for _, before, _, _ in self.arguments]
        body += [self.writer.padding_code(), "y = self.op(self.pad(x))"]
        body += [after for _, after in features] + [after for _, _, after, _ in self.arguments]
        parameters = "".join(f", {parameter}" for parameter, *_ in self.arguments)
        outer = "self.block, self.other = Block(), Block()\nself.other.op = self.block.op"
        returned = f"return {self.random.choice(CALLERS)}"
        return "\n".join(
            [
                PRELUDE,
                self.writer.helper(),
                a_class("Block", setup, parameters, [*body, "return y"]),
                a_class("Model", [outer], ", *args, **kwargs", [returned]),
                *(f"# Afterwards: {edit}" for edit in self.edits),
            ]
        )

    def call(self):
        """Extra positional arguments and keywords, with words for the objects among them."""
        options = {name: values for *_, named in self.arguments for name, values in named.items()}
        if any(parameter == "*rest" for parameter, *_ in self.arguments):
            return (1,) * self.random.choice((0, 0, len(self.arguments))), {}
        chosen = [name for name in options if self.random.random() < 0.4]
        return (), {name: self.random.choice(options[name]) for name in chosen}


def a_class(name, setup, parameters, body):
    def block(lines):
        return textwrap.indent("\n".join(filter(None, lines)), " " * 8)

    start = f"    def __init__(self):\n{block(['super().__init__()', *setup])}"
    return (
        f"class {name}(nn.Module):\n{start}\n    def forward(self, x{parameters}):\n{block(body)}\n"
    )


class Side:
    """One of the two copies, with globals and a cache of its own."""

    def __init__(self, scene, seed):
        self.scene, self.model = scene, build(scene.source, "fuzzed_scene", seed).eval()
        self.scope = type(self.model).forward.__globals__
        self.objects = {"tensor": torch.tensor(1.5).double(), "cache": self.scope["Cache"]()}

    def edit(self, edit):
        torch.manual_seed(1)
        names = {"block": self.model.block, "scope": self.scope, "nn": nn}
        exec(edit.replace("LAYER", f"{self.scene.layer}.double()"), names)

    def call(self, x, args, kwargs):
        kwargs = {name: self.objects.get(value, value) for name, value in kwargs.items()}
        return self.model(x.clone(), *args, **kwargs)

    def state(self):
        block = self.model.block
        counts = getattr(block, "count", 0), block.shared.count, block.factors, self.scope["CALLS"]
        return counts, self.scope["GAIN"], [buffer.tolist() for buffer in block.buffers()]


def stored_and_loaded(side):
    """Through pickle, if the model has no lambda to stop that."""
    sys.modules["fuzzed_scene"] = module = types.ModuleType("fuzzed_scene")
    vars(module).update(side.scope)
    try:
        return pickle.loads(pickle.dumps(side.model))
    except (AttributeError, pickle.PicklingError):
        return side.model
    finally:
        del sys.modules["fuzzed_scene"]


def check(writer, seed):
    """Returns what became of the case, and raises on a fault."""
    scene, rng = Scene(writer), writer.random
    original, other = Side(scene, seed), Side(scene, seed)
    argument, before = other.model, (attributes(other.model), copy.deepcopy(other.state()))
    inplace = rng.random() < 0.2
    other.model = fx_samepad.transform(argument, uneven=rng.choice(UNEVEN), inplace=inplace)
    assert inplace or (attributes(argument), other.state()) == before, "the proof left a trace"
    is_converted = conversion_of(other.model.block) is not None
    if rng.random() < 0.2:
        other.model = stored_and_loaded(other)

    compared = 0
    for edit in ["", *scene.edits]:
        try:
            original.edit(edit)
        except AttributeError:  # an earlier edit took the attribute away
            break
        other.edit(edit)
        for x in writer.inputs():
            call = x, *scene.call()
            # A call that is rejected halfway may leave either side's state anywhere.
            if not accepts(scene, seed, scene.edits[: ["", *scene.edits].index(edit)], call):
                continue
            with torch.set_grad_enabled(rng.random() < 0.7):
                expected, actual = original.call(*call), other.call(*call)
            torch.testing.assert_close(actual, expected, atol=1e-8, rtol=1e-8, equal_nan=True)
            assert other.state() == original.state(), f"the state differs after {edit!r}"
            compared += 1
    if not compared:
        return "invalid"
    return "hostile, converted" if is_converted else "hostile, left"


def accepts(scene, seed, edits, call):
    trial = Side(scene, seed)
    for edit in edits:
        trial.edit(edit)
    try:
        trial.call(*call)
    except Exception:
        return False
    return True
