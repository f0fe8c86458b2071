"""Set `DLPLUGINS_GRAPHS` for a longer run than the default."""

import os

import pytest

from tests.compiler.graphs import compare_machines
from tests.cuda.support import cuda_everywhere, varied_gpu

GRAPHS = int(os.environ.get("DLPLUGINS_GRAPHS", "300"))
FIRST = int(os.environ.get("DLPLUGINS_SEED", "0")) << 32
SHARES = 50


@pytest.mark.cuda
@pytest.mark.parametrize("share", range(min(SHARES, GRAPHS)))
def test_the_gpu_agrees_with_the_interpreter_and_with_itself(share):
    """The first run launches kernels one by one, and the second as a graph."""
    with cuda_everywhere():
        for seed in range(FIRST + share, FIRST + GRAPHS, SHARES):
            print("graph", seed)
            compare_machines(seed, varied_gpu, runs=2)
