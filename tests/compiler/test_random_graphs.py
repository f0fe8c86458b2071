"""Set `DLPLUGINS_GRAPHS` for a longer run than the default."""

import os

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.compiler.graphs import compare_machines


@seed(int(os.environ.get("DLPLUGINS_SEED", "0")))
@settings(max_examples=int(os.environ.get("DLPLUGINS_GRAPHS", "300")), deadline=None, database=None)
@given(st.integers(0, 2**63))
def test_the_machines_agree_on_values_and_gradients(graph_seed):
    compare_machines(graph_seed)
