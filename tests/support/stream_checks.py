"""Running a stream in each of its two ways, and comparing that with the whole run."""

import torch
from torch.utils._pytree import tree_leaves


def pushed(stream, x, lengths, dim=-1):
    """The results of the pieces and of `finish`, each as a list of its tensors."""
    stream.reset()
    pieces = [stream.push(piece) for piece in x.split(lengths, dim)] + [stream.finish()]
    return [tree_leaves(piece) for piece in pieces]


def stepped(step, state, x, chunk, dim=-1):
    """The results of the whole chunks in `x`, in the same form."""
    pieces = []
    for piece in x.split(chunk, dim)[: x.size(dim) // chunk]:
        result, state = step(piece.contiguous(), state)
        pieces.append(tree_leaves(result))
    return pieces


def nested(run):
    """A step, from a runtime's function with flat inputs and outputs."""

    def step(chunk, state):
        result, *state = (torch.as_tensor(y).clone() for y in run(chunk, *state))
        return result, tuple(state)

    return step


def joined(pieces, dim=-1):
    return [torch.cat(parts, dim) for parts in zip(*pieces, strict=True)]


def assert_near(actual, expected):
    scale = max([1, *(y.nan_to_num(0, 0, 0).abs().max().item() for y in expected if y.numel())])
    torch.testing.assert_close(actual, expected, atol=1e-4 * scale, rtol=1e-4, equal_nan=True)


@torch.no_grad()
def assert_pushes(stream, model, x, lengths, dim=-1, result_dim=None):
    pieces = pushed(stream, x, lengths, dim)
    assert_near(joined(pieces, result_dim or dim), tree_leaves(model(x)))


@torch.no_grad()
def assert_steps(stream, model, x, chunk, dim=-1, result_dim=None, step=None):
    """Returns how many cells of the first result were compared."""
    pieces = stepped(stream.step if step is None else step, stream.initial_state(), x, chunk, dim)
    axis, compared = result_dim or dim, []
    results = zip(
        joined(pieces, axis), tree_leaves(model(x)), tree_leaves(stream.delay), strict=True
    )
    for result, whole, delay in results:
        compared.append(max(result.size(axis) - delay, 0))
        true_cells = result.narrow(axis, result.size(axis) - compared[-1], compared[-1])
        assert_near([true_cells], [whole.narrow(axis, 0, compared[-1])])
    return compared[0]
