"""Random graphs of pads, convs, pools and crops. Run this file with `FIRST_SEED COUNT`."""

import linecache
import math
import random
import re
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from checks import assert_same_at_every_path, compiled_graphs
from torch import fx, nn

import fx_samepad

UNEVEN = ("pad", "crop", "auto")
EXPORT_EVERY = 20
COMPILE_EVERY = 10


def build(source, name, seed):
    """An instance of the class `Model` in `source`, in double precision."""
    filename = f"<{name} {seed}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"__name__": name, "math": math, "np": np, "torch": torch, "F": F, "nn": nn}
    exec(compile(source, filename, "exec"), scope)
    torch.manual_seed(seed)
    return scope["Model"]().double()


def observe(model, x, parameters=None):
    """The outputs, the input afterwards, and with `parameters` the gradients."""
    leaf = x.clone().requires_grad_(parameters is not None)
    given = leaf.clone()
    with torch.set_grad_enabled(parameters is not None):
        result = model(given)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    # Which cell a window of nothing but padding passes its gradient to is not defined.
    if parameters is None or not all(y.isfinite().all() for y in outputs):
        return outputs, given
    loss = sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum() for y in outputs)
    inputs = [leaf, *parameters]
    return outputs, given, torch.autograd.grad(loss, inputs, materialize_grads=True)


def compare(original, forms, x, gradients=True):
    """Returns whether the original accepts `x`. Every form must then agree with it."""
    parameters = list(original.parameters()) if gradients else None
    try:
        expected = observe(original, x, parameters)
    except (RuntimeError, ValueError, IndexError, NotImplementedError):
        return gradients and compare(original, forms, x, gradients=False)
    for name, form in forms.items():
        try:
            actual = observe(form, x, parameters and counterparts(parameters, form))
            torch.testing.assert_close(actual, expected, atol=1e-8, rtol=1e-8, equal_nan=True)
        except Exception as error:
            if isinstance(form, fx.GraphModule) and is_below_the_bound(error, x):
                continue
            raise AssertionError(f"{name} differs at {tuple(x.shape)}: {error}") from error
    return True


def counterparts(parameters, form):
    """The form's own parameters over the same memory. It may lack those that it does not use."""
    own = {parameter.data_ptr(): parameter for parameter in form.parameters()}
    return [own.get(parameter.data_ptr(), parameter) for parameter in parameters]


def is_below_the_bound(error, x):
    bound = re.search(r"holds only for \w+\.size\((-?\d)\) >= (\d+)", str(error))
    return bool(bound) and x.size(int(bound[1])) < int(bound[2])


def outline(model):
    graphs = [part.code for part in model.modules() if isinstance(part, fx.GraphModule)]
    return graphs, [
        (type(part).forward.__qualname__, part.extra_repr()) for part in model.modules()
    ]


def attributes(model):
    return repr([(type(part), vars(part)) for part in model.modules()])


class Writer:
    """Writes a module one statement at a time. Every tensor has two channels."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rank = self.random.choice((1, 1, 2, 2, 2, 3))
        self.members, self.lines, self.tensors, self.shared = [], [], ["x"], []

    def source(self):
        pick = self.random.choice
        steps = [self.window] * 5 + [self.transposed, self.transposed, self.other, self.reuse]
        for _ in range(self.random.randint(1, 3)):
            pick(steps)(pick([self.tensors[-1], self.tensors[-1], pick(self.tensors)]))
        return self.finish()

    def finish(self):
        extra = [name for name in self.tensors[1:-1] if self.chance(0.12)]
        members = [f"self.m{index} = {text}" for index, text in enumerate(self.members)]
        lines = [*self.lines, f"return {', '.join([self.tensors[-1], *extra])},"]
        return "\n".join(
            [
                "class Model(nn.Module):\n    def __init__(self):\n        super().__init__()",
                *(f"        {line}" for line in members),
                "    def forward(self, x):",
                *(f"        {line}" for line in lines),
            ]
        )

    def chance(self, share):
        return self.random.random() < share

    def axes(self, *choices):
        first = self.random.choice(choices)
        alike = self.chance(0.4)
        return tuple(first if alike else self.random.choice(choices) for _ in range(self.rank))

    def member(self, text):
        self.members.append(text)
        return f"self.m{len(self.members) - 1}"

    def assign(self, text):
        self.tensors.append(f"t{len(self.tensors)}")
        self.lines.append(f"{self.tensors[-1]} = {text}")
        return self.tensors[-1]

    def weight(self, kernel):
        return self.member(f"nn.Parameter(torch.randn(2, 2, *{kernel}))")

    def sides(self, x, dim, extent, stride, style):
        pick = self.random.choice
        if style == "even":
            return [pick((0, 1, 1, 2))] * 2
        if style == "any":
            return [pick((-1, 0, 0, 1, 1, 2, 3)) for _ in range(2)]
        if style == "fixed":
            return [(extent - 1) // 2, extent // 2]
        other = pick(self.tensors) if self.chance(0.1) else x
        n = pick((f"{other}.size({dim})", f"{other}.shape[{dim + self.rank + 2}]"))
        if style == "residue":
            return [pick((0, 1, f"{n} % 2")), pick((1, f"-{n} % {stride}", f"{n} % 3"))]
        total = f"({extent - 1} - ({n} - 1) % {stride})"
        return [f"{total} // 2", f"{total} - {total} // 2"]

    def pad(self, x, extents, strides, fills):
        pick = self.random.choice
        style = pick(("even", "even", "any", "fixed", "same", "same", "residue"))
        mode = pick(["constant"] * 7 + ["reflect", "replicate", "circular"])
        dims = range(-1, -1 - (1 if mode == "constant" and self.chance(0.1) else self.rank), -1)
        sides = [n for d in dims for n in self.sides(x, d, extents[d], strides[d], style)]
        amounts, fill = f"({', '.join(map(str, sides))})", f", {pick(fills)}" * (mode == "constant")
        if (
            len(dims) == self.rank
            and "t" not in amounts
            and "x" not in amounts
            and self.chance(0.4)
        ):
            stem = {"reflect": "Reflection", "replicate": "Replication"}.get(mode, mode.title())
            return self.assign(f"{self.member(f'nn.{stem}Pad{self.rank}d({amounts}{fill})')}({x})")
        return self.assign(f"F.pad({x}, {amounts}, {mode!r}{fill})")

    def disturb(self, share):
        if self.chance(share):
            x = self.random.choice(self.tensors[-3:])
            forms = [f"{x}.mul_(2)", f"F.leaky_relu({x}, 0.5, True)", f"{x}[..., :2].neg_()"]
            forms += [f"{x}.transpose(0, 1).add_(1)", f"{x}.contiguous().sub_(1)"]
            self.lines.append(self.random.choice(forms))

    def window(self, x):
        pick, d = self.random.choice, f"{self.rank}d"
        kind = pick(("Conv", "Conv", "Conv", "MaxPool", "AvgPool"))
        kernel, stride = self.axes(1, 2, 3, 3, 4, 5), self.axes(1, 1, 2, 2, 3)
        dilation = self.axes(1, 1, 1, 2) if kind != "AvgPool" else (1,) * self.rank
        extents = [(k - 1) * step + 1 for k, step in zip(kernel, dilation, strict=True)]
        fills = ["0.0"] * 4 + ["1.5"] + ["-math.inf"] * (6 * (kind == "MaxPool"))
        for _ in range(pick((0, 1, 1, 1, 1, 2))):
            x = self.pad(x, extents, stride, fills)
            self.disturb(0.08)
        padding = self.axes(0, 1, 2) if self.chance(0.3) else 0
        if kind == "Conv":
            if self.chance(0.3):
                stride, padding = 1, pick(("same", "same", "valid"))
            options = f"stride={stride}, padding={padding!r}, dilation={dilation}"
            mode = pick(["zeros"] * 6 + ["reflect", "replicate", "circular"])
            module = f"nn.Conv{d}(2, 2, {kernel}, {options}, padding_mode={mode!r})"
        else:
            # torch's backward has no cell to write to when a dilated window steps over the input.
            limits = [k // 2 * (step == 1) for k, step in zip(kernel, dilation, strict=True)]
            padding = padding and tuple(map(min, padding, limits))
            options = f"{kernel}, {stride}, {padding}, ceil_mode={self.chance(0.25)}"
            if kind == "MaxPool":
                options += f", dilation={dilation}"
            else:
                options += f", count_include_pad={self.chance(0.6)}"
                options += ", divisor_override=3" * (self.rank > 1 and self.chance(0.15))
            module = f"nn.{kind}{d}({options})"
        if self.chance(0.6):
            self.shared.append((self.member(module), extents, fills))
            self.assign(f"{self.shared[-1][0]}({x})")
        elif kind == "Conv":
            self.assign(f"F.conv{d}({x}, {self.weight(kernel)}, {options})")
        else:
            self.assign(f"F.{kind[:3].lower()}_pool{d}({x}, {options})")
        self.disturb(0.08)

    def reuse(self, x):
        if not self.shared:
            self.window(x)
        if self.shared:
            module, extents, fills = self.random.choice(self.shared)
            x = self.pad(x, extents, self.axes(1, 2), fills) if self.chance(0.7) else x
            self.assign(f"{module}({x})")

    def transposed(self, x):
        pick, d = self.random.choice, f"{self.rank}d"
        kernel, stride = self.axes(2, 3, 4, 5), self.axes(1, 2, 2, 3)
        extra = tuple(self.random.randrange(step) * self.chance(0.3) for step in stride)
        options = f"stride={stride}, padding={self.axes(0, 0, 1)}, output_padding={extra}"
        options += f", dilation={self.axes(1, 1, 2)}"
        if self.chance(0.6):
            module = self.member(f"nn.ConvTranspose{d}(2, 2, {kernel}, {options})")
            self.shared.append((module, kernel, ["0.0"]))
            y = self.assign(f"{module}({x})")
        else:
            y = self.assign(f"F.conv_transpose{d}({x}, {self.weight(kernel)}, {options})")
        for _ in range(pick((1, 1, 2))):
            self.disturb(0.05)
            cuts = list(zip(self.axes(0, 1, 1, 2), self.axes(0, 1, 1, 2), strict=True))
            ends = ", ".join(f"{front}:{-back or ''}" for front, back in cuts)
            lengths = ", ".join(
                f"{front}:{front} + {x}.size({dim}) * {stride[dim]}"
                for dim, (front, _) in enumerate(cuts, -self.rank)
            )
            amounts = [-n for pair in cuts for n in pair]
            forms = [f"{y}[..., {ends}]", f"{y}[:, :, {ends}]", f"{y}[..., {lengths}]"]
            forms += [f"F.pad({y}, {amounts})"]
            forms += [f"{y}.narrow(-1, {cuts[0][0]}, {y}.size(-1) - {sum(cuts[0])})"]
            y = self.assign(pick(forms))
        self.disturb(0.1)

    def other(self, x):
        forms = [f"torch.tanh({x})", f"{x} * {self.random.choice(self.tensors)}.size(-1)"]
        forms += [f"{x}.transpose(2, -1)", f"{x}[..., 1:]"]
        self.assign(self.random.choice(forms))


def check(seed):
    """Returns what became of the case, and raises on a fault."""
    writer = Writer(seed)
    model, rng = build(writer.source(), "fuzzed_graph", seed), writer.random
    top = (30, 18, 11)[writer.rank - 1]
    sizes = [[rng.randint(low, top) for _ in range(writer.rank)] for low in (7, 7, 7, 4, 4, 1)]
    sizes.append([rng.randint(1, 3) for _ in range(writer.rank)])
    inputs = [torch.randn(2, 2, *size, dtype=torch.float64) for size in sizes]
    inputs.append(inputs[1][0])
    traced = fx.symbolic_trace(model)
    if not is_valid(traced, inputs[0]):
        return "invalid"
    inputs = [x for x in inputs if is_valid(traced, x)]
    uneven, before = rng.choice(UNEVEN), attributes(model)
    if seed % EXPORT_EVERY == 0:
        return _check_exported(model, inputs, uneven, rng)
    if seed % COMPILE_EVERY == 1:
        return _check_compiled(model, inputs, rng.choice(UNEVEN[1:]))
    forms = {
        "graph": fx_samepad.transform(traced, uneven=uneven),
        "module": fx_samepad.transform(model, uneven=uneven),
        "trace": fx_samepad.symbolic_trace(model, uneven=uneven),
    }
    mirrored = fx_samepad.symbolic_trace(model, uneven=uneven, mirror=True)
    for x in inputs:
        compare(model, forms, x)
        compare(model, {"mirrored": mirrored}, x, gradients=False)
    assert_same_at_every_path(model, forms["module"], inputs[0], tolerance=1e-8)
    for name, form in forms.items():
        again = fx_samepad.transform(form, uneven=uneven)
        assert outline(again) == outline(form), f"a second transform changes the {name} ({uneven})"
    special = fx_samepad.transform(traced, uneven=uneven, specialize_for=(inputs[0],))
    compare(model, {"specialized": special}, inputs[0])
    for x in inputs[1:4]:
        try:
            compare(model, {"specialized": special}, x, gradients=False)
        except AssertionError as error:
            if "was specialized for" not in str(error):
                raise
    assert attributes(model) == before, "the argument has changed"
    if any(row.becomes == "unchanged" for row in fx_samepad.explain(traced)):
        return "refused"
    return "nothing to do" if outline(forms["graph"]) == outline(traced) else "converted"


def is_valid(traced, x):
    """A crop that leaves no cell is outside the promise: torch's ops reject an empty axis."""
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    try:
        interpreter.run(x.clone())
    except (RuntimeError, ValueError, IndexError, NotImplementedError):
        return False
    return all(y.numel() for y in interpreter.env.values() if torch.is_tensor(y))


def _check_exported(model, inputs, uneven, rng):
    axes = dict.fromkeys(range(2, inputs[0].dim()), torch.export.Dim.AUTO)
    try:
        program = torch.export.export(model, (inputs[0].clone(),), dynamic_shapes=(axes,))
        program = program.run_decompositions() if rng.random() < 0.3 else program
        original = program.module()
    except Exception:  # torch's own limit
        return "invalid"
    result = fx_samepad.transform(program, uneven=uneven)
    forms = {f"program ({uneven})": result.module()}
    for x in inputs:
        try:
            original(x.clone())
        except Exception:  # outside the program's guards
            continue
        compare(original, forms, x, gradients=False)
    again = fx_samepad.transform(result, uneven=uneven)
    assert again.graph_module.code == result.graph_module.code, "a second transform changes it"
    return "exported"


def _check_compiled(model, inputs, uneven):
    """The backend at changing sizes: right at each, and compiled no more often than without it."""

    def check(model, compiled, inputs):
        for x in inputs:
            compare(model, {f"backend ({uneven})": compiled}, x, gradients=False)

    try:
        stock = compiled_graphs(model, inputs[:4], None, "aot_eager", check=check)
    except Exception:  # torch's own limit
        return "invalid"
    ours = compiled_graphs(model, inputs[:4], uneven, "aot_eager", check=check)
    assert len(ours) <= len(stock), f"{len(ours)} compiles in place of {len(stock)} ({uneven})"
    return "compiled"


def run(check, source, first, count):
    """Counts the outcomes, and prints each fault with the source that shows it."""
    outcomes = Counter()
    for seed in range(first, first + count):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                outcomes[check(seed)] += 1
        except Exception:
            outcomes["wrong"] += 1
            print(f"seed {seed}\n{source(seed)}\n{traceback.format_exc(-3, False)}", flush=True)
    return outcomes


def main(check, source):
    torch.set_num_threads(1)
    outcomes = run(check, source, *map(int, sys.argv[1:]))
    print(f"{outcomes.total()} cases:", dict(outcomes))
    sys.exit(bool(outcomes["wrong"]))


def source(seed):
    return Writer(seed).source()


if __name__ == "__main__":
    main(check, source)
