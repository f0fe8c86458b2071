"""One model's predictions, from one thread and from two in turn."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from benchmarks.contenders.dlplugins.parts import make_context
from benchmarks.contenders.dlplugins.steps import build_model
from benchmarks.tasks.workloads import WORKLOADS
from dlplugins import symbolic

TURN_SECONDS = 0.5


def measure(name: str, rounds: int) -> None:
    """Prints, for each way of calling, each round's two rates."""
    model = build_model(WORKLOADS[name], make_context())
    x = WORKLOADS[name].draw_inputs(np.random.default_rng(0))
    compiled = symbolic(lambda x: model(x)).compile()
    expected = compiled(x)

    def rate(call: Callable[[], np.ndarray]) -> float:
        started, count = perf_counter(), 0
        while (elapsed := perf_counter() - started) < TURN_SECONDS:
            found, count = call(), count + 1
        np.testing.assert_allclose(found, expected, atol=1e-3)
        return count / elapsed

    ways = {"compiled": lambda: compiled(x), "plain": lambda: model(x).predict()}
    with ThreadPoolExecutor(2) as pool:
        turns = {
            way: [[sum(pool.map(rate, [call] * n)) for n in (1, 2)] for _ in range(rounds + 1)][1:]
            for way, call in ways.items()
        }
    print(json.dumps(turns))
