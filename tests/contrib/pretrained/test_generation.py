"""`generate` gives the tokens that Transformers did, and that the model gives without a cache."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dlplugins import (
    ArgumentError,
    Dataset,
    NonFiniteError,
    ShapeError,
    UnsupportedError,
    load,
    nn,
    save,
)
from plugins_contrib.pretrained.generation import Sampling
from tests.contrib.pretrained.cases import (
    GENERATING,
    NEW_TOKENS,
    PAD,
    POSITIONS,
    PROMPT_LENGTHS,
    RECORDED,
    TOKENS,
    edited,
    loader,
    losses_of,
    padded_prompts,
    prompt,
    recorded,
    text,
    tiny,
)

ENDLESS = {"max_new_tokens": NEW_TOKENS, "stop_tokens": ()}


def assert_greedy(model, tokens, start):
    """Each token from `start` on is the likeliest in one pass over them all."""
    likeliest = model(tokens[:, :-1]).predict().argmax(-1)
    np.testing.assert_array_equal(tokens[:, start:], likeliest[:, start - 1 :])


@pytest.mark.parametrize(
    ("name", "where"), [("gpt2", "native"), ("llama", "native"), ("llama-sharded", "numpy")]
)
def test_prompts_of_any_length_are_continued_by_one_compilation(name, where):
    hp, expected = loader(machine=where), recorded(name)
    model = hp.pretrained(RECORDED / name)
    model.generate(prompt(5), max_new_tokens=2)
    compilations = hp.executor.compilations
    for length in (*PROMPT_LENGTHS, 1):
        tokens = model.generate(prompt(length), **ENDLESS)
        np.testing.assert_array_equal(tokens, expected[f"after {length}"], strict=True)
    longest = model.generate(prompt(2), max_new_tokens=POSITIONS - 2, stop_tokens=())
    last = model.generate(prompt(POSITIONS - 1), max_new_tokens=1)
    assert hp.executor.compilations == compilations
    hp.machine = "numpy"
    assert longest.shape == last.shape == (1, POSITIONS)
    assert_greedy(model, longest, 2)
    assert_greedy(model, last, POSITIONS - 1)


@pytest.mark.parametrize(
    ("name", "where"), [*((name, "numpy") for name in GENERATING), ("llama", "native")]
)
def test_a_batch_is_padded_on_the_left_and_after_its_stop_tokens(name, where):
    model, expected, (ids, mask) = tiny(name, machine=where), recorded(name), padded_prompts()
    np.testing.assert_array_equal(model.generate(ids, mask, **ENDLESS), expected["padded"])
    stopped = model.generate(ids, mask, max_new_tokens=NEW_TOKENS, stop_tokens=expected["stops"])
    np.testing.assert_array_equal(stopped, expected["stopped"])
    assert stopped.shape != expected["padded"].shape or stopped[0, -1] == PAD


def test_it_stops_at_the_models_end_token_or_at_those_given(tmp_path):
    expected = recorded("gpt2")["after 4"][:, :5]
    stop, folder = expected[0, -1], edited("gpt2", tmp_path)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [99, {stop}]}}')
    model = loader(machine="numpy").pretrained(folder)
    for stops in (None, stop, int(stop), np.array(stop), {stop}, iter([stop])):
        np.testing.assert_array_equal(model.generate(prompt(4), stop_tokens=stops), expected)


def test_ended_rows_are_padded_with_a_token_that_exists(tmp_path):
    folder = edited("gpt2", tmp_path, pad_token_id=TOKENS)
    (folder / "generation_config.json").unlink()
    stop = recorded("gpt2")["padded"][0, -NEW_TOKENS]
    model = loader(machine="numpy").pretrained(folder)
    tokens = model.generate(*padded_prompts(), max_new_tokens=3, stop_tokens=[TOKENS + 5, stop])
    assert tokens[0, -3:].tolist() == [stop] * 3


def test_settings_may_be_numpys_numbers():
    settings = {"max_new_tokens": np.uint8(2), "top_k": np.int64(1), "top_p": np.float32(0.5)}
    tokens = tiny("gpt2").generate(prompt(4), stop_tokens=(), **settings)
    np.testing.assert_array_equal(tokens, recorded("gpt2")["after 4"][:, :6])


def test_a_block_that_is_added_later_has_a_cache_too():
    model = tiny("llama")
    model.generate(prompt(3))
    model.blocks = [*model.blocks, copy.deepcopy(model.blocks[0])]
    assert_greedy(model, model.generate(prompt(3), **ENDLESS), 3)


def test_nothing_new_and_no_rows_give_the_prompts():
    assert tiny("gpt2").generate([[3, 4]], max_new_tokens=0).tolist() == [[3, 4]]
    assert not len(tiny("gpt2").generate(np.zeros((0, 2), int)))


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ((None, None, None), [0, 1, 0, 0]),
        ((0, 3, None), [0, 1, 0, 0]),
        ((1e-300, None, None), [0, 1, 0, 0]),
        ((1, None, None), [2, 4, 1, 3]),
        ((0.5, None, None), [4, 16, 1, 9]),
        ((None, 2, None), [0, 4, 0, 3]),
        ((None, 9, 1.0), [2, 4, 1, 3]),
        ((None, None, 0.75), [2, 4, 0, 3]),
        ((None, None, 0.01), [0, 1, 0, 0]),
        ((None, 3, 0.75), [0, 4, 0, 3]),
        ((0.5, None, 0.8), [0, 16, 0, 9]),
    ],
)
def test_sampling_draws_with_the_right_shares(settings, shares):
    logits = np.tile(np.log(np.float32([2, 4, 1, 3])) + 50, (2000, 1))
    counts = np.bincount(Sampling(*settings, np.random.default_rng(0)).choose(logits), minlength=4)
    np.testing.assert_allclose(counts / 2000, np.divide(shares, sum(shares)), atol=0.03)
    np.testing.assert_array_equal(counts > 0, np.array(shares) > 0)


def test_sampling_repeats_under_either_seed():
    def sample(model, **seed):
        return model.generate(prompt(2), temperature=2, **seed, **ENDLESS).tolist()

    model, twin = tiny("gpt2"), tiny("gpt2")
    assert sample(model) == sample(twin) != sample(model)
    assert sample(model, seed=1) == sample(twin, seed=1) != sample(model, seed=2)


def test_it_follows_training_and_serves_two_threads():
    hp = loader()
    model = hp.pretrained(RECORDED / "llama")
    before = model.generate(prompt(3), **ENDLESS)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda n: model.generate(prompt(n), **ENDLESS), PROMPT_LENGTHS * 2)
        for length, tokens in zip(PROMPT_LENGTHS * 2, found, strict=True):
            np.testing.assert_array_equal(tokens, recorded("llama")[f"after {length}"])
    losses_of(model, text(), steps=20)
    after = model.generate(prompt(3), **ENDLESS)
    assert (after != before).any()
    hp.machine = "numpy"
    assert_greedy(model, after, 3)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_generates_with_its_own_weights(copier, tmp_path):
    model = tiny("gpt2")
    before = model.generate(prompt(3), **ENDLESS)
    twin = copier(model)
    np.testing.assert_array_equal(twin.generate(prompt(3), **ENDLESS), before)
    losses_of(twin, text(), steps=10)
    assert_greedy(twin, twin.generate(prompt(3), **ENDLESS), 3)
    np.testing.assert_array_equal(model.generate(prompt(3), **ENDLESS), before)
    twin.save_pretrained(tmp_path)


def test_checkpoints_hold_no_cache(tmp_path):
    def fit(model, epochs, **options):
        ids = text()[0]
        trainer = model.tokens.hp.Trainer(model, flat_loss)
        trainer.fit(
            Dataset(ids[:, :-1], ids[:, 1:], batch_size=3), epochs, progress=False, **options
        )
        return model.generate(prompt(3), **ENDLESS)

    def flat_loss(logits, labels):
        return nn.cross_entropy(logits.reshape(-1, TOKENS), labels.reshape(-1))

    model, fresh = tiny("gpt2"), tiny("gpt2")
    paths = list(model.parts_by_path())
    model.generate(prompt(3))
    assert list(model.parts_by_path()) == paths
    fit(model, 2, checkpoint=tmp_path / "run")
    resumed = fit(fresh, 4, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed, fit(tiny("gpt2"), 4))
    save(tmp_path / "all", fresh)
    load(tmp_path / "all", model)
    np.testing.assert_array_equal(model.generate(prompt(3), **ENDLESS), resumed)


def test_weights_that_were_not_finite_leave_nothing_in_the_cache():
    model = tiny("llama", machine="native")
    key = model.blocks[0].attention.value.weight
    with key.hp.replaced({key: key.data * np.nan}), pytest.raises(NonFiniteError):
        model.generate(prompt(34))
    np.testing.assert_array_equal(
        model.generate(prompt(2), **ENDLESS), recorded("llama")["after 2"]
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": POSITIONS - 1}, ShapeError, "too long"),
        ({"max_new_tokens": -1}, ArgumentError, "max_new_tokens"),
        ({"max_new_tokens": 2.5}, ArgumentError, "max_new_tokens"),
        ({"mask": [[1, 0]]}, ArgumentError, "Pad on the left"),
        ({"temperature": -1}, ArgumentError, "temperature"),
        ({"top_k": 0}, ArgumentError, "top_k"),
        ({"top_p": 0}, ArgumentError, "top_p"),
        ({"stop_tokens": "."}, ArgumentError, "stop_tokens"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tiny("gpt2").generate([[3, 4]], **options)


def test_only_a_next_word_head_generates():
    with pytest.raises(UnsupportedError, match="next-word"):
        tiny("bert-masked").generate([[3, 4]])
