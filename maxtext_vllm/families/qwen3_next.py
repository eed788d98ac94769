"""Qwen3-Next: three gated delta nets to each layer of gated attention, and experts."""

from collections.abc import Callable, Collection
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import (
    ANY_NAME,
    Family,
    MaxTextModel,
    ScanFolders,
    TrainingRun,
)
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import FRACTION, read_partial_rope, rope_fields
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes, mlp_sizes
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    DeltaNetConfig,
    LayerNames,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    Norm,
)

_PERIOD = 4
_NAMES = LayerNames(
    attention="attention",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    nests_attention=True,
)


def gated_attention(fields: Fields) -> AttentionConfig:
    """Reads the gated attention. For text, all sections of a multimodal RoPE share a position."""
    rope = rope_fields(fields).without("mrope_section", "mrope_interleaved")
    return common.attention(
        fields,
        rope=read_partial_rope(rope, fields.number(FRACTION)),
        qk_norm=True,
        output_gate=True,
        **common.biases(fields),
    )


def delta_net(fields: Fields) -> DeltaNetConfig:
    fields.only("hidden_act", "silu")
    fields.only("output_gate_type", "swish")
    config = DeltaNetConfig(
        key_heads=fields.count("linear_num_key_heads"),
        value_heads=fields.count("linear_num_value_heads"),
        key_dim=fields.count("linear_key_head_dim"),
        value_dim=fields.count("linear_value_head_dim"),
        conv_width=fields.count("linear_conv_kernel_dim", least=2),
    )
    if config.value_heads % config.key_heads:
        fields.refuse("linear_num_key_heads", "it must divide linear_num_value_heads")
    return config


def moe(fields: Fields, normalize: bool) -> MoeConfig:
    expert = common.mlp(fields, "moe_intermediate_size")
    shared = common.mlp(fields, "shared_expert_intermediate_size")
    return common.moe(
        fields, expert, "num_experts", normalize=normalize, shared=shared, sharing="gated"
    )


def read_hybrid(fields: Fields, mlp_of: Callable[[int], MlpConfig | MoeConfig]) -> ModelConfig:
    period = fields.count("full_attention_interval", _PERIOD)
    recurs = common.sliding_layers(fields, lambda i: (i + 1) % period != 0, "linear_attention")
    mixers = gated_attention(fields), delta_net(fields)
    norm = Norm(fields.number("rms_norm_eps", 1e-6), offset=1.0)
    layers = [
        common.layer(fields, mixers[recurrent], mlp_of(index), norm=norm, names=_NAMES)
        for index, recurrent in enumerate(recurs)
    ]
    return common.model(fields, layers)


def _read(fields: Fields) -> ModelConfig:
    sparse_step = fields.count("decoder_sparse_step", 1)
    dense_layers = common.layer_numbers(fields, "mlp_only_layers")

    def mlp_of(index: int) -> MlpConfig | MoeConfig:
        if index in dense_layers or (index + 1) % sparse_step:
            return common.mlp(fields)
        return moe(fields, fields.flag("norm_topk_prob", True))

    return read_hybrid(fields, mlp_of)


def _unread_tensors(config: ModelConfig, names: Collection[str]) -> list[str]:
    return [r"(model\.)?(mtp|visual)\..*"]


def _mtp_tensors(config: ModelConfig) -> tensors.Renames:
    return {
        r"(model\.)?mtp\.fc\.": "model.layers.0.eh_proj.",
        r"(model\.)?mtp\.pre_fc_norm_embedding\.": "model.layers.0.enorm.",
        r"(model\.)?mtp\.pre_fc_norm_hidden\.": "model.layers.0.hnorm.",
        r"(model\.)?mtp\.(?=(norm|layers\.0)\.)": "model.",
    }


def _settings(config: ModelConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {"use_mrope": None}
    if config.attentions:
        settings[FRACTION] = config.attentions[0].rope.fraction
    if net := config.delta_net:
        settings["gdn_num_key_heads"] = net.key_heads
        settings["gdn_num_value_heads"] = net.value_heads
        settings["gdn_key_head_dim"] = net.key_dim
        settings["gdn_value_head_dim"] = net.value_dim
        settings["gdn_conv_kernel_dim"] = net.conv_width
        settings["use_qk_norm_in_gdn"] = True
    return settings


def _inexpressible(config: ModelConfig) -> dict[str, bool]:
    moes = (layer.mlp for layer in config.layers if isinstance(layer.mlp, MoeConfig))
    return {
        "a shared expert of another width": any(each.shared != each.expert for each in moes),
        "scaled RoPE": any(a.rope.scaling or a.rope.linear_factor != 1 for a in config.attentions),
    }


def _sizes(shapes: LayerShapes) -> Sizes:
    """Returns the sizes that the shapes show.

    No shape shows how many key heads the delta net has, only their total size.
    """
    _, heads, gated_dim = shapes.find("query/kernel")
    (value_heads,) = shapes.find("A_log")
    (value_dim,) = shapes.find("rms_norm/scale")
    width, _, channels = shapes.find("conv1d/kernel")
    sizes = mlp_sizes(shapes, experts="num_experts", expert_width="moe_intermediate_size")
    if shared := shapes.find("shared_expert/wi_0/kernel", ()):
        sizes["shared_expert_intermediate_size"] = shared[1]
    return sizes | {
        "num_attention_heads": heads,
        "num_key_value_heads": shapes.find("key/kernel")[1],
        "head_dim": gated_dim // 2,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_dim,
        "linear_conv_kernel_dim": width,
        "linear_key_size": (channels - value_heads * value_dim) // 2,
    }


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    key_heads = run.settings["gdn_num_key_heads"]
    if run.sizes["linear_num_value_heads"] % key_heads or run.sizes["linear_key_size"] % key_heads:
        raise ConfigError(
            f"The checkpoint's delta net cannot have {key_heads} key heads, and shapes do not show "
            "how many it has. Give the run's gdn_num_key_heads=..."
        )
    return {
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": run.sizes["linear_key_size"] // key_heads,
        FRACTION: run.settings[FRACTION],
    }


TENSORS: tensors.Table = {
    **tensors.DECODER_LAYER,
    **{
        ours.replace("{attention}", "{attention}/attention"): theirs
        for ours, theirs in (tensors.DECODER_LAYER | tensors.QK_NORMS).items()
    },
    **tensors.linear("{attention}/in_proj_qkvz", "linear_attn.in_proj_qkvz"),
    **tensors.linear("{attention}/in_proj_ba", "linear_attn.in_proj_ba"),
    **tensors.linear("{attention}/out_proj", "linear_attn.out_proj"),
    **tensors.norm("{attention}/norm/rms_norm", "linear_attn.norm"),
    "{attention}/conv1d/kernel": ("linear_attn.conv1d.weight", Form.REVERSED),
    "{attention}/A_log": ("linear_attn.A_log", Form.FLAT),
    "{attention}/dt_bias": ("linear_attn.dt_bias", Form.FLAT),
    **tensors.experts("{mlp}/routed_experts", "mlp"),
    **tensors.mlp("{mlp}/shared_expert", "mlp.shared_expert"),
    **tensors.linear("{mlp}/shared_expert_gate", "mlp.shared_expert_gate"),
}

FAMILY = Family(
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    defaults={
        **common.default_sizes(vocab=151_936, hidden=2048, mlp=5632, layers=48, heads=16),
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 32_768,
        "moe_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "num_key_value_heads": 2,
        FRACTION: 0.25,
        "shared_expert_intermediate_size": 512,
    },
    read=_read,
    own_fields=(FRACTION,),
    tensors=TENSORS,
    unread_tensors=_unread_tensors,
    mtp_tensors=_mtp_tensors,
    maxtext=MaxTextModel(
        decoder_block="qwen3_next",
        name_pattern=r"qwen3-next-.+",
        default_name="qwen3-next-80b-a3b",
        hub_names={"qwen3-next-80b-a3b": "Qwen/Qwen3-Next-80B-A3B-Instruct"},
        keeps_norm_offset=True,
        settings=_settings,
        scan_period=_PERIOD,
        scan_folders=ScanFolders("layers", stacks_remainder=True),
        window_period=lambda model_name: _PERIOD,
        inexpressible=_inexpressible,
        requires_experts_in_every_layer=True,
        marker="shared_expert_gate",
        sizes=_sizes,
        presets={
            ANY_NAME: {
                "rope_max_timescale": 1e7,
                "normalization_layer_epsilon": 1e-6,
                "num_experts_per_tok": 10,
                "gdn_num_key_heads": 16,
                FRACTION: 0.25,
            },
        },
        config_fields=_config_fields,
    ),
)
