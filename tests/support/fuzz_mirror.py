"""Random graphs for `mirror=True`. `python tests/support/fuzz_mirror.py FIRST_SEED COUNT`

They have strided SAME sites, so that mirroring pays, and all that could go wrong between them.
"""

from unittest import mock

import fuzz_graphs
import torch
from checks import compiled_graphs, count, named_gradients
from fuzz_graphs import attributes, build, is_valid, observe, outline
from torch import fx

import fx_samepad
from fx_samepad.mirror.windows import WindowCall

# In these, {x} is the latest tensor, {y} one of the same shape, and {d} a spatial dim.
COMMUTING = [
    *("torch.tanh({x})", "{x} * {y}.sigmoid()", "{x} + {y}", "torch.maximum({x}, {y} - 1)"),
    *("{x} * {x}.mean({d}, keepdim=True)", "{x}.softmax({d})", "F.group_norm({x}, 1)"),
    *("torch.cat([{x}, {y}], 1)[:, 1:3]", "torch.stack([{x}, {y}], -1).sum(-1)"),
    *("torch.cat({x}.chunk(2, 1)[::-1], 1)", "{x}.chunk(2, 1)[0] * {y}", "{x}.flip({d})"),
    *("{x}.transpose(1, -1).tanh().transpose(1, -1)", "{x} * {x}.size({d})"),
    *("{x}.amax({d}).unsqueeze({d}) - {y}", "{x}.mean(1, True).expand_as({y}) * {y}"),
]
VIEWS = ["{x}.contiguous()", "{x}[:]", "{x}.to({y}.dtype)", "F.dropout({x}, 0.5, False)"]
VIEWS += ["{x}.view_as({y})", "{x}[None][0]", "{x}.narrow(1, 0, 2)"]
ORDERED = [
    *("{x}.cumsum({d})", "{x}.roll(1, {d})", "{x} * torch.arange({x}.size(-1))"),
    *("{x} + {x}.argmax({d}, True)", "{x} + {x}.max({d}, True)[1]", "{x} * {x}[..., :1]"),
    *("{x}.flatten(1).cumsum(1).view_as({x})", "{x} + {x}.select({d}, 0).unsqueeze({d})"),
]
RESIZING = [
    *("torch.cat([{x}, {y}], {d})", "{x}[..., 1:]", "{x}.transpose(2, -1)"),
    *("F.interpolate({x}, scale_factor=2)", "F.interpolate({x}, scale_factor=1.5)"),
    *("F.interpolate({x}, scale_factor=2, mode={linear!r})", "F.pad({x}, (1, 1, 0, 0))"),
    *("F.interpolate({x}, x.shape[2:], mode={linear!r}, align_corners=True)", "F.pad({x}, (0, 1))"),
    *("F.interpolate({x}, x.shape[2:], mode={linear!r})", "F.interpolate({x}, x.shape[2:])"),
]
WRITES = [
    *("{x}.mul_(2)", "F.leaky_relu({x}, 0.5, True)", "{x}[..., :1].neg_()", "{x}[:, :1].add_(1)"),
    *("{x}.add_({y}.tanh())", "{y}.transpose(0, 1).sub_(1)", "{x}.chunk(2, 1)[1].mul_(3)"),
]


class Writer(fuzz_graphs.Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.alike = ["x"]  # the tensors that have the shape of the latest
        self.convs, self.weights, self.kernels = {}, {}, []

    def source(self):
        pick = self.random.choice
        between = [self.commuting] * 4 + [self.view, self.ordered, self.resizing, self.stored]
        between += [self.write, self.write, self.layer, self.plain, self.up, self.hostile]
        self.down()
        for _ in range(self.random.randint(1, 6)):
            pick([self.down, self.down, *between])()
        self.down()
        last = self.tensors[-1]
        if self.chance(0.5):
            self.assign(f"{last}.mean({tuple(range(pick((2, -self.rank)), 9))[: self.rank]})")
        return self.finish()

    def write_out(self, form):
        dim = self.random.randrange(-self.rank, 0) + self.random.choice((0, self.rank + 2))
        linear = ("linear", "bilinear", "trilinear")[self.rank - 1]
        return form.format(
            x=self.tensors[-1], y=self.random.choice(self.alike), d=dim, linear=linear
        )

    def keeping_shape(self, text):
        self.alike.append(self.assign(text))

    def changing_shape(self, text):
        self.alike = [self.assign(text)]

    def commuting(self):
        self.keeping_shape(self.write_out(self.random.choice(COMMUTING)))

    def view(self):
        self.keeping_shape(self.write_out(self.random.choice(VIEWS)))

    def ordered(self):
        self.keeping_shape(self.write_out(self.random.choice(ORDERED)))

    def resizing(self):
        self.changing_shape(self.write_out(self.random.choice(RESIZING)))

    def write(self):
        self.lines.append(self.write_out(self.random.choice(WRITES)))

    def stored(self):
        """A constant with spatial extent, or a kernel that serves something else as well."""
        x, size = self.tensors[-1], self.axes(3, 4, 6)
        if self.kernels and self.chance(0.4):
            self.keeping_shape(f"{x} * {self.random.choice(self.kernels)}[0, 0].flatten()[0]")
            return
        extent = [n if self.chance(0.7) else 1 for n in size][self.random.randrange(self.rank) :]
        constant = self.member(f"nn.Parameter(torch.randn({extent}))")
        self.changing_shape(f"F.adaptive_avg_pool{self.rank}d({x}, {size}) * {constant}")

    def layer(self):
        d = f"{self.rank}d"
        kinds = [f"BatchNorm{d}(2)", f"InstanceNorm{d}(2, affine=True)", "GroupNorm(2, 2)"]
        kinds += ["PReLU(2)", "Identity()", "LeakyReLU(0.5, True)", "Dropout(0.0)"]
        self.keeping_shape(f"{self.member('nn.' + self.random.choice(kinds))}({self.tensors[-1]})")

    def conv(self, x, kernel, options):
        """A module or a function, new or with the weight of an earlier one."""
        d, earlier = f"{self.rank}d", self.convs.get((kernel, options))
        if earlier and self.chance(0.7):
            return f"{earlier}({x})"
        if weight := self.weights.get(kernel) if self.chance(0.5) else None:
            return f"F.conv{d}({x}, {weight}, {options})"
        if self.chance(0.5):
            module = self.convs[kernel, options] = self.member(
                f"nn.Conv{d}(2, 2, {kernel}, {options})"
            )
            weight, call = f"{module}.weight", f"{module}({x})"
        else:
            weight = self.weight(kernel)
            used = self.random.choice([weight] * 3 + [f"{weight}.tanh()", f"{weight}.cumsum(-1)"])
            call = f"F.conv{d}({x}, {used}, {options})"
        self.weights[kernel] = weight
        self.kernels.append(weight)
        return call

    def down(self):
        pick, x, d = self.random.choice, self.tensors[-1], f"{self.rank}d"
        kernel, stride = self.axes(3, 3, 3, 3, 5, 4, 1), self.axes(2, 2, 2, 2, 1, 3)
        kind = pick(("conv", "conv", "conv", "max", "avg"))
        style = pick(("same",) * 5 + ("fixed",))
        dims = range(-1, -1 - self.rank, -1)
        sides = [n for dim in dims for n in self.sides(x, dim, kernel[dim], stride[dim], style)]
        fill = ", value=-math.inf" * (kind == "max")
        padded = self.assign(f"F.pad({x}, ({', '.join(map(str, sides))}){fill})")
        if kind == "conv":
            self.changing_shape(self.conv(padded, kernel, f"stride={stride}"))
        else:
            self.changing_shape(f"F.{kind}_pool{d}({padded}, {kernel}, {stride})")

    def plain(self):
        kernel = self.axes(1, 3, 3)
        padding = self.random.choice(("'same'", tuple(k // 2 for k in kernel)))
        self.keeping_shape(self.conv(self.tensors[-1], kernel, f"padding={padding}"))

    def up(self):
        module = self.member(f"nn.ConvTranspose{self.rank}d(2, 2, {self.axes(3, 3, 4, 5)}, 2)")
        y = self.assign(f"{module}({self.tensors[-1]})")
        ends = ", ".join(f"{front}:-{front + 1}" for front in self.axes(0, 0, 1))
        moving = f"{y}.narrow(-1, x.size(-1) % 2, {y}.size(-1) - 1)"
        self.changing_shape(self.random.choice([f"{y}[..., {ends}]"] * 2 + [moving]))

    def hostile(self):
        """One of the sites of the other fuzzer."""
        self.random.choice([self.window, self.transposed])(self.tensors[-1])
        self.alike = self.tensors[-1:]


def agree(original, form, x, gradients=True):
    """Returns whether the original accepts `x`."""
    try:
        expected = observe(original, x)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    tolerances = {"atol": 1e-7, "rtol": 1e-7, "equal_nan": True}
    torch.testing.assert_close(observe(form, x), expected, **tolerances)
    if gradients and all(y.isfinite().all() for y in expected[0]):
        try:
            expected = named_gradients(original, x)
        except RuntimeError:  # it overwrites what autograd needs
            return True
        torch.testing.assert_close(named_gradients(form, x), expected, **tolerances)
    return True


def check(seed):
    """Returns what became of the case, and raises on a fault.

    Two cases in three take pads to be very dear, so that all is mirrored that may be.
    """
    real, factor = WindowCall.price, 1000 if seed % 3 else 1

    def price(op, label):
        return real(op, label) and factor * real(op, label)

    with mock.patch.object(WindowCall, "price", price):
        return _check(seed, at_true_cost=factor == 1)


def _check(seed, at_true_cost):
    writer = Writer(seed)
    text, rng = writer.source(), writer.random
    model = build(text, "fuzzed_mirror", seed).eval()
    top = (60, 30, 14)[writer.rank - 1]
    sizes = [[rng.randint(low, top) for _ in range(writer.rank)] for low in (9, 9, 9, 9, 4, 1)]
    inputs = [torch.randn(2, 2, *size, dtype=torch.float64) for size in sizes]
    # One image, in which dim 1 is as long as the channels are.
    inputs += [inputs[1][0], inputs[2][0, :, :2]]
    traced = fx.symbolic_trace(model)
    if not is_valid(traced, inputs[0]):
        return "invalid"
    inputs = [x for x in inputs if is_valid(traced, x)]
    options, before = {"uneven": rng.choice(fuzz_graphs.UNEVEN), "mirror": True}, attributes(model)
    # Where a maximum is tied, the mirror sends its gradient to another cell.
    gradients = "max" not in text.lower().replace("softmax", "") or not _makes_ties(text)

    if seed % 8 == 0:
        return _check_exported(model, inputs, options, rng)
    if seed % 16 == 1:
        return _check_compiled(model, inputs, options)
    mirrored = fx_samepad.transform(traced, **options)
    special = fx_samepad.transform(traced, **options, specialize_for=(inputs[0],))
    for x in inputs:
        agree(traced, mirrored, x, gradients)
        try:
            agree(traced, special, x, gradients and x is inputs[0])
        except AssertionError as error:
            if x is inputs[0] or "was specialized for" not in str(error):
                raise
    assert attributes(model) == before, "the argument has changed"
    if at_true_cost:
        again = fx_samepad.transform(mirrored, **options)
        assert outline(again) == outline(mirrored), "a second transform changes it"
    return _outcome("graph", mirrored, traced)


def _makes_ties(text):
    return any(word in text for word in ("interpolate", "expand", "adaptive", "F.pad(t", "Pad"))


def _outcome(kind, mirrored, original):
    return (
        f"{kind}, {'mirrored' if count(mirrored, 'flip') > count(original, 'flip') else 'upright'}"
    )


def _check_exported(model, inputs, options, rng):
    axes = dict.fromkeys(range(2, inputs[0].dim()), torch.export.Dim.AUTO)
    shapes = (axes,) if rng.random() < 0.3 else None
    try:
        program = torch.export.export(model, (inputs[0].clone(),), dynamic_shapes=shapes)
        program = program.run_decompositions() if rng.random() < 0.5 else program
    except Exception:  # torch's own limit
        return "invalid"
    result = fx_samepad.transform(program, **options)
    original, mirrored = program.module(), result.module()
    accepted = [agree(original, mirrored, x, gradients=False) for x in inputs]
    assert accepted[0]
    return _outcome("program", result, program)


def _check_compiled(model, inputs, options):
    def check(model, compiled, inputs):
        for x in inputs:
            agree(model, compiled, x, gradients=False)

    try:
        stock = compiled_graphs(model, inputs[:2], None, check=check)
    except Exception:  # torch's own limit
        return "invalid"
    ours = compiled_graphs(model, inputs[:2], inner="eager", check=check, **options)
    assert len(ours) <= len(stock), f"{len(ours)} compiles in place of {len(stock)}"
    return _outcome("backend", ours[0], stock[0])


def source(seed):
    return Writer(seed).source()


if __name__ == "__main__":
    fuzz_graphs.main(check, source)
