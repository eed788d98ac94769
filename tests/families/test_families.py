import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm import load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import FAMILIES, family_of_model_name, read_config
from maxtext_vllm.weights.maxtext.describe import describe
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint
from tests.helpers import models
from tests.helpers.family_rows import ROWS

IN_TRANSFORMERS = [name for name, family in FAMILIES.items() if family.in_transformers]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 8,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
}


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_absent_fields_mean_what_they_mean_to_transformers(model_type):
    # GLM's default sizes leave RoPE an odd number of columns, which is refused.
    least = {"head_dim": 128} if model_type == "glm4_moe" else {}
    # Qwen 3.8's indexer has no default sizes, and GLM 5.3 wants a KV head for each query head.
    indexer = {key: n for key, n in ROWS[model_type].items() if key.startswith("indexer_")}
    indexer |= indexer and {"indexer_head_dim": 256}
    heads = {"num_key_value_heads": 32} if model_type == "glm5_next_text" else {}
    for fields in least | indexer, SIZES | ROWS[model_type] | indexer | heads:
        values = {"model_type": model_type, **fields}
        theirs = transformers.AutoConfig.for_model(**values).to_dict()
        assert read_config(values) == read_config(theirs)


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_a_family_gives_transformers_logits_and_is_recognized_once_converted(model_type, tmp_path):
    family = FAMILIES[model_type]
    sizes = {"num_hidden_layers": 6, "num_key_value_heads": 4, "head_dim": 8}
    # MaxText always normalizes the routing weights, so `convert` refuses a model that does not.
    fields = {**sizes, "norm_topk_prob": True, **ROWS[model_type]}
    folder = models.random_model(tmp_path / "hf", model_type, **fields)
    expected = models.reference_logits(folder)
    models.assert_close(load_model(folder, dtype="float32")(models.TOKENS), expected)

    assert main(["convert", str(folder), str(tmp_path / "maxtext")]) == 0
    assert family in describe(open_checkpoint(tmp_path / "maxtext").shapes).families
    assert family_of_model_name(family.maxtext.default_name) is family


def test_a_published_multimodal_gemma_config():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    config = read_config({"model_type": "gemma3", "text_config": text})
    assert config == read_config(transformers.Gemma3Config(text_config=dict(text)).to_dict())
    local, full = config.layers[4].attention, config.layers[5].attention
    assert (local.window, local.rope.theta, local.rope.linear_factor) == (1024, 1e4, 1)
    assert (full.window, full.rope.theta, full.rope.linear_factor) == (None, 1e6, 8)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama3.1", {"model_type": "gpt2"}, "model_type is 'gpt2'.*llama"),
        ("llama3.1", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ("llama3.1", {"rope_scaling": {"type": "dynamic", "alpha": 2}}, "alpha is 2"),
        ("llama3.1", {"rope_parameters": {"mrope_section": [1]}}, "mrope_section"),
        ("llama3.1", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama3.1", {"hidden_act": "mish"}, "hidden_act"),
        ("llama3.1", {"sliding_window": 8}, "sliding_window"),
        ("llama3.1", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama3.1", {"hidden_size": "48"}, "hidden_size"),
        ("llama3.1", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama3.1", {"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        ("qwen2.5", {"dual_chunk_attention_config": {"local_size": 8}}, "dual_chunk"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("deepseek3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek3", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, named):
    with pytest.raises(ConfigError, match=named):
        read_config(models.config_of(name) | changes)


@settings(max_examples=300)
@given(
    st.sampled_from(models.FAMILIES),
    st.data(),
    st.sampled_from(
        [None, -1, 0, 3, 1.5, float("nan"), True, "", "x", [], [1], {}, {"a": 1}, 2**70]
    ),
)
def test_any_wrong_value_gives_a_model_or_a_config_error(name, data, value):
    values = models.config_of(name)
    values[data.draw(st.sampled_from(sorted(values)))] = value
    try:
        assert read_config(values).layers
    except ConfigError as error:
        assert "config.json" in str(error)
