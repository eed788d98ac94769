"""Phi-3 and Phi-4: Llama with fused projections, and LongRoPE.

LongRoPE has short and long factors. Once a sequence outgrows the original length, transformers
computes all of it again with the long ones, so a token's keys depend on how many come after it. A
shared cache cannot follow that, and a model here has one set throughout, as in vLLM: the short one,
up to the original length, or with `use_long_rope` the long one.
"""

import dataclasses
import math

from maxtext_vllm.families import common
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import (
    FRACTION,
    ORIGINAL_LENGTH,
    read_partial_rope,
    rope_fields,
)
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import LongRopeScaling, ModelConfig, Rope

_TYPE = "phi3"
_LONGROPE = "longrope", "su", "yarn"  # The first models had the last two names for it.
_USE_LONG = "use_long_rope"


def _model(fields: Fields, rope: Rope) -> ModelConfig:
    attention = common.attention(fields, rope=rope, window=fields.optional_count("sliding_window"))
    layer = common.layer(fields, attention, common.mlp(fields), names=layout_only.names(_TYPE))
    return common.model(fields, [layer] * common.depth(fields))


def _factors(rope: Fields, name: str, pairs: int) -> tuple[float, ...]:
    factors = rope.get(name)
    if (
        not isinstance(factors, list)
        or len(factors) != pairs
        or not all(type(each) in (int, float) and 0 < each < math.inf for each in factors)
    ):
        rope.refuse(name, f"it must be a list of {pairs} positive numbers")
    return tuple(map(float, factors))


def _with_longrope(fields: Fields, rope: Fields) -> ModelConfig:
    for name in "short_mscale", "long_mscale":  # vLLM reads these, and transformers does not.
        rope.only(name, None)
    fraction = rope.number(FRACTION, fields.number(FRACTION))
    plain = Rope(rope.number("rope_theta"), fraction=fraction)
    pairs = int(common.attention(fields, rope=plain).head_dim * fraction) // 2
    short, long = (_factors(rope, name, pairs) for name in ("short_factor", "long_factor"))
    original = rope.count(ORIGINAL_LENGTH, least=2)
    longest = fields.count("max_position_embeddings")
    stretch = max(rope.number("factor", longest / original), 1)
    amplitude = rope.number("attention_factor", math.sqrt(1 + math.log(stretch, original)))
    uses_long = fields.flag(_USE_LONG) or short == long
    scaling = LongRopeScaling(long if uses_long else short, amplitude)
    config = _model(fields, dataclasses.replace(plain, scaling=scaling))
    if uses_long:
        return config
    return dataclasses.replace(
        config,
        max_positions=min(original, longest),
        longer_needs="a switch from LongRoPE's short factors to its long ones",
        longer_with=_USE_LONG,
    )


def _read(fields: Fields) -> ModelConfig:
    rope = rope_fields(fields)
    if rope.get("rope_type") in _LONGROPE:
        return _with_longrope(fields, rope)
    return _model(fields, read_partial_rope(rope, fields.number(FRACTION)))


FAMILY = Family(
    model_type=_TYPE,
    architecture="Phi3ForCausalLM",
    defaults={
        **common.default_sizes(vocab=32_064, hidden=3072, mlp=8192, layers=32, heads=32),
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        FRACTION: 1.0,
        ORIGINAL_LENGTH: 4096,
    },
    read=_read,
    own_fields=(FRACTION,),
    tensors={
        **tensors.DECODER_LAYER,
        **tensors.linear("{attention}/query", "self_attn.qkv_proj", Form.ROWS),
        **tensors.linear("{attention}/key", "self_attn.qkv_proj", Form.ROWS),
        **tensors.linear("{attention}/value", "self_attn.qkv_proj", Form.ROWS),
        **tensors.linear("{mlp}/wi_0", "mlp.gate_up_proj", Form.ROWS),
        **tensors.linear("{mlp}/wi_1", "mlp.gate_up_proj", Form.ROWS),
    },
    maxtext=layout_only.model(_TYPE),
)
