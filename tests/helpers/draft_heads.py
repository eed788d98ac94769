"""Random draft heads under their published names, and their logits from transformers' modules."""

import copy
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3

from tests.helpers import models


@dataclasses.dataclass
class Head:
    """`step` takes embeddings and features, and gives logits and the next features."""

    folder: Path
    target: Path
    embed: object
    features: object
    step: object

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """From which each of the drafts after these tokens was to be chosen."""
        model = models.reference_model(self.target).get_decoder()
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False)
        features = self.features(states)
        rows = []
        for count in range(len(drafts)):
            following = torch.tensor([[*tokens[1:], *drafts[:count]]])
            logits, recycled = self.step(self.embed(following), features)
            rows.append(logits[0, -1].numpy())
            features = torch.cat([features, recycled[:, -1:]], dim=1)
        return np.stack(rows)


def _randomize(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for tensor in module.requires_grad_(False).parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim == 1:
            tensor.add_(0.3 * noise)
        else:
            tensor.copy_(noise / tensor.shape[-1] ** 0.5)
    return module


def _causal(length, window=None):
    hidden = torch.full((length, length), -torch.inf)
    return (hidden.triu(1) + hidden.tril(-(window or length)))[None, None]


def mtp(family, folder, target=None):
    """The fixture with an MTP layer, whose block is a copy of its last layer of attention."""
    target = target or models.Fixture(family).hf
    model = models.reference_model(target)
    decoder = model.get_decoder()
    index = max(i for i, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))
    block = decoder.layers[index]
    layer = _randomize(MtpLayer(decoder.config, type(block), type(decoder.norm), index))
    layer.mtp_block = copy.deepcopy(block)
    # GLM 5's block also returns its choice of keys.
    layer.mtp_block.register_forward_hook(lambda _, __, y: y[0] if isinstance(y, tuple) else y)
    if family == "deepseek3":
        prefix = inner = f"model.layers.{len(decoder.layers)}."
        names = "enorm", "hnorm", "eh_proj", "shared_head.norm"
        copies = {"embed_tokens": decoder.embed_tokens, "shared_head.head": model.lm_head}
    else:
        prefix, inner = "mtp.", "mtp.layers.0."
        names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        copies = {}
    parts = zip(names, (layer.enorm, layer.hnorm, layer.eh_proj, layer.post_norm), strict=True)
    tensors = load_file(target / "model.safetensors")
    added = {f"{prefix}{name}.weight": part.weight for name, part in [*parts, *copies.items()]}
    for name, tensor in tensors.items():
        if rest := name.partition(f"layers.{index}.")[2]:
            added[inner + rest] = tensor
    shutil.copytree(target, folder)
    save_file(tensors | {n: t.clone() for n, t in added.items()}, folder / "model.safetensors")

    def step(embeddings, features):
        positions = torch.arange(features.shape[1])[None]
        several = hasattr(decoder.rotary_emb, "mrope_section")
        rotary = decoder.rotary_emb(features, positions.expand(3, 1, -1) if several else positions)
        output = layer(embeddings, features, rotary, _causal(features.shape[1]), positions, None)
        return model.lm_head(output), output

    return Head(folder, target, decoder.embed_tokens, lambda out: out.last_hidden_state, step)


def eagle3(
    target, folder, predicted=None, speculators=False, *, window=None, shares_head=False, **fields
):
    """As EAGLE saves one, or with every option of the speculators library and its own table.

    With a `window` it has Qwen 3's layer. `fields` are added to its config.json.
    """
    decoder = models.reference_model(target).get_decoder()
    width = decoder.config.hidden_size
    vocab = decoder.config.vocab_size
    depth = len(decoder.layers)
    sizes = {"hidden_size": width, "intermediate_size": 40, "vocab_size": vocab, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    values = {"model_type": "llama", "max_position_embeddings": 32, **sizes, **heads}
    config = transformers.LlamaConfig(**values, attn_implementation="eager")
    layer = modeling_llama.LlamaDecoderLayer(config, 0)
    if window:
        values |= {"model_type": "qwen3", "layer_types": ["sliding_attention"]}
        values |= {"sliding_window": window, "use_sliding_window": True}
        config = transformers.Qwen3Config(**values, attn_implementation="eager")
        layer = modeling_qwen3.Qwen3DecoderLayer(config, 0)
    for name, outputs in ("q_proj", 64), ("k_proj", 32), ("v_proj", 32):
        setattr(layer.self_attn, name, torch.nn.Linear(2 * width, outputs, bias=False))
    layer.hidden_norm = modeling_llama.LlamaRMSNorm(width)
    head = torch.nn.Module()
    head.fc = torch.nn.Linear(3 * width, width, bias=False)
    head.norm = modeling_llama.LlamaRMSNorm(width)
    if fields.get("fc_norm"):
        head.fc_norm = torch.nn.ModuleList(modeling_llama.LlamaRMSNorm(width) for _ in range(3))
    ids = torch.tensor(predicted or range(vocab))
    head.lm_head = torch.nn.Linear(width, len(ids), bias=False)
    own = {"draft_vocab_size": len(ids)}
    if speculators:
        taps = [0, 1, depth - 1]
        head.layers = torch.nn.ModuleList([layer])
        head.input_norm = modeling_llama.LlamaRMSNorm(3 * width)
        head.embed_tokens = torch.nn.Embedding(vocab, width)
        own |= {"speculators_model_type": "eagle3", "transformer_layer_config": values}
        own |= {"norm_before_fc": True, "norm_output": True, "speculators_config": {}}
        own |= {"eagle_aux_hidden_state_layer_ids": taps, "architectures": ["Eagle3Speculator"]}
    else:
        taps = sorted([2, depth // 2, depth - 3])
        head.midlayer = layer
        own |= {**values, "architectures": ["LlamaForCausalLMEagle3"]}
    maps = {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(vocab), ids)}
    output_head = head.lm_head
    if shares_head:
        del head.lm_head
        output_head = models.reference_model(target).lm_head
    folder.mkdir()
    save_file(_randomize(head).state_dict() | maps, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(own | fields))

    def features(states):
        joined = torch.cat([states.hidden_states[tap] for tap in taps], dim=-1)
        joined = head.input_norm(joined) if speculators else joined
        if fields.get("fc_norm"):
            pairs = zip(head.fc_norm, joined.chunk(3, dim=-1), strict=True)
            joined = torch.cat([norm(tap) for norm, tap in pairs], dim=-1)
        return head.fc(joined)

    def step(embeddings, features):
        length = features.shape[1]
        rotary = modeling_llama.LlamaRotaryEmbedding(config)(features, torch.arange(length)[None])
        normed = layer.hidden_norm(features)
        joined = torch.cat([layer.input_layernorm(embeddings), normed], dim=-1)
        x = layer.self_attn(joined, rotary, _causal(length, window))[0]
        x += normed if speculators else features
        x += layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((1, length, vocab), -torch.inf)
        logits[..., ids] = output_head(head.norm(x))
        return logits, head.norm(x) if speculators else x

    return Head(folder, target, (head if speculators else decoder).embed_tokens, features, step)
