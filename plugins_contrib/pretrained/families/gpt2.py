"""GPT-2."""

from collections.abc import Callable
from functools import partial

from dlplugins import nn
from plugins_contrib.pretrained.families.family import Family, Names, Plan, Task, under
from plugins_contrib.pretrained.heads import Classifier, Vocabulary
from plugins_contrib.pretrained.model import Head
from plugins_contrib.pretrained.settings import Settings
from plugins_contrib.pretrained.tensors import Layout
from plugins_contrib.pretrained.text import Lexicon, TextModel
from plugins_contrib.pretrained.transformer import Design, even_heads

_BLOCK = {
    "attention_norm": "ln_1",
    "attention.query": "attn.c_attn",
    "attention.key": "attn.c_attn",
    "attention.value": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "feed_norm": "ln_2",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
}
_BODY = {"tokens": "wte", "positions": "wpe", "norm": "ln_f"} | under("blocks.{}.", "h.{}.", _BLOCK)
_HEADS: dict[Head, Names] = {
    "none": {},
    "next-word": {"head.output": "lm_head"},
    "sequence": {"head.output": "score"},
    "token": {"head.output": "classifier"},
}


def _plan(settings: Settings, task: Task) -> Plan:
    settings.require(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    width, dropout = settings.count("n_embd", 768), settings.dropout("resid_pdrop", 0.1)
    design = Design(
        **even_heads(width, settings.count("n_head", 12)),
        depth=settings.count("n_layer", 12),
        hidden=settings.count("n_inner", 4 * width),
        activation=settings.activation("activation_function", "gelu_new"),
        eps=settings.number("layer_norm_epsilon", 1e-5),
        causal=True,
        scale=None if settings.flag("scale_attn_weights", True) else 1.0,
        embedding_dropout=settings.dropout("embd_pdrop", 0.1),
        attention_dropout=settings.dropout("attn_pdrop", 0.1),
        output_dropout=dropout,
        feed_dropout=dropout,
    )
    lexicon = Lexicon(
        tokens=settings.count("vocab_size", 50257),
        positions=settings.count("n_positions", 1024),
        pad=settings.token("pad_token_id", None),
        is_pad_fixed=False,
    )
    is_tied = settings.flag("tie_word_embeddings", True)
    layout = Layout(
        under("", "transformer.", _BODY) | dict(_HEADS[task.head]),
        "transformer.",
        tied={"lm_head.weight": "transformer.wte.weight"} if is_tied else {},
        derived=("*.attn.bias", "*.attn.masked_bias"),
        inputs_first=("transformer.h.*",),
    )
    return decoder(design, lexicon, settings, task, is_tied), layout


def decoder(
    design: Design, lexicon: Lexicon, settings: Settings, task: Task, is_tied: bool
) -> Callable[..., TextModel]:
    """Causal models of all families have the same heads."""
    settings.require(is_causal=True)
    classify = partial(Classifier, width=design.width, classes=task.classes)
    p = settings.dropout("classifier_dropout", settings.number("hidden_dropout", 0.1))
    has_bias = settings.flag("token_classification_bias", True)
    heads: dict[Head, Callable[..., nn.Model]] = {
        "next-word": lambda hp: Vocabulary(hp, design, lexicon.tokens, is_tied),
        "sequence": partial(classify, bias=False),
        "token": partial(classify, dropout=p, bias=has_bias),
    }
    return partial(TextModel, design, lexicon, task.head, heads.get(task.head))


GPT2 = Family("GPT2", _HEADS, _plan)
