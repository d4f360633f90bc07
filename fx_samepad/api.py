"""The entry points that convert, compile and explain."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from . import pipeline
from .chunks.module import ChunkOptions, chunked_forward_of, install
from .chunks.report import ChunkReport
from .copying.copies import blaming_depth, check_convertible, shared_copy
from .copying.rollback import undone_on_error
from .explaining.explain import report_on
from .integrations.compile import Announcer, Backend, check_inner
from .integrations.export.driver import transform_program
from .integrations.opacus import register_with_opacus_on_import
from .integrations.optimizers import Original
from .integrations.pt2e import record_origins
from .locking import TRACER_LOCK
from .options import Options, check_example_inputs, in_eager_calls
from .report import Report
from .streams.stream import Stream

Model = TypeVar("Model", bound=nn.Module | ExportedProgram)
Module = TypeVar("Module", bound=nn.Module)


def transform(
    x: Model,
    *,
    specialize_for: tuple[Any, ...] | None = None,
    uneven: str | None = None,
    strict: bool = False,
    inplace: bool = False,
    mirror: bool = False,
) -> Model:
    """Rewrite the padding of a module, a GraphModule or an ExportedProgram.

    A module is converted submodule by submodule, with no trace of the whole. The result keeps its
    `state_dict` keys, hooks, attributes and modes, and you can go on editing it. A graph or a
    program comes back as plain torch, and loads where fx_samepad is missing. A second `transform`
    changes nothing.

    A module that is one padded op becomes a layer. In an eager call, any other module runs its own
    code, unless you pass `specialize_for`.

    Args:
        x: The model to convert.
        specialize_for: A tuple of example inputs. You declare that the input of each strided layer
            keeps its size modulo the stride, so 224x224 admits every multiple of 32 in a network
            of total stride 32. Pads that depend on the size become constants, and any other size
            raises an error. The example is run on a copy of the model, hooks included.
        uneven: How to run a pad that the op's own padding cannot hold. `"pad"` keeps an explicit
            pad. `"crop"` pads too far inside the op and crops its output. `"auto"` takes the
            cheaper of those. By default a graph follows `"pad"`, and an eager call of a layer
            `"auto"`.
        strict: Raise an error, in place of a warning, if padding code could not be converted.
        inplace: Convert and return `x` itself. If the call raises, `x` is as it was.
        mirror: Run parts of a graph or program flipped, where that removes their pads. The result
            holds flipped copies of those kernels under new keys, so load checkpoints first.

    Returns:
        A model of the same kind as `x`. Its parameters are its own, over the memory of `x`'s,
        unless kernels were mirrored. Build an optimizer from the result.

    Raises:
        SamePadError: The model cannot be copied, it fails on `specialize_for`, or `strict` is set
            and some padding code could not be converted.
        ValueError: `mirror` is set for a plain module, or `inplace` for an ExportedProgram.
        TypeError: `x` is no model, or is scripted or compiled already.

    Warns:
        SamePadWarning: Some padding code stays as it was. The result is still right.

    Example:
        >>> conv = torch.nn.Conv2d(3, 8, 3, padding="same")
        >>> fx_samepad.transform(conv)
        Conv2d(3, 8, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1))
    """
    return _transform(x, Options(specialize_for, uneven, strict, inplace, mirror))


def compile(model: nn.Module, **kwargs: Any) -> nn.Module:
    """Convert a module, and compile it with a backend that rewrites the padding of each graph.

    Dynamo then does not stall on the original's padding code. In training, the backward pass pads
    again, so a padded copy is not saved.

    Args:
        model: The module to compile.
        **kwargs: The keywords of `torch.compile`, and `uneven`, `strict`, `mirror` and `inplace`
            as in `transform`. `backend` names the compiler that gets the rewritten graphs, and is
            inductor by default. `uneven` is `"auto"` by default.

    Returns:
        What `torch.compile` returns for the converted module. Its parameters are its own, over the
        memory of `model`'s, so build the optimizer from the result or pass `inplace=True`.

    Raises:
        SamePadError: The model cannot be copied, or `strict` is set and some padding code could
            not be converted.
        TypeError: `model` is no module or is compiled already, or a keyword is unknown.
        ValueError: `backend` names no backend, or an option has a value that it does not take.

    Warns:
        SamePadWarning: Some padding code stays as it was. This is said once for each result.

    Example:
        >>> model = torch.nn.Sequential(fx_samepad.nn.Conv2d(3, 8, 3, 2, "same")).eval()
        >>> compiled = fx_samepad.compile(model, backend="eager", dynamic=True)
        >>> compiled(torch.randn(1, 3, 45, 38)).shape
        torch.Size([1, 8, 23, 19])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"compile takes an nn.Module, not {type(model).__name__}. "
            'For a function, use torch.compile(function, backend="samepad").'
        )
    options, for_torch = _split_keywords(kwargs)
    inner = for_torch.pop("backend", None)
    inner = "inductor" if inner is None else inner
    check_inner(inner)
    announce = Announcer(options)
    in_backend = replace(options, uneven=in_eager_calls(options.uneven), inplace=False)
    backend = Backend(inner, in_backend, for_torch.get("dynamic"), announce)
    with _editable(model, options) as edit:
        announce(pipeline.convert(edit.module, replace(options, mirror=False)))
        compiled: Any = torch.compile(edit.module, backend=backend, **for_torch)
    return compiled


def _split_keywords(keywords: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Part the keywords of `compile` into our options and those of `torch.compile`."""
    ours = ["uneven", "strict", "mirror", "inplace"]
    theirs = [name for name in inspect.signature(torch.compile).parameters if name != "model"]
    if "specialize_for" in keywords:
        raise ValueError("specialize_for does not apply: torch.compile specializes sizes itself")
    for name in keywords.keys() - {*ours, *theirs}:
        raise TypeError(f"unknown keyword {name!r}; choose from {', '.join(ours + theirs)}")
    options = Options(**{name: keywords[name] for name in keywords.keys() & ours})
    return options, {name: keywords[name] for name in keywords.keys() & theirs}


def explain(
    x: nn.Module | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Report what `transform` would do at each padded convolution or pool, and why.

    A row tells what a trace, an export or a compile of the result holds. In an eager call only the
    layers follow their rows, and any other module runs its own code.

    Given example inputs, it also runs copies of the model and of the result, and counts the bytes
    that each pad copies. A layer picks its plan by its input, so use inputs of the real size.

    Args:
        x: A module, a GraphModule or an ExportedProgram. It is not changed.
        args: A tuple of example inputs. By default they are those of `specialize_for`, if any.
        kwargs: Example inputs by keyword.
        **options: Those of `transform`. With `mirror=True`, a plain module is explained as
            `symbolic_trace` would convert it.

    Returns:
        A `Report`. Code that cannot be converted is a row in it, and not a warning.

    Raises:
        SamePadError: The model fails on the example inputs.
        TypeError: `x` is no model, `args` is not a tuple, or an option is unknown.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, padding="same"))
        >>> (row,) = fx_samepad.explain(model)
        >>> row.name, row.becomes, row.pads
        ('0', 'constant pad', '(1,2)')
    """
    settings = replace(Options.of(options), inplace=False, strict=False)
    if not isinstance(x, ExportedProgram):
        check_convertible(x)
    check_example_inputs("args", () if args is None else args)
    if args is None and not kwargs:
        args = settings.specialize_for
    inputs = (args or (), kwargs or {}) if args is not None or kwargs else None
    with TRACER_LOCK, blaming_depth(x):
        return report_on(x, settings, inputs)


def chunked(
    model: Module, *, dim: int | None = None, chunk_bytes: int | None = None, progress: bool = False
) -> Module:
    """Make a model run a large input chunk by chunk, through all of its layers at once.

    The result is the model's own, float rounding aside: no chunk is blended with the next. An op
    that needs all of a tensor gets it, which costs memory and changes nothing. `explain_chunks`
    lists those ops. Only a call of the module itself runs in chunks, so pass the part that is
    called, such as `vae.decoder`.

    Args:
        model: The module. It is converted as by `transform`, and is not changed.
        dim: The dim to cut along, of the first tensor in a call. By default it is the one that
            saves the most memory.
        chunk_bytes: About how large a chunk of one tensor is. By default it is 2 MiB on a CPU, and
            64 MiB on any other device. A tensor of up to twice this size is not cut.
        progress: Show a progress bar while a call runs in chunks.

    Returns:
        A module of the model's class, with its attributes and `state_dict` keys. Its parameters
        are its own, over the memory of the model's.

    Raises:
        TypeError: `model` is no module or is compiled already, or an option has the wrong type.
        ValueError: `chunk_bytes` is not positive.
        SamePadError: The model cannot be copied.

    Warns:
        SamePadWarning: Once, at a call that runs whole because it records gradients, or because
            Dynamo cannot capture it. The result is still right.

    Example:
        >>> layers = [torch.nn.Conv1d(1, 64, 7, padding=3), torch.nn.Conv1d(64, 1, 7, padding=3)]
        >>> model, sound = torch.nn.Sequential(*layers), torch.randn(1, 1, 100_000)
        >>> with torch.no_grad():
        ...     torch.allclose(fx_samepad.chunked(model)(sound), model(sound), atol=1e-5)
        True
    """
    settings = ChunkOptions(dim, chunk_bytes, progress)
    if not isinstance(model, nn.Module):
        raise TypeError(f"chunked takes an nn.Module, not {type(model).__name__}")
    with _editable(model, Options()) as edit:
        # Padding code that stays as it is may still be captured. If not, the call says so.
        pipeline.convert(edit.module, Options())
        install(edit.module, settings)
    return edit.module  # type: ignore[return-value]


def explain_chunks(
    model: nn.Module, args: tuple[Any, ...] | None = None, kwargs: dict[str, Any] | None = None
) -> ChunkReport:
    """Report where the chunks of a call have to stop: at which op and line, and for how many bytes.

    It only plans the call, so the inputs may be larger than the model could run.

    Args:
        model: A result of `chunked`. Any other module is explained as `chunked(model)` would be.
        args: A tuple of example inputs. Without any, it reports on the module's latest call.
        kwargs: Example inputs by keyword.

    Returns:
        A `ChunkReport`.

    Raises:
        TypeError: `model` is no module, or `args` is not a tuple.
        ValueError: There are no example inputs, and the module has not been called.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(1, 64, 7), torch.nn.GroupNorm(4, 64))
        >>> (stop,) = fx_samepad.explain_chunks(model, (torch.randn(1, 1, 100_006),))
        >>> stop.name, stop.op, stop.held_bytes
        ('1', 'group_norm', 25600000)
    """
    check_example_inputs("args", () if args is None else args)
    forward = chunked_forward_of(model) if isinstance(model, nn.Module) else None
    forward = forward or chunked_forward_of(chunked(model))
    assert forward is not None
    return forward.explain(args, kwargs or {})


def stream(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None, *, dim: int = -1
) -> Stream:
    """Make a model take its input piece by piece along one axis, with the results of a whole run.

    Args:
        model: The module, in eval mode. It is converted as by `transform`, and is not changed.
        args: A tuple of example inputs. The first is one chunk, whose length sets the size of a
            `step`. Any other tensor is a condition that holds for the whole input, such as a
            speaker's embedding.
        kwargs: Further inputs by keyword.
        dim: The dim of the chunk along which the input goes on.

    Returns:
        A `Stream`, which has `push` and `finish`, and a `step` to export.

    Raises:
        SamePadError: An op needs the whole axis, as attention or a norm over time does, or the
            chunk is no multiple of the model's total stride. The message names the op and its line,
            or the nearest sizes.
        TypeError: `model` is no module or is compiled, or `args` does not start with a tensor.
        IndexError: The chunk has no such dim.
        ValueError: The chunk is empty.

    Example:
        >>> model = torch.nn.Conv1d(1, 4, 5, padding=2)
        >>> sound = torch.randn(1, 1, 100)
        >>> stream = fx_samepad.stream(model, (sound[..., :10],))
        >>> pieces = [stream.push(piece) for piece in sound.split(30, -1)] + [stream.finish()]
        >>> [piece.size(-1) for piece in pieces]
        [28, 30, 30, 10, 2]
        >>> torch.allclose(torch.cat(pieces, -1), model(sound), atol=1e-6)
        True
    """
    from .streams.capture import Call  # these import Dynamo, which is slow
    from .streams.model import StreamedModel

    if not isinstance(model, nn.Module):
        raise TypeError(f"stream takes an nn.Module, not {type(model).__name__}")
    check_example_inputs("args", () if args is None else args)
    with _editable(model, Options()) as edit:
        call = Call.of(edit.module, args or (), kwargs or {}, dim)
        # Padding code that stays as it is may still be captured. If not, the refusal says so.
        pipeline.convert(edit.module, Options())
    with TRACER_LOCK, torch.inference_mode(False):
        return Stream(StreamedModel(call, model))


def symbolic_trace(
    model: nn.Module, *, concrete_args: dict[str, Any] | None = None, **options: Any
) -> fx.GraphModule:
    """Convert a model, trace it with torch.fx, and rewrite the padding of the graph.

    Where a stock trace would silently freeze something, such as the value of `self.training`, this
    graph follows it or raises an error. Call `train()` or `eval()`, and load checkpoints, first.

    Args:
        model: The module to trace.
        concrete_args: As in `torch.fx.symbolic_trace`. `{"mask": None}` traces a call without an
            optional argument.
        **options: Those of `transform`.

    Returns:
        A GraphModule that holds torch's own layers. A module that could not be converted or traced
        safely stays in it as a leaf.

    Raises:
        SamePadError: torch.fx cannot trace the model, or a trace of its top-level `forward` would
            be wrong. The message names the module.

    Warns:
        SamePadWarning: Some padding code stays as it was. The result is still right.

    Example:
        >>> model = torch.nn.Sequential(fx_samepad.nn.Conv2d(3, 8, 3, 2, "same")).eval()
        >>> gm = fx_samepad.symbolic_trace(model)
        >>> type(gm.get_submodule("0")) is torch.nn.Conv2d
        True
    """
    settings = Options.of(options)
    if isinstance(model, ExportedProgram):
        raise TypeError("an ExportedProgram is traced already; pass it to fx_samepad.transform")
    with TRACER_LOCK, _editable(model, settings) as edit:
        gm, decisions = pipeline.trace(edit.module, settings, concrete_args)
        settings.announce(decisions)
        edit.module = gm
    return gm


class SamePadPass(PassBase):
    """`transform` as a pass for torch.fx pass managers.

    Args:
        **options: Those of `transform`.

    Raises:
        TypeError: An option is unknown, or the pass is called on something that is no GraphModule.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, padding="same"))
        >>> result = fx_samepad.SamePadPass()(torch.fx.symbolic_trace(model))
        >>> result.modified, result.graph_module.get_submodule("0").padding
        (True, (1, 1))
    """

    def __init__(self, **options: Any) -> None:
        self._options = Options.of(options)

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        if not isinstance(graph_module, fx.GraphModule):
            raise TypeError(f"SamePadPass takes a GraphModule, not {type(graph_module).__name__}")
        before = _outline(graph_module)
        result = _transform(graph_module, self._options)
        return PassResult(result, _outline(result) != before)


def _transform(x: Any, options: Options) -> Any:
    if isinstance(x, ExportedProgram):
        if options.inplace:
            raise ValueError("inplace=True takes a module or a GraphModule, not an ExportedProgram")
        with TRACER_LOCK:
            exported = transform_program(x, options)
        options.announce(exported.decisions, depth=2)
        Original(x).guard_optimizers(exported.program)
        return exported.program
    with _editable(x, options) as edit:
        options.announce(pipeline.convert(edit.module, options), depth=2)
    return edit.module


@dataclass
class _Edit:
    module: nn.Module  # the one to edit, and at the end the result


@contextlib.contextmanager
def _editable(model: nn.Module, options: Options) -> Iterator[_Edit]:
    """Lend the model or a copy of it, and then make the result known to other tools."""
    check_convertible(model)
    with blaming_depth(model):
        original = Original(model)
        with undone_on_error(model) if options.inplace else contextlib.nullcontext():
            edit = _Edit(model if options.inplace else shared_copy(model))
            yield edit
    original.guard_optimizers(edit.module)
    for part in edit.module.modules():
        if isinstance(part, fx.GraphModule):
            record_origins(part)
    register_with_opacus_on_import()


def _outline(gm: fx.GraphModule) -> list[object]:
    """Everything that the pass may change."""
    outline: list[object] = []
    for path, part in gm.named_modules():
        if isinstance(part, fx.GraphModule):
            outline.append((path, part.code))
        else:
            outline.append((path, type(part).forward, part.extra_repr()))
    return outline
