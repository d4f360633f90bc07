"""tract's pulse mode, which makes a stream of an ONNX file."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import tract
from torch import Tensor, nn

from .plain import plain
from .players import Player, Unfit


def in_tract(model: nn.Module, chunk: Tensor, dim: int) -> Player:
    """Play the plain form of a model, whose pads do not depend on its input's length."""
    shape = [str(size) for size in chunk.shape]
    shape[dim] = "S"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        axes = {"x": {dim % chunk.dim(): "S"}}
        net = plain(model).eval()
        torch.onnx.export(net, (chunk,), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
        try:
            loaded = tract.onnx().load(path)
            loaded.set_input_fact(0, ",".join([*shape, "f32"]))
            loaded.set_output_fact(0, None)
            pulsed = loaded.into_model()
            pulsed.transform(tract.Pulse(chunk.size(dim), symbol="S"))
            runnable = pulsed.into_runnable()
        except tract.TractError as error:
            raise Unfit(" ".join(str(error).split())[:200]) from error
    delay = _measured_delay(_new_feed(runnable), model, chunk, dim)
    return Player(_new_feed(runnable), delay, has_exact_start=False)


def _new_feed(runnable: tract.Runnable) -> Callable[[Tensor], Tensor]:
    state = runnable.spawn_state()
    return lambda chunk: torch.tensor(state.run([chunk.numpy()])[0].to_numpy())


def _measured_delay(
    feed: Callable[[Tensor], Tensor], model: nn.Module, chunk: Tensor, dim: int
) -> int:
    """Find by how many cells the stream lags, from where its last cells best fit a whole run.

    tract's own `pulse.delay` is too small where a delay comes before a transposed conv.
    """
    chunks = [torch.randn_like(chunk) for _ in range(12)]
    last = [feed(each) for each in chunks][-1][..., -64:]
    stretches = model(torch.cat(chunks, dim)).unfold(-1, last.size(-1), 1).movedim(-2, 0)
    return int((stretches - last).flatten(1).abs().amax(1).flip(0).argmin())
