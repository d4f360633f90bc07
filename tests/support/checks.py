"""Comparisons with the original model, and ways to look into graphs."""

import contextlib
import copy
import functools
import re
from unittest import mock

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

import fx_samepad

DYNAMIC = torch.export.Dim.DYNAMIC
SIZES = [(8, 12), (9, 12), (10, 7), (11, 13), (13, 14), (15, 17)]


class Apply(nn.Module):
    """A module around `function(self, *inputs)`, with the given parameters and children."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if torch.is_tensor(member) else member)

    def forward(self, x):
        return self.function(self, x)


def images(sizes=SIZES, channels=2, batch=2):
    return [torch.randn(batch, channels, *size) for size in sizes]


def assert_same(original, rewritten, inputs=None, tolerance=1e-4):
    for x in images() if inputs is None else inputs:
        expected = original(x.clone())
        scale = expected.abs().nan_to_num(0, 0, 0).max().item() if is_filled(expected) else 1
        torch.testing.assert_close(rewritten(x.clone()), expected, atol=tolerance * scale, rtol=0)


def is_filled(value):
    return torch.is_tensor(value) and value.numel() > 0


def gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    return y, torch.autograd.grad((y * weights).sum(), [x, *model.parameters()], allow_unused=True)


def named_gradients(model, x):
    """The gradients of the input and of each parameter, as the unmirrored model would have them."""
    x = x.clone().requires_grad_()
    outputs = torch.utils._pytree.tree_leaves(model(x.clone()))
    loss = sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum() for y in outputs)
    leaves = {"input": x, **dict(model.named_parameters())}
    found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    upright = {}
    for name, gradient in zip(leaves, found, strict=True):
        mark = re.search("_mirrored_([dhw]+)", name)
        if mark and not name.endswith("bias"):
            gradient = gradient.flip(["dhw".index(letter) - 3 for letter in mark[1]])
        upright[name.replace(mark[0], "") if mark else name] = gradient
    return upright


def assert_same_gradients(original, rewritten, inputs=None):
    for x in images() if inputs is None else inputs:
        torch.testing.assert_close(
            gradients(rewritten, x), gradients(original, x), atol=1e-3, rtol=1e-4
        )


def assert_same_at_every_path(original, rewritten, *args, tolerance=1e-4):
    """Give each module of `rewritten` what the one at its path got. Returns how many were tried."""
    calls = []

    def note(path, _module, args, kwargs):
        calls.append((path, *copy.deepcopy((args, kwargs))))

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for path, part in original.named_modules():
            note_call = functools.partial(note, path)
            hooks.enter_context(part.register_forward_pre_hook(note_call, with_kwargs=True))
        original(*copy.deepcopy(args))
    for path, *call in calls:
        results = []
        for model in (original, rewritten):
            args, kwargs = copy.deepcopy(call)
            with torch.no_grad():
                results.append(model.get_submodule(path)(*args, **kwargs))
        expected, actual = results
        scale = expected.abs().nan_to_num(0, 0, 0).max().item() if is_filled(expected) else 1
        limits = {"atol": tolerance * scale, "rtol": 0, "equal_nan": True}
        torch.testing.assert_close(actual, expected, **limits, msg=lambda text: f"{path}: {text}")  # noqa: B023
    return len(calls)


def export(model, x, dynamic=DYNAMIC):
    axes = dict.fromkeys(range(2, x.dim()), dynamic)
    return torch.export.export(model, (x,), dynamic_shapes=(axes,) if dynamic else None)


@functools.cache
def _export_fixes_remainders():
    program = export(nn.MaxPool1d(3, 2, return_indices=True), torch.ones(1, 1, 8)).module()
    try:
        program(torch.ones(1, 1, 9))
    except (AssertionError, RuntimeError):
        return True
    return False


def past_an_exported_pool(inputs, example):
    """Older releases of torch export any strided pool for the remainders of the example alone."""
    if not _export_fixes_remainders():
        return inputs
    grown = [size + 32 * (axis + 1) for axis, size in enumerate(example.shape[2:])]
    return [example, torch.randn(*example.shape[:2], *grown)]


def targets(graph_owner):
    """What each node of a GraphModule or ExportedProgram calls, nested graphs included."""
    gm = getattr(graph_owner, "graph_module", graph_owner)
    return [
        type(part.get_submodule(node.target)).__name__
        if node.op == "call_module"
        else getattr(node.target, "__name__", node.target)
        for part in gm.modules()
        if isinstance(part, fx.GraphModule)
        for node in part.graph.nodes
        if node.op.startswith("call")
    ]


def count(graph_owner, word):
    return sum(word in name.lower() for name in targets(graph_owner))


def pads_run(model, *args, **kwargs):
    """How often one eager call pads a tensor. With symmetric sites, none means that all folded."""

    class Counting(torch.overrides.TorchFunctionMode):
        pads = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.pads += func is F.pad and max(args[1]) > 0
            return func(*args, **(kwargs or {}))

    with Counting() as counting:
        model(*args, **kwargs)
    return counting.pads


def ops_run(model, *args):
    """The names of the ATen ops that one eager call runs, in order."""
    names = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with Noting():
        model(*args)
    return names


def saved_bytes(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storages.values())


def scripted(*modules):
    """The script of each module, as further forms to check. torch 2.16 has none."""
    return [torch.jit.script(module) for module in modules if hasattr(torch.jit, "script")]


def jit_traced(module, x):
    return [torch.jit.trace(module, x)] if hasattr(torch.jit, "trace") else []


def is_plain_torch(gm):
    classes = [type(part) for part in gm.modules() if part is not gm]
    return "fx_samepad" not in gm.code and all(c.__module__.startswith("torch.") for c in classes)


def by_dynamo(model, graphs=None, **options):
    def keep(gm, _):
        if graphs is not None:
            graphs.append(gm)
        return gm

    torch.compiler.reset()
    backend = fx_samepad.backend(keep, **{"uneven": "pad"} | options)
    return torch.compile(model, backend=backend, fullgraph=True, dynamic=True)


def compiled_graphs(model, inputs, uneven, inner="eager", dynamic=None, check=None, mirror=False):
    """The graphs that reach `inner` while `inputs` run. With no `uneven`, the pass is left out."""
    graphs = []

    def keep(gm, example):
        graphs.append(gm)
        return torch._dynamo.lookup_backend(inner)(gm, example)

    torch.compiler.reset()
    backend = fx_samepad.backend(keep, uneven=uneven, mirror=mirror) if uneven else keep
    with torch._dynamo.config.patch(recompile_limit=64):
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
        (check or assert_same_gradients)(model, compiled, inputs)
    return graphs


def _exported(model, x, decompose, dynamic, **options):
    # torch's max_pool1d fixes its input's size, which DYNAMIC would report as an error.
    program = export(model, x, dynamic and torch.export.Dim.AUTO)
    program = program.run_decompositions() if decompose else program
    return fx_samepad.transform(program, **options).module()


# Each takes a model and an example, and returns something to call.
DIALECTS = {
    "module": lambda model, x, **options: fx_samepad.transform(model, **options),
    "trace": lambda model, x, **options: fx_samepad.symbolic_trace(model, **options),
    "fx": lambda model, x, **options: fx_samepad.transform(fx.symbolic_trace(model), **options),
    "dynamo": lambda model, x, **options: by_dynamo(model, **options),
    "export": lambda model, x, **options: _exported(model, x, False, True, **options),
    "static": lambda model, x, **options: _exported(model, x, False, False, **options),
    "decomposed": lambda model, x, **options: _exported(model, x, True, True, **options),
}


def checked_graph(model, dialect, inputs):
    """The converted GraphModule, once its outputs and gradients have matched the model's."""
    graphs = []
    options = {"graphs": graphs} if dialect == "dynamo" else {}
    result = DIALECTS[dialect](model, inputs[0], **options)
    assert_same_gradients(model, result, inputs[:1] if dialect == "static" else inputs)
    return graphs[0] if graphs else result


@contextlib.contextmanager
def proofs_made():
    """The proofs that the pass makes in the block. Their `work` is counted, and not timed."""
    proofs, prove = [], fx_samepad.modules.proof_cache.prove

    def noting(*args):
        proofs.append(prove(*args))
        return proofs[-1]

    with mock.patch.object(fx_samepad.modules.proof_cache, "prove", noting):
        yield proofs
