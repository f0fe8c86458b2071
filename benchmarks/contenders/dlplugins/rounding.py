"""What `MixedPrecision` and `Quantized` do to results, to memory and to older processors."""

import contextlib
import resource
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
from tokenizers import Tokenizer

import dlplugins
from benchmarks.contenders import COMPILED
from benchmarks.contenders.dlplugins.parts import PLUGINS_FOR
from benchmarks.contenders.dlplugins.pretrained import context
from benchmarks.harness.trial import Pace, Precision, Task
from dlplugins import nn
from dlplugins.backends.cpu import plan, target

EXAMPLES = Path(__file__).parents[3] / "examples"
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
"""Python's language reference."""
WINDOWS, WINDOW, SENTENCES = 16, 256, 200


def example_results(name: str, precision: Precision) -> dict[str, float]:
    """What its `main` returns, with the plugin in every context."""
    factory, plugins = dlplugins.Factory, PLUGINS_FOR[precision]
    with (
        TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(sys.stderr),
        mock.patch.object(dlplugins, "Factory", lambda *own: factory(*own, *plugins)),
    ):
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    if isinstance(result, dict):
        return {
            f"{name}, {getattr(kind, '__name__', kind)}": float(x) for kind, x in result.items()
        }
    return {name: float(result)}


def frozen(name: str, precision: Precision) -> nn.Model:
    return context(*PLUGINS_FOR[precision], machine="native").pretrained(name, trainable=False)


def embeddings(name: str, precision: Precision) -> np.ndarray:
    """Of sentences: the mean over each one's tokens, of length 1."""
    sentences, tokenizer = TEXT.split(". "), Tokenizer.from_pretrained(name)
    tokenizer.enable_truncation(64)
    tokenizer.enable_padding(length=64)
    encoded = tokenizer.encode_batch(sentences[:: len(sentences) // SENTENCES][:SENTENCES])
    tokens, mask = (
        np.array([getattr(x, part) for x in encoded]) for part in ("ids", "attention_mask")
    )
    sums = (frozen(name, precision)(tokens, mask).predict() * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def perplexity(name: str, precision: Precision) -> float:
    tokens, model = (
        np.array(Tokenizer.from_pretrained(name).encode(TEXT).ids),
        frozen(name, precision),
    )
    starts = np.linspace(0, len(tokens) - WINDOW - 1, WINDOWS, dtype=int)
    windows = (tokens[None, start : start + WINDOW + 1] for start in starts)
    losses = [nn.cross_entropy(model(each[:, :-1]), each[:, 1:]).predict() for each in windows]
    return float(np.exp(np.mean(losses)))


def memory(name: str, precision: Precision) -> tuple[int, int, int]:
    """The bytes of its weights; what loading adds to the peak; and the same after a prediction."""

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    before, model = peak(), frozen(name, precision)
    loading = peak() - before
    model(np.arange(16)[None]).predict()
    return sum(weight.nbytes for weight in model.weights().values()), loading, peak() - before


def seconds_on_avx2(task: Task, precision: Precision) -> float:
    older = target.host()._replace(cpu="haswell", features="", vector_bytes=32, registers=16)
    with mock.patch.object(plan, "host", lambda: older):
        trial = replace(task, precision=precision).trial(COMPILED)
        trial.start()
        return median(trial.time_turn(Pace()) for _ in range(3))
