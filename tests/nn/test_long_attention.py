"""Attention in tiles gives what the short form does, in memory that is linear in the length."""

import numpy as np
import pytest

from dlplugins import grad, jvp, nn
from plugins_contrib import LearningRate
from tests.compiler.kernels import attention_in_tiles, attention_whole, paths_taken, plan_of
from tests.helpers import context, natively
from tests.nn import formulas

QUERIES, KEYS = 21, 37
SHAPES = (2, 1, QUERIES, 5), (2, 1, KEYS, 5), (2, 1, KEYS, 3)


def normal(shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def operands(shapes=SHAPES):
    return list(map(normal, shapes, range(9)))


def cost_of(out):
    return (out * normal(out.shape).astype(out.dtype)).sum()


def with_gradients(attend):
    return lambda *given: [out := attend(*given), *grad(cost_of(out), list(given))]


def assert_like_the_short_form(build, arrays, machine="native", tolerance=1e-11):
    def results(hp):
        layers = build(*map(hp.NDArrayWeight, arrays))
        return natively(hp, layers) if hp.machine == "native" else hp.predict(layers)

    with attention_whole():
        expected = results(context(machine="numpy"))
    with attention_in_tiles(16), paths_taken() as taken:
        found = results(context(machine=machine))
    assert "attend" in taken or machine == "numpy"
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, equal_nan=False)
    return found


each_machine = pytest.mark.parametrize("where", ["numpy", "native"])


@pytest.mark.parametrize("has_extras", [False, True])
def test_memory_is_linear_in_the_length(has_extras):
    def nbytes(length):
        hp = context()
        qkv = [hp.NDArrayWeight(np.zeros((1, 8, length, 32), np.float32)) for _ in range(3)]
        mask = hp.constant(np.ones((1, 1, 1, length), bool)) if has_extras else None
        out = nn.attention(*qkv, mask, causal=has_extras)
        return plan_of(grad((out * out).sum(), qkv)).memory.arena_bytes

    assert nbytes(8192) < 4.2 * nbytes(2048)
    assert nbytes(8192) < 12 * (8 * 8192 * 32 * 4)


@each_machine
def test_dropout_draws_what_the_short_form_does(where):
    def steps(machine, p=0.4):
        hp = context(LearningRate, learning_rate=0.5, machine=machine)
        qkv = list(map(hp.NDArrayWeight, operands()))
        outs = [nn.attention(*qkv, causal=True, dropout_p=p) for _ in range(2)]
        return [*(cost_of(out).train(aux=out)[1] for out in outs), *(x.data for x in qkv)]

    with attention_whole():
        expected, undropped = steps("numpy"), steps("numpy", 0)
    with attention_in_tiles(16):
        found = steps(where)
    assert not np.allclose(expected[0], undropped[0])
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-11)


@each_machine
def test_second_derivatives_and_forward_mode(where):
    def build(q, k, v):
        out = nn.attention(q, k, v, causal=True)
        slope = grad(cost_of(np.tanh(out)), q)
        return [*grad(cost_of(slope), [q, k, v]), jvp(out, [q, k, v], operands())]

    assert_like_the_short_form(build, operands(), where)


@each_machine
def test_a_mask_that_is_learnt(where):
    arrays = operands([*SHAPES, (1, 1, QUERIES, KEYS)])
    assert assert_like_the_short_form(with_gradients(nn.attention), arrays, where)[-1].all()


@each_machine
def test_a_query_that_sees_nothing_gives_zeros(where):
    mask = normal((2, 1, QUERIES, KEYS)) > 0
    mask[:, :, 4], mask[:, :, 5, :32], mask[:, :, 6, 3:] = False, False, False
    attend = with_gradients(lambda *qkv: nn.attention(*qkv, mask))
    out, of_q, *_ = assert_like_the_short_form(attend, operands(), where)
    np.testing.assert_allclose(out, formulas.attention(*operands(), mask), atol=1e-12)
    assert not (out[:, :, 4].any() or of_q[:, :, 4].any())


def test_so_do_the_first_of_more_causal_queries_than_keys():
    attend = with_gradients(lambda *qkv: nn.attention(*qkv, causal=True))
    out, *_ = assert_like_the_short_form(attend, operands([(45, 3), (9, 3), (9, 2)]))
    assert out.any(1).tolist() == [False] * 36 + [True] * 9


@each_machine
def test_a_mask_of_minus_a_billion_in_float32(where):
    """Where it covers a whole row, it rounds every score away, and the values are averaged."""
    mask = np.where(normal((2, 1, QUERIES, KEYS)) > 0, 0, -1e9).astype(np.float32)
    mask[:, :, 4] = mask[:, :, 5, :32] = -1e9
    arrays = [x.astype(np.float32) for x in operands()]
    attend = with_gradients(lambda *qkv: nn.attention(*qkv, mask))
    out, *_ = assert_like_the_short_form(attend, arrays, where, 2e-5)
    np.testing.assert_allclose(out[:, :, 4], arrays[2].mean(2), atol=1e-6)


def test_grouped_queries_act_as_if_keys_and_values_were_repeated():
    q, k, v = arrays = operands([(2, 6, QUERIES, 5), (2, 2, KEYS, 5), (2, 2, KEYS, 3)])
    mask = normal((1, 6, 1, KEYS)) > -1
    attend = with_gradients(lambda *qkv: nn.attention(*qkv, mask))
    out, *_ = assert_like_the_short_form(attend, arrays)
    expected = formulas.attention(q, k.repeat(3, 1), v.repeat(3, 1), mask)
    np.testing.assert_allclose(out, expected, atol=1e-12)
