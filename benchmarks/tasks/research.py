"""Whole jobs beyond plain training: transforms, samplers, matrix optimizers, FFT and Cholesky."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from benchmarks.contenders import FIRST_RUN, JAX, JAX_COLD, SECOND_RUN, TORCH_EAGER, TORCH_FLOAT32
from benchmarks.harness.training import Batch
from benchmarks.harness.trial import Target
from benchmarks.tasks.jobs import Job
from benchmarks.tasks.workloads import LEARNING_RATE, Affine, Initialiser

PEERS = (TORCH_EAGER, TORCH_FLOAT32, JAX)
CONTENDERS = (TORCH_EAGER, TORCH_FLOAT32, JAX_COLD, JAX, FIRST_RUN, SECOND_RUN)


def normal(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, dtype=np.float32)


@dataclass(frozen=True, kw_only=True)
class ResearchJob(Job):
    """Each framework has a module of this job's name in its `research` package."""

    classes: int = 0
    learning_rate: float = LEARNING_RATE
    lead: float = 2.0
    checked_steps: int = 5

    @property
    def contenders(self) -> Mapping[str, str]:
        return {
            TORCH_EAGER: f"torch.research.{self.name}:Eager",
            **dict.fromkeys((JAX_COLD, JAX), f"jax.research.{self.name}:Jitted"),
            **dict.fromkeys((FIRST_RUN, SECOND_RUN), f"dlplugins.research.{self.name}:Compiled"),
        }

    def targets(self) -> Sequence[Target]:
        return [Target(SECOND_RUN, PEERS, self.lead)]

    def scaled(self, factor: float) -> Self:
        return replace(self, steps=max(round(self.steps * factor), self.checked_steps))


@dataclass(frozen=True, kw_only=True)
class PerExample(ResearchJob):
    """Each example's gradient is scaled to a norm of at most `clip`, and Adam gets their mean."""

    side: int = 28
    channels: tuple[int, int] = (16, 32)
    hidden: int = 32
    clip: float = 1.0

    def draw_weights(self, draw: Initialiser) -> list[Affine]:
        first, second = self.channels
        head = draw.perceptron(second * (self.side // 4) ** 2, self.hidden, self.classes)
        return [draw.convolution(1, first), draw.convolution(first, second), *head]

    def draw_batch(self, random: np.random.Generator) -> Batch:
        return normal(random, self.batch_size, 1, self.side, self.side), self.draw_labels(random)


@dataclass(frozen=True, kw_only=True)
class Classifier(ResearchJob):
    """A perceptron. The class is the largest of the first features, so the losses show learning."""

    widths: tuple[int, ...]

    def draw_weights(self, draw: Initialiser) -> list[Affine]:
        return draw.perceptron(*self.widths, self.classes)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        x = normal(random, self.batch_size, self.widths[0])
        return x, x[:, : self.classes].argmax(1)


@dataclass(frozen=True, kw_only=True)
class Ensemble(Classifier):
    """The members see the same batch, and the loss is the mean of theirs."""

    members: int = 32

    def draw_weights(self, draw: Initialiser) -> list[Affine]:
        """Each array has a first axis for the members."""
        members = [Classifier.draw_weights(self, draw) for _ in range(self.members)]
        by_layer = zip(*members, strict=True)
        return [tuple(map(np.stack, zip(*layer, strict=True))) for layer in by_layer]


@dataclass(frozen=True, kw_only=True)
class Maml(ResearchJob):
    """A batch is of sinusoids: `(x, y)` to adapt on by gradient descent, and `(x, y)` to test on."""

    hidden: int = 40
    shots: int = 10
    inner_steps: int = 2
    inner_rate: float = 0.01

    def draw_weights(self, draw: Initialiser) -> list[Affine]:
        return draw.perceptron(1, self.hidden, self.hidden, 1)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        amplitude = random.uniform(0.1, 5, (self.batch_size, 1, 1))
        phase = random.uniform(0, np.pi, amplitude.shape)
        x = random.uniform(-5, 5, (2, self.batch_size, self.shots, 1)).astype(np.float32)
        y = (amplitude * np.sin(x + phase)).astype(np.float32)
        return (x[0], y[0]), (x[1], y[1])


@dataclass(frozen=True, kw_only=True)
class Ode(ResearchJob):
    """The flow of a tanh perceptron until `end`, by Dormand and Prince's pair, fitted to a map.

    The whole batch shares a step size. The first one tried is `end`. A step is accepted if the root
    mean square of its error, over `accuracy * (1 + abs(state))`, is at most 1. Either way the size
    is multiplied by `0.9 * error ** -0.2`, within 0.2 and 5. No derivative goes through a size.
    """

    features: int = 8
    hidden: int = 64
    end: float = 4.0
    accuracy: float = 1e-5
    most_tries: int = 16

    # Each row gives a stage's state from the slopes so far. The last is the step's result.
    stages = (
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    )
    errors = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

    def draw_weights(self, draw: Initialiser) -> list[Affine]:
        return draw.perceptron(self.features, self.hidden, self.features)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        x = normal(random, self.batch_size, self.features)
        return x, np.roll(x, 1, axis=1) + np.sin(x)

    def try_step(self, field: Callable[[Any], Any], state: Any, slope: Any, size: Any) -> Any:
        """Return the next state, its slope and its error, for any arrays that have operators."""
        slopes = [slope]

        def change(shares: Sequence[float]) -> Any:
            first, *rest = (share * k for share, k in zip(shares, slopes, strict=True) if share)
            return size * sum(rest, first)

        for shares in self.stages:
            moved = state + change(shares)
            slopes.append(field(moved))
        return moved, slopes[-1], change(self.errors)


@dataclass(frozen=True, kw_only=True)
class Hmc(ResearchJob):
    """One chain over a negative-binomial regression of `batch_size` counts, with a normal prior.

    A position is the coefficients, then the log of the dispersion. A step is one transition. Its
    batch is a momentum and the log of a uniform draw, and its result is the new potential energy.
    """

    features: int = 10
    leaps: int = 16
    leap_size: float = 0.01

    def draw_weights(self, draw: Initialiser) -> tuple[np.ndarray, ...]:
        """Return the first position, the features and the counts."""
        x = draw.normal(self.batch_size, self.features)
        coefficients = draw.normal(self.features, fan_in=self.features)
        counts = draw.random.negative_binomial(3, 3 / (3 + np.exp(x @ coefficients)))
        return np.zeros(self.features + 1, np.float32), x, counts.astype(np.float32)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        return normal(random, self.features + 1), np.array(-random.exponential(), np.float32)


@dataclass(frozen=True, kw_only=True)
class Muon(Classifier):
    """`torch.optim.Muon`'s formula and defaults for the matrices, and AdamW for the biases."""

    is_bfloat16: bool = False
    """Whether we and JAX iterate on bfloat16 factors too, as the stock PyTorch always does."""

    momentum = 0.95
    iterations = 5
    coefficients = (3.4445, -4.775, 2.0315)
    epsilon = 1e-7

    @property
    def contenders(self) -> Mapping[str, str]:
        if self.is_bfloat16:
            plain = replace(self, name="muon", is_bfloat16=False).contenders
            return {name: path for name, path in plain.items() if name != TORCH_FLOAT32}
        stock = super().contenders
        return {
            TORCH_EAGER: stock[TORCH_EAGER],
            TORCH_FLOAT32: "torch.research.muon:Float32",
            **stock,
        }


@dataclass(frozen=True, kw_only=True)
class Shampoo(Classifier):
    """`plugins_contrib.Shampoo`'s formula and defaults, with no weight decay."""

    precondition_every: int = 10

    beta = 0.99
    epsilon = 1e-6


@dataclass(frozen=True, kw_only=True)
class Fourier(ResearchJob):
    """A Fourier neural operator, which learns a running sum from `(value, place)` at each point.

    A layer is GELU of a dense layer plus a complex product on each of the lowest `modes`.
    """

    points: int = 256
    width: int = 32
    modes: int = 12
    layers: int = 4

    def draw_weights(self, draw: Initialiser) -> dict[str, Any]:
        """A layer's `spectral` weight is complex, and shaped (modes, inputs, outputs)."""

        def spectral() -> np.ndarray:
            real, imaginary = draw.normal(2, self.modes, *[self.width] * 2, fan_in=2 * self.width)
            return real + 1j * imaginary

        return {
            "lift": draw.dense(2, self.width),
            "spectral": [spectral() for _ in range(self.layers)],
            "pointwise": draw.perceptron(*[self.width] * (self.layers + 1)),
            "head": draw.dense(self.width, 1),
        }

    def draw_batch(self, random: np.random.Generator) -> Batch:
        values = normal(random, self.batch_size, self.points, 1)
        places = np.linspace(0, 1, self.points, dtype=np.float32)[:, None]
        x = np.concatenate(np.broadcast_arrays(values, places), axis=-1)
        return x, values.cumsum(1) * self.points**-0.5


@dataclass(frozen=True, kw_only=True)
class GaussianProcess(ResearchJob):
    """The logs of an RBF kernel's length, its variance and the noise's, on `batch_size` points.

    The loss is the negative log marginal likelihood, less its constant. A batch is empty.
    """

    features: int = 4

    def draw_weights(self, draw: Initialiser) -> tuple[np.ndarray, ...]:
        """Return the three logs, the points' squared distances, and their values as a column."""
        x = draw.random.uniform(-1, 1, (self.batch_size, self.features)).astype(np.float32)
        y = np.sin(3 * x).sum(1, keepdims=True) + 0.3 * draw.normal(self.batch_size, 1)
        return np.zeros(3, np.float32), np.square(x[:, None] - x).sum(-1), y

    def draw_batch(self, random: np.random.Generator) -> Batch:
        return (), ()


_MUON = Muon(
    name="muon", widths=(128, 256, 256), classes=10, batch_size=128, steps=600, learning_rate=0.02
)
RESEARCH_JOBS: dict[str, ResearchJob] = {
    job.name: job
    for job in (
        PerExample(name="per_example", classes=10, batch_size=64, steps=200),
        Ensemble(name="ensemble", widths=(30, 64, 64), classes=3, batch_size=64, steps=2500),
        Maml(name="maml", batch_size=25, steps=3500),
        Ode(name="ode", batch_size=64, steps=2000),
        Hmc(name="hmc", batch_size=1000, steps=5000),
        _MUON,
        replace(_MUON, name="muon_bfloat16", is_bfloat16=True),
        Shampoo(
            name="shampoo",
            widths=(128, 256, 256),
            classes=10,
            batch_size=128,
            steps=600,
            # Past the second time that the roots are taken.
            checked_steps=13,
        ),
        Fourier(name="fourier", batch_size=16, steps=450, lead=1),
        GaussianProcess(
            name="gaussian_process", batch_size=500, steps=200, learning_rate=0.02, lead=1
        ),
    )
}
