"""Finds the family of a config.json, and the head that it names."""

from collections.abc import Mapping
from typing import Any

from dlplugins import ArgumentError, UnsupportedError
from plugins_contrib.pretrained.families import bert, gpt2, llama, resnet, timm, vit
from plugins_contrib.pretrained.families.family import Family, Task
from plugins_contrib.pretrained.model import Head, Recipe, Request
from plugins_contrib.pretrained.settings import Settings

FAMILIES: dict[str, Family] = {
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.ROBERTA._replace(title="XLMRoberta"),
    "camembert": bert.ROBERTA._replace(title="Camembert"),
    "distilbert": bert.DISTILBERT,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "vit": vit.VIT,
    "resnet": resnet.RESNET,
}
_ENDINGS: dict[str, Head] = {
    "Model": "none",
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForMaskedLM": "masked-word",
    "ForPreTraining": "masked-word",
    "ForCausalLM": "next-word",
    "LMHeadModel": "next-word",
    "ForImageClassification": "image",
}
_HEADS_BY_CLASS = {
    (family.title + ending).lower(): head
    for family in FAMILIES.values()
    for ending, head in _ENDINGS.items()
}
"""Configs often name a class of a kindred family, or spell it in another case."""
_CLASSIFYING: tuple[Head, ...] = ("sequence", "image", "token")
_OF_CLASSES = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


def recipe_for(config: Mapping[str, Any], request: Request) -> Recipe:
    settings = Settings(config, request.dropout)
    if "architecture" in config and config.get("model_type") in (None, "timm_wrapper"):
        return timm.recipe_for(settings, request)
    if any("Model" in name or "Config" in name for name in settings.within("auto_map").values):
        raise UnsupportedError(
            "The model has code of its own, which `auto_map` names, and which is never run."
        )
    kind = config.get("model_type")
    if not (isinstance(kind, str) and kind in FAMILIES):
        raise UnsupportedError(
            f"The model's family, {kind!r}, is not implemented. These are: {', '.join(FAMILIES)}, "
            "and timm's ResNets and ViTs."
        )
    settings.require(quantization_config=None, pruned_heads={})
    family = FAMILIES[kind]
    given = _head_in_file(family, settings, request)
    head = _head_to_make(family, given, request)
    is_head_new = request.classes is not None or request.head == "none"
    counted = settings.count("num_labels", settings.count("_num_labels", 2))
    labels = len(settings.within("id2label").values) or counted
    task = Task(head, (request.classes or labels) * (head in _CLASSIFYING))
    saved = {x: y for x, y in config.items() if not (is_head_new and x in _OF_CLASSES)}
    if task.classes and not saved.get("id2label"):
        saved["id2label"] = {str(number): f"LABEL_{number}" for number in range(task.classes)}
    if head != given:
        title = family.title + next(end for end, each in _ENDINGS.items() if each == head)
        saved["architectures"] = [title.replace("GPT2ForCausalLM", "GPT2LMHeadModel")]
    return Recipe(*family.plan(settings, task), saved, is_head_new)


def _head_in_file(family: Family, settings: Settings, request: Request) -> Head | None:
    named = settings.get("architectures") or [f"{family.title}Model"]
    name = str(named[0] if isinstance(named, list) else named)
    head = _HEADS_BY_CLASS.get(name.lower())
    if head not in family.heads and request.head is None and request.classes is None:
        raise UnsupportedError(
            f"The head of `{name}` is not implemented. Pass `classes=` for a new head, or "
            '`head="none"` for the hidden states.'
        )
    return head if head in family.heads else None


def _head_to_make(family: Family, given: Head | None, request: Request) -> Head:
    classifying = [head for head in (given, *_CLASSIFYING) if head in family.heads]
    usual = next(head for head in classifying if head in _CLASSIFYING) if request.classes else given
    head = request.head or usual
    if head is None or head not in family.heads:
        raise ArgumentError(f"{family.title} has no {head!r} head, but {', '.join(family.heads)}.")
    if request.classes and head not in _CLASSIFYING:
        raise ArgumentError(f"`head={head!r}` has no `classes`.")
    if given in _CLASSIFYING and head in _CLASSIFYING and head != given and not request.classes:
        raise ArgumentError(f"The file has no {head!r} head. Pass `classes=` for a new one.")
    return head
