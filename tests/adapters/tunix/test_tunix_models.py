"""Tunix's own models as the actor."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from tunix.generate.mappings import MappingConfig
from tunix.models.gemma3 import vision
from tunix.models.gemma4 import model as gemma4
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.vllm_rollout import VllmRollout

from maxtext_vllm import MaxTextRollout, initialize
from maxtext_vllm.adapters.vllm.rl import tunix_actors
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.utils import versions
from maxtext_vllm.weights.trainer.live import LiveWeights
from maxtext_vllm.weights.trainer.tunix_models import described
from tests.helpers import models, rl
from tests.helpers.rl import gap, rollout_config
from tests.helpers.tunix_models import KINDS, tunix_model

PROJECTIONS = ".*_proj|.*_einsum|.*router|lm_head"
HF_SIZES = {
    "vocab_size": 256,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
FOLDERS = {
    "llama3": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "moe_intermediate_size": 64,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "num_hidden_layers": 6,
        "sliding_window": 8,
        "vocab_size": 320,  # As the published ones have 64 ids more than Tunix's.
    },
}


def with_lora(actor, modules=PROJECTIONS, **rule):
    provider = qwix.LoraProvider(module_path=modules, rank=4, alpha=6.0, **rule)
    return qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))


def stock_config(folder, fields):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(HF_SIZES | fields))
    options = {"enforce_eager": True, "dtype": "float32"}
    return rollout_config(rollout_vllm_model_version=str(folder), rollout_vllm_kwargs=options)


def stock_rollout(actor, folder, fields):
    config = stock_config(folder, fields)
    return VllmRollout(actor, models.write_tokenizer(folder), 128, rl.mesh_of([0]), config)


def assert_follows(rollout, actor, trained):
    assert gap(rollout, actor) < 1e-4
    rl.perturb(actor, trained)
    assert gap(rollout, actor) > 1e-2
    rollout.update_params(nnx.state(actor, trained))
    assert gap(rollout, actor) < 1e-4


@pytest.mark.parametrize(
    "kind", [models.slow_unless(False, kind, in_ci=kind in ("qwen2", "gemma2")) for kind in KINDS]
)
def test_our_rollout_has_the_actors_log_probabilities(kind):
    actor = tunix_model(kind)
    assert_follows(MaxTextRollout(actor, None, None, rollout_config()), actor, nnx.Param)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        pytest.param("gemma", {"weight_qtype": "nf4", "tile_size": 8}, marks=pytest.mark.slow),
        *(
            pytest.param(kind, rule, marks=[pytest.mark.slow, pytest.mark.exhaustive])
            for kind, rule in [
                ("llama3", {"weight_qtype": "int8"}),
                ("qwen2", {}),
                ("qwen3", {}),
                ("qwen3-moe", {}),
                ("gemma2", {}),
                ("gemma3", {}),
            ]
        ),
    ],
    ids=str,
)
def test_our_rollout_follows_the_actors_lora(kind, rule):
    actor = with_lora(tunix_model(kind), **rule)
    assert_follows(MaxTextRollout(actor, None, None, rollout_config()), actor, nnx.LoRAParam)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "gemma", "gemma2"])
def test_a_sampler_in_16_bits_follows_an_update_that_merging_would_lose(kind):
    actor = tunix_model(kind)
    state = nnx.state(actor)
    nnx.update(actor, jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(x.dtype), state))
    actor = with_lora(actor, ".*_proj|.*_einsum")
    config = rollout_config(rollout_vllm_kwargs=rl.narrow_sampler())
    rollout = MaxTextRollout(actor, None, None, config)
    rl.small_update(actor)
    assert gap(rollout, actor, config) > 1e-3
    rollout.update_params(nnx.state(actor, nnx.LoRAParam))
    assert gap(rollout, actor, config) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("qwen3-moe", True),
        ("gemma3", False),
        pytest.param("llama3", False, marks=pytest.mark.exhaustive),
        pytest.param("gemma3", True, marks=pytest.mark.exhaustive),
    ],
)
def test_the_stock_rollout_follows_the_actor_where_the_folder_differs(kind, lora, tmp_path):
    actor = with_lora(tunix_model(kind)) if lora else tunix_model(kind)
    rollout = stock_rollout(actor, tmp_path / "m", FOLDERS[kind])
    assert_follows(rollout, actor, nnx.LoRAParam if lora else nnx.Param)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("engine", "kind"), [(MaxTextRollout, "gemma2"), ("vllm", "qwen3-moe")])
def test_the_sampler_follows_the_actor_through_grpo(engine, kind, tmp_path):
    mesh = rl.mesh_of([0, 1])
    actor = tunix_model(kind)
    if engine == "vllm":
        config = stock_config(tmp_path / "m", FOLDERS[kind])
    else:
        actor = with_lora(actor)
        config = rollout_config(seed=0)
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2), max_steps=1, eval_every_n_steps=9
    )
    cluster = rl_cluster.RLCluster(
        actor=actor,
        tokenizer=models.write_tokenizer(tmp_path / "m"),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            rollout_engine=engine,
            training_config=training,
            rollout_config=config,
        ),
    )
    learner = GRPOLearner(
        cluster, GRPOConfig(num_generations=4, beta=0.0), lambda **_: [0.0, 1.0] * 4
    )
    learner.train([{"prompts": np.array(["w7 w8", "w9"])}])
    assert gap(cluster.rollout, cluster.actor_trainer.model) < 1e-4
    assert gap(cluster.rollout, tunix_model(kind)) > 1e-2


def test_in_tpu_inferences_worker_only_its_own_models_take_the_state(monkeypatch):
    monkeypatch.setattr(tunix_actors, "uses_tpu_inference", lambda: True)
    actor = tunix_model("llama3")
    mapping = MappingConfig.build(model=actor, backend="vllm_jax")
    assert mapping.to_hf_mappings == actor.to_hf_mappings()
    state = nnx.state(actor)
    monkeypatch.setattr(hooks, "_active", False)
    assert mapping.preprocess_src_state(state, tp_size=1) is state
    monkeypatch.setattr(hooks, "_active", True)
    with pytest.raises(ConfigError, match="Unset MAXTEXT_VLLM_TPU_WORKER"):
        mapping.preprocess_src_state(state, tp_size=1)


def test_the_stock_rollout_refuses_a_folder_of_another_size(tmp_path):
    """Tunix's own mapper would pad the weights to fit."""
    with pytest.raises(WeightsError, match=r"(?s)The actor does not fit.*\[48, 64\], not \[48, 96"):
        stock_rollout(
            tunix_model("llama3"), tmp_path / "m", FOLDERS["llama3"] | {"intermediate_size": 96}
        )


BIAS = ("layers", 1, "attn", "k_bias")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop(BIAS), "Missing: layers/1/attn/k_bias"),
        (lambda state: state.update({("lm_head", "w"): jnp.ones((48, 256))}), "Unexpected: lm_h"),
        (lambda state: state.update({BIAS: jnp.ones(16)}), r"k_bias is \[16\], not \[32\]"),
    ],
    ids=["missing", "extra", "misshapen"],
)
def test_a_damaged_state_is_refused(damage, message):
    actor = tunix_model("qwen2")
    state = dict(nnx.to_flat_state(nnx.state(actor)))
    damage(state)
    with pytest.raises(WeightsError, match=message):
        LiveWeights(state, described(actor)[0], actor, initialize())


def test_the_dtype_is_that_of_the_activations():
    assert described(tunix_model("qwen3", dtype=jnp.bfloat16))[1] == jnp.bfloat16
    assert described(tunix_model("gemma3", param_dtype=jnp.bfloat16))[1] == jnp.bfloat16
    assert described(tunix_model("llama3"))[1] == jnp.float32


def test_other_models_and_older_releases_are_refused_by_name(monkeypatch):
    assert described(nnx.Linear(1, 1, rngs=nnx.Rngs(0))) is None
    with pytest.raises(ConfigError, match=r"Gemma4 cannot be the actor.*Llama3, Qwen2"):
        described(object.__new__(gemma4.Gemma4))
    actor = tunix_model("gemma3")
    actor.config.vision_config = vision.SigLIPConfig()
    with pytest.raises(ConfigError, match="text_only=True"):
        described(actor)
    with pytest.raises(ConfigError, match="ignores its rope_theta of 500000"):
        described(tunix_model("llama3", rope_theta=500_000))
    monkeypatch.setitem(versions.TESTED, "google-tunix", "0.1.10")
    with pytest.raises(ConfigError, match=r"pip install .*google-tunix==0\.1\.10"):
        described(tunix_model("qwen3"))
