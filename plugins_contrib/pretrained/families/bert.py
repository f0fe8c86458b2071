"""BERT, RoBERTa and DistilBERT."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dlplugins import nn
from plugins_contrib.pretrained.families.family import Family, Names, Plan, Task, under
from plugins_contrib.pretrained.heads import Classifier, Vocabulary
from plugins_contrib.pretrained.model import Head
from plugins_contrib.pretrained.settings import Settings
from plugins_contrib.pretrained.tensors import Layout
from plugins_contrib.pretrained.text import Lexicon, TextModel
from plugins_contrib.pretrained.transformer import Design, even_heads

_EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_BLOCK = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "feed_norm": "output.LayerNorm",
}
_DISTILLED_BLOCK = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "expand": "ffn.lin1",
    "contract": "ffn.lin2",
    "feed_norm": "output_layer_norm",
}


def _heads(sequence: tuple[str, str], masked: tuple[str, str, str, str]) -> dict[Head, Names]:
    parts = "head.transform", "head.norm", "head.output", "head.bias"
    return {
        "none": {},
        "sequence": dict(zip(("head.pooler", "head.output"), sequence, strict=True)),
        "token": {"head.output": "classifier"},
        "masked-word": dict(zip(parts, masked, strict=True)),
    }


_BERT_HEADS = _heads(
    ("bert.pooler.dense", "classifier"),
    (
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions.bias",
    ),
)
_ROBERTA_HEADS = _heads(
    ("classifier.dense", "classifier.out_proj"),
    ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"),
)
_DISTILLED_HEADS = _heads(
    ("pre_classifier", "classifier"),
    ("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"),
)


def _layout(prefix: str, blocks: Names, head: Names, is_tied: bool) -> Layout:
    names = under("", prefix, {**_EMBEDDINGS, **blocks}) | dict(head)
    layout = Layout(names, prefix, spare=(f"{prefix}pooler.*", "cls.seq_relationship.*"))
    if "head.bias" not in head:
        return layout
    weight, bias = (f"{head['head.output']}.{leaf}" for leaf in ("weight", "bias"))
    if is_tied:
        return replace(layout, tied={weight: f"{names['tokens']}.weight", bias: head["head.bias"]})
    shared = head["head.bias"]  # Newer files have one for the output layer too, and use that.
    names, spare = names | {"head.bias": bias}, (*layout.spare, shared)
    return replace(layout, names=names, spare=spare, stand_ins={bias: shared})


def _plan(prefix: str, names: dict[Head, Names], settings: Settings, task: Task) -> Plan:
    settings.require(position_embedding_type="absolute", add_cross_attention=False)
    settings.require(is_decoder=False, is_causal=False)
    is_roberta, dropout = prefix == "roberta.", settings.dropout("hidden_dropout_prob", 0.1)
    design = Design(
        **even_heads(settings.count("hidden_size", 768), settings.count("num_attention_heads", 12)),
        depth=settings.count("num_hidden_layers", 12),
        hidden=settings.count("intermediate_size", 3072),
        activation=settings.activation("hidden_act", "gelu"),
        eps=settings.number("layer_norm_eps", 1e-12),
        norm_first=False,
        embedding_dropout=dropout,
        attention_dropout=settings.dropout("attention_probs_dropout_prob", 0.1),
        output_dropout=dropout,
        feed_dropout=dropout,
    )
    lexicon = Lexicon(
        tokens=settings.count("vocab_size"),
        positions=settings.count("max_position_embeddings", 512),
        token_types=settings.count("type_vocab_size", 2),
        pad=settings.token("pad_token_id", int(is_roberta)),
        counts_from_pad=is_roberta,
    )
    is_tied = settings.flag("tie_word_embeddings", True)
    p = settings.dropout("classifier_dropout", dropout)
    classify = partial(Classifier, width=design.width, classes=task.classes, dropout=p)
    activation = "gelu" if is_roberta else design.activation
    heads: dict[Head, Callable[..., nn.Model]] = {
        "sequence": partial(classify, activation="tanh", pooler_dropout=p * is_roberta),
        "token": classify,
        "masked-word": lambda hp: Vocabulary(hp, design, lexicon.tokens, is_tied, activation),
    }
    blocks = under("blocks.{}.", "encoder.layer.{}.", _BLOCK)
    layout = _layout(prefix, blocks, names[task.head], is_tied)
    return partial(TextModel, design, lexicon, task.head, heads.get(task.head)), layout


def _distilled_plan(settings: Settings, task: Task) -> Plan:
    dropout = settings.dropout("dropout", 0.1)
    design = Design(
        **even_heads(settings.count("dim", 768), settings.count("n_heads", 12)),
        depth=settings.count("n_layers", 6),
        hidden=settings.count("hidden_dim", 3072),
        activation=settings.activation("activation", "gelu"),
        eps=1e-12,
        norm_first=False,
        embedding_dropout=dropout,
        attention_dropout=settings.dropout("attention_dropout", 0.1),
        feed_dropout=dropout,
    )
    lexicon = Lexicon(
        tokens=settings.count("vocab_size"),
        positions=settings.count("max_position_embeddings", 512),
        pad=settings.token("pad_token_id", 0),
    )
    is_tied = settings.flag("tie_word_embeddings", True)
    p = settings.dropout("seq_classif_dropout", 0.2)
    classify = partial(Classifier, width=design.width, classes=task.classes)
    heads: dict[Head, Callable[..., nn.Model]] = {
        "sequence": partial(classify, activation="relu", dropout=p),
        "token": partial(classify, dropout=dropout),
        "masked-word": lambda hp: Vocabulary(
            hp, design, lexicon.tokens, is_tied, design.activation
        ),
    }
    blocks = under("blocks.{}.", "transformer.layer.{}.", _DISTILLED_BLOCK)
    layout = _layout("distilbert.", blocks, _DISTILLED_HEADS[task.head], is_tied)
    return partial(TextModel, design, lexicon, task.head, heads.get(task.head)), layout


BERT = Family("Bert", _BERT_HEADS, partial(_plan, "bert.", _BERT_HEADS))
ROBERTA = Family("Roberta", _ROBERTA_HEADS, partial(_plan, "roberta.", _ROBERTA_HEADS))
DISTILBERT = Family("DistilBert", _DISTILLED_HEADS, _distilled_plan)
