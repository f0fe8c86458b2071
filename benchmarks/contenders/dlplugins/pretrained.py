"""dlplugins on models from the hub."""

from functools import partial
from typing import Any

import huggingface_hub.file_download  # noqa: F401  Imports are not to be timed.
import numpy as np

from benchmarks.contenders.dlplugins.parts import PLUGINS_FOR, make_context
from benchmarks.harness.calling import Call
from benchmarks.tasks.pretrained import LORA_ALPHA, LORA_RANK, Forward, Generation, HubJob
from benchmarks.tasks.workloads import WEIGHT_DECAY
from dlplugins import nn, symbolic
from plugins_contrib import AdamW, LoRA, Pretrained


def context(*plugins: type, **settings: Any) -> Any:
    hp = make_context(AdamW, Pretrained, *plugins, weight_decay=WEIGHT_DECAY, **settings)
    hp.learning_rate = 2e-5
    return hp


def frozen_model(task: Forward | Generation) -> Any:
    return context(*PLUGINS_FOR[task.precision]).pretrained(task.model, trainable=False)


def forward(task: Forward) -> Call:
    model = frozen_model(task)
    return partial(symbolic(lambda *inputs: model(*inputs)).compile(), *task.inputs())


def generate(task: Generation) -> Call:
    model = frozen_model(task)
    return partial(model.generate, task.tokens(), max_new_tokens=task.new, stop_tokens=())


def embed(job: HubJob) -> Call:
    def run(batches: list[Any]) -> np.ndarray:
        model, found = context().pretrained(job.model), []
        for tokens, mask, _ in batches:
            kept = mask[..., None].astype(np.float32)
            found.append(((model(tokens, mask) * kept).sum(1) / kept.sum(1)).predict())
        return np.concatenate(found)

    return partial(run, job.batches())


def fine_tune(job: HubJob) -> Call:
    def run(batches: list[Any]) -> np.ndarray:
        model = context().pretrained(job.model, classes=job.classes, dropout=job.dropout)
        model.head.output.weight.data = job.new_weight(*model.head.output.weight.shape)
        return np.array([nn.cross_entropy(model(x, mask), y).train() for x, mask, y in batches][:3])

    return partial(run, job.batches())


def lora(job: HubJob) -> Call:
    def run(batches: list[Any]) -> np.ndarray:
        settings = {"lora_rank": LORA_RANK, "lora_alpha": LORA_ALPHA}
        model = context(LoRA, lora_targets=["*attention*"], **settings).pretrained(job.model)
        for path, weight in model.weights().items():
            if path.endswith("lora_down"):
                weight.data = job.new_weight(*weight.shape)
        losses = []
        for tokens, mask, _ in batches:
            following = np.where(mask[:, 1:], tokens[:, 1:], -100)
            logits = model(tokens[:, :-1], mask[:, :-1])
            losses.append(nn.cross_entropy(logits, following).train())
        return np.array(losses[:3])

    return partial(run, job.batches())
