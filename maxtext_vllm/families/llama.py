"""Llama 2 and 3.x."""

import dataclasses

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import Family, MaxTextModel, folded_query_scale
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.maxtext_rope import LLAMA31_ROPE_TYPE, LLAMA31_SCALING
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import Llama3Scaling, ModelConfig


def _read(fields: Fields) -> ModelConfig:
    fields.only("sliding_window", None)
    attention = common.attention(fields, **common.biases(fields))
    mlp = dataclasses.replace(common.mlp(fields), bias=fields.flag("mlp_bias"))
    layer = common.layer(fields, attention, mlp)
    return common.model(fields, [layer] * common.depth(fields))


def _has_scaled_rope(config: ModelConfig) -> bool:
    return isinstance(config.attentions[0].rope.scaling, Llama3Scaling)


def _name_for(config: ModelConfig) -> str | None:
    return "llama3.1-8b" if _has_scaled_rope(config) else None


def _ambiguous_names(config: ModelConfig) -> tuple[str, ...]:
    if not _has_scaled_rope(config):
        return ()
    if len(config.layers) == 80 and config.vocab.embed_dim == 8192:
        return "llama3.1-70b", "llama3.3-70b"
    # No name gives other constants, such as Llama 3.2's, so then config.json favours neither.
    is_usual = config.attentions[0].rope.scaling == LLAMA31_SCALING
    return () if is_usual else ("llama3.1-8b", "llama3-8b")


def _rope_type(model_name: str) -> str | None:
    return LLAMA31_ROPE_TYPE if model_name.startswith("llama3.1") else None


FAMILY = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    defaults={
        **common.default_sizes(vocab=32_000, hidden=4096, mlp=11_008, layers=32, heads=32),
        "max_position_embeddings": 2048,
    },
    read=_read,
    tensors=tensors.DECODER_LAYER,
    wrappers=(Wrapper("idefics3", required={"model_type": "llama"}),),
    unread_tensors=lambda config, names: [r"(model\.)?(vision_model|connector)\..*"],
    maxtext=MaxTextModel(
        decoder_block="llama2",
        name_pattern=r"llama(2|3|3\.1|3\.3)-.+",
        default_name="llama2-7b",
        hub_names={
            "llama3.1-8b": "meta-llama/Llama-3.1-8B",
            "llama3.1-8b-Instruct": "meta-llama/Llama-3.1-8B-Instruct",
            "llama3.1-70b-Instruct": "meta-llama/Llama-3.1-70B-Instruct",
            "llama3.1-70b": "meta-llama/Llama-3.1-70B",
            "llama3.1-405b": "meta-llama/Llama-3.1-405B",
        },
        example_names=("llama3.1-8b",),
        name_for=_name_for,
        ambiguous_names=_ambiguous_names,
        query_scale=folded_query_scale,
        rope_type=_rope_type,
        marker="self_attention/query",
        presets={"llama3": {"rope_max_timescale": 5e5}},
    ),
)
