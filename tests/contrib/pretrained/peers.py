"""What Transformers and timm compute. Importing this needs them."""

import json

import numpy as np
import timm
import torch
import transformers

from tests.contrib.pretrained.cases import DECAY, STEPS, drawn, scored

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load(name, may_lack=()):
    """As the class that its config names, and with a place for each tensor."""
    config, _ = transformers.PretrainedConfig.get_config_dict(name)
    if "architecture" in config:
        source = "hf-hub" if isinstance(name, str) else "local-dir"
        return timm.create_model(f"{source}:{name}", pretrained=True).eval()
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not [key for key in report["missing_keys"] if not key.startswith(may_lack)]
    assert not report["mismatched_keys"]
    if not isinstance(name, str):  # A folder of ours keeps the spare tensors that it came with.
        assert all(
            "pooler" in key or "seq_relationship" in key for key in report["unexpected_keys"]
        )
    return model.eval()


def redrawn(model):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.from_numpy(drawn(name, tuple(tensor.shape))))
    return model.eval()


def save_timm(architecture, folder, **arguments):
    model = redrawn(timm.create_model(architecture, **arguments))
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return model


def shapes_of(model):
    tensors = model.state_dict().items()
    return json.dumps({name: list(x.shape) for name, x in tensors if x.is_floating_point()})


def _scored(model, inputs):
    tensors = [torch.tensor(each) for each in inputs]
    if len(inputs) == 1:
        output = model(*tensors)
    else:
        names = "input_ids", "attention_mask", "token_type_ids"
        output = model(**{name: x.long() for name, x in zip(names, tensors, strict=False)})
    return scored(output if torch.is_tensor(output) else output[0], inputs)


def output_of(model, inputs):
    with torch.no_grad():
        return _scored(model.eval(), inputs)[0].contiguous().numpy()


def losses_of(model, inputs, rate):
    """Only batch norm is in training mode, so nothing is dropped."""
    for module in model.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate, weight_decay=DECAY), []
    for _ in range(STEPS):
        rows, labels = _scored(model, inputs)
        loss = torch.nn.functional.cross_entropy(rows, torch.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def generated(model, ids, mask=None, **options):
    mask = torch.tensor(np.ones_like(ids) if mask is None else mask).long()
    tokens = model.generate(torch.tensor(ids), attention_mask=mask, do_sample=False, **options)
    return tokens.numpy()
