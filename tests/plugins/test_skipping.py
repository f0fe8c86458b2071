"""`stage_input` and `without`: pieces that pass a weight by."""

import copy
import pickle

import numpy as np
import pytest

from dlplugins import (
    CheckpointError,
    CompositionError,
    Dataset,
    State,
    Weights,
    fusible,
    hookimpl,
    nn,
    only_if,
    open_tensors,
    save,
)
from plugins_contrib import (
    L2,
    Adam,
    AdamW,
    BarzilaiBorwein,
    ClipByGlobalNorm,
    ClipByValue,
    GradientAccumulation,
    LearningRate,
    Momentum,
    Muon,
    ReduceOnPlateau,
    SharpnessAware,
    WarmUp,
    WeightAverage,
)
from tests.helpers import batch, classifier, context


class Doubling(Weights):
    class Optimizer(Weights.Optimizer):
        @fusible
        def delta(self):
            return 2 * self.stage_input() if self.weight.ndim == 2 else super().delta()


def saved_names(model, folder):
    save(folder / "m", model)
    with open_tensors(folder / "m") as tensors:
        return {name for name in tensors if name[0] != "@"}


def test_earlier_and_later_stages_still_apply(machine):
    options = {"learning_rate": 0.5, "clip_value": 2.0, "l2": 0.25, "weight_decay": 0.125}
    hp = context(AdamW, Doubling, ClipByValue, L2, machine=machine, **options)
    matrix, vector = hp.NDArrayWeight([[4.0]]), hp.NDArrayWeight([4.0])
    (10 * (matrix + vector)).train()
    assert (matrix.data.item(), vector.data.item()) == pytest.approx((4 - 6.5 / 2, 4 - 1.5 / 2))


@pytest.mark.parametrize("skipped", [Adam, BarzilaiBorwein])
def test_skipped_pieces_keep_no_state(machine, skipped, tmp_path):
    model = context(skipped, Doubling, machine=machine).Dense(4, 3)
    model(batch()[0]).sum().train()
    owners = {name.partition("@")[0] for name in saved_names(model, tmp_path) if "@" in name}
    assert owners == {"bias"}


def test_state_that_is_first_used_late_starts_from_the_first_value(machine):
    class Rewinding(Weights):
        class Weight(Weights.Weight):
            first = State(lambda weight: weight.data)

        class Optimizer(Weights.Optimizer):
            @fusible
            def delta(self):
                weight = self.weight
                only_if(self.hp.step == 2, lambda: setattr(weight, "data", weight.first))
                return super().delta()

    w = context(Rewinding, machine=machine).DoubleWeight(5.0)
    for _ in range(3):
        w.train()
    assert w.data == 4


@pytest.mark.parametrize(
    ("plugins", "without", "step"),
    [
        ((Adam,), [Adam], 1.5),
        ((AdamW,), [Adam], 1.5 + 0.01),
        ((AdamW,), [AdamW], 1.5),
        ((Adam,), [LearningRate], 1),
        ((Momentum, Adam), "Adam", 1.5),
        ((AdamW, Muon), [Muon], 0.5 + 0.01),
        ((Adam, Muon), [Muon, Adam], 1.5),
        ((WarmUp,), [WarmUp], 1.5),
    ],
)
def test_without_by_hand(machine, plugins, without, step):
    options = {"warmup_steps": 10} if WarmUp in plugins else {}
    hp = context(*plugins, learning_rate=0.5, machine=machine, **options)
    w = hp.NDArrayWeight([[2.0]])
    hp.group(w, without=without)
    (3 * w).train()
    assert 2 - w.data.item() == pytest.approx(step)


def test_without_skips_a_weights_own_pieces_and_can_be_taken_back(machine, tmp_path):
    hp = context(Adam, WeightAverage, learning_rate=1.0, machine=machine)
    model = hp.Dense(1, 1, bias=False, init=nn.init.constant(0))
    hp.group(model, without=[WeightAverage, Adam])
    for _ in range(2):
        model([3.0]).train()
    assert hp.Trainer(model, nn.cross_entropy).predict(np.ones((1, 1))) == -6
    assert saved_names(model, tmp_path) == {"weight"}
    hp.group(model, without=[])
    model([3.0]).train()
    assert model.weight.data == model.weight.average == pytest.approx(-7)


class Centring(Doubling):
    class Optimizer(Weights.Optimizer):
        stage = "gradient"

    def update(self, deltas):
        super().update({weight: delta - np.mean(delta) for weight, delta in deltas.items()})


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Muon, "no plugin of this context"),
        ("Adan", "Did you mean"),
        (3, "takes plugins"),
        (ClipByGlobalNorm, "whole context"),
        (SharpnessAware, "whole context"),
        (ReduceOnPlateau, "whole context"),
        (GradientAccumulation, "whole context"),
        (Centring, "Centring.update acts on all"),
    ],
)
def test_what_cannot_be_skipped_is_refused(plugin, message):
    plugins = ClipByGlobalNorm, SharpnessAware, ReduceOnPlateau, GradientAccumulation, Centring
    hp = context(Adam, *plugins, accumulation_steps=2)
    w = hp.DoubleWeight(0.0)
    with pytest.raises(CompositionError, match=message):
        hp.group(w, without=[plugin], learning_rate=1.0)
    assert not w.group_settings


def test_copies_keep_it():
    hp = context(Adam, learning_rate=1.0)
    w = hp.DoubleWeight(0.0)
    hp.group(w, without=[Adam])
    for twin in (copy.deepcopy(w), copy.deepcopy((w, hp))[0], pickle.loads(pickle.dumps(w))):
        (3 * twin).train()
        assert twin.data == -3


class Switching(Weights):
    @hookimpl
    def after_epoch(self, trainer, epoch):
        if epoch == 0:
            self.group(trainer.model, without=[Muon])


def test_resuming_restores_it_and_compares_it(tmp_path):
    def fitted(epochs, path, without=None):
        hp = context(Adam, Muon, Switching, machine="numpy")
        model = classifier(hp)
        hp.group(model, without=without)
        trainer = hp.Trainer(model, nn.cross_entropy)
        trainer.fit(Dataset(*batch(), batch_size=3), epochs, checkpoint=path, progress=False)
        return model(batch()[0]).predict()

    fitted(2, tmp_path / "run")
    assert np.array_equal(fitted(3, tmp_path / "run"), fitted(3, None))
    with pytest.raises(CheckpointError, match="without"):
        fitted(4, tmp_path / "run", [Adam])
