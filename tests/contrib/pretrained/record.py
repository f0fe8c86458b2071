"""Writes the tiny models, and what their libraries compute with them.

Run `python -m tests.contrib.pretrained.record` after a change to the cases.
"""

import shutil

import torch
import transformers
from safetensors.numpy import save_file

from tests.contrib.pretrained import cases, peers


def write(name, folder):
    if name in cases.SEEDED:
        model = peers.save_timm(cases.SEEDED[name], folder, num_classes=5)
        (folder / "model.safetensors").unlink()
        (folder / "shapes.json").write_text(peers.shapes_of(model) + "\n")
        return model
    title, settings = cases.TINY[name]
    kind = getattr(transformers, title)
    model = peers.redrawn(kind(kind.config_class(**settings)))
    model.to(getattr(torch, cases.FILE_TYPES.get(name, "float32")))
    model.save_pretrained(folder, max_shard_size="5KB" if "sharded" in name else "1GB")
    return peers.load(folder)


def continuations(model):
    new = {"max_new_tokens": cases.NEW_TOKENS}
    found = {
        f"after {length}": peers.generated(model, cases.prompt(length), eos_token_id=None, **new)
        for length in cases.PROMPT_LENGTHS
    }
    padded = peers.generated(model, *cases.padded_prompts(), eos_token_id=None, **new)
    stops = padded[:2, -7].copy()
    stopped = peers.generated(model, *cases.padded_prompts(), eos_token_id=stops.tolist(), **new)
    return found | {"padded": padded, "stops": stops, "stopped": stopped}


def main():
    shutil.rmtree(cases.RECORDED, ignore_errors=True)
    for name in cases.NAMES:
        model, inputs = write(name, cases.RECORDED / name), cases.inputs_for(name)
        expected = continuations(model) if name in cases.GENERATING else {}
        expected["output"] = peers.output_of(model, inputs)
        expected["losses"] = peers.losses_of(model, inputs, cases.rate_for(name))
        expected["tuned output"] = peers.output_of(model, inputs)
        save_file(expected, cases.RECORDED / name / "expected.safetensors")


if __name__ == "__main__":
    main()
