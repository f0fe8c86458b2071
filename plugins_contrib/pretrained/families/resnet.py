"""Transformers' ResNet."""

from dlplugins import CheckpointError
from plugins_contrib.pretrained.families.family import Family, Names, Plan, Task, under
from plugins_contrib.pretrained.model import Head
from plugins_contrib.pretrained.settings import Settings
from plugins_contrib.pretrained.tensors import Layout
from plugins_contrib.pretrained.vision import ResNet, ResNetDesign

_UNIT = {"conv": "convolution", "norm": "normalization"}
_BLOCK = under("units.{}.", "layer.{}.", _UNIT) | under("shortcut.", "shortcut.", _UNIT)
_BODY = {
    **under("stem.0.", "embedder.embedder.", _UNIT),
    **under("stages.{}.{}.", "encoder.stages.{}.layers.{}.", _BLOCK),
}
_HEADS: dict[Head, Names] = {"none": {}, "image": {"head.output": "classifier.1"}}


def _plan(settings: Settings, task: Task) -> Plan:
    widths, depths = settings.counts("hidden_sizes"), settings.counts("depths")
    if len(widths) != len(depths):
        raise CheckpointError("In config.json, `hidden_sizes` and `depths` differ in length.")
    is_basic = settings.choice("layer_type", ("basic", "bottleneck"), "bottleneck") == "basic"
    design = ResNetDesign(
        channels=settings.count("num_channels", 3),
        stem=(settings.count("embedding_size", 64),),
        depths=tuple(depths),
        widths=tuple(widths),
        inner=None if is_basic else tuple(width // 4 for width in widths),
        activation=settings.choice("hidden_act", ["relu"], "relu"),
        first_stride=1 + settings.flag("downsample_in_first_stage", False),
        strides_early=settings.flag("downsample_in_bottleneck", False),
        head_dropout=settings.given_dropout or 0.0,
    )
    layout = Layout(under("", "resnet.", _BODY) | dict(_HEADS[task.head]), "resnet.")
    return lambda hp: ResNet(hp, design, task.classes), layout


RESNET = Family("ResNet", _HEADS, _plan)
