"""GLM 5.3 Flash: Kimi's delta attention, sparse attention by pooled keys, and Sinkhorn streams."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from maxtext_vllm.families import common, deepseek_v3, deepseek_v4, deepseek_v32, hy_v4, kimi_linear
from maxtext_vllm.families.common import layout_only
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    DeltaNetConfig,
    ModelConfig,
    Norm,
    Pooling,
)

_TYPE = "glm5_next_text"
_GLM = deepseek_v32.GLM_FAMILY
_NAMES = layout_only.names(_TYPE)
_RECURS = {"linear_attention": True, **dict.fromkeys(deepseek_v32.INDEXED, False)}


def _attention(fields: Fields) -> AttentionConfig:
    fields.only("qk_rope_head_dim", 0)
    fields.only("index_kpool_always_select_tail", True)  # Or the first tokens would have no key.
    attention = deepseek_v32.indexed(fields, kimi_linear.unturned_attention(fields))
    assert attention.latent and attention.indexer
    stride = fields.count("index_kpool")
    pools, left_over = divmod(attention.indexer.top_k, stride)
    if left_over:
        fields.refuse("index_kpool", "it must divide index_topk")
    return replace(
        attention,
        latent=replace(attention.latent, norm=Norm(fields.number("rms_norm_eps"))),
        indexer=replace(attention.indexer, top_k=pools, pooling=Pooling(stride)),
    )


def _delta_attention(fields: Fields) -> DeltaNetConfig:
    own = fields.within("linear_attn_config")
    floor = own.values.get("gate_lower_bound", fields.values["linear_lower_bound"])
    if floor is None and own.values and own.flag("safe_gate", True):
        floor = -5.0
    if floor is not None and not (type(floor) in (int, float) and -math.inf < floor < 0):
        fields.refuse("linear_lower_bound", "it, or gate_lower_bound, must be a negative number")
    return replace(kimi_linear.delta_attention(fields), decay_floor=floor and float(floor))


def _read(fields: Fields) -> ModelConfig:
    recurs = common.by_layer(fields, "layer_types", _RECURS, lambda index: index % 4 != 3)
    borrows = deepseek_v32.borrowing_layers(fields)
    # transformers hands a selection only to the very next layer.
    if any(
        borrows[i] and not recurs[i] and (borrows[i - 1] or recurs[i - 1])
        for i in range(len(recurs))
    ):
        fields.refuse("indexer_types", "a shared layer must come straight after a full indexer")
    attentions = deepseek_v32.sharing(fields, _attention(fields), borrows)
    delta, moe = _delta_attention(fields), deepseek_v3.sigmoid_experts(fields)
    assert moe.shared
    moe = replace(
        moe, expert=common.clamped(fields, moe.expert), shared=common.clamped(fields, moe.shared)
    )
    mlps = common.clamped(fields, common.mlp(fields)), moe
    settings = {"names": _NAMES, "streams": deepseek_v4.sinkhorn_streams(fields, averaged=True)}
    triples = zip(attentions, recurs, common.expert_layers(fields, 3), strict=True)
    layers = [
        common.layer(fields, delta if recurrent else attention, mlps[routed], **settings)
        for attention, recurrent, routed in triples
    ]
    return common.model(fields, layers)


def _unread_tensors(config: ModelConfig, names: Collection[str]) -> list[str]:
    return [r"(model\.)?visual\..*", *_GLM.unread_tensors(config, names)]


def _settings(config: ModelConfig) -> dict[str, Any]:
    streams = config.vocab.streams
    assert streams
    settings = {"mhc_expansion_rate": streams.count, "sinkhorn_iterations": streams.iterations}
    for attention in config.attentions[:1]:
        assert attention.indexer
        tokens = attention.indexer.top_k * attention.indexer.stride
        settings |= deepseek_v32.indexer_settings(config) | {"indexer_topk": tokens}
    unused = "decoder_block", "rope_max_timescale", "n_routing_groups", "topk_routing_group"
    return settings | dict.fromkeys(unused)


_POOL = "self_attn.indexer.index_kpool_compress"

FAMILY = dataclasses.replace(
    _GLM,
    model_type=_TYPE,
    architecture="Glm5NextTextModel",
    wrappers=(Wrapper("glm5_next"),),
    defaults={
        **_GLM.defaults,
        **common.default_sizes(vocab=154_880, hidden=4096, mlp=12_288, layers=45, heads=64),
        "index_kpool": 16,
        "linear_lower_bound": -5.0,
        "linear_num_heads": 64,
        "max_position_embeddings": 1_048_576,
        "num_local_experts": 288,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "swiglu_limit": 10.0,
    },
    read=_read,
    tensors={
        **deepseek_v32.TENSORS,
        **kimi_linear.DELTA_TENSORS,
        **hy_v4.CONNECTIONS,
        "{attention}/indexer/gate_proj/kernel": (f"{_POOL}_gate", Form.LINEAR),
        "{attention}/indexer/position_bias": (f"{_POOL}_ape", Form.SAME),
    },
    fused_in_memory=kimi_linear.FAMILY.fused_in_memory,
    renamed_tensors=kimi_linear.FAMILY.renamed_tensors,
    published_names={r"\.hc_(attn|ffn)_": r".\1_hc."},
    unread_tensors=_unread_tensors,
    mtp_tensors=None,
    maxtext=layout_only.model(
        _TYPE,
        name_pattern=r"glm5\.3-flash.*",
        default_name="glm5.3-flash",
        hub_names={"glm5.3-flash": "zai-org/GLM-5.3-Flash"},
        m3_mirrors_transformers=True,
        settings=_settings,
        router_bias=(*kimi_linear.ROUTER_BIAS, "gate/e_score_correction_bias"),  # The latter in m3.
        scans=lambda config: False,
        sizes=lambda shapes: {},
    ),
)
