import math

import pytest
import torch
from hypothesis import HealthCheck, settings

from fx_samepad.core import slabs
from fx_samepad.modules import generated
from fx_samepad.nn.planner import planner_for

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("models", "manual"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def every_pad_is_worth_avoiding(monkeypatch):
    """The tests' tensors are tiny. By default such a tensor would simply be padded."""
    monkeypatch.setitem(slabs.LIMITS, "cpu", slabs.LIMITS["cpu"]._replace(cropped=0, avoided=0))


@pytest.fixture
def tiny_slabs(every_pad_is_worth_avoiding, monkeypatch):
    monkeypatch.setitem(slabs.LIMITS, "cpu", slabs.Limits(cropped=0, avoided=0, sliced=0, slab=256))
    monkeypatch.setattr(slabs, "_WEIGHTS_PER_SLAB", 0)
    planner_for.cache_clear()  # its planners remember their plans
    yield
    planner_for.cache_clear()


@pytest.fixture
def proved_code(every_pad_is_worth_avoiding, monkeypatch):
    """Have a plain call take the code that a proof wrote, as export and compile do."""
    monkeypatch.setitem(generated._SCOPE, "samepad_is_small_call", lambda *_: False)
    monkeypatch.setitem(generated._SCOPE, "samepad_is_recorded", lambda: True)
    monkeypatch.setitem(slabs.LIMITS, "cpu", slabs.LIMITS["cpu"]._replace(avoided=math.inf))
