"""Adapters that PEFT itself makes, merges and runs."""

import json
from typing import NamedTuple

import numpy as np

from tests.helpers import models

PROJECTIONS = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj".split()
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = {
    "target_modules": ["o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


class Made(NamedTuple):
    adapter: object
    merged: object


def _adapted(base, seed, fields):
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS, **fields})
    return peft.get_peft_model(models.reference_model.__wrapped__(base), config)


def trained_adapter(base, folder, seed=0, safe=True, **fields):
    """Everything that PEFT would train is moved at random."""
    import torch

    model = _adapted(base, seed, fields)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape)
    model.save_pretrained(folder, safe_serialization=safe)
    return folder


def peft_adapter(base, folder, seed=0, size=0.1, **fields):
    """Random, and large enough to change the tokens."""
    model = _adapted(base, seed, fields)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    made = Made(folder / "adapter", folder / "merged")
    model.save_pretrained(made.adapter)
    model.merge_and_unload().save_pretrained(made.merged)
    return made


def peft_logits(base, adapter, tokens=models.TOKENS):
    import peft
    import torch

    model = peft.PeftModel.from_pretrained(models.reference_model.__wrapped__(base), adapter)
    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens)).long(), use_cache=False).logits.numpy()


def change_config(adapter, **fields):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def change_tensors(adapter, change):
    from safetensors.numpy import load_file, save_file

    path = adapter / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)
