"""Measure what lower precision costs in accuracy and on AVX2, and what it saves in memory."""

import multiprocessing
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from benchmarks.harness.command import add_cases, show_heading
from benchmarks.harness.markdown import duration, mebibytes, show, table, yes_or_no
from benchmarks.harness.report import Row
from benchmarks.tasks.pretrained import FORWARDS, GENERATIONS, MINILM, SMOLLM
from benchmarks.tasks.workloads import WORKLOADS

GPT2 = "openai-community/gpt2"
NARROW = ("bfloat16", "int8")
# The GAN has no score.
EXAMPLES = ("digits", "mnist_cnn", "fine_tune", "seq2seq", "characters", "vae", "pinn")


def call(function: str, *arguments: object) -> Any:
    os.environ["DLPLUGINS_CACHE_DIR"] = ""
    return resolve_name(f"benchmarks.contenders.dlplugins.rounding:{function}")(*arguments)


def in_new_process(function: str, *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(call, (function, *arguments))


def examples() -> Iterator[Row]:
    yield "Example", "float32", "bfloat16", "Change", "Within 1%"
    for name in EXAMPLES:
        exact, mixed = (in_new_process("example_results", name, x) for x in ("float32", "bfloat16"))
        for title, result in exact.items():
            change = mixed[title] / result - 1
            figures = f"{result:.4g}", f"{mixed[title]:.4g}", f"{change:+.2%}"
            yield title, *figures, yes_or_no(abs(change) < 0.01)


def embeddings() -> Iterator[Row]:
    yield "Precision", "Mean cosine with float32", "Least", "At least 0.995"
    exact = in_new_process("embeddings", MINILM, "float32")
    for precision in NARROW:
        cosines = (exact * in_new_process("embeddings", MINILM, precision)).sum(1)
        least = cosines.min()
        yield precision, f"{cosines.mean():.5f}", f"{least:.5f}", yes_or_no(least >= 0.995)


def perplexity() -> Iterator[Row]:
    yield "Model", "Precision", "float32's", "Its own", "Rise", "Under 2%"
    for name in (GPT2, SMOLLM):
        exact = in_new_process("perplexity", name, "float32")
        for precision in NARROW:
            rise = (own := in_new_process("perplexity", name, precision)) / exact - 1
            yield (
                name,
                precision,
                f"{exact:.2f}",
                f"{own:.2f}",
                f"{rise:+.2%}",
                yes_or_no(rise < 0.02),
            )


def memory() -> Iterator[Row]:
    yield "Model", "Precision", "Weights", "Peak added by loading", "And by a prediction"
    for name in (GPT2, SMOLLM):
        for precision in ("float32", *NARROW):
            yield name, precision, *map(mebibytes, in_new_process("memory", name, precision))


def avx2() -> Iterator[Row]:
    yield "Task", "Precision", "float32's time", "Its own", "Change", "At most 10% slower"
    predictions = [*FORWARDS["minilm"], GENERATIONS[0]]
    for task in (*WORKLOADS.values(), *FORWARDS["resnet50"], *predictions):
        exact = in_new_process("seconds_on_avx2", task, "float32")
        for precision in NARROW[: 1 + (task in predictions)]:
            change = (own := in_new_process("seconds_on_avx2", task, precision)) / exact - 1
            times = duration(exact), duration(own), f"{change:+.0%}"
            yield task.name, precision, *times, yes_or_no(change <= 0.1)


CASES = {case.__name__: case for case in (examples, embeddings, perplexity, memory, avx2)}


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, CASES)


def run(arguments: Namespace) -> int:
    show_heading("The price of lower precision")
    for name in arguments.cases:
        header, *rows = CASES[name]()
        show(f"## {name}", table(header, rows))
    return 0
