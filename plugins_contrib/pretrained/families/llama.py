"""Llama, and the models that keep its architecture."""

import numpy as np

from dlplugins import CheckpointError
from plugins_contrib.pretrained.families.family import Family, Names, Plan, Task, under
from plugins_contrib.pretrained.families.gpt2 import decoder
from plugins_contrib.pretrained.model import Head
from plugins_contrib.pretrained.settings import Settings
from plugins_contrib.pretrained.tensors import Layout
from plugins_contrib.pretrained.text import Lexicon
from plugins_contrib.pretrained.transformer import Design

_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "feed_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "expand": "mlp.up_proj",
    "contract": "mlp.down_proj",
}
_BODY = {"tokens": "embed_tokens", "norm": "norm"} | under("blocks.{}.", "layers.{}.", _BLOCK)
_HEADS: dict[Head, Names] = {
    "none": {},
    "next-word": {"head.output": "lm_head"},
    "sequence": {"head.output": "score"},
    "token": {"head.output": "score"},
}
_ROPES = "default", "dynamic", "linear", "llama3"


def _frequencies(settings: Settings, width: int) -> tuple[float, ...]:
    """Rounded as in the model's training, since a late position magnifies the difference."""
    rope = settings.within("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
    for each in (settings, rope):
        each.require(partial_rotary_factor=1.0, rope_interleaved=False)
    kind = rope.choice("rope_type", _ROPES, rope.get("type", "default"))
    base = rope.number("rope_theta", settings.number("rope_theta", 10000.0))
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    plain = 1 / (base ** exponents.astype(float)).astype(np.float32)
    if kind in ("default", "dynamic"):  # They differ only past the last position.
        return tuple(plain.tolist())
    if not (factor := rope.number("factor")):
        raise CheckpointError("In config.json, the `factor` of rotary positions is 0.")
    kept = np.zeros_like(plain)
    if kind == "llama3":  # Only the pairs that turn few times in the original length are slowed.
        turns = rope.count("original_max_position_embeddings") * plain / (2 * np.pi)
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = np.clip((turns - low) / (high - low), 0, 1)
    return tuple((plain * (kept + (1 - kept) / factor)).tolist())


def _plan(settings: Settings, task: Task) -> Plan:
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_width = settings.count("head_dim", width // heads)
    bias = settings.flag("attention_bias", False)
    if heads % (key_heads := settings.count("num_key_value_heads", heads)):
        raise CheckpointError(f"In config.json, {heads} heads share {key_heads} heads of keys.")
    design = Design(
        depth=settings.count("num_hidden_layers"),
        width=width,
        hidden=settings.count("intermediate_size"),
        heads=heads,
        key_heads=key_heads,
        head_width=head_width,
        activation=settings.activation("hidden_act", "silu"),
        eps=settings.number("rms_norm_eps", 1e-6),
        rms=True,
        gated=True,
        causal=True,
        projection_bias=bias,
        output_bias=bias,
        feed_bias=settings.flag("mlp_bias", False),
        frequencies=_frequencies(settings, head_width),
        attention_dropout=settings.dropout("attention_dropout", 0.0),
    )
    lexicon = Lexicon(
        tokens=settings.count("vocab_size"),
        positions=settings.count("max_position_embeddings", 2048),
        pad=settings.token("pad_token_id", None),
    )
    is_tied = settings.flag("tie_word_embeddings", False)
    names = under("", "model.", _BODY) | dict(_HEADS[task.head])
    tied = {"lm_head.weight": "model.embed_tokens.weight"} if is_tied else {}
    return decoder(design, lexicon, settings, task, is_tied), Layout(names, "model.", tied)


LLAMA = Family("Llama", _HEADS, _plan)
