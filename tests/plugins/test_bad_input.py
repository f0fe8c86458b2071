import re

import numpy as np
import pandas as pd
import pytest

from dlplugins import (
    DLPluginsError,
    DTypeError,
    NonFiniteError,
    ShapeError,
    TracingError,
    fusible,
    nn,
    symbolic,
)
from plugins_contrib import Adam
from tests.helpers import assert_close, batch, classifier, context, everything

X, Y = batch()


@pytest.fixture(params=["numpy", "native", "auto", "compiled"])
def way(request):
    return request.param


def training(way, *plugins, warm_up=10):
    """A step, which under "auto" has compiled, and a function that copies all its state."""
    hp = context(Adam, *plugins, machine="auto" if way == "compiled" else way)
    model = classifier(hp)

    def step(x, y):
        return nn.cross_entropy(model(x), y).train()

    step = symbolic(step).compile() if way == "compiled" else step
    for _ in range(warm_up):
        step(X, Y)
    return step, lambda: everything(hp, model)


def spoilt(array, value):
    array = array.copy()
    array.flat[2] = value
    return array


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X[:, :3], Y, ShapeError, r"\(6, 3\).*\(4, 5\)"),
        (X, Y[:5], ShapeError, r"\(6, 3\).*\(5,\)"),
        (X, Y[:, None], ShapeError, r"\(6, 1\)"),
        (X, spoilt(Y, 3), IndexError, r"label.* 3\b.*test_bad_input\.py:\d+: return nn\.cross"),
        (X, spoilt(Y, -1), IndexError, r"label.* -1\b.*test_bad_input\.py:\d+"),
        (X, Y + 0.5, DLPluginsError, "label"),
        (X, Y.astype(str), DTypeError, "text"),
        (spoilt(X, np.nan), Y, NonFiniteError, r"NaN at \[0, 2\].*test_bad_input\.py:\d+"),
        (spoilt(X, np.inf), Y, NonFiniteError, r"test_bad_input\.py:\d+"),
        (X + 1j, Y, DTypeError, "complex"),
        ([[1.0] * 4, [1.0]], [0, 1], ShapeError, "rectangular"),
        (np.ma.masked_greater(X, 0), Y, DTypeError, "masked"),
        (pd.DataFrame(X).assign(city="Oslo"), Y, DTypeError, "Oslo"),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else "",
)
def test_a_bad_batch_names_its_cause_and_changes_nothing(way, x, y, error, message):
    step, state = training(way)
    before = state()
    with pytest.raises(error, match=re.compile(message, re.DOTALL)) as caught:
        step(x, y)
    assert isinstance(caught.value, DLPluginsError)
    np.testing.assert_equal(state(), before)
    step(X, Y)
    assert state()["step"] == before["step"] + 1


def test_a_finite_value_with_a_nan_delta_changes_nothing(machine):
    hp = context(Adam, machine=machine)
    w = hp.NDArrayWeight(np.zeros(2))
    with pytest.raises(NonFiniteError, match=r"(?s)`sqrt`.*test_bad_input\.py:\d+: np\.sqrt"):
        np.sqrt(np.sum(w * w)).train()
    assert (w.data.tolist(), w.adam_updates, hp.step) == ([0, 0], 0, 0)


def test_an_update_that_is_not_finite_changes_nothing(machine):
    w = context(Adam, epsilon=0.0, machine=machine).NDArrayWeight([1.0, 1.0], name="w")
    with pytest.raises(NonFiniteError, match="`w`"):
        w[0].train()
    assert (w.data.tolist(), w.adam_updates) == ([1, 1], 0)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_plugin_that_raises_midway_undoes_the_whole_step(way, error):
    updated = []

    class Flaky:
        class Weight:
            def backward(self, delta):
                super().backward(delta)
                updated.append(self)
                if len(updated) == 10 * 4 + 3:
                    raise error("disk full")

    step, state = training(way, Flaky)
    before = state()
    with pytest.raises(error, match="disk full"):
        step(X, Y)
    np.testing.assert_equal(state(), before)


def branches(optimizer, delta):
    return delta if np.sum(delta) > 0 else -delta


def sets_on_weight(optimizer, delta):
    optimizer.weight.last = delta
    return delta


def sets_on_context(optimizer, delta):
    optimizer.hp.last = delta
    return delta


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [(branches, "branch"), (sets_on_weight, r"weight\.last"), (sets_on_context, r"hp\.last")],
)
def test_a_broken_fusible_promise_is_reported_at_the_first_update(way, misdeed, message):
    class Liar:
        class Optimizer:
            @fusible
            def delta(self):
                return misdeed(self, super().delta())

    step, state = training(way, Liar, warm_up=0)
    before = state()
    for _ in range(2):
        with pytest.raises(TracingError, match=message):
            step(X, Y)
    np.testing.assert_equal(state(), before)


@pytest.mark.parametrize(("result", "message"), [(None, "None"), (np.ones(7), "shape|broadcast")])
def test_an_optimizer_that_returns_no_proper_delta_changes_nothing(way, result, message):
    class Faulty:
        class Optimizer:
            def delta(self):
                super().delta()
                return result

    step, state = training(way, Faulty, warm_up=0)
    before = state()
    with pytest.raises(DLPluginsError, match=message):
        step(X, Y)
    np.testing.assert_equal(state(), before)


def as_pandas(array):
    return pd.DataFrame(array) if array.ndim == 2 else pd.Series(array, index=range(6, 0, -1))


HOLDERS = {
    "list": np.ndarray.tolist,
    "tuple": lambda a: tuple(a.tolist()),
    "rows": list,
    "pandas": as_pandas,
    "nullable": lambda a: as_pandas(a).convert_dtypes(),
    "objects": lambda a: a.astype(object),
    "uint8": lambda a: a.astype(np.uint8),
    "wide": lambda a: a.astype(np.float64 if a.ndim == 2 else np.uint64),
    "narrow": lambda a: a.astype(np.float16 if a.ndim == 2 else np.int8),
    "extended": lambda a: a.astype(np.longdouble if a.ndim == 2 else np.int64),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_data_as_users_hold_it_trains_like_clean_data(way, hold):
    x = np.round(np.abs(X) * 3)
    (step, state), (clean_step, clean_state) = training(way), training("numpy")
    for _ in range(2):
        assert step(hold(x), hold(Y)) == pytest.approx(clean_step(x, Y), rel=1e-5)
    assert_close(state(), clean_state())
