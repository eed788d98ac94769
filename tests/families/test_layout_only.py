"""The families that MaxText lacks, each with the fields that set it apart, against transformers."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

from maxtext_vllm import MaxTextRollout, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.adapters.vllm.rl import update_server
from maxtext_vllm.adapters.vllm.worker.weight_updates import open_update
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.sharding import serving_mesh
from tests.helpers import loras, models, packed, quantized, rl
from tests.helpers.engines import engine, generate, runner_of
from tests.helpers.family_rows import MULTIPLIERS
from tests.helpers.models import TOKENS, assert_close, slow_unless
from tests.helpers.runners import in_two_chunks, runner_for
from tests.helpers.served_logits import RAW, as_array, served_logits

FACTORS = {"short_factor": [1, 1.2, 1.5, 2.5], "long_factor": [1.1, 3, 9, 20]}
PHI = {
    "hidden_size": 64,
    "max_position_embeddings": 512,
    "original_max_position_embeddings": 128,
    "pad_token_id": 0,
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"type": "longrope", **FACTORS},
    "sliding_window": 21,
}
FIELDS = {
    "smollm3": {
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "pad_token_id": 0,
        "sliding_window": 9,
        "use_sliding_window": True,
    },
    "granite": MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": MULTIPLIERS | {"num_local_experts": 6, "tie_word_embeddings": True},
    "phi3": PHI,
    "ministral3": {
        "max_position_embeddings": 160,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e3,
            "factor": 16.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 10,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "glm4_moe": {
        "attention_bias": True,
        "moe_intermediate_size": 8,
        "n_group": 4,
        "n_routed_experts": 12,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 2.5,
        "topk_group": 2,
        "use_qk_norm": True,
    },
    "minimax_m2": {
        "attn_type_list": [1, 1],
        "num_experts_per_tok": 3,
        "num_local_experts": 6,
        "rotary_dim": 4,
    },
}
CACHING = {"enable_prefix_caching": True, "block_size": 16, **RAW}


def families(*quick, in_ci=FIELDS):
    names = [slow_unless(name in quick, name, name in in_ci) for name in FIELDS]
    return pytest.mark.parametrize("name", names)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return models.random_model(folder, name, eos_token_id=2, **FIELDS[name])

    return write


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


def with_fields(source, folder, **fields):
    shutil.copytree(source, folder)
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | fields))
    return folder


@families(*FIELDS)
def test_both_formats_give_transformers_logits_and_export_restores_the_files(
    name, folder_of, tmp_path, capsys
):
    folder = folder_of(name)
    expected = models.reference_logits(folder)
    assert_close(load_model(folder, dtype="float32")(TOKENS), expected)
    run("convert", folder, tmp_path / "maxtext")
    assert "MaxText cannot" in capsys.readouterr().out
    assert_close(load_model(tmp_path / "maxtext", dtype="float32")(TOKENS), expected)
    run("convert", tmp_path / "maxtext", tmp_path / "back")
    files = (load_file(each / "model.safetensors") for each in (tmp_path / "back", folder))
    np.testing.assert_equal(*files)
    assert_close(models.reference_logits(tmp_path / "back"), expected)


def test_inspect_names_the_family_and_makes_up_no_config(folder_of, tmp_path, capsys):
    run("convert", folder_of("granite"), tmp_path / "maxtext")
    arguments = [tmp_path / "maxtext", "--write-config", tmp_path, "model_name=llama2-7b"]
    assert main(["inspect", *map(str, arguments)])
    printed = capsys.readouterr()
    assert "family granite " in " ".join(printed.out.split())
    assert "cannot describe a granite model" in printed.err


@families("phi3")
def test_vllm_in_chunks_while_decoding_and_after_a_prefix_hit(name, folder_of):
    folder = folder_of(name)
    with engine(folder, **CACHING) as llm:
        assert_close(served_logits(llm), models.reference_logits(folder))
        (result,) = generate(llm, [TOKENS[0, :37]], max_tokens=6, logprobs=-1)
    assert result.num_cached_tokens >= 32
    output = result.outputs[0]
    expected = models.reference_rows(folder, TOKENS[0, :37], output.token_ids)
    assert_close(as_array(output.logprobs), expected)


@families(in_ci=["granite", "phi3", "minimax_m2"])
def test_sharding_changes_nothing(name, folder_of):
    folder = folder_of(name)
    sizes = {"expert": 2, "tensor": 2} if name.endswith(("moe", "m2")) else {"tensor": 4}
    runner = runner_for(folder, mesh=serving_mesh(jax.devices(), **sizes))
    assert_close(in_two_chunks(runner), models.reference_logits(folder))


@families(in_ci=["phi3"])
def test_verify_agrees(name, folder_of):
    run("verify", folder_of(name), "--length", 48)


@families(in_ci=["granite", "ministral3"])
def test_gradients_are_transformers(name, folder_of):
    """The embedding's gradient has passed back through every layer."""
    folder = folder_of(name)
    weights = np.random.default_rng(0).standard_normal((*TOKENS.shape, 256), np.float32)
    theirs = models.reference_model.__wrapped__(folder).requires_grad_(True)
    (theirs(torch.tensor(TOKENS).long()).logits * torch.tensor(weights)).mean().backward()
    expected = theirs.get_input_embeddings().weight.grad.numpy()
    gradients = nnx.grad(lambda model: (model(TOKENS) * weights).mean())
    found = gradients(load_model(folder, dtype="float32"))["token_embedder"]["embedding"][...]
    rows = np.arange(256) != theirs.config.pad_token_id  # transformers does not train that row.
    assert_close(np.asarray(found)[rows], expected[rows], 1e-4 * np.abs(expected).max())


@families(in_ci=["granite", "minimax_m2"])
def test_packed_training_takes_the_padded_step(name, folder_of):
    folder, batch = folder_of(name), [packed.example()]
    found = packed.packed_step(rl.actor_of(folder), batch)
    packed.assert_same_step(found, packed.step(rl.actor_of(folder), batch))


@families(in_ci=["phi3", "glm4_moe"])
def test_a_rollout_follows_its_actor(name, folder_of):
    actor = rl.actor_of(folder_of(name))
    rollout = MaxTextRollout(actor, None, None, rl.rollout_config())
    assert rl.gap(rollout, actor) < 1e-4
    rl.perturb(actor)
    assert rl.gap(rollout, actor) > 1e-2
    rollout.update_params(nnx.state(actor, nnx.Param))
    assert rl.gap(rollout, actor) < 1e-4


@pytest.fixture(scope="module")
def short_phi(folder_of, tmp_path_factory):
    """Its original length is shorter than `TOKENS`."""
    folder = tmp_path_factory.mktemp("short") / "phi3"
    return with_fields(folder_of("phi3"), folder, original_max_position_embeddings=32)


def test_longrope_past_the_original_length_must_be_asked_for(short_phi):
    model = load_model(short_phi, dtype="float32")
    assert_close(model(TOKENS[:, :32]), models.reference_logits(short_phi, TOKENS[:, :32]))
    with pytest.raises(ConfigError, match=r"33 positions.*Keep to 32.*use_long_rope"):
        model(TOKENS[:, :33])
    model = load_model(
        short_phi, dtype="float32", maxtext_config={"vllm_hf_overrides": {"use_long_rope": True}}
    )
    assert_close(model(TOKENS[:, :33]), models.reference_logits(short_phi, TOKENS[:, :33]))


@pytest.mark.slow
def test_max_model_len_chooses_longropes_factors_as_in_vllm(short_phi, caplog):
    with engine(short_phi, max_model_len=None, **RAW) as llm:
        assert llm.llm_engine.model_config.max_model_len == 32
        (result,) = generate(llm, [TOKENS[0, :20]], max_tokens=12, logprobs=-1)
    output = result.outputs[0]
    expected = models.reference_rows(short_phi, TOKENS[0, :20], output.token_ids)
    assert_close(as_array(output.logprobs), expected)
    assert "use_long_rope" not in caplog.text

    with engine(short_phi, max_model_len=64, **RAW) as llm:
        assert_close(served_logits(llm), models.reference_logits(short_phi))
        with pytest.raises(ConfigError, match="use_long_rope"):  # As a trainer's sync would.
            runner_of(llm).set_config(load_model(short_phi).config)
    assert "use_long_rope applies to every request" in caplog.text


@pytest.mark.parametrize("served_long", [False, True])
def test_an_update_keeps_the_servers_factors_and_refuses_a_trainer_with_others(
    served_long, short_phi, tmp_path, monkeypatch
):
    values = json.loads((short_phi / "config.json").read_text())
    values |= {"use_long_rope": True} if served_long else {}
    expected = FACTORS["long_factor" if served_long else "short_factor"]
    opened = []

    def server(url, key, route, body):
        if route == "update_weights":
            opened.append(open_update(body["update_info"], values, Config())[0].config.rope_factors)

    def trainer(long):
        overrides = {"vllm_hf_overrides": {"use_long_rope": long}}
        return load_model(short_phi, maxtext_config=overrides)

    monkeypatch.setattr(update_server, "_call", server)
    server("", None, "update_weights", {"update_info": {"path": str(short_phi)}})
    update_server.update_server("", trainer(served_long), folder=tmp_path)
    assert opened == [expected, expected]
    with pytest.raises(WeightsError, match="same use_long_rope"):
        update_server.update_server("", trainer(not served_long), folder=tmp_path)


def test_fused_projections_stay_quantized(folder_of, tmp_path):
    plain, coded = quantized.fp8_pair(folder_of("phi3"), tmp_path)
    runner = runner_for(coded, quantize_activations=False)
    assert_close(in_two_chunks(runner), models.reference_logits(plain))


def test_an_adapter_of_fused_projections_is_read_and_written(folder_of, tmp_path):
    base = folder_of("phi3")
    made = loras.peft_adapter(base, tmp_path, target_modules=["qkv_proj", "gate_up_proj", "o_proj"])
    expected = models.reference_logits(made.merged)
    adapted = load_model(
        base, dtype="float32", maxtext_config={"hf_lora_adapter_path": str(made.adapter)}
    )
    assert_close(adapted(TOKENS), expected)
    run("convert", base, tmp_path / "again", "--to", "peft", f"hf_lora_adapter_path={made.adapter}")
    assert_close(loras.peft_logits(base, tmp_path / "again"), expected)


@pytest.mark.parametrize(
    ("family", "modules"), [("granite", loras.ENDS), ("phi3", ["qkv_proj", "gate_up_proj"])]
)
def test_dora_beside_scaled_logits_and_fused_projections(family, modules, folder_of, tmp_path):
    base = folder_of(family)
    adapter = loras.trained_adapter(base, tmp_path, target_modules=modules, use_dora=True)
    adapted = load_model(base, maxtext_config={"hf_lora_adapter_path": str(adapter)})
    assert_close(adapted(TOKENS), loras.peft_logits(base, adapter))


@pytest.mark.slow
def test_granite_multiplies_prompt_embeddings_too(folder_of):
    from vllm import SamplingParams

    folder = folder_of("granite")
    rows = models.reference_model(folder).get_input_embeddings().weight[TOKENS[0, :20].tolist()]
    with engine(folder, enable_prompt_embeds=True, **RAW) as llm:
        (result,) = llm.generate({"prompt_embeds": rows}, SamplingParams(max_tokens=1, logprobs=-1))
    expected = models.reference_model(folder)(inputs_embeds=rows[None]).logits[0, -1:]
    assert_close(as_array(result.outputs[0].logprobs), expected.numpy())


def mistral3(folder, decoder, tied):
    text = json.loads((decoder / "config.json").read_text())
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    config = transformers.Mistral3Config(
        text_config=text, vision_config=tower | {"num_attention_heads": 2}, tie_word_embeddings=tied
    )
    model = transformers.Mistral3ForConditionalGeneration(config)
    source = models.reference_model(decoder)
    model.model.language_model.load_state_dict(source.model.state_dict())
    model.lm_head.load_state_dict(source.lm_head.state_dict())
    model.save_pretrained(folder)
    return model(torch.tensor(TOKENS).long()).logits.detach().numpy()


@pytest.mark.parametrize(("name", "tied"), [("ministral3", True), ("mistral", False)])
def test_the_text_model_of_mistral3(name, tied, tmp_path):
    decoder = models.random_model(tmp_path / "text", name, **FIELDS.get(name, {}))
    expected = mistral3(tmp_path / "both", decoder, tied)
    model = load_model(tmp_path / "both", dtype="float32")
    assert model.config.family == name
    assert_close(model(TOKENS), expected)


@pytest.mark.slow
def test_mistral3_is_served_verified_and_exported(folder_of, tmp_path):
    expected = mistral3(tmp_path / "both", folder_of("ministral3"), tied=True)
    with engine(tmp_path / "both", **RAW) as llm:
        assert_close(served_logits(llm), expected)
    run("verify", tmp_path / "both", "--length", 48)
    run("convert", tmp_path / "both", tmp_path / "maxtext")
    run("convert", tmp_path / "maxtext", tmp_path / "back")
    assert_close(models.reference_logits(tmp_path / "back"), expected)


@pytest.mark.parametrize("name", ["granitemoe", "glm4_moe", "minimax_m2"])
def test_tensors_may_have_the_names_that_they_have_in_memory(name, folder_of, tmp_path):
    folder = with_fields(folder_of(name), tmp_path / name)
    state = models.reference_model(folder_of(name)).state_dict()
    save_file({key: each.numpy() for key, each in state.items()}, folder / "model.safetensors")
    assert_close(
        load_model(folder, dtype="float32")(TOKENS), models.reference_logits(folder_of(name))
    )


def test_minimax_spells_fp8_in_its_own_way():
    published = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
    assert read_scheme({"quantization_config": published}).code == "fp8"


def longrope(**fields):
    return PHI | {"head_dim": 16, "rope_scaling": PHI["rope_scaling"] | fields}


@pytest.mark.parametrize(
    ("name", "fields", "named"),
    [
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"layer_types": ["sliding_attention"] * 36}, "use_sliding_window"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("phi3", longrope(long_factor=[1, 2]), "long_factor.*4 positive numbers"),
        ("phi3", longrope(short_factor=[1, 2, 0, 3]), "short_factor"),
        ("phi3", longrope(long_mscale=1.2), "long_mscale"),
        ("phi3", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("ministral3", {"sliding_window": 8, "layer_types": ["full_attention"] * 34}, "layer_t"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "model_type is 'mistral4'"),
        ("glm4_moe", {}, "even number of 42 columns"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, fields, named):
    with pytest.raises(ConfigError, match=named):
        read_config({"model_type": name, **fields})
