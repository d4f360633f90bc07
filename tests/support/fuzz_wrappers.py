"""Random padding wrappers, as source. `python tests/support/fuzz_wrappers.py FIRST_SEED COUNT`

Every other seed puts its padding code among the hostile ones of `surroundings.py`.
"""

import random
import textwrap

import surroundings
import torch
from checks import assert_same_at_every_path
from fuzz_graphs import UNEVEN, attributes, build, compare, main, outline
from torch import fx

import fx_samepad
from fx_samepad.modules import dispatch

WINDOWS = (
    "math.ceil(n / s)",
    "int(math.ceil(float(n) / float(s)))",
    "int(np.ceil(n / s))",
    "(n + s - 1) // s",
    "-(-n // s)",
    "(n - 1) // s + 1",
    "math.floor((n - 1) / s) + 1",
    "n // s + (1 if n % s else 0)",
    "n // s + int(n % s > 0)",
)
TOTALS = (
    "p = max((({windows}) - 1) * s + e - n, 0)",
    "p = max(0, (({windows}) - 1) * s + e - n)",
    "p = (({windows}) - 1) * s + e - n",
    "p = (({windows}) - 1) * s + e - n\np = p if p > 0 else 0",
    "p = int(np.maximum((({windows}) - 1) * s + e - n, 0))",
    "p = max(e - s, 0) if n % s == 0 else max(e - (n % s), 0)",
    "p = max(e - (n % s or s), 0)",
    "p = [max(e - (r or s), 0) for r in range(s)][n % s]",
    "p = {{r: max(e - (r or s), 0) for r in range(s)}}[int(n % s)]",
    "p = e - 1 + divmod(-n, s)[1]",
    "p = e - 1",
)
SPLITS = (
    "p // 2, p - p // 2",
    "p // 2, p - p // 2",
    "p - p // 2, p // 2",
    "int(p / 2.0), p - int(p / 2.0)",
    "math.floor(p / 2), math.ceil(p / 2)",
    "p >> 1, (p >> 1) + (p & 1)",
    "round(p / 2), p - round(p / 2)",
    "p // 2, p // 2 + p % 2",
    "p // 2, p // 2",
    "p, 0",
    "0, p",
)
READS = (
    "sizes = x.shape[2:]",
    "sizes = x.size()[-{rank}:]",
    "sizes = [x.size(i + 2) for i in range({rank})]",
    "sizes = [int(x.shape[i]) for i in range(-{rank}, 0)]",
    "sizes = [x.size(i) for i in range(2, len(x.size()))]",
    "sizes = list(x.shape)[2:]",
    "b, c, *sizes = x.shape",
    "sizes = x.shape[-{rank}:][::-1]",
)
# Each is true only near `{t}`, or in a mode that the example does not show.
HIDDEN = (
    "x.size(-1) > {t}",
    "x.shape[-{rank}] < {t}",
    "x.shape[-1] == {t}",
    "{t} <= x.size(-1) <= {t} + 1",
    "math.ceil(x.size(-1) / 2) == ({t} + 1) // 2",
    "x.size(-1) in ({t}, 4096)",
    "min(x.shape[-{rank}:]) < 3",
    "x.size(-1) % {t} == 0",
    "x.size(0) == 1",
    "len(x) > 2",
    "self.training",
    "not self.training and x.size(-1) % 2 == 1",
    "x.dim() == {rank} + 1",
    "len(x.shape) != {rank} + 2",
)
SHAPES = ("subclass", "home-made", "composite", "sibling", "padding argument")


class Writer:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        pick = rng.choice
        self.rank = pick((1, 1, 2, 2, 2, 3))
        self.shape = pick(SHAPES)
        self.kind = pick(("Conv", "Conv", "Conv", "MaxPool", "AvgPool"))
        self.kind = "Conv" if self.shape == "padding argument" else self.kind
        self.kernel = self.axes(1, 2, 3, 3, 4, 5)
        self.stride = self.axes(1, 2, 2, 3, 4) if self.rank < 3 else self.axes(1, 2)
        self.dilation = self.axes(1, 1, 2) if self.kind != "AvgPool" else (1,) * self.rank
        self.threshold = pick((3, 6, 13, 40, 300) if self.rank < 3 else (3, 6, 13))
        self.hidden = pick(HIDDEN) if rng.random() < 0.3 else None

    def axes(self, *choices):
        first, alike = self.random.choice(choices), self.random.random() < 0.5
        return tuple(first if alike else self.random.choice(choices) for _ in range(self.rank))

    def source(self):
        return f"{self.helper()}\n\n{self.classes()}"

    def helper(self):
        pick = self.random.choice
        extent = pick(["(k - 1) * d + 1"] * 4 + ["k", "k + (k - 1) * (d - 1)"])
        total = pick(TOTALS).format(windows=pick(WINDOWS))
        sides = f"e = {extent}\n{total}\nreturn {pick(SPLITS)}"
        return f"def sides(n, k, s, d):\n{indent(sides)}"

    def padding_code(self):
        pick, rank = self.random.choice, self.rank
        geometry = f"{self.kernel}, {self.stride}, {self.dilation}"
        # A pad that stands alone has no op to tell its rank, so its code has to.
        reads = [r for r in READS if "{rank}" in r or self.shape != "sibling"]
        lines = [pick(reads).format(rank=rank)]
        lines += [f"pairs = [sides(*axis) for axis in zip(sizes, {geometry})]"]
        after = []
        if self.hidden:
            condition = self.hidden.format(t=self.threshold, rank=rank)
            effect = pick(("pad", "pad", "shift", "scale"))
            change = {"pad": "(a + 1, b)", "shift": "(a + 1, b - 1)", "scale": None}[effect]
            if change:
                lines += [f"if {condition}:\n    pairs = [{change} for a, b in pairs]"]
            else:
                after = [f"if {condition}:\n    x = x * 2"]
        if self.shape == "padding argument":
            lines += ["own = tuple(max(min(pair), 0) for pair in pairs)"]
            lines += ["pairs = [(a - c, b - c) for (a, b), c in zip(pairs, own)]"]
        lines += [f"pads = [n for pair in {pick(['pairs[::-1]'] * 5 + ['pairs'])} for n in pair]"]
        mode = pick(["constant"] * 6 + ["reflect", "replicate", "circular"])
        fill = pick(["0.0"] * 4 + ["0.5"] + ["-math.inf"] * 6 * (self.kind == "MaxPool"))
        fill = f", {fill}" * (mode == "constant")
        stem = {"reflect": "Reflection", "replicate": "Replication"}.get(mode, mode.title())
        call = f"x = F.pad(x, pads, {mode!r}{fill})"
        forms = [call, call, f"x = nn.{stem}Pad{rank}d(tuple(pads){fill})(x)"]
        forms += [f"if any(n > 0 for n in pads):\n    {call}", f"if sum(pads) != 0:\n    {call}"]
        return "\n".join([*lines, pick(forms), *after])

    def classes(self):
        pick, kind, d = self.random.choice, self.kind, f"{self.rank}d"
        code = self.padding_code()
        own = pick([0] * 5 + [tuple(min(k // 2, 1) for k in self.kernel)])
        own = 0 if kind == "MaxPool" and max(self.dilation) > 1 else own
        options = f"{self.stride}, {'own' if self.shape == 'padding argument' else own}"
        options += f", {self.dilation}" * (kind != "AvgPool")
        options += ", ceil_mode=True" * (kind != "Conv" and self.random.random() < 0.15)
        arguments = f"{'2, 2, ' * (kind == 'Conv')}{self.kernel}, {options.replace('own', '0')}"
        layer = f"nn.{kind}{d}({arguments})"
        call = f"F.{kind[:3].lower()}_pool{d}(x, {self.kernel}, {options})"
        if kind == "Conv":
            weight = pick(["self.weight"] * 3 + ["self.weight - self.weight.mean()"])
            call = f"F.conv{d}(x, {weight}, self.bias, {options})"
        base, setup, given = "nn.Module", "", ""
        if self.shape in ("subclass", "padding argument"):
            base, given = f"nn.{kind}{d}", arguments
            result = pick((call, "super().forward(x)")) if self.shape == "subclass" else call
        elif self.shape == "home-made":
            setup = f"self.weight = nn.Parameter(torch.randn(2, 2, *{self.kernel}))\n"
            setup += f"self.bias = {pick(('None', 'nn.Parameter(torch.randn(2))'))}"
            result = call
        elif self.shape == "composite":
            setup = f"self.op = {layer}\nself.act = nn.LeakyReLU(inplace={kind == 'Conv'})"
            result = pick(("self.op(x)", "self.act(self.op(x))", "self.op(x), x"))
        else:
            result = "x"
        parts = f"Wrapper(), {layer}" if self.shape == "sibling" else "Wrapper()"
        start = indent(f"super().__init__({given})\n{setup}")
        forward = indent(f"{code}\nreturn {result}")
        body = f"def __init__(self):\n{start}\ndef forward(self, x):\n{forward}"
        model = f"def Model():\n    return nn.Sequential({parts})\n"
        return f"class Wrapper({base}):\n{indent(body)}\n\n{model}"

    def inputs(self):
        """Every residue of every axis, short inputs, and both sides of each branch."""
        rng, rank = self.random, self.rank
        starts = [rng.randint(7, 10) for _ in range(rank)]
        shapes = [(2, 2, *(n + step for n in starts)) for step in range(max(self.stride))]
        shapes += [(2, 2, *(rng.randint(1, top) for _ in starts)) for top in (2, 5, 12, 12)]
        shapes += [(2, *starts)]
        if self.hidden:
            shapes += [(batch, 2, *starts) for batch in (0, 1, 3)]
            for n in range(self.threshold - 1, self.threshold + 3):
                shapes += {(2, 2, *starts[1:], n), (2, 2, n, *starts[1:])}
        return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def indent(text):
    return textwrap.indent(text, "    ")


def check(seed):
    """Returns what became of the case, and raises on a fault."""
    writer = Writer(seed)
    if seed % 2:
        return surroundings.check(writer, seed)
    model = build(writer.source(), "fuzzed_wrapper", seed)
    inputs, uneven = writer.inputs(), writer.random.choice(UNEVEN)
    accepted = [x for x in inputs if compare(model, {}, x, gradients=False)]
    if not accepted:
        return "invalid"
    options, before = {"uneven": uneven, "strict": not writer.hidden}, attributes(model)
    forms = {
        "module": fx_samepad.transform(model, **options),
        "trace": fx_samepad.symbolic_trace(model, **options),
    }
    for name, form in forms.items():
        assert list(form.state_dict()) == list(model.state_dict())
        again = fx_samepad.transform(form, **options)
        assert outline(again) == outline(form), f"a second transform changes the {name} ({uneven})"
    assert attributes(model) == before, "the argument has changed"
    if not writer.hidden:
        forms["stock trace"] = fx.symbolic_trace(forms["module"])
    for training in (True, False) if "training" in (writer.hidden or "") else (False,):
        for form in (model, *forms.values()):
            form.train(training)
        for x in inputs:
            compare(model, forms, x)
    assert_same_at_every_path(model, forms["module"], accepted[0], tolerance=1e-8)
    if not writer.hidden:
        return "converted"
    kept = type(forms["module"][0]) is type(model[0])
    return "hidden branch, refused" if kept else "hidden branch, converted"


def source(seed):
    return surroundings.Scene(Writer(seed)).source if seed % 2 else Writer(seed).source()


if __name__ == "__main__":
    dispatch.is_recorded = lambda: True  # a plain call takes the proved graph, as in the tests
    main(check, source)
