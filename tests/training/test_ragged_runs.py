"""Padding, batching by length and transforms, in a trainer."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dlplugins import (
    ArgumentError,
    CheckpointError,
    DataError,
    Dataset,
    DLPluginsWarning,
    UnsupportedError,
    hookimpl,
    nn,
    token_mask,
)
from plugins_contrib import Adam, GradientAccumulation
from tests.helpers import context
from tests.training import runs
from tests.training.texts import IDS, LABELS, TAGS, Classifier, Tagger, dropping, texts


def trainer_of(kind, machine="numpy", *plugins, **options):
    hp = context(Adam, *plugins, machine=machine, learning_rate=0.05, **options)
    return hp.Trainer(kind(hp), nn.cross_entropy, [nn.accuracy])


def with_forward(function):
    """A tagger whose outputs go through `function`."""

    class Changed(Tagger):
        def forward(self, ids, mask):
            return function(super().forward(ids, mask))

    return trainer_of(Changed)


def test_padding_changes_no_score_and_predictions_keep_their_order(machine):
    trainer = trainer_of(Classifier, machine)
    expected = np.array([trainer.model.embed.weight.data[row].sum(0) for row in IDS])
    for found in (
        trainer.predict(texts(drop_last=True, pad_value=4, transform=dropping(0.9))),
        trainer.predict(Dataset(IDS, token_mask(IDS), pad_value=0, by_length=True), batch_size=5),
        trainer.predict(IDS, [[True] * len(row) for row in IDS], pad_value=(4, 0)),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    loss = np.mean(np.log(np.exp(expected).sum(1)) - expected[range(21), LABELS])
    assert trainer.evaluate(texts(transform=dropping(0.9))) == pytest.approx(
        {"loss": loss, "accuracy": np.mean(expected.argmax(1) == LABELS)}, 1e-5
    )


def test_outputs_for_tokens_are_listed_without_padding(machine):
    trainer = trainer_of(Tagger, machine)
    table = trainer.model.embed.weight.data
    for size in (5, 64):
        found = trainer.predict(texts(TAGS, batch_size=size))
        assert [row.tolist() for row in found] == [table[row].tolist() for row in IDS]

    def hits(logits, tags):
        return np.mean((logits.argmax(-1) == tags)[tags >= 0])

    scores = trainer.hp.Trainer(trainer.model, nn.cross_entropy, [hits]).evaluate(texts(TAGS))
    assert scores["hits"] == np.mean(table[np.concatenate(IDS)].argmax(1) == np.concatenate(TAGS))


def test_as_many_classes_as_tokens_are_not_taken_for_them():
    rows = [[1], [2, 3, 4]]
    trainer = with_forward(lambda x: {"rows": x.sum(1), "pairs": x @ x.transpose(0, 2, 1)})
    found = trainer.predict(rows, token_mask(rows), pad_value=0)
    assert found["rows"].shape == (2, 3)
    assert [row.shape for row in found["pairs"]] == [(1, 1), (3, 3)]


def test_rows_as_long_as_the_model_allows_are_still_trimmed():
    trainer = with_forward(lambda x: x + np.zeros((7, 3), np.float32)[: x.shape[1]])
    assert list(map(len, trainer.predict(texts(batch_size=64)))) == list(map(len, IDS))


def test_other_outputs_that_vary_are_listed_whole():
    rows = [[1, 2], [3, 4, 5, 6], [1]]
    found = with_forward(lambda x: x[:, ::2]).predict(
        rows, token_mask(rows), pad_value=0, batch_size=2
    )
    assert [row.shape for row in found] == [(2, 3), (2, 3), (1, 3)]


def test_an_optional_mask_is_never_taken_for_the_target():
    class Optional(Classifier):
        def forward(self, ids, mask=None):
            return super().forward(ids, ids >= 0 if mask is None else mask)

    trainer, data = trainer_of(Optional), Dataset(IDS, token_mask(IDS), pad_value=0)
    with pytest.raises(ArgumentError, match="has_target"):
        trainer.predict(data)
    np.testing.assert_allclose(
        trainer.predict(data, has_target=False), trainer.predict(texts()), atol=1e-6
    )


def test_a_table_beside_ragged_rows_goes_by_column():
    class Mixed(Tagger):
        def forward(self, ids, table):
            return self.embed(ids)[:, 0] + table

    trainer, table = trainer_of(Mixed), pd.DataFrame(np.arange(63).reshape(21, 3), columns=[*"abc"])
    trainer.fit(Dataset(IDS, table, LABELS, pad_value=0))
    swapped = Dataset(IDS, table[[*"cab"]], pad_value=0, by_length=True)
    np.testing.assert_array_equal(
        trainer.predict(swapped), trainer.predict(IDS, table, pad_value=0)
    )


def test_each_batch_of_each_pass_has_its_own_generator():
    def draws(seed):
        data = Dataset(range(6), batch_size=2, seed=seed, transform=lambda rng, x: (rng.random(),))
        return [x for _ in range(2) for (x,) in data]

    streams = (np.random.SeedSequence([3, t], spawn_key=[n]) for t in range(2) for n in range(3))
    assert draws(3) == [np.random.default_rng(stream).random() for stream in streams]
    assert len({*draws(3), *draws(4)}) == 12


class Interrupter:
    @hookimpl
    def after_train(self, step):
        if step == 8:
            raise KeyboardInterrupt


@pytest.mark.parametrize("accumulates", [False, True])
def test_an_interrupted_run_resumes_bit_for_bit(machine, accumulates, tmp_path):
    def fit(name, hook=None, share=0.3):
        plugins = [GradientAccumulation] * accumulates
        options = {"accumulation_steps": 2} if accumulates else {}
        trainer = trainer_of(Tagger, machine, *plugins, **options)
        if hook:
            trainer.hp.hooks.register(hook)
        data = texts(TAGS, transform=dropping(share))
        return trainer.fit(data, 3, checkpoint=tmp_path / name), runs.bits(trainer.model)

    with pytest.raises(KeyboardInterrupt):
        fit("halves", Interrupter())
    whole = fit("whole")
    assert fit("halves") == whole
    if machine == "numpy":
        assert fit("plain", share=0)[0] != whole[0]


def test_changed_data_or_options_are_refused(tmp_path):
    def fit(**options):
        data = texts(**{"transform": dropping(0.3)} | options)
        return trainer_of(Classifier).fit(data, 1, checkpoint=tmp_path / "run")

    first = fit()
    for options in (
        {"ids": [IDS[0][:-1], IDS[0][-1:] + IDS[1], *IDS[2:]]},
        {"pad_value": 1},
        {"by_length": False, "shuffle": True},
        {"transform": dropping(0.4)},
        {"transform": None},
    ):
        with pytest.raises(CheckpointError, match="differs in the data"):
            fit(**options)
    assert fit(ids=pd.Series(list(map(np.array, IDS)))) == first
    with pytest.raises(CheckpointError, match="`transform` that holds something"):
        fit(transform=lambda rng, *batch, lock=threading.Lock(): batch)  # noqa: B008


def test_an_older_checkpoint_notices_a_transform(tmp_path):
    path = shutil.copy(Path(__file__).parent / "fixtures" / "format_1.safetensors", tmp_path)
    data = Dataset(*runs.rows(), batch_size=5, shuffle=True, transform=lambda rng, *batch: batch)
    with pytest.raises(CheckpointError, match="differs in the data"):
        runs.make_trainer().fit(data, 4, checkpoint=path)


def shifted(rng, ids, mask, target):
    return (ids + 1) % 7, mask, target


def test_preprocessing_applies_everywhere_and_is_missed_aloud():
    trainer, ready = trainer_of(Classifier), texts(ids=[(np.array(row) + 1) % 7 for row in IDS])
    data = texts(transform=shifted)
    scores, outputs = trainer.evaluate(ready), trainer.predict(ready)
    assert trainer.evaluate(data) == scores
    np.testing.assert_array_equal(trainer.predict(data), outputs)
    with pytest.raises(DataError, match="this data has none"):
        trainer.fit(data, 1, texts())
    with pytest.raises(DataError, match="this data has none"):
        trainer.evaluate(texts())
    with pytest.raises(DataError, match="this data has none"):
        trainer.predict(IDS, token_mask(IDS), pad_value=0)
    assert trainer.evaluate(texts(transform=lambda rng, *batch: batch))
    trainer.fit(texts(transform=dropping(0.5)), 1, texts())


def test_augmentation_cannot_reach_validation(tmp_path):
    def by_rng(rng, ids, mask, target):
        return rng.integers(0, 7, ids.shape), mask, target

    def by_itself(rng, *batch):
        return by_rng(np.random.default_rng(), *batch)

    trainer = trainer_of(Classifier)
    for transform, message in ((by_rng, "if rng is not None"), (by_itself, "only from `rng`")):
        with pytest.raises(DataError, match=message):
            trainer.fit(texts(), 1, texts(transform=transform))
        with pytest.raises(DataError, match=message):
            trainer.predict(texts(transform=transform))
    assert trainer.hp.step == 0
    trainer.fit(texts(transform=by_rng), 1, texts())
    with pytest.warns(DLPluginsWarning, match="resumed run will not equal"):
        trainer.fit(texts(transform=by_itself), checkpoint=tmp_path / "run")


def test_a_subclass_keeps_its_own_transform_and_ours(tmp_path):
    class Own(Dataset):
        transform = "its own"

        def __iter__(self):
            yield from super().__iter__()

    data = Own(IDS, token_mask(IDS), LABELS, pad_value=0, transform=dropping(0.9))
    for epochs in (1, 2):
        trainer = trainer_of(Classifier)
        trainer.fit(data, epochs, checkpoint=tmp_path / "run")
    assert trainer.evaluate(data) == pytest.approx(trainer.evaluate(texts()))
    with pytest.raises(UnsupportedError, match="order of the rows"):
        trainer.predict(data)


def test_a_bad_transform_is_named():
    with pytest.raises(ArgumentError, match="must be a function"):
        texts(transform=3)
    with pytest.raises(ArgumentError, match="here with 4 arguments"):
        texts(transform=lambda ids, mask, target: None)
    with pytest.raises(DataError, match="as a tuple, not ndarray"):
        list(texts(transform=lambda rng, *batch: batch[0]))
