"""Large graphs compile whole. What memory cannot hold is refused with a `MemoryError`."""

import re

import numpy as np
import pytest

from dlplugins import cond, operation, scan, symbolic
from dlplugins.runtime import policy
from plugins_contrib import LearningRate
from tests.helpers import compilations, context
from tests.robustness.support import linux_only, output_of, scaled
from tests.sizes.support import never_interpreted

LIMIT = scaled(200, 5000)


@pytest.fixture
def hp():
    return context(LearningRate, learning_rate=1.0, machine="native")


def negated(x, times=2 * LIMIT):
    for _ in range(times):
        x = -x
    return x


@operation
def tenth(x):
    return negated(x, LIMIT // 5)


@operation
def nested(x):
    for _ in range(10):
        x = tenth(x)
    return x


HIDING_PLACES = {
    "nowhere": negated,
    "composites": nested,
    "scan": lambda x: scan(lambda carry, _: (negated(carry), None), x, length=2)[0],
    "cond": lambda x: cond(x < 9, negated, lambda x: x, x),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_large_graph_is_compiled_whole(hp, place):
    w, same = hp.DoubleWeight(3.0), HIDING_PLACES[place]
    with never_interpreted():
        assert same(w).predict() == 3
        assert same(w).train() == 3
        step = symbolic(lambda: same(w).train()).compile()
        assert [step(), step(), w.data] == [2, 1, 0]


def test_the_updates_of_very_many_weights_are_compiled(hp):
    weights = [hp.DoubleWeight(1.0) for _ in range(scaled(100, 1500))]
    with never_interpreted():
        np.stack(weights).sum().train()
    assert all(weight.data == 0 for weight in weights)


def test_even_native_waits_until_a_huge_graph_would_repay(hp, monkeypatch):
    monkeypatch.setattr(policy, "LARGEST_AT_ONCE", 50)
    layer, counts = negated(hp.DoubleWeight(3.0), 100), []
    for _ in range(300):
        assert layer.predict() == 3
        counts.append(hp.executor.compilations)
    assert (counts[2 * policy.WARM_UP_RUNS], counts[-1]) == (0, 1)


@pytest.mark.parametrize(("operations", "expected"), [(10, True), (100, False)])
def test_a_large_graph_is_not_compiled_until_that_would_pay(monkeypatch, operations, expected):
    monkeypatch.setattr(policy, "LARGEST_EAGER", 50)
    hp = context(LearningRate, learning_rate=1.0)
    w = hp.DoubleWeight(3.0)
    for _ in range(2 * policy.WARM_UP_RUNS):
        negated(w, operations).predict()
    assert bool(compilations(hp)) == expected


CAPPED = """
import resource, sys
import numpy as np
from plugins_contrib import LearningRate
from tests.helpers import context
from tests.robustness.support import memory

hp = context(LearningRate, learning_rate=1.0, machine=sys.argv[1])
w, small = hp.NDArrayWeight(np.ones(int(sys.argv[2]))), hp.DoubleWeight(1.0)
small.train()
cap = memory("VmSize") + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
outer = w[:, None] * w
for attempt in (outer.predict, np.sum(outer @ outer).train):
    try:
        attempt()
    except MemoryError as error:
        print(str(error).splitlines()[0])
small.train()
print(hp.step, small.data, (w.data == 1).all())
"""


@linux_only
@pytest.mark.parametrize("length", scaled([2**15], [2**15, 2**17, 2**20]))
def test_an_allocation_that_cannot_be_met_gives_its_size(machine, length):
    of_result, of_temporaries, afterwards = output_of(CAPPED, machine, length)
    assert re.search(r"\d\.? [GT]iB", of_result)
    assert re.search(r"\d\.? [GT]iB", of_temporaries)
    assert afterwards == "2 -1.0 True"


LARGE = """
import resource, sys
import numpy as np
from plugins_contrib import Adam
from tests.helpers import context
from tests.robustness.support import memory

hp, count = context(Adam, machine="native"), int(sys.argv[2])
hp.DoubleWeight(1.0).train()
arrays = count * 6000 * (sys.argv[1] == "distinct")  # What its indices and values take in bytes.
cap = memory("VmSize") + 2 * 2**30 + arrays
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
w = x = hp.NDArrayWeight(np.full((2, 2), 0.5))
for at in range(count // 2):
    if sys.argv[1] == "elementwise":
        x = np.tanh(x) + w
    elif sys.argv[1] == "products":
        x = np.tanh(x @ w)
    else:  # No two kernels are alike.
        x = x[np.arange(2 + at % 500) % 2] @ w
print(np.isfinite([x.sum().train() for _ in range(2)]).all(), hp.step)
"""


@linux_only
@pytest.mark.parametrize("kind", scaled(["products"], ["elementwise", "products", "distinct"]))
@pytest.mark.parametrize("count", scaled([10_000], [1000, 2400, 4900, 10_000, 200_000]))
def test_a_large_graph_trains_within_two_minutes_and_two_gibibytes(kind, count):
    assert output_of(LARGE, kind, count) == ["True 3"]
