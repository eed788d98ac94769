"""DeepSeek V4: a window beside compressed entries, Sinkhorn streams, and experts by token id."""

from dataclasses import replace
from typing import Any

from maxtext_vllm.families import common, deepseek_v32, hy_v4
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, TrainingRun
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import FRACTION, read_rope, rope_fields, turning_columns
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    Compressed,
    Indexer,
    LayerNames,
    ModelConfig,
    MoeConfig,
    Norm,
    Pooling,
    Rope,
    Streams,
    YarnScaling,
)

_WINDOW, _SPARSE, _HEAVY = _KINDS = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
_USUAL_RATES = {_WINDOW: 0, _SPARSE: 4, _HEAVY: 128}
_NAMES = LayerNames(connections=("mhc_attention", "mhc_mlp"))


def _by_layer[T](fields: Fields, name: str, choices: dict[Any, T], usual: list[T]) -> list[T]:
    """Reads a list by layer, which may go on for the MTP layers."""
    if isinstance(given := fields.get(name), list):
        fields = Fields(fields.values | {name: given[: len(usual)]})
    return common.by_layer(fields, name, choices, usual.__getitem__)


def _kinds(fields: Fields) -> list[str]:
    usual = [_SPARSE if i > 2 and i % 2 else _HEAVY for i in range(common.depth(fields))]
    if fields.get("layer_types") is None:
        return _by_layer(fields, "compress_ratios", {n: k for k, n in _USUAL_RATES.items()}, usual)
    return _by_layer(fields, "layer_types", {kind: kind for kind in _KINDS}, usual)


def _ropes(fields: Fields) -> tuple[Rope, Rope]:
    """Returns the RoPE of layers that have only a window, and that of the others."""
    given = fields.mapping("rope_scaling") or fields.mapping("rope_parameters")
    dim = fields.count("head_dim")
    share = fields.number(FRACTION, (fields.optional_count("qk_rope_head_dim") or dim / 8) / dim)
    if "main" not in given or "compress" not in given:
        theta = {"rope_theta": fields.number("compress_rope_theta"), FRACTION: share}
        is_yarn = given.get("rope_type", given.get("type")) == "yarn"
        unscaled = {"attention_factor": 1.0} if is_yarn else {}
        given = {"main": {FRACTION: share}, "compress": {**unscaled, **given, **theta}}

    def read(name: str) -> Rope:
        own = rope_fields(fields, Fields(given, prefix="rope_parameters.").mapping(name))
        columns = int(dim * own.number(FRACTION, 1.0))
        if columns % 2 or columns > dim:
            own.refuse(FRACTION, f"it must leave an even number of {dim} columns")
        rope = replace(read_rope(own.without(FRACTION)), interleaved=True, trailing=True)
        return turning_columns(rope, columns, dim)

    return read("main"), read("compress")


def _attentions(fields: Fields, norm: Norm) -> list[AttentionConfig]:
    fields.only("num_key_value_heads", 1)
    fields.only("attention_bias", False)
    heads, dim = fields.count("num_attention_heads"), fields.count("head_dim")
    if heads % (groups := fields.count("o_groups")):
        fields.refuse("o_groups", f"it must divide num_attention_heads, {heads}")
    rates = fields.within("compress_rates", **_USUAL_RATES)
    poolings = {
        _WINDOW: None,
        _SPARSE: Pooling(fields.count("compress_rate_csa", rates.count(_SPARSE)), overlap=True),
        _HEAVY: Pooling(fields.count("compress_rate_hca", rates.count(_HEAVY))),
    }
    kinds, window = _kinds(fields), fields.count("sliding_window")
    recent = max([window, *(each.reach for each in map(poolings.get, kinds) if each)])
    main, compress = _ropes(fields)
    columns = int(dim * compress.fraction)
    index_dim = fields.count("index_head_dim", least=max(columns, 1))
    sizes = fields.count("index_n_heads"), index_dim, fields.count("index_topk")
    indexer = Indexer(
        *sizes, turning_columns(compress, columns, index_dim), norm, poolings[_SPARSE]
    )
    shape = Compressed(fields.count("q_lora_rank"), groups, fields.count("o_lora_rank"), recent)
    plain = AttentionConfig(heads, 1, dim, main, dim**-0.5, window, sinks=True, compressed=shape)
    return [
        replace(
            plain,
            rope=main if kind == _WINDOW else compress,
            compressed=replace(shape, pooling=poolings[kind]),
            indexer=indexer if kind == _SPARSE else None,
        )
        for kind in kinds
    ]


def _experts(fields: Fields) -> list[MoeConfig]:
    for name, value in ("n_shared_experts", 1), ("norm_topk_prob", True), ("mlp_bias", False):
        fields.only(name, value)
    expert = common.clamped(fields, common.mlp(fields, "moe_intermediate_size"))
    scoring = fields.choice("scoring_func", {name: name for name in ("sqrtsoftplus", "sigmoid")})
    spellings = "n_routed_experts", "num_local_experts"
    scale = fields.number("routed_scaling_factor")
    moe = common.moe(fields, expert, *spellings, scoring=scoring, scale=scale, shared=expert)
    hashed = replace(moe, token_table=fields.count("vocab_size"))
    first = fields.count("num_hash_layers", 3, least=0)
    usual = [hashed if index < first else moe for index in range(common.depth(fields))]
    return _by_layer(fields, "mlp_layer_types", {"hash_moe": hashed, "moe": moe}, usual)


def sinkhorn_streams(fields: Fields, **settings: Any) -> Streams:
    count, iterations = fields.count("hc_mult", 4), fields.count("hc_sinkhorn_iters", 20)
    return Streams(count, "sinkhorn", fields.number("hc_eps", 1e-6), iterations, **settings)


def _read(fields: Fields) -> ModelConfig:
    norm = Norm(fields.number("rms_norm_eps", 1e-6))
    streams = sinkhorn_streams(fields, stored_in_parts=True)
    pairs = zip(_attentions(fields, norm), _experts(fields), strict=True)
    layers = [common.layer(fields, *pair, names=_NAMES, streams=streams) for pair in pairs]
    return common.model(fields, layers)


def _hashed(config: ModelConfig) -> list[bool]:
    return [layer.reads_token_ids for layer in config.layers]


def _ratios(config: ModelConfig) -> list[int]:
    poolings = (each.compressed and each.compressed.pooling for each in config.attentions)
    return [each.stride if each else 0 for each in poolings]


def _scans(config: ModelConfig) -> bool:
    """Returns whether the layers are as MaxText scans them: heavy and sparse ones in turn."""
    rest = _ratios(config)[sum(_hashed(config)) :]
    return bool(rest) and rest == [128, 4] * (len(rest) // 2)


def _settings(config: ModelConfig) -> dict[str, Any]:
    layers = config.attentions
    first, streams = layers[0], config.vocab.streams
    assert first.compressed and streams
    pooled = next((each for each in layers if each.keeps_entries_apart), None)
    plain = next((each for each in layers if not each.keeps_entries_apart), None)
    settings = {
        "attention_type": "compressed",
        "attention_sink": None,
        "compress_ratios": _ratios(config),
        "compressed_rope_max_timescale": pooled and pooled.rope.theta,
        "first_num_dense_layers": None,
        "first_num_hash_layers": sum(_hashed(config)),
        "mhc_expansion_rate": streams.count,
        "o_groups": first.compressed.groups,
        "o_lora_rank": first.compressed.out_rank,
        "q_lora_rank": first.compressed.q_rank,
        "qk_rope_head_dim": int(first.head_dim * first.rope.fraction),
        "rope_attention_scaling": None,
        "rope_interleave": None,
        "rope_max_timescale": plain and plain.rope.theta,
        "rope_type": "default",
        "sinkhorn_iterations": streams.iterations,
        "use_indexer": True,
    }
    if any(each.indexer for each in layers):
        settings |= deepseek_v32.indexer_settings(config)
    if pooled and isinstance(yarn := pooled.rope.scaling, YarnScaling):
        settings |= {
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "max_position_embeddings": config.max_positions,
            "original_max_position_embeddings": yarn.original_length,
            "rope_factor": yarn.factor,
            "rope_type": "yarn",
        }
    return settings


def _inexpressible(config: ModelConfig) -> dict[str, bool]:
    assert config.vocab.streams
    pairs = list(zip(config.attentions, _ratios(config), strict=True))
    scalings = [(each.rope.scaling, ratio) for each, ratio in pairs if each.rope.scaling]
    return {
        "routing by token id after other layers": _hashed(config) != sorted(_hashed(config))[::-1],
        "these compression rates": any(
            ratio != 4 if each.indexer else 0 < ratio <= 4 for each, ratio in pairs
        ),
        "this hc_eps": config.vocab.streams.epsilon != 1e-6,
        "this scaling of RoPE": any(each.rope.linear_factor != 1 for each, _ in pairs)
        or any(not (isinstance(s, YarnScaling) and s.amplitude == 1 and n) for s, n in scalings),
    }


def _sizes(shapes: LayerShapes) -> Sizes:
    q_rank, heads, dim = shapes.find("wq_b/kernel")
    groups, _, out_rank = shapes.find("o_a_proj/kernel")
    experts, _, width = shapes.find("wi_0")
    return {
        "hc_mult": shapes.find("pre_alpha")[1],
        "head_dim": dim,
        "index_head_dim": shapes.find("indexer/kv_norm/scale", (dim,))[0],
        "index_n_heads": shapes.find("weights_proj/kernel", (1, 1))[1],
        "moe_intermediate_size": width,
        "n_routed_experts": experts,
        "num_attention_heads": heads,
        "o_groups": groups,
        "o_lora_rank": out_rank,
        "q_lora_rank": q_rank,
    }


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    keys = run.settings
    ratios = keys["compress_ratios"][: run.sizes["num_hidden_layers"]]
    return {
        "compress_rates": {_SPARSE: 4, _HEAVY: max([5, *ratios])},
        "compress_rope_theta": keys["compressed_rope_max_timescale"],
        "hc_sinkhorn_iters": keys.get("sinkhorn_iterations", 20),
        "index_topk": keys["indexer_topk"],
        "layer_types": [_HEAVY if n > 4 else _SPARSE if n else _WINDOW for n in ratios],
        "num_hash_layers": keys["first_num_hash_layers"],
        "qk_rope_head_dim": keys["qk_rope_head_dim"],
        "rope_theta": keys["rope_max_timescale"],
        "routed_scaling_factor": 1.0,
    }


def _compressor(ours: str, theirs: str) -> tensors.Table:
    return {
        **tensors.linear(f"{ours}/kv_proj", f"{theirs}.kv_proj"),
        **tensors.linear(f"{ours}/gate_proj", f"{theirs}.gate_proj"),
        **tensors.norm(f"{ours}/kv_norm", f"{theirs}.kv_norm"),
        f"{ours}/position_bias": (f"{theirs}.position_bias", Form.SAME),
    }


def _connection(ours: str, theirs: str) -> tensors.Table:
    table = {f"{ours}/mhc_norm/scale": (f"{theirs}.fn", Form.GAINS)}
    for part in "pre", "post", "res":
        table[f"{ours}/{part}_alpha"] = f"{theirs}.fn", Form.ROWS
        table[f"{ours}/{part}_beta"] = f"{theirs}.base", Form.RUN
        table[f"{ours}/{part}_alpha_scale"] = f"{theirs}.scale", Form.RUN
    return table


_INDEXER = "{attention}/csa_compressor/indexer"
_THEIR_INDEXER = "self_attn.compressor.indexer"
_TENSORS: tensors.Table = {
    **tensors.DECODER_LAYER,
    **_connection("mhc_attention", "attn_hc"),
    **_connection("mhc_mlp", "ffn_hc"),
    **tensors.linear("{attention}/wq_a", "self_attn.q_a_proj"),
    **tensors.norm("{attention}/q_norm", "self_attn.q_a_norm"),
    **tensors.linear("{attention}/wq_b", "self_attn.q_b_proj"),
    **tensors.linear("{attention}/wkv", "self_attn.kv_proj"),
    **tensors.norm("{attention}/kv_norm", "self_attn.kv_norm"),
    **tensors.linear("{attention}/o_a_proj", "self_attn.o_a_proj", Form.GROUPS),
    **tensors.linear("{attention}/o_b_proj", "self_attn.o_b_proj"),
    "{attention}/sinks": ("self_attn.sinks", Form.FLAT),
    **_compressor("{attention}/hca_compressor", "self_attn.compressor"),
    **_compressor("{attention}/csa_compressor", "self_attn.compressor"),
    **_compressor(_INDEXER, _THEIR_INDEXER),
    **tensors.linear(f"{_INDEXER}/q_proj", f"{_THEIR_INDEXER}.q_b_proj"),
    **tensors.linear(f"{_INDEXER}/weights_proj", f"{_THEIR_INDEXER}.scorer.weights_proj"),
    **tensors.experts("{mlp}/MoeBlock_0", "mlp", ("w1", "w3", "w2")),
    **tensors.mlp("{mlp}/shared_experts", "mlp.shared_experts"),
    "{mlp}/MoeBlock_0/gate/bias": ("mlp.gate.e_score_correction_bias", Form.FLAT),
    "{mlp}/MoeBlock_0/tid2eid": ("mlp.gate.tid2eid", Form.INTEGERS),
}
_PARTS = {
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_sink": "sinks",
    "indexer.compressor": "compressor.indexer",
    "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
    "indexer.wq_b": "compressor.indexer.q_b_proj",
    "compressor.norm": "compressor.kv_norm",
    "indexer.norm": "indexer.kv_norm",
    "self_attn.norm": "self_attn.kv_norm",
    "ape": "position_bias",
    "q_norm": "q_a_norm",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "gate.bias": "gate.e_score_correction_bias",
    "shared_experts.w1": "shared_experts.gate_proj",
    "shared_experts.w2": "shared_experts.down_proj",
    "shared_experts.w3": "shared_experts.up_proj",
}

FAMILY = Family(
    model_type="deepseek_v4",
    architecture="DeepseekV4ForCausalLM",
    defaults={
        **common.default_sizes(vocab=129_280, hidden=4096, mlp=2048, layers=43, heads=64),
        "compress_rope_theta": 160_000.0,
        "head_dim": 512,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 512,
        "max_position_embeddings": 1_048_576,
        "moe_intermediate_size": 2048,
        "num_experts_per_tok": 6,
        "num_local_experts": 256,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "q_lora_rank": 1024,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "sliding_window": 128,
        "swiglu_limit": 10.0,
    },
    read=_read,
    own_fields=(FRACTION,),
    tensors=_TENSORS,
    outer_tensors=hy_v4.HYPER_HEAD,
    published_names={
        r"^(model\.)?embed\.": "model.embed_tokens.",
        r"^(model\.)?head\.": "lm_head.",
        r"^(model\.)?hc_head_": "model.hc_head.hc_",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        **{rf"\.{published}\b": f".{usual}" for published, usual in _PARTS.items()},
    },
    unread_tensors=lambda config, names: [r"(model\.)?mtp\..*"],
    maxtext=MaxTextModel(
        decoder_block="deepseek4",
        name_pattern=r"deepseek4-.+",
        default_name="deepseek4-284b",
        hub_names={
            "deepseek4-284b": "deepseek-ai/DeepSeek-V4-Flash",
            "deepseek4-1600b": "deepseek-ai/DeepSeek-V4-Pro",
        },
        settings=_settings,
        scan_period=2,
        scan_prefix=lambda config: sum(_hashed(config)),
        scans=_scans,
        router_bias=("mlp/MoeBlock_0/gate/bias", "mlp/MoeBlock_0/tid2eid"),
        inexpressible=_inexpressible,
        marker="mhc_attention",
        sizes=_sizes,
        presets={
            ANY_NAME: {
                "compress_ratios": [0, 0, *[4, 128] * 20, 4],
                "compressed_rope_max_timescale": 160_000.0,
                "first_num_hash_layers": 3,
                "mlp_activations_limit": 10.0,
                "normalization_layer_epsilon": 1e-6,
            },
            "deepseek4-tiny": {
                "indexer_topk": 16,
                "num_experts_per_tok": 4,
                "qk_rope_head_dim": 32,
                "sliding_window_size": 32,
            },
            "deepseek4-(?!tiny)": {
                "indexer_topk": 512,
                "num_experts_per_tok": 6,
                "original_max_position_embeddings": 65_536,
                "qk_rope_head_dim": 64,
                "rope_factor": 16,
                "rope_type": "yarn",
                "routed_scaling_factor": 1.5,
                "sliding_window_size": 128,
            },
            "deepseek4-1600b": {
                "compress_ratios": [128, 128, *[4, 128] * 29, 4],
                "indexer_topk": 1024,
                "routed_scaling_factor": 2.5,
            },
        },
        yarn_fields={},
        config_fields=_config_fields,
    ),
)
