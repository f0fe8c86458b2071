"""Transformers on eager PyTorch, with its default attention and fused AdamW."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch._dynamo  # The first optimizer would import it, and imports are not to be timed.
from torch import Tensor, nn
from transformers import (
    BertForSequenceClassification,
    BertModel,
    LlamaForCausalLM,
    ResNetForImageClassification,
)

from benchmarks.contenders.torch.predict import for_inference
from benchmarks.harness.calling import Call
from benchmarks.tasks.pretrained import LORA_ALPHA, LORA_RANK, Forward, Generation, HubJob
from benchmarks.tasks.workloads import WEIGHT_DECAY


class FirstOutput(nn.Module):
    def __init__(self, task: Forward) -> None:
        super().__init__()
        kind = ResNetForImageClassification if len(task.shape) == 4 else BertModel
        self.model = kind.from_pretrained(task.model)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def module_and_inputs(task: Forward) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return for_inference(FirstOutput(task)), tuple(map(torch.from_numpy, task.inputs()))


def forward(task: Forward) -> Call:
    model, inputs = module_and_inputs(task)
    if len(task.shape) == 4:
        model, *inputs = (each.to(memory_format=torch.channels_last) for each in (model, *inputs))
    return partial(model, *inputs)


def generate(task: Generation) -> Call:
    dtype = torch.float32 if task.precision == "float32" else torch.bfloat16
    model = for_inference(LlamaForCausalLM.from_pretrained(task.model, dtype=dtype))
    model.generation_config.eos_token_id = None
    return partial(model.generate, torch.from_numpy(task.tokens()), max_new_tokens=task.new)


def tensors(job: HubJob) -> list[tuple[Tensor, ...]]:
    return [tuple(map(torch.from_numpy, batch)) for batch in job.batches()]


def embed(job: HubJob) -> Call:
    def run(batches: list[Any]) -> Tensor:
        model, found = for_inference(BertModel.from_pretrained(job.model)), []
        for tokens, mask, _ in batches:
            kept = mask[..., None].float()
            found.append((model(tokens, attention_mask=mask)[0] * kept).sum(1) / kept.sum(1))
        return torch.cat(found)

    return partial(run, tensors(job))


def first_losses(model: nn.Module, losses: Any) -> np.ndarray:
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer, found = torch.optim.AdamW(trained, 2e-5, weight_decay=WEIGHT_DECAY, fused=True), []
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return np.array(found[:3])


def fine_tune(job: HubJob) -> Call:
    rates = ("hidden_dropout_prob", "attention_probs_dropout_prob") * (job.dropout is not None)

    def run(batches: list[Any]) -> np.ndarray:
        settings = dict.fromkeys(rates, job.dropout) | {"num_labels": job.classes}
        model = BertForSequenceClassification.from_pretrained(job.model, **settings)
        head = model.classifier
        head.weight.data.copy_(torch.from_numpy(job.new_weight(head.in_features, job.classes).T))
        return first_losses(model, (model(x, mask, labels=y).loss for x, mask, y in batches))

    return partial(run, tensors(job))


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, job: HubJob) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.from_numpy(job.new_weight(base.in_features, LORA_RANK)))
        self.up = nn.Parameter(torch.zeros(LORA_RANK, base.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.down @ self.up * (LORA_ALPHA / LORA_RANK)


def lora(job: HubJob) -> Call:
    def run(batches: list[Any]) -> np.ndarray:
        model = LlamaForCausalLM.from_pretrained(job.model, dtype=torch.float32, use_cache=False)
        for block in model.requires_grad_(False).model.layers:
            for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
                setattr(block.self_attn, name, Adapted(getattr(block.self_attn, name), job))

        def loss(tokens: Tensor, mask: Tensor) -> Tensor:
            logits = model(tokens[:, :-1], attention_mask=mask[:, :-1]).logits
            following = torch.where(mask[:, 1:], tokens[:, 1:], -100)
            return nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten())

        return first_losses(model, (loss(tokens, mask) for tokens, mask, _ in batches))

    return partial(run, tensors(job))
