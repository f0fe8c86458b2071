"""timm's ResNets and ViTs. Their config has only a name, which stands for the whole design."""

import re
from collections.abc import Mapping
from typing import Any

from dlplugins import ArgumentError, UnsupportedError
from plugins_contrib.pretrained.families.family import Plan, under
from plugins_contrib.pretrained.model import Recipe, Request
from plugins_contrib.pretrained.settings import Settings
from plugins_contrib.pretrained.tensors import Layout
from plugins_contrib.pretrained.transformer import Design, even_heads
from plugins_contrib.pretrained.vision import ResNet, ResNetDesign, VisionTransformer

_DEPTHS = {
    "10": (1, 1, 1, 1),
    "14": (1, 1, 1, 1),
    "18": (2, 2, 2, 2),
    "26": (2, 2, 2, 2),
    "34": (3, 4, 6, 3),
    "50": (3, 4, 6, 3),
    "101": (3, 4, 23, 3),
    "152": (3, 8, 36, 3),
    "200": (3, 24, 36, 3),
}
_WITHOUT_BOTTLENECKS = ("10", "18", "34")
_STEMS = {"": (64,), "c": (32, 32, 64), "d": (32, 32, 64), "s": (64, 64, 128), "t": (24, 32, 64)}
_RESNET = re.compile(
    rf"(?:resnet|wide_resnet|resnext)(?P<depth>{'|'.join(_DEPTHS)})(?P<stem>[cdst]?)"
    r"(?:_(?P<widening>2)|_(?P<groups>\d+)x(?P<group_width>\d+)d)?"
)
_VIT_SIZES = {
    "tiny": (12, 192, 3),
    "small": (12, 384, 6),
    "base": (12, 768, 12),
    "large": (24, 1024, 16),
}
"""Depth, width and heads."""
_VIT = re.compile(
    rf"(?:vit|deit)_(?P<size>{'|'.join(_VIT_SIZES)})_patch(?P<patch>\d+)_(?P<side>\d+)"
)
_VIT_BLOCK = {
    "attention_norm": "norm1",
    "attention.query": "attn.qkv",
    "attention.key": "attn.qkv",
    "attention.value": "attn.qkv",
    "attention.output": "attn.proj",
    "feed_norm": "norm2",
    "expand": "mlp.fc1",
    "contract": "mlp.fc2",
}
_VIT_NAMES = {
    "patches": "patch_embed.proj",
    "class_token": "cls_token",
    "positions": "pos_embed",
    "norm": "norm",
    "head.output": "head",
    **under("blocks.{}.", "blocks.{}.", _VIT_BLOCK),
}
_OF_CLASSES = "label_names", "label_descriptions", "label_offset", "labels", "id2label", "label2id"
_ARGUMENTS = "in_chans", "img_size", "num_classes", "global_pool"


def recipe_for(settings: Settings, request: Request) -> Recipe:
    if request.head not in (None, "image", "none") or (request.head == "none" and request.classes):
        raise ArgumentError(f"An image model has no {request.head!r} head with classes.")
    name, config = str(settings.get("architecture")).partition(".")[0], dict(settings.values)
    # Older configs have at their top what newer ones nest.
    nested = settings.within("pretrained_cfg") if "pretrained_cfg" in config else settings
    arguments = settings.within("model_args")
    arguments.require(**{x: None for x in arguments.values if x not in _ARGUMENTS})
    channels, *size = nested.counts("input_size", [3])
    channels = arguments.count("in_chans", channels)
    classes = int(settings.number("num_classes", nested.number("num_classes", 1000)))
    if is_head_new := request.classes is not None or request.head == "none":
        classes = request.classes or 0
        config = _with_classes(config, classes)
        if nested is not settings:  # timm discards a head whose size differs from the nested one.
            config["pretrained_cfg"] = _with_classes(nested.values, classes)
        if "num_classes" in arguments.values:
            config["model_args"] = _with_classes(arguments.values, classes)
    dropout = request.dropout or 0.0
    if match := _RESNET.fullmatch(name):
        pool, plan = "avg", _resnet(match, channels, classes, dropout)
    elif match := _VIT.fullmatch(name):
        is_fixed = len(size) == 2 and nested.flag("fixed_input_size", False)
        sides = Settings({"img_size": arguments.get("img_size", size if is_fixed else None)})
        shape = channels, sides.pair("img_size", int(match["side"]))
        pool, plan = "token", _vit(match, *shape, classes, dropout)
    else:
        raise UnsupportedError(
            f"timm's {name!r} is of a family that is not implemented. These are: ResNets, with "
            "their c, d, s, t, wide and ResNeXt forms, and plain ViTs and DeiTs."
        )
    for each in (settings, arguments):
        each.require(global_pool=pool)
    return Recipe(*plan, config, is_head_new)


def _with_classes(config: Mapping[str, Any], classes: int) -> dict[str, Any]:
    return {x: y for x, y in config.items() if x not in _OF_CLASSES} | {"num_classes": classes}


def _resnet(name: re.Match[str], channels: int, classes: int, dropout: float) -> Plan:
    groups, scales = int(name["groups"] or 1), (1, 2, 4, 8)
    inner = groups * int(name["group_width"] or 64) * int(name["widening"] or 1)
    is_basic = name["depth"] in _WITHOUT_BOTTLENECKS
    design = ResNetDesign(
        channels=channels,
        stem=_STEMS[name["stem"]],
        depths=_DEPTHS[name["depth"]],
        widths=tuple((64 if is_basic else 256) * scale for scale in scales),
        inner=None if is_basic else tuple(inner * scale for scale in scales),
        groups=groups,
        pools_shortcuts=name["stem"] in ("d", "t"),
        head_dropout=dropout,
    )
    stem = ["conv1.0", "conv1.1", "conv1.3", "conv1.4", "conv1.6"] if name["stem"] else ["conv1"]
    paths = (f"stem.{unit}.{part}" for unit in range(len(design.stem)) for part in ("conv", "norm"))
    names = dict(zip(paths, [*stem, "bn1"], strict=True)) | {"head.output": "fc"}
    first = int(design.pools_shortcuts)
    block = {"shortcut.conv": f"downsample.{first}", "shortcut.norm": f"downsample.{first + 1}"}
    for unit in range(3):
        block |= {f"units.{unit}.conv": f"conv{unit + 1}", f"units.{unit}.norm": f"bn{unit + 1}"}
    for stage, depth in enumerate(design.depths):
        for at in range(depth):
            names |= under(f"stages.{stage}.{at}.", f"layer{stage + 1}.{at}.", block)
    return lambda hp: ResNet(hp, design, classes, always_pools=True), Layout(names)


def _vit(
    name: re.Match[str], channels: int, size: tuple[int, int], classes: int, dropout: float
) -> Plan:
    (depth, width, heads), patch = _VIT_SIZES[name["size"]], int(name["patch"])
    sizes: dict[str, Any] = even_heads(width, heads)
    sizes |= {"output_dropout": dropout, "feed_dropout": dropout}
    design = Design(**sizes, depth=depth, hidden=4 * width, activation="gelu", eps=1e-6)
    shapes = channels, size, (patch, patch), classes
    return lambda hp: VisionTransformer(hp, design, *shapes, always_pools=True), Layout(_VIT_NAMES)
