"""One trial of each fault. benchmarks/soak.py runs a hundred."""

import pytest
from faults import FAULTS, obstacle, trials


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with trials(tmp_path_factory.mktemp("faults")) as own:
        yield own


@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_fault_the_same_command_gives_the_undisturbed_product(bench, fault):
    if reason := obstacle(fault):
        pytest.skip(reason)
    bench.run(fault, seed=FAULTS.index(fault), latest=0.6)
