"""A seeded sample of each fuzzer. Run their files for more."""

import fuzz_graphs
import fuzz_mirror
import fuzz_wrappers
import pytest

pytestmark = pytest.mark.usefixtures("proved_code")


@pytest.mark.slow
def test_random_graphs():
    outcomes = fuzz_graphs.run(fuzz_graphs.check, fuzz_graphs.source, 0, 36)
    assert not outcomes["wrong"]
    assert outcomes["converted"] >= 18 and outcomes["exported"] and outcomes["compiled"]


@pytest.mark.slow
def test_random_wrappers():
    outcomes = fuzz_graphs.run(fuzz_wrappers.check, fuzz_wrappers.source, 0, 80)
    assert not outcomes["wrong"]
    assert outcomes["converted"] >= 20 and outcomes["hidden branch, refused"]
    assert outcomes["hostile, converted"] >= 10 and outcomes["hostile, left"]


@pytest.mark.slow
def test_random_graphs_in_a_mirror():
    outcomes = fuzz_graphs.run(fuzz_mirror.check, fuzz_mirror.source, 0, 48)
    assert not outcomes["wrong"]
    assert outcomes["graph, mirrored"] >= 12 and outcomes["program, mirrored"]
