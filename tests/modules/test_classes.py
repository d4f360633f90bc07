"""A user's class has one subclass of ours, which other code takes for the original."""

import copy
import enum
import inspect
import math
import pickle

import pytest
import torch
from checks import Apply, assert_same, count, export, images, proofs_made
from torch import fx, nn
from wrappers import Block, Masked, pad_same

import fx_samepad

X = images()[1]


def test_all_modules_of_a_class_have_one_subclass():
    plain = Block(1, 1, pad=lambda x, *_: x)
    model = nn.Sequential(plain, Block(3, 2), Block(5, 1))
    converted = [*fx_samepad.transform(model), fx_samepad.transform(Block(3, 1), uneven="crop")]
    converted += [pickle.loads(pickle.dumps(converted[1])), copy.deepcopy(converted[2])]
    (kind,) = set(map(type, converted))
    assert kind is not Block and issubclass(kind, Block)
    assert (kind.__module__, kind.__qualname__) == (Block.__module__, Block.__qualname__)


def test_forward_has_the_users_signature():
    converted = fx_samepad.transform(Masked())
    assert type(converted) is not Masked
    assert inspect.signature(converted.forward) == inspect.signature(Masked().forward)


class ByOwnClass(nn.Conv2d):
    def __init__(self):
        super(self.__class__, self).__init__(2, 2, 3)

    def train(self, mode=True):
        return super(type(self), self).train(False)

    def forward(self, x):
        return super(self.__class__, self).forward(pad_same(x, 3, 1)).relu()


def test_super_of_its_own_class_reaches_the_users_base():
    model = ByOwnClass()
    converted = fx_samepad.transform(model, strict=True)
    program = export(converted, X)
    assert count(program, "pad") == 0 and not converted.train().training
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    for form in (converted, program.module(), fx.symbolic_trace(converted), compiled):
        assert_same(model, form, images()[:2])
    assert type(converted)().kernel_size == (3, 3)


def test_code_that_tests_for_its_own_exact_class_keeps_it():
    def forward(m, x):
        return m.conv(pad_same(x, 3, 2)) + (type(m) is Apply)

    model = Apply(forward, conv=nn.Conv2d(2, 2, 3))
    with pytest.warns(fx_samepad.SamePadWarning, match="looks at its own class"):
        assert_same(model, fx_samepad.transform(model))


def test_a_replica_runs_on_its_own_attributes():
    converted = fx_samepad.transform(Block().eval(), strict=True)
    replica = converted._replicate_for_data_parallel()
    replica.act = nn.Tanh()
    assert_same(lambda x: Block.forward(replica, x), replica)
    assert not torch.equal(replica(X), converted(X))


def test_loading_makes_no_proof():
    stored = pickle.dumps(fx_samepad.transform(nn.Sequential(Block(), Block()), strict=True))
    with proofs_made() as proofs:
        loaded = pickle.loads(stored).eval()
        loaded(X)
        assert proofs == []
        assert_same(loaded, fx.symbolic_trace(loaded))
    assert len(proofs) == 1


def scaling_class():
    class Scaling(nn.Conv2d):
        def forward(self, x, gain=1.0, *, shift=0.0):
            return super().forward(pad_same(x, 3, 2)) * gain + shift

    return Scaling


def test_edited_defaults_are_followed():
    kind = scaling_class()
    model = kind(2, 2, 3)
    converted = fx_samepad.transform(model, strict=True)
    assert type(converted) is not kind
    kind.forward.__defaults__, kind.forward.__kwdefaults__ = (2.0,), {"shift": 1.0}
    assert_same(model, converted)
    kind.forward = lambda self, x, gain=3.0, *, shift=4.0: x * gain + shift
    for kwargs in ({}, {"gain": 2.0}, {"shift": 1.0}):
        torch.testing.assert_close(converted(X, **kwargs), model(X, **kwargs))


class Rebuilt(Block):
    def __init__(self):
        super().__init__()
        self.unpicklable = lambda: None

    def __reduce__(self):
        return type(self), (), {"_modules": self._modules}


def test_the_users_own_way_to_pickle_is_kept():
    converted = fx_samepad.transform(Rebuilt().eval(), strict=True)
    assert type(converted) is not Rebuilt
    assert_same(converted, pickle.loads(pickle.dumps(converted)).eval())


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gain = nn.Conv2d(2, 2, 3), 1.0

    def train(self, mode=True):
        return super(type(self), self).train(mode)

    def forward(self, x):
        return self.conv(nn.functional.pad(x, (x.size(-1) % 2, 1))) * self.gain


@pytest.mark.torchscript
def test_scripting_keeps_the_models_modules_and_checks_their_numbers():
    model = nn.Sequential(Scriptable(), Scriptable())
    converted = fx_samepad.transform(model, strict=True)
    first, second = converted
    script = torch.jit.script(converted)
    assert converted[0] is first and type(first) is type(second) is not Scriptable
    assert_same(model, script)
    model[0].gain = first.gain = getattr(script, "0").gain = 3.0
    assert_same(model, converted.eval())
    with pytest.raises(torch.jit.Error, match="gain has changed"):
        script(X)


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class Configured(nn.Conv2d):
    cache: torch.Tensor | None

    def __init__(self):
        super().__init__(2, 2, 3)
        self.mode, self.side, self.amounts, self.pair = "reflect", Side.LEFT, [1, 1], (1, 2.0)
        self.gains, self.limit, self.cache = {"out": 2.0}, math.inf, None
        self.child = Scriptable()

    def forward(self, x):
        cache = self.cache
        if cache is not None:
            x = torch.cat([cache, x], -1)
        left = x.size(-1) % 2 if self.side == Side.LEFT else 0
        x = nn.functional.pad(x, [left, self.amounts[0], self.pair[0], 1], self.mode)
        y = nn.functional.conv2d(x, self.weight, self.bias).clamp(max=self.limit)
        return y * self.gains["out"] * self.child.gain


@pytest.mark.torchscript
@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("mode", "replicate"),
        ("side", Side.RIGHT),
        ("amounts", [2, 1]),
        ("pair", (2, 2.0)),
        ("gains", {"out": 3.0}),
        ("limit", 0.0),
        ("cache", X),
        ("child.gain", 2.0),
        ("weight", nn.Parameter(torch.ones(2, 2, 2, 2))),
    ],
)
def test_a_script_checks_each_attribute_that_its_proof_read(path, value):
    model = Configured()
    converted = fx_samepad.transform(model, strict=True)
    script = torch.jit.script(converted)
    assert_same(model, script)
    holder, _, name = path.rpartition(".")
    for module in (model, converted, script):
        setattr(getattr(module, holder) if holder else module, name, value)
    with pytest.raises(torch.jit.Error, match=f"{path} has changed"):
        script(X)
    torch.testing.assert_close(torch.jit.script(converted)(X), model(X))
