"""Qwen 3: Qwen 2 with norms on queries and keys in place of the biases."""

from maxtext_vllm.families import common, qwen2
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import ModelConfig

VL_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128_000}
VL_FIXED = {"use_sliding_window": False, "layer_types": None}
VL_TENSORS = r"(model\.)?(visual|audio_tower|talker|code2wav)\..*"


def _read(fields: Fields) -> ModelConfig:
    return qwen2.read_dense(fields, qk_norm=True, **common.biases(fields))


FAMILY = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={**qwen2.DEFAULTS, "head_dim": 128},
    read=_read,
    tensors={**tensors.DECODER_LAYER, **tensors.QK_NORMS},
    wrappers=(Wrapper("qwen3_vl", VL_DEFAULTS, VL_FIXED, sectioned_rope=True),),
    unread_tensors=lambda config, names: [VL_TENSORS],
    same_in_m3=True,
    maxtext=MaxTextModel(
        decoder_block="qwen3",
        name_pattern=r"qwen3-(vl-)?[\d.]+b(?!-a\d).*|weaver-(mini|max)",
        multimodal_presets="qwen3-vl|weaver",
        default_name="qwen3-8b",
        hub_names={
            "qwen3-0.6b": "Qwen/Qwen3-0.6B",
            "qwen3-1.7b": "Qwen/Qwen3-1.7B",
            "qwen3-1.7b-base": "Qwen/Qwen3-1.7B-Base",
            "qwen3-4b": "Qwen/Qwen3-4B",
            "qwen3-4b-base": "Qwen/Qwen3-4B-Base",
            "qwen3-4b-thinking-2507": "Qwen/Qwen3-4B-Thinking-2507",
            "qwen3-8b": "Qwen/Qwen3-8B",
            "qwen3-8b-base": "Qwen/Qwen3-8B-Base",
            "qwen3-14b": "Qwen/Qwen3-14B",
            "qwen3-14b-base": "Qwen/Qwen3-14B-Base",
            "qwen3-32b": "Qwen/Qwen3-32B",
            "qwen3-vl-2b": "Qwen/Qwen3-VL-2B-Instruct",
            "qwen3-vl-4b": "Qwen/Qwen3-VL-4B-Instruct",
        },
        normalizes_tied_logits=False,
        settings=lambda config: {"use_mrope": None},  # On text it changes nothing.
        marker="query_norm",
        presets={
            ANY_NAME: qwen2.MAXTEXT_SETTINGS,
            "qwen3-(4b-thinking-2507|vl-)|weaver-": {"rope_max_timescale": 5e6},
        },
    ),
)
