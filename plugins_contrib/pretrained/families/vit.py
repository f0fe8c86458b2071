"""Transformers' ViT."""

from plugins_contrib.pretrained.families.family import Family, Names, Plan, Task, under
from plugins_contrib.pretrained.model import Head
from plugins_contrib.pretrained.settings import Settings
from plugins_contrib.pretrained.tensors import Layout
from plugins_contrib.pretrained.transformer import Design, even_heads
from plugins_contrib.pretrained.vision import VisionTransformer

_BLOCK = {
    "attention_norm": "layernorm_before",
    "attention.query": "attention.attention.query",
    "attention.key": "attention.attention.key",
    "attention.value": "attention.attention.value",
    "attention.output": "attention.output.dense",
    "feed_norm": "layernorm_after",
    "expand": "intermediate.dense",
    "contract": "output.dense",
}
_BODY = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "norm": "layernorm",
    **under("blocks.{}.", "encoder.layer.{}.", _BLOCK),
}
_HEADS: dict[Head, Names] = {"none": {}, "image": {"head.output": "classifier"}}


def _plan(settings: Settings, task: Task) -> Plan:
    dropout = settings.dropout("hidden_dropout_prob", 0.0)
    design = Design(
        **even_heads(settings.count("hidden_size", 768), settings.count("num_attention_heads", 12)),
        depth=settings.count("num_hidden_layers", 12),
        hidden=settings.count("intermediate_size", 3072),
        activation=settings.activation("hidden_act", "gelu"),
        eps=settings.number("layer_norm_eps", 1e-12),
        projection_bias=settings.flag("qkv_bias", True),
        embedding_dropout=dropout,
        attention_dropout=settings.dropout("attention_probs_dropout_prob", 0.0),
        output_dropout=dropout,
        feed_dropout=dropout,
    )
    channels = settings.count("num_channels", 3)
    size, patch = settings.pair("image_size", 224), settings.pair("patch_size", 16)
    names = under("", "vit.", _BODY) | dict(_HEADS[task.head])
    return (
        lambda hp: VisionTransformer(hp, design, channels, size, patch, task.classes),
        Layout(names, "vit.", spare=("vit.pooler.*", "vit.embeddings.mask_token")),
    )


VIT = Family("ViT", _HEADS, _plan)
