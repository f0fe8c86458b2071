"""Set `DLPLUGINS_GRAPHS` for a longer run than the default, and `DLPLUGINS_SEED` for another."""

import os

import pytest

from tests.compiler.kernel_graphs import MOVES, compare_kernels

COUNT = int(os.environ.get("DLPLUGINS_GRAPHS", 2 * len(MOVES)))
START = int(os.environ.get("DLPLUGINS_SEED", "0")) * COUNT


@pytest.mark.parametrize("seed", range(START, START + COUNT))
def test_kernels_for_large_models_agree_with_the_interpreter(seed):
    taken, wanted, shares_as_meant = compare_kernels(seed)
    assert wanted <= taken
    assert shares_as_meant
