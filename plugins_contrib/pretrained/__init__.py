"""Trained models from the Hugging Face Hub, or from a folder that Transformers or timm wrote."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np

from dlplugins import ArgumentError, Models, open_tensors
from plugins_contrib.lora import LoRA
from plugins_contrib.pretrained.families import recipe_for
from plugins_contrib.pretrained.folders import CONFIG, GENERATION_CONFIG, Folder
from plugins_contrib.pretrained.model import HEADS, Head, Request
from plugins_contrib.pretrained.tensors import load_into


class Pretrained(Models):
    """Loads BERT, RoBERTa, DistilBERT, GPT-2, Llama, ViT and ResNet models, ready to fine-tune.

    It reads only safetensors and JSON, and runs no code from a model's folder.
    """

    def pretrained(
        self,
        name: str | PathLike[str],
        *,
        revision: str | None = None,
        classes: int | Iterable[str] | None = None,
        head: Head | None = None,
        dropout: float | None = None,
        trainable: bool = True,
    ) -> Any:
        """The model in a folder, or with that name on the hub. `classes` gives it a new head.

        With `trainable=False`, all but a new head is frozen.
        """
        names = _names_in(classes)
        request = _checked(classes if names is None else len(names), head, dropout)
        folder = Folder(name, revision)
        recipe = recipe_for(folder.config(), request)
        with open_tensors(folder.weights()) as tensors:
            model = recipe.build(self)
            if not trainable or isinstance(self, LoRA):
                model.trainable = False  # Before loading, so that no float32 copy need be held.
            new, spare = load_into(model, tensors, recipe.layout, is_head_new=recipe.is_head_new)
        model.remember(recipe.layout, spare, _files(_named(recipe.config, names), folder), folder)
        for part in new:
            part.trainable = True
        self.adapt(model, new)
        return model


def _names_in(classes: Any) -> list[str] | None:
    return list(map(str, classes)) if np.ndim(classes) else None


def _named(config: Mapping[str, object], names: list[str] | None) -> Mapping[str, object]:
    if names is None:
        return config
    if "id2label" not in config:
        return {**config, "label_names": names}
    numbers = {name: number for number, name in enumerate(names)}
    return {**config, "id2label": {str(n): x for n, x in enumerate(names)}, "label2id": numbers}


def _files(config: Mapping[str, object], folder: Folder) -> dict[str, Mapping[str, Any]]:
    widened = {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
    found = {CONFIG: {**config, **widened}, GENERATION_CONFIG: folder.generation_config()}
    return {name: content for name, content in found.items() if content}


def _checked(classes: Any, head: Head | None, dropout: float | None) -> Request:
    is_count = hasattr(classes, "__index__") and not isinstance(classes, bool)
    if classes is not None and not (is_count and classes > 0):
        raise ArgumentError(f"`classes` is a list of names or a count from 1, not {classes!r}.")
    if head is not None and head not in HEADS:
        raise ArgumentError(f"`head` is one of {', '.join(map(repr, HEADS))}, and not {head!r}.")
    if dropout is not None and not 0 <= dropout <= 1:
        raise ArgumentError(f"`dropout` is a probability, and not {dropout!r}.")
    return Request(classes and int(classes), head, dropout)
