"""The programs that the manual of the first release showed still run, and give the same results."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")

RELEASED = Path(__file__).parents[1] / "data" / "format_1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a program, and return its variables and the lines that it printed."""
    monkeypatch.chdir(tmp_path)

    def run_program(name):
        variables = runpy.run_path(str(RELEASED / f"{name}.txt"))
        return SimpleNamespace(**variables), capsys.readouterr().out.splitlines()

    return run_program


def test_each_program_has_a_test():
    assert all(f"test_{program.stem}" in globals() for program in RELEASED.glob("*.txt"))


def test_api(run):
    left, printed = run("api")
    assert printed == ["(1, 8, 8, 8) (1, 3, 15, 16)"]
    x, down, up = left.x, left.down, left.up
    y = down(x)
    assert_close(y, F.conv2d(F.pad(x, (0, 1, 1, 1)), down.weight, down.bias, stride=2))
    whole = F.conv_transpose2d(y, up.weight, up.bias, stride=2)
    assert_close(up(y, output_size=x.shape), whole[..., 1:-1, :-1])


def test_conventions(run):
    left, printed = run("conventions")
    assert printed == ["True True"]
    whole = F.conv_transpose2d(left.x, left.w, stride=2)
    assert_close(left.a, whole[:, 1:-1, 1:-1])
    assert_close(left.pytorch, whole[:, 1:, 1:])
    assert_close(left.tensorflow, whole[:, :-1, :-1])


def test_readme(run):
    left, printed = run("readme")
    assert printed[-1] == "5 sites: 5 size-dependent pad."
    assert any(line.startswith("conv_stem") and "Conv2dSame" in line for line in printed)
    # Untrained, its outputs are so small that the program's own tolerance would pass any.
    for x in (left.x, torch.randn(1, 3, 64, 97)):
        expected = left.model(x).detach()
        assert_close(left.gm(x), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def test_recipes(run):
    """The program compares most of its results itself. These are the others."""
    from executorch.runtime import Runtime

    left, _ = run("recipes")
    model, x, other = left.model, left.x, left.other
    with torch.no_grad():
        assert_close(left.compiled(other), model(other))
        lowered = Runtime.get().load_program(Path("model.pte"))
        (y,) = lowered.load_method("forward").execute([x])
        assert_close(y, model(x), rtol=0, atol=0.1)

    weights = list(model.parameters())
    for index, sample in enumerate(x.split(1)):
        # Opacus takes the loss to be a mean over the batch.
        expected = torch.autograd.grad(len(x) * model(sample).sum(), weights)
        actual = [weight.grad_sample[index] for weight in left.private.parameters()]
        assert_close(actual, list(expected), rtol=1e-4, atol=1e-3)
    expected = torch.autograd.grad(model(other).square().mean(), weights)
    assert_close([weight.grad for weight in left.fast.parameters()], list(expected))
