import pytest
import torch
from hypothesis import HealthCheck, settings

from fx_samepad.modules import dispatch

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
        if "jit." in item.name:  # in the name of one of its cases
            item.add_marker(pytest.mark.torchscript)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def proved_code(monkeypatch):
    """Have a plain call take the proved graph, as export and compile do."""
    monkeypatch.setattr(dispatch, "is_recorded", lambda: True)
