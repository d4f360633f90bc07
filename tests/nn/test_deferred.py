"""An eager call runs the user's own `forward`, and nobody sees that its pads are put off."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, assert_same, assert_same_gradients, gradients, largest_pad, saved_bytes
from torch import fx, nn
from torch.utils.checkpoint import checkpoint
from wrappers import KINDS, inputs_for

import fx_samepad
from fx_samepad.core import slabs

pytestmark = [
    pytest.mark.usefixtures("tiny_slabs"),
    pytest.mark.filterwarnings("ignore::fx_samepad.SamePadWarning"),
]
X = torch.randn(2, 2, 5, 21, 18, dtype=torch.float64)


def reflect(x):
    return F.pad(x, (1, 1, 1, 1, 2, 0), "reflect")


def edge_frames(m, x):
    return m.conv(torch.concatenate([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], dim=2))


def frames_then_zeros(m, x):
    return m.conv(F.pad(torch.cat([x[:, :, -1:] * 2, x], 2), (1, 1, 1, 1, 1, 0)))


def sliced_and_cast(m, x):
    padded = reflect(x)
    return m.conv(padded[..., : padded.shape[-1] - 1].to(x.dtype))


def overwrites_its_input(m, x):
    x = x * 1
    x += m.conv(F.pad(x, (1, 1, 1, 1, 2, 0)))
    x += m.conv(F.pad(x, (1,) * 6))
    return x


def by_data(m, x):
    return m.conv(F.pad(x, (0, 1, 0, 1, 2, 0), "replicate" if x.sum() > 0 else "circular"))


IDIOMS = {
    "reflect": lambda m, x: m.conv(reflect(x)).relu() + x,
    "edge frames": edge_frames,
    "frames then zeros": frames_then_zeros,
    "a mode behind a cat": lambda m, x: m.mode(torch.cat([x[:, :, :1], x], -3)),
    "sliced and cast": sliced_and_cast,
    "overwrites its input": overwrites_its_input,
    "by data": by_data,
    "pool": lambda m, x: F.max_pool3d(reflect(x), 3, 2) * F.avg_pool3d(reflect(x), 3, 2),
    "two users": lambda m, x: m.conv(p := reflect(x)) + m.conv(p),
}


def module(function):
    mode = nn.Conv3d(2, 2, 3, padding=(0, 1, 1), padding_mode="reflect")
    return Apply(function, conv=nn.Conv3d(2, 2, 3), mode=mode).double()


def converted(function):
    model = module(function)
    result = fx_samepad.transform(copy.deepcopy(model))
    assert type(result) is not Apply
    return model, result


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_runs_without_a_padded_copy(name, memory_format):
    model, result = converted(IDIOMS[name])
    x = X.contiguous(memory_format=memory_format)
    assert largest_pad(model, x) > x.numel()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert largest_pad(result, x) < x.numel() or memory_format != torch.contiguous_format
            torch.testing.assert_close(result(x), model(x), check_stride=True)
    torch.testing.assert_close(gradients(result, x), gradients(model, x))


def test_backward_saves_the_input():
    _, result = converted(lambda m, x: m.conv(reflect(x)))
    assert saved_bytes(result, X.clone().requires_grad_()) == X.nbytes + result.conv.weight.nbytes


def test_a_small_tensor_is_simply_padded(monkeypatch):
    monkeypatch.setitem(slabs.LIMITS, "cpu", slabs.Limits(0, X.nbytes + 1, 0, 256))
    model, result = converted(IDIOMS["reflect"])
    assert largest_pad(result, X) == largest_pad(model, X)


def test_an_explicit_pad_stays_one():
    model = module(IDIOMS["reflect"])
    result = fx_samepad.transform(fx_samepad.transform(model, uneven="pad"))
    assert largest_pad(result, X) == largest_pad(model, X)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.cache = nn.Conv3d(2, 2, 3, padding=(0, 1, 1)), None

    def forward(self, x, *, scale=1.0, **options):
        past = [x[:, :, :1]] * 2 if self.cache is None else [self.cache]
        x = torch.cat([*past, x], dim=2)
        self.cache = x[:, :, -2:].clone() if options.get("clones", True) else x[:, :, -2:]
        return scale * self.conv(x)


@pytest.mark.parametrize("clones", [True, False])
def test_a_stream_gives_the_same_chunks_and_keeps_as_much_memory(clones):
    model = Streaming().double()
    result = pickle.loads(pickle.dumps(fx_samepad.transform(copy.deepcopy(model))))
    with torch.no_grad():
        assert largest_pad(copy.deepcopy(result), X) < X.numel() / 2
        for frames in (5, 1, 3):
            chunk = torch.randn_like(X)[:, :, :frames].clone()
            torch.testing.assert_close(result(chunk, clones=clones), model(chunk, clones=clones))
            assert type(result.cache) is torch.Tensor
            torch.testing.assert_close(result.cache, model.cache, check_stride=True)
            assert result.cache.untyped_storage().nbytes() == model.cache.untyped_storage().nbytes()
            reference = weakref.ref(chunk)
            del chunk
            assert reference() is None


def test_a_pad_that_outlives_the_call_is_a_plain_tensor():
    def leaks(m, x):
        m.kept = reflect(x)
        m.view = m.kept[..., 1:]
        y = m.conv(m.kept)
        if m.fails:
            local = reflect(x)
            raise ValueError(local)
        return y, {"pad": reflect(x)}

    _, result = converted(leaks)
    x, result.fails = X.clone().requires_grad_(), False
    returned = result(x)[1]["pad"]
    result.fails = True
    with pytest.raises(ValueError) as error:
        result(x)
    for tensor in (returned, result.kept, error.value.args[0]):
        assert type(tensor) is torch.Tensor and not vars(tensor)
        torch.testing.assert_close(tensor, reflect(x))
        torch.testing.assert_close(*(torch.autograd.grad(p.sum(), x) for p in (tensor, reflect(x))))
    result.kept.detach().zero_()
    assert type(result.view) is torch.Tensor and not result.view.any()
    assert not torch.overrides.has_torch_function((x,))
    gc.collect()
    assert not any(type(value).__name__ == "Deferred" for value in gc.get_objects())


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_sees_a_plain_tensor(everywhere):
    _, result = converted(IDIOMS["reflect"])
    seen = []
    register = result.conv.register_forward_pre_hook
    if everywhere:
        register = nn.modules.module.register_module_forward_pre_hook
    with register(lambda _, args: seen.append((type(args[0]), args[0].shape))):
        result(X)
    assert seen[-1] == (torch.Tensor, reflect(X).shape)


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0]


class Pads(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.pad(x, (1, 0))

    @staticmethod
    def backward(ctx, grad):
        return grad[..., 1:]


def pads_without_grad(m, x):
    with torch.no_grad():
        padded = reflect(x)
    return m.conv(padded) + x


def builds_without_grad(m, x):
    padded = reflect(x)
    with torch.no_grad():
        scale = padded.sum()
    return m.conv(padded) * scale


def in_another_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(m.conv, reflect(x)).result()


def shares_with_numpy(m, x):
    y = x.detach().clone()
    array = y.numpy()
    padded = reflect(y)
    array[:] = 0
    return m.conv(padded) + x


def grows(m, x):
    for _ in range(40):
        x = torch.cat([x[:, :, :1], x], 2)
    return m.conv(x)


SURROUNDINGS = {
    "a loop": grows,
    "a function's result": lambda m, x: m.conv(Pads.apply(x * 2)),
    "a function": lambda m, x: m.conv(Doubles.apply(reflect(x))),
    "pad without grad": pads_without_grad,
    "built without grad": builds_without_grad,
    "thread": in_another_thread,
    "numpy": shares_with_numpy,
    "checkpoint of the conv": lambda m, x: checkpoint(m.conv, reflect(x), use_reentrant=False),
    "checkpoint of both": lambda m, x: checkpoint(
        lambda y: m.conv(reflect(y)), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_what_surrounds_a_pad(name):
    model, result = converted(IDIOMS["reflect"])
    model.function = result.function = SURROUNDINGS[name]  # code that the conversion did not see
    torch.testing.assert_close(gradients(result, X), gradients(model, X))


def test_the_gradient_of_a_padded_tensor_is_right_or_raises():
    def keeps(m, x):
        m.padded = reflect(x)
        m.padded.tag = 3
        return m.conv(m.padded)

    def taps(m, x):
        y = keeps(m, x)
        m.padded.register_hook(torch.neg)
        return y

    _, result = converted(keeps)
    y = result(X.clone().requires_grad_())
    assert result.padded.tag == 3
    result.padded.retain_grad()
    with pytest.raises(fx_samepad.SamePadError, match="gets no gradient"):
        y.sum().backward()
    model = module(taps)
    torch.testing.assert_close(gradients(fx_samepad.transform(model), X), gradients(model, X))


def test_one_channel_keeps_its_memory_format():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1, padding_mode="circular"))
    x, result = torch.randn(2, 40, 30, 1).permute(0, 3, 1, 2), fx_samepad.transform(model)
    assert largest_pad(result, x) < x.numel()
    torch.testing.assert_close(result(x), model(x), check_stride=True)


def test_a_subclass_of_a_converted_class_can_be_copied():
    model, result = converted(IDIOMS["by data"])
    result.__class__ = type("Mine", (type(result),), {})
    assert_same(model, copy.deepcopy(result), [X])


def penalty(run, x):
    (grad,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, run.conv.weight])


def in_threads(run, x):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(run, [x * scale for scale in range(8)]))


def with_autocast(run, x):
    with torch.autocast("cpu"):
        return copy.deepcopy(run).float()(x.float())


USES = {
    "double backward": penalty,
    "threads": in_threads,
    "autocast": with_autocast,
    "vmap": lambda run, x: torch.vmap(run)(x[:, None]),
    "grad": lambda run, x: torch.func.grad(lambda y: run(y).square().sum())(x),
    "checkpoint": lambda run, x: gradients(
        Apply(lambda m, y: checkpoint(m.run, y, use_reentrant=False), run=run), x
    ),
    "compile": lambda run, x: torch.compile(run, backend="eager", fullgraph=True)(x),
    "export": lambda run, x: torch.export.export(run, (x.detach(),)).module()(x),
    "fx": lambda run, x: fx.symbolic_trace(run)(x),
    "empty batch": lambda run, x: run(x[:0]),
    "unbatched": lambda run, x: run(x[:1]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["reflect", "frames then zeros", "two users"])
def test_what_surrounds_a_call(name, use):
    model, result = converted(IDIOMS[name])
    x = X.clone().requires_grad_()
    torch.compiler.reset()
    torch.testing.assert_close(USES[use](result, x), USES[use](model, x))


def test_a_write_after_the_call_is_never_silent():
    for run in (lambda m, y: m(y), lambda m, y: checkpoint(m, y, use_reentrant=False)):
        _, result = converted(IDIOMS["reflect"])
        x = X.clone()
        y = run(result, x)
        x.zero_()
        with pytest.raises(RuntimeError, match="inplace operation"):
            y.sum().backward()


WRITES = [
    lambda t: t.mul_(2),
    lambda t: t.__iadd__(1),
    lambda t: t.__setitem__((0, 1), 3.0),
    lambda t: F.relu(t, True),
    lambda t: t.transpose(0, 1)[1].zero_(),
    lambda t: torch._foreach_add_([t], 1.0),
    lambda t: torch.ops.aten.neg_(t),
    lambda t: nn.init.constant_(t[..., :2], 0.5),
    lambda t: t.data.sub_(1),
    lambda t: t.detach().numpy().fill(2),
    lambda t: torch.neg(t.detach(), out=t.detach()),
]
MAKERS = [
    reflect,
    lambda t: F.pad(t, (1, 1, 1, 1, 1, 1)),
    lambda t: F.pad(t, (0, 0)),
    lambda t: torch.cat([t[:, :, :1], t], 2),
    lambda t: t[..., :-1],
    lambda t: t[..., 1:].clone(),
]


def random_forward(m, x):
    rng, tensors, results = random.Random(m.seed), [x * 1], []
    for _ in range(8):
        tensor, choice = rng.choice(tensors), rng.random()
        if choice < 0.45:
            tensors.append(rng.choice(MAKERS)(tensor))
        elif choice < 0.7:
            rng.choice(WRITES[: 7 if torch.is_grad_enabled() else None])(tensor)
        else:
            results.append(m.conv(reflect(tensor)).sin().sum())
            results.append(
                m.conv(tensors[-1].clone() if m.seed % 2 else reflect(tensors[-1])).sum()
            )
    return torch.stack([*results, m.conv(tensors[-1]).sum(), *(t.sum() for t in tensors)])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_random_forwards_that_write(mode, monkeypatch):
    monkeypatch.setitem(slabs.LIMITS, "cpu", slabs.Limits(0, 0, 0, 2**14))
    model, compared = module(random_forward), 0
    model.seed = 0
    result = fx_samepad.transform(model)
    assert type(result) is not Apply
    for seed in range(120):
        model.seed = result.seed = seed
        observe = gradients if mode is torch.enable_grad else nn.Module.__call__
        with mode():
            try:
                expected = observe(model, X[..., :9, :9])
            except RuntimeError:  # the original itself overwrites what it saved
                continue
            torch.testing.assert_close(
                observe(result, X[..., :9, :9]), expected, msg=f"seed {seed}"
            )
        compared += 1
    assert compared > 50


def test_code_that_writes_unseen_is_left_alone():
    scripted = torch.jit.CompilationUnit("def clear(x):\n  x.zero_()\n").clear

    def forward(m, x):
        y = x * 1
        padded = reflect(y)
        scripted(y)
        return m.conv(padded)

    model = module(forward)
    assert_same(model, fx_samepad.transform(model), [X])


def test_a_model_that_joins_channels_is_not_touched():
    model = Apply(lambda m, x: m.conv(torch.cat([x, x], 1)), conv=nn.Conv2d(4, 2, 3))
    assert type(fx_samepad.transform(model)) is Apply


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_wrapper(kind):
    model = nn.Sequential(KINDS[kind]()).eval()
    result = fx_samepad.transform(model, strict=True)
    x = inputs_for(kind)[-1]
    assert largest_pad(result, x) <= max(x.numel(), largest_pad(model, x))
    assert_same_gradients(model, result, inputs_for(kind)[-2:])
