"""Optimizers, schedules, penalties and clipping beside `torch.optim`, over fifty steps."""

import numpy as np

from plugins_contrib import ReduceOnPlateau
from tests.helpers import context
from tests.references.comparison import Comparison
from tests.references.descent import PARTS, START, TARGETS, loss, sampled, trained
from tests.references.inputs import Numbers

COMPARISONS = []
RATE, SGD = {"learning_rate": 0.05}, ("SGD", {"lr": 0.05})
TUNED = {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.01, "weight_decay": 0.1, **RATE}
THEIR_TUNED = {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1, "lr": 0.05}


def compare(plugins, settings, their_name, options, schedule=(), clip=(), penalty=None, window=1):
    """`schedule` and `clip` are each a name in PyTorch, and then its arguments."""

    def theirs(torch):
        weights, path = [torch.tensor(START[part], requires_grad=True) for part in PARTS], []
        optimizer = getattr(torch.optim, their_name)(weights, **options)
        if schedule:
            scheduler = getattr(torch.optim.lr_scheduler, schedule[0])(optimizer, *schedule[1:])
        for step, target in enumerate(TARGETS, 1):
            extra = sum(map(penalty, weights)) if penalty else 0
            ((loss(weights, target, torch.tensor) + extra) / window).backward()
            if step % window == 0:
                if clip:
                    getattr(torch.nn.utils, clip[0])(weights, *clip[1:])
                optimizer.step()
                optimizer.zero_grad()
                if schedule:
                    scheduler.step()
            path.append(torch.cat(weights).detach().numpy())
        return sampled(path)

    names = tuple(plugins.split())
    ours = trained(names, settings)
    COMPARISONS.append(Comparison(f"{plugins} {settings}", ours, theirs, names, 0, 1e-11))


compare("LearningRate", {"learning_rate": 0.1, "learning_rate_scale": 0.5}, *SGD)
for name, their_name in (("Adam", "Adam"), ("AdamW", "AdamW"), ("AdaMax", "Adamax")):
    compare(name, {}, their_name, {})
    compare(name, TUNED, their_name, THEIR_TUNED)
compare("Adagrad", {}, "Adagrad", {})
compare("Adagrad", {"epsilon": 0.1, "weight_decay": 1}, "Adagrad", {"eps": 0.1, "weight_decay": 1})
compare("RMSProp", {}, "RMSprop", {})
ALIKE = {"momentum": 0.5, "weight_decay": 0.1}
compare("RMSProp", {"beta2": 0.8, **ALIKE}, "RMSprop", {"alpha": 0.8, **ALIKE})
compare("Momentum", RATE, "SGD", {"lr": 0.05, "momentum": 0.9})
compare(
    "Momentum", {"nesterov": True, **ALIKE, **RATE}, "SGD", {"nesterov": True, "lr": 0.05, **ALIKE}
)

compare("WarmUp", {"warmup_steps": 10, **RATE}, *SGD, schedule=("LinearLR", 0.1, 1, 9))
compare(
    "CosineDecay",
    {"cosine_steps": 50, "cosine_floor": 0.1, **RATE},
    *SGD,
    schedule=("CosineAnnealingLR", 50, 0.005),
)
compare("StepDecay", {"decay_steps": 15, **RATE}, *SGD, schedule=("StepLR", 15))

# Adam's weight decay shows that clipping comes before it.
ADAM = "Adam", THEIR_TUNED
compare("Adam ClipByValue", {"clip_value": 2.5, **TUNED}, *ADAM, clip=("clip_grad_value_", 2.5))
compare("Adam ClipByGlobalNorm", {"clip_norm": 6.0, **TUNED}, *ADAM, clip=("clip_grad_norm_", 6.0))
compare("Adam L1", {"l1": 0.3, **TUNED}, *ADAM, penalty=lambda w: 0.3 * w.abs().sum())
compare("Adam L2", {"l2": 0.3, **TUNED}, *ADAM, penalty=lambda w: 0.3 / 2 * (w**2).sum())
compare(
    "Adam GradientAccumulation StepDecay",
    {"accumulation_steps": 3, "accumulation_exact": False, "decay_steps": 6, **TUNED},
    *ADAM,
    schedule=("StepLR", 6),
    window=3,
)


def plateaus(metric, mode, patience):
    values = (1 + Numbers().uniform((50,))).tolist()

    def ours(machine):
        hp = context(
            ReduceOnPlateau,
            machine=machine,
            learning_rate=1.0,
            plateau_monitor=metric,
            plateau_factor=0.5,
            plateau_patience=patience,
            plateau_threshold=0.05,
            min_learning_rate=0.001,
        )
        rates = []
        for epoch, value in enumerate(values):
            hp.hooks.hook.after_epoch(trainer=None, epoch=epoch, metrics={metric: value})
            rates.append(hp.learning_rate)
        return {"rates": [np.array(rates)]}

    def theirs(torch):
        optimizer, rates = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0), []
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, mode, 0.5, patience, 0.05, min_lr=0.001
        )
        for value in values:
            scheduler.step(value)
            rates.append(optimizer.param_groups[0]["lr"])
        return {"rates": [np.array(rates)]}

    name = f"ReduceOnPlateau {metric} {patience}"
    return Comparison(name, ours, theirs, ("ReduceOnPlateau",), rtol=0, atol=0)


for patience in (0, 2):
    COMPARISONS += [plateaus("loss", "min", patience), plateaus("accuracy", "max", patience)]
