"""Our stream as a player: by `push`, and by its step in torch and in each runtime."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import fx_samepad
from fx_samepad.streams.stream import Stream

from .. import converters
from ..runtime import session_of
from .players import Player


def by_push(stream: Stream) -> Player:
    return Player(stream.copy().push)


def by_step(stream: Stream, step: Callable[..., Any]) -> Player:
    """Play `stream.step`, or a module like it."""
    state = stream.initial_state()

    def feed(chunk: Tensor) -> Tensor:
        nonlocal state
        result, state = step(chunk, state)
        return result

    return Player(feed, stream.delay)


def compiled(stream: Stream, chunk: Tensor, freezing: bool) -> Player:
    """Play the step under inductor. With `freezing`, it takes the weights as constants."""
    with torch._inductor.config.patch(freezing=freezing):  # Dynamo reads it too
        step = torch.compile(stream.step, fullgraph=True, options={"freezing": freezing})
        step(chunk, stream.initial_state())
    return by_step(stream, step)


def _on_arrays(stream: Stream, run: Callable[[list[Any]], Sequence[Any]]) -> Player:
    """Play a step whose inputs and outputs are flat lists of numpy arrays."""
    state = [tensor.numpy() for tensor in stream.initial_state()]

    def feed(chunk: Tensor) -> Tensor:
        result, *state[:] = run([chunk.numpy(), *state])
        return torch.from_numpy(result)

    return Player(feed, stream.delay)


def in_onnxruntime(stream: Stream, chunk: Tensor) -> Player:
    names = ["chunk", *stream.state_names]
    example = (chunk, stream.initial_state())
    program = fx_samepad.export_onnx(stream.step, example, input_names=names, verbose=False)
    session = session_of(program.model_proto)
    return _on_arrays(stream, lambda xs: session.run(None, dict(zip(names, xs, strict=True))))


def in_openvino(stream: Stream, chunk: Tensor) -> Player:
    import openvino

    program = fx_samepad.export(stream.step, (chunk, stream.initial_state()), target="openvino")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = openvino.compile_model(openvino.convert_model(program), "CPU", settings)
    return _on_arrays(stream, lambda arrays: model(arrays).to_tuple())


def lowered_to_xnnpack(stream: Stream, chunk: Tensor) -> Any:
    program = fx_samepad.export(stream.step, (chunk, stream.initial_state()), target="executorch")
    return converters.lowered_to_xnnpack(program)


def in_executorch(stream: Stream, edge: Any) -> Player:
    """Play the result of `lowered_to_xnnpack`, which this changes."""
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(torch.get_num_threads())
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    method = program.load_method("forward")

    # The method does not keep its program alive, and its next run reuses its outputs' memory.
    def step(chunk: Tensor, state: Sequence[Tensor], _program: Any = program) -> Any:
        result, *state = (tensor.clone() for tensor in method.execute([chunk, *state]))
        return result, state

    return by_step(stream, step)
