"""Qwen 3.8 Flash: Qwen 3.5 with gated streams, sparse attention and n-gram embeddings."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from maxtext_vllm.families import common, qwen3_5, qwen3_next
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import FRACTION, turning_columns
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    Indexer,
    LayerNames,
    ModelConfig,
    Ngrams,
    Norm,
    Pooling,
    Streams,
)

_TYPE = "qwen4_exp_text"
_QWEN = qwen3_5.MOE_FAMILY
_IDLE_TENSORS = r".*(hashstats_|token_lookup|hyper_connection_mixer\.block_inject_weight).*"
_NAMES = LayerNames(
    attention_norm=None,
    mlp_norm=None,
    connections=("attn_hyper_connection", "mlp_hyper_connection"),
)
_RECURS = {"linear_attention": True, "indexed_attention": False, "full_attention": False}
_MOST_HEADS = 1024
_LARGEST_ID = 2**27  # Of a token, or a row of one head's table. The hashes' arithmetic needs that.


def _attention(fields: Fields, norm: Norm) -> AttentionConfig:
    attention = qwen3_next.gated_attention(fields)
    fields.only("indexer_kv_heads", 1)
    stride = fields.count("indexer_compress_ratio")
    runs, left_over = divmod(fields.count("indexer_budget"), stride)
    if left_over:
        fields.refuse("indexer_compress_ratio", "it must divide indexer_budget")
    columns = int(attention.head_dim * attention.rope.fraction)
    dim = fields.count("indexer_head_dim", least=max(columns, 1))
    rope = turning_columns(attention.rope, columns, dim)
    pooling = Pooling(stride, gated=False)
    indexer = Indexer(fields.count("indexer_n_heads"), dim, runs, rope, norm, pooling)
    return replace(attention, indexer=indexer)


def _splitmix64(seed: int) -> Iterator[int]:
    """Yields the numbers of Steele, Lea and Flood's generator, from its second on."""
    step = 0x9E3779B97F4A7C15
    for state in itertools.count(seed + 2 * step, step):
        x = state % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        yield x ^ x >> 31


def _primes(least: int) -> Iterator[int]:
    numbers = itertools.count(max(least, 2))
    return (n for n in numbers if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def _ngrams(fields: Fields) -> dict[int, Ngrams]:
    """Returns the embeddings by their layer's index. The tables' sizes are successive primes."""
    given = common.layer_numbers(fields, "ple_layer_ids")
    if not given:
        return {}
    numbers = [number for number in range(1, common.depth(fields) + 1) if number in given]
    if any(number not in numbers for number in given):
        fields.refuse("ple_layer_ids", "each must be the number of a layer, from 1")
    longest = fields.count("ngram_size", least=2)
    heads = (longest - 1) * fields.count("heads_per_ngram")
    width = fields.count("ple_embed_dim", fields.count("hidden_size"))
    if width % heads or heads * len(numbers) > _MOST_HEADS:
        fields.refuse("heads_per_ngram", f"at most {_MOST_HEADS} heads must share ple_embed_dim")
    vocab, base = fields.count("vocab_size"), fields.count("ngram_vocab_size_base")
    if max(vocab, base) > _LARGEST_ID or heads * base > 2**30:
        fields.refuse("ngram_vocab_size_base", "the tables must have at most 2**30 rows in all")
    ends = fields.get("eos_token_id")
    first = Fields({"eos_token_id": ends[0] if isinstance(ends, list) and ends else ends})
    end_token = first.count("eos_token_id", least=0)
    multiple = fields.count("make_ngram_vocab_size_divisible_by")
    conv_width = fields.count("ple_conv_kernel_size", least=2)
    primes, bound = _primes(base), (2**63 - 1) // vocab // 2
    found = {}
    for order, number in enumerate(numbers):
        random = itertools.islice(
            _splitmix64(fields.count("seed", least=0) + 10_007 * order), longest
        )
        sizes = tuple(itertools.islice(primes, heads))
        multipliers = tuple(2 * (each % bound) + 1 for each in random)
        rows = sum(sizes) + -sum(sizes) % multiple
        found[number - 1] = Ngrams(multipliers, sizes, rows, width, end_token, conv_width)
    return found


def _read(fields: Fields) -> ModelConfig:
    period = fields.count("full_attention_interval", 4)
    recurs = common.by_layer(fields, "layer_types", _RECURS, lambda i: (i + 1) % period != 0)
    ngrams = _ngrams(fields)
    if not all(recurs[index] for index in ngrams):
        fields.refuse("ple_layer_ids", "each of those layers must have linear attention")
    gate: Any = fields.choice("output_gate_type", {"silu": "silu", "sigmoid": "sigmoid"}, "silu")
    net = replace(qwen3_next.delta_net(fields.without("output_gate_type")), gate=gate)
    norm = Norm(fields.number("rms_norm_eps", 1e-6), offset=1.0)
    moe = qwen3_next.moe(fields, fields.flag("norm_topk_prob", True))
    streams = Streams(fields.count("hc_count", least=2), "gated", rank=fields.count("hc_lowrank"))
    settings = {"norm": norm, "names": _NAMES, "streams": streams}
    mixers = [net if recurrent else _attention(fields, norm) for recurrent in recurs]
    layers = [
        common.layer(fields, mixer, moe, ngrams=ngrams.get(index), **settings)
        for index, mixer in enumerate(mixers)
    ]
    return common.model(fields, layers)


def _constant_tensors(config: ModelConfig) -> dict[str, list[int]]:
    constants = {}
    for index, layer in enumerate(config.layers):
        if ngrams := layer.ngrams:
            module, sizes = f"model.layers.{index}.ple.ple_embedding", list(ngrams.table_sizes)
            constants[f"{module}.layer_multipliers"] = list(ngrams.multipliers)
            constants[f"{module}.ngram_heads_vocab_sizes"] = sizes
            constants[f"{module}.ngram_heads_offsets"] = [0, *itertools.accumulate(sizes[:-1])]
    return constants


def _settings(config: ModelConfig) -> dict[str, Any]:
    assert config.vocab.streams
    settings = {**_QWEN.maxtext.settings(config), "hc_count": config.vocab.streams.count}
    if net := config.delta_net:
        settings["gdn_output_gate_activation"] = net.gate
    for indexer in filter(None, (each.indexer for each in config.attentions[:1])):
        settings["index_select_block_size"] = indexer.stride
        settings["index_select_budget"] = indexer.stride * indexer.top_k
    for index, layer in enumerate(config.layers):
        if layer.ngrams:
            settings |= {"ple_layer_id": index, "ple_eos_token_id": layer.ngrams.end_token}
    return settings


def _read_tensors(ours: str, theirs: str) -> tensors.Table:
    return {
        **tensors.linear(f"{ours}/down", f"{theirs}.input_mix_weight_down"),
        **tensors.linear(f"{ours}/up", f"{theirs}.input_mix_weight_up"),
    }


def _connection(name: str) -> tensors.Table:
    return {
        **tensors.norm(f"{name}/norm", f"{name}.hc_norm"),
        **_read_tensors(f"{name}/read", name),
        **tensors.linear(f"{name}/write", f"{name}.block_inject_weight"),
    }


_TENSORS: tensors.Table = {
    **_QWEN.tensors,
    **tensors.QK_NORMS,
    **_connection("attn_hyper_connection"),
    **_connection("mlp_hyper_connection"),
    **tensors.linear("{attention}/indexer/qk_proj", "self_attn.indexer.index_qk_proj"),
    **tensors.norm("{attention}/indexer/q_norm", "self_attn.indexer.q_layernorm"),
    **tensors.norm("{attention}/indexer/k_norm", "self_attn.indexer.k_layernorm"),
    **tensors.linear("ngrams/key_proj", "ple.key_proj"),
    **tensors.linear("ngrams/value_proj", "ple.value_proj"),
    **tensors.norm("ngrams/key_norm", "ple.norm_key"),
    **tensors.norm("ngrams/query_norm", "ple.norm_query"),
    **tensors.norm("ngrams/conv_norm", "ple.norm_conv"),
    "ngrams/taps": ("ple.conv1d.weight", Form.REVERSED),
    "ngrams/embedding": ("ple.ple_embedding.ngram_embedding.weight", Form.SAME),
}

FAMILY = dataclasses.replace(
    _QWEN,
    model_type=_TYPE,
    architecture="Qwen4ExpForCausalLM",
    wrappers=(Wrapper("qwen4_exp"),),
    defaults={
        **_QWEN.defaults,
        FRACTION: 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "heads_per_ngram": 8,
        "make_ngram_vocab_size_divisible_by": 128,
        "ngram_size": 3,
        "ngram_vocab_size_base": 20_000_000,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "ple_conv_kernel_size": 4,
        "seed": 1234,
    },
    read=_read,
    tensors=_TENSORS,
    outer_tensors={
        **tensors.norm("decoder/decoder_norm", "model.hyper_connection_mixer.hc_norm"),
        **_read_tensors("decoder/gated_read", "model.hyper_connection_mixer"),
    },
    published_names={r"^hyper_connection_mixer\.": "model.hyper_connection_mixer."},
    unread_tensors=lambda config, names: [*_QWEN.unread_tensors(config, names), _IDLE_TENSORS],
    constant_tensors=_constant_tensors,
    mtp_tensors=None,
    maxtext=layout_only.model(
        _TYPE,
        decoder_block="qwen3_next",
        name_pattern=r"qwen3\.8-flash-next.*",
        default_name="qwen3.8-flash-next",
        hub_names={"qwen3.8-flash-next": "Qwen/Qwen3.8-Flash-Next"},
        m3_mirrors_transformers=True,
        settings=_settings,
        marker="hyper_connection/write",
        scans=lambda config: False,
        sizes=lambda shapes: {},
    ),
)
