"""Trees of arrays as the arguments of a compiled function."""

import numpy as np

from dlplugins import symbolic


def test_repeated_calls_tell_structures_and_orders_of_keys_apart():
    def difference(tree, scale):
        left, right = (tree["a"], tree["b"]) if isinstance(tree, dict) else tree
        return (left - right) * scale

    f, one, five = symbolic(difference).compile(), np.ones(2), np.full(2, 5.0)
    for turn in range(4):
        trees = (five, one), {"a": one, "b": five}, {"b": one, "a": five}, (five, 2.0 + turn)
        assert [f(tree, turn)[0] for tree in trees] == [
            4 * turn,
            -4 * turn,
            4 * turn,
            (3 - turn) * turn,
        ]
