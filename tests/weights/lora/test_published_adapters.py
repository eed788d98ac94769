"""Adapters of every kind that PEFT saves, merged. PEFT makes them, and gives their logits."""

import os
import pickle

import numpy as np
import pytest

from maxtext_vllm import ConfigError, WeightsError, load_model
from maxtext_vllm.adapters.cli.main import main
from tests.helpers import loras, models
from tests.helpers.loras import ENDS, EXPERTS, PROJECTIONS
from tests.helpers.models import TOKENS, Fixture, assert_close, slow_unless

LLAMA = Fixture("llama3.1")
TIED = Fixture("gemma2")
KINDS = {
    "ends": ("llama3.1", {"target_modules": ["q_proj", *ENDS]}),
    "saved": ("llama3.1", {"modules_to_save": [*ENDS, "norm", "layers.1.mlp"]}),
    "dora": ("llama3.1", {"target_modules": [*PROJECTIONS, *ENDS], "use_dora": True}),
    "tied head": ("gemma2", {"target_modules": ["lm_head"]}),
    "tied embedding": ("gemma2", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied both": ("gemma2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied saved head": ("gemma2", {"modules_to_save": ["lm_head", "norm"]}),
    "tied saved embedding": ("gemma2", {"modules_to_save": ["embed_tokens"]}),
    "still tied": ("gemma2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "experts and router": ("mixtral", {"target_modules": "all-linear"}),
    "saved experts": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    "shared experts": ("deepseek3", {"target_modules": PROJECTIONS[3:], "use_rslora": True}),
    "interleaved experts": (
        "gpt-oss",
        {**EXPERTS, "bias": "all", "rank_pattern": {"down_proj": 2}},
    ),
    "experts of the layer itself": ("gemma4-moe", {**EXPERTS, "modules_to_save": ["router"]}),
    "inputs first": ("llama4", EXPERTS),
    "one of a pair": ("qwen3.5", {"target_modules": ["in_proj_z", "in_proj_b"], "use_dora": True}),
    "one stack": ("qwen3.5-moe", {**EXPERTS, "target_parameters": ["experts.down_proj"]}),
}
QUICK = "ends", "saved", "dora", "tied head", "experts and router"


def merged(base, adapter):
    return load_model(base, maxtext_config={"hf_lora_adapter_path": adapter})


@pytest.mark.parametrize("kind", [slow_unless(kind in QUICK, kind) for kind in KINDS])
def test_it_gives_pefts_logits(kind, tmp_path):
    family, fields = KINDS[kind]
    fixture = Fixture(family)
    adapter = loras.trained_adapter(fixture.hf, tmp_path, **fields)
    expected = loras.peft_logits(fixture.hf, adapter)
    assert np.abs(expected - models.reference_logits(fixture.hf)).max() > 0.05
    model = merged(fixture.hf, adapter)
    assert_close(model(TOKENS), expected, fixture.tolerance)
    if family == "gemma2":
        assert model.config.vocab.tied == (kind == "still tied")
    if family == "llama3.1":
        on_maxtexts = fixture.load(maxtext_config={"hf_lora_adapter_path": adapter})
        assert_close(on_maxtexts(TOKENS), expected)


def test_an_untied_head_is_converted_from_either_form(tmp_path):
    fields = {"target_modules": ENDS, "modules_to_save": ["norm"], "use_dora": True}
    assert main(["convert", str(TIED.hf), str(tmp_path / "base"), "--to", "maxtext"]) == 0
    adapter = loras.trained_adapter(TIED.hf, tmp_path / "adapter", **fields)
    key = f"hf_lora_adapter_path={adapter}"
    for index, base in enumerate([TIED.hf, tmp_path / "base"]):
        out = tmp_path / str(index)
        assert main(["convert", str(base), str(out), "--to", "huggingface", key]) == 0
        assert_close(models.reference_logits(out), loras.peft_logits(TIED.hf, adapter))
    with pytest.raises(ConfigError, match="unties the head"):
        merged(tmp_path / "base", adapter)
    assert main(["convert", str(TIED.hf), str(tmp_path / "peft"), "--to", "peft", key]) == 2


def test_experts_that_were_modules_in_transformers_4(tmp_path):
    base = Fixture("mixtral").hf
    adapter = loras.trained_adapter(base, tmp_path, target_modules=["q_proj"])
    config = models.config_of("mixtral")
    embed, width = config["hidden_size"], config["intermediate_size"]
    rng = np.random.default_rng(0)
    tensors = {}
    for layer, expert in np.ndindex(config["num_hidden_layers"], config["num_local_experts"]):
        stem = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}"
        for name, sizes in {
            "w1": (embed, width),
            "w3": (embed, width),
            "w2": (width, embed),
        }.items():
            for side, shape in {"A": (4, sizes[0]), "B": (sizes[1], 4)}.items():
                factor = rng.normal(0, 0.1, shape).astype(np.float32)
                tensors[f"{stem}.{name}.lora_{side}.weight"] = factor
    before = loras.peft_logits(base, adapter)
    loras.change_tensors(adapter, lambda own: own | tensors)
    loras.change_config(adapter, target_modules=["q_proj", "w1", "w2", "w3"])
    expected = loras.peft_logits(base, adapter)
    assert np.abs(expected - before).max() > 0.05
    assert_close(merged(base, adapter)(TOKENS), expected)


def test_stacked_factors_with_their_sides_exchanged_as_older_peft_has_them(tmp_path):
    base = Fixture("mixtral").hf
    count = models.config_of("mixtral")["num_local_experts"]
    adapter = loras.trained_adapter(base, tmp_path, **EXPERTS)
    expected = loras.peft_logits(base, adapter)

    def exchanged(tensors):
        for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = b.reshape(len(b), -1, count).T.reshape(-1, len(b)).copy()
            tensors[other] = a.reshape(count, -1, a.shape[1]).T.reshape(a.shape[1], -1).copy()
        return tensors

    loras.change_tensors(adapter, exchanged)
    assert_close(merged(base, adapter)(TOKENS), expected)


def test_a_pickle_in_bfloat16(tmp_path, capsys):
    import torch

    adapter = loras.trained_adapter(LLAMA.hf, tmp_path, safe=False, modules_to_save=["norm"])
    path = adapter / "adapter_model.bin"
    torch.save({name: each.bfloat16() for name, each in torch.load(path).items()}, path)
    assert_close(merged(LLAMA.hf, adapter)(TOKENS), loras.peft_logits(LLAMA.hf, adapter))
    assert main(["inspect", str(adapter)]) == 0
    assert "saved whole norm" in " ".join(capsys.readouterr().out.split())


def test_a_pickle_runs_no_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    adapter = loras.trained_adapter(LLAMA.hf, tmp_path, safe=False)
    (adapter / "adapter_model.bin").write_bytes(pickle.dumps(Call(), protocol=2))
    with pytest.raises(WeightsError, match="could run code"):
        merged(LLAMA.hf, adapter)
    assert not (tmp_path / "ran").exists()


def test_a_larger_vocabulary_names_the_remedy(tmp_path):
    adapter = loras.trained_adapter(LLAMA.hf, tmp_path, modules_to_save=["lm_head"])
    name = "base_model.model.lm_head.weight"
    loras.change_tensors(adapter, lambda t: t | {name: np.vstack([t[name], t[name][:2]])})
    with pytest.raises(WeightsError, match="resize_token_embeddings"):
        merged(LLAMA.hf, adapter)
