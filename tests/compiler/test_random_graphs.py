"""Set `DLPLUGINS_GRAPHS` for a longer run than the default."""

import os

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.compiler.graphs import compare_machines
from tests.compiler.ragged_graphs import compare_over_sizes

# A kernel with no operand, and square tiles whose stores read each other.
RARE = [100082, 125190, 125979]


@seed(int(os.environ.get("DLPLUGINS_SEED", "0")))
@settings(max_examples=int(os.environ.get("DLPLUGINS_GRAPHS", "200")), deadline=None, database=None)
@given(st.integers(0, 2**63))
def test_the_machines_agree_on_values_and_gradients(graph_seed):
    compare_machines(graph_seed)


@seed(int(os.environ.get("DLPLUGINS_SEED", "0")))
@settings(max_examples=int(os.environ.get("DLPLUGINS_GRAPHS", "100")), deadline=None, database=None)
@given(st.integers(0, 2**63))
def test_they_agree_on_sizes_that_vary_from_run_to_run(graph_seed):
    compare_over_sizes(graph_seed)


def test_most_of_those_runs_share_their_code():
    shared, failures = zip(*map(compare_over_sizes, [*range(20), *RARE]), strict=True)
    assert sum(shared) >= 2 * len(shared)
    assert not any(failures)
