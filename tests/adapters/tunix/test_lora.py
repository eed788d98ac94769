"""Qwix's LoRA and QLoRA on our model."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from flax.traverse_util import unflatten_dict
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.vllm_rollout import VllmRollout
from tunix.rl.utils import TransformerWithScoreHead

from maxtext_vllm import MaxTextRollout, TunixMaxTextAdapter, initialize
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.model.layers.parameters import weights
from maxtext_vllm.weights.load import build_model
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint
from maxtext_vllm.weights.trainer.actor_lora import served_lora
from maxtext_vllm.weights.trainer.live import LiveWeights
from tests.helpers import models, rl
from tests.helpers.models import TOKENS, Fixture, assert_close
from tests.helpers.rl import NARROW, gap, rollout_config

LLAMA = Fixture("llama3.1").hf
PROJ_NAMES = ".*q_proj|.*k_proj|.*v_proj|.*o_proj|.*gate_proj|.*down_proj|.*up_proj"
EINSUM_NAMES = ".*q_einsum|.*kv_einsum|.*gate_proj|.*down_proj|.*up_proj|.*attn_vec_einsum"
EVERY = "query key value out wi_0 wi_1 wo"


def adapted(actor, *rules):
    rules = [qwix.LoraRule(**{"rank": 4, "alpha": 6.0} | rule) for rule in rules]
    tokens = jnp.zeros((1, 2), jnp.int32)
    return qwix.apply_lora_to_model(actor, qwix.LoraProvider(rules), tokens, rngs=nnx.Rngs(0))


def adapter_shapes(actor, *rules):
    state = nnx.eval_shape(lambda: nnx.state(adapted(nnx.clone(actor), *rules), nnx.LoRAParam))
    return {"/".join(path): leaf.shape for path, leaf in nnx.to_flat_state(state)}


def synced(state, actor, **settings):
    """Our plain model, with the weights that a sampler would get."""
    source = LiveWeights(state, actor.base.config, actor, initialize())
    return build_model(source, initialize(dtype="float32", **settings), None)


@pytest.mark.parametrize(
    ("family", "pattern", "expected"),
    [
        ("llama3.1", PROJ_NAMES, EVERY),
        ("gemma2", EINSUM_NAMES, EVERY),
        ("llama3.1", ".*kv_einsum|.*lm_head", "key value logits_dense"),
        ("llama3.1", ".*query|.*up_proj", "query wi_1"),
        ("llama3.1", ".*layers.*(?<!wo)", "query key value out wi_0 wi_1"),
        ("mixtral", ".*router", "gate"),
    ],
)
def test_a_pattern_in_either_names_adapts_the_matching_projections(family, pattern, expected):
    shapes = adapter_shapes(rl.actor_of(Fixture(family).hf), {"module_path": pattern})
    assert {path.split("/")[-2] for path in shapes} == set(expected.split())


def test_tunixs_names_count_layers_and_leave_the_parameters_paths_alone():
    rules = {"module_path": "layers/1/attn/o_proj", "rank": 2}, {"module_path": r"layers/1/.*o_p.*"}
    shapes = adapter_shapes(rl.actor_of(Fixture("gemma2").hf), *rules)
    out = "base/decoder/layers_0/self_attention_global/out"
    assert shapes == {f"{out}/kernel_lora_a": (64, 2), f"{out}/kernel_lora_b": (2, 48)}


@pytest.mark.parametrize(
    "rule",
    [
        {"module_path": "q_proj"},
        {"module_path": ".*qkv_einsum"},
        {"module_path": ".*token_embedder"},
        {"module_path": ".*gate_proj"},  # Here only the routed experts have one.
        {"module_path": ".*q_proj", "op_names": ["einsum"]},
    ],
    ids=str,
)
def test_a_rule_that_matches_nothing_is_an_error(rule):
    with pytest.raises(ConfigError, match=re.escape(repr(rule["module_path"])) + ".*no projection"):
        adapted(rl.actor_of(Fixture("mixtral").hf), {"module_path": ".*value"}, rule)


def test_a_name_that_the_model_lacks_is_logged(log):
    adapter_shapes(rl.actor_of(Fixture("mixtral").hf), {"module_path": PROJ_NAMES})
    assert "names down_proj and gate_proj and up_proj" in log.text


@pytest.mark.parametrize(
    "wrap",
    [lambda actor: actor.base, lambda actor: TransformerWithScoreHead(actor, nnx.Rngs(0))],
    ids=["bare", "score head"],
)
def test_the_names_hold_whichever_module_qwix_is_given(wrap):
    shapes = adapter_shapes(wrap(rl.actor_of(LLAMA)), {"module_path": ".*v_proj"})
    assert {path.split("/")[-2] for path in shapes} == {"value"}


def test_adapters_that_would_be_lost_on_explicit_axes_are_an_error():
    everywhere = jax.NamedSharding(jax.make_mesh((2, 1), ("fsdp", "tp")), jax.P())
    actor = rl.actor_of(LLAMA)
    nnx.update(actor, jax.device_put(nnx.state(actor), everywhere))
    with pytest.raises(ConfigError, match="as load_model returns it"):
        adapted(actor, {"module_path": ".*v_proj"})


@pytest.mark.parametrize(
    ("family", "rules"),
    [
        pytest.param(family, rules, marks=marks, id=family)
        for family, rules, marks in [
            (
                "qwen3",
                [
                    {"module_path": ".*q_proj", "alpha": 1.0},
                    {"module_path": ".*o_proj", "weight_qtype": "nf4", "tile_size": 8},
                    {"weight_qtype": "int8", "weight_calibration_method": "minmax"},
                ],
                pytest.mark.slow,
            ),
            *(
                (name, [{"weight_qtype": "int8"}], [pytest.mark.slow, pytest.mark.exhaustive])
                for name in ("deepseek3", "qwen3.5-moe", "gpt-oss", "gemma4-small")
            ),
        ]
    ],
)
def test_the_synced_weights_of_qlora_give_the_trainers_logits(family, rules):
    fixture = Fixture(family)
    actor = adapted(rl.actor_of(fixture.hf), *rules)
    forward = nnx.jit(lambda model: model(TOKENS)[0])
    assert np.abs(forward(actor) - models.reference_logits(fixture.hf)).max() > 1e-2
    rl.perturb(actor, nnx.LoRAParam)
    for kind in nnx.LoRAParam, ...:
        model = synced(nnx.state(actor, kind), actor)
        assert_close(model(TOKENS), forward(actor), fixture.tolerance)


def rollout_of(kind, actor, folder, mesh=None, **kwargs):
    """Gives the rollout, and a function for its gap to a model."""
    config = rollout_config(rollout_vllm_kwargs={"enforce_eager": True, **kwargs})
    if kind == "stock":
        config.rollout_vllm_model_version = str(folder)
        config.tensor_parallel_size = config.data_parallel_size = 1  # For want of a mesh.
        rollout = VllmRollout(actor, rl.tokenizer_of(folder), 128, mesh, config)
    else:
        rollout = MaxTextRollout(actor, None, mesh, config)
    return rollout, lambda model: gap(rollout, model, config)


@pytest.mark.parametrize(
    ("kind", "enable_lora"),
    [
        ("ours", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("stock", False), ("ours", True), ("stock", True)]
        ),
    ],
)
def test_a_sampler_in_16_bits_follows_an_update_that_merging_would_lose(
    kind, enable_lora, tiny_llama
):
    actor = rl.with_lora(rl.actor_of(tiny_llama, maxtext_config=NARROW))
    arguments = rl.narrow_sampler(enable_lora=enable_lora)
    rollout, gap_to = rollout_of(kind, actor, tiny_llama, **arguments)
    rl.small_update(actor)
    assert gap_to(actor) > 1e-3
    for state in nnx.state(actor, nnx.LoRAParam), nnx.to_pure_dict(nnx.state(actor)):
        rollout.update_params(state)
        assert gap_to(actor) < 1e-4
    if enable_lora:  # The control.
        assert gap_to(TunixMaxTextAdapter(synced(nnx.state(actor), actor, **NARROW))) > 1e-3


class Foreign(nnx.Module):
    """Stands in for MaxText's own model: it has that tree, and multiplies by each kernel."""

    def __init__(self, tree):
        for name, node in tree.items():
            setattr(self, name, Foreign(node) if isinstance(node, dict) else nnx.Param(node))

    def __call__(self, x):
        if hasattr(self, "kernel"):
            kernel = self.kernel[...]
            axes = range(2 if self.qwix_path[-1] == "out" else 1)
            rows = jnp.ones(kernel.shape[: len(axes)])
            return jax.lax.dot_general(rows, kernel, ((tuple(axes),) * 2, ((), ()))).sum()
        return sum(child(x) for child in vars(self).values() if isinstance(child, Foreign))


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_the_lora_of_maxtexts_fused_kernels_is_served_unmerged(shards):
    fixture = Fixture("llama3.1-fused", "unscanned")
    stored = open_checkpoint(fixture.path).arrays
    tree = {
        path: jnp.asarray(array.read().result(), jnp.bfloat16) for path, array in stored.items()
    }
    tree = jax.tree.map(lambda x: x.astype(jnp.float32), unflatten_dict(tree, sep="/"))
    actor = adapted(Foreign(tree), {"module_path": ".*layers.*"})
    config = initialize(
        hf_model_name=fixture.hf, model_name=fixture.model_name, fused_qkv_shards=shards
    )
    sampling = rollout_config(rollout_vllm_kwargs=rl.narrow_sampler())
    rollout = MaxTextRollout(actor, None, None, sampling, config=config)
    model = rollout._runner.executor.config
    assert {path.split("/")[-2] for path in served_lora(actor, model).ranks} == set(EVERY.split())
    rl.small_update(actor)
    merged = build_model(
        LiveWeights(actor, model, actor, config), initialize(dtype="float32"), None
    )
    assert gap(rollout, TunixMaxTextAdapter(merged), sampling) > 1e-3
    rollout.update_params(nnx.state(actor, nnx.LoRAParam))
    assert gap(rollout, TunixMaxTextAdapter(merged), sampling) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family", "module", "settings"),
    [
        ("ours", "mixtral", "gate", {"dtype": "bfloat16"}),
        ("ours", "deepseek3", "wkv_b", NARROW),
        ("ours", "llama3.1", "logits_dense", {"quantization": "int8"}),
        ("stock", "llama3.1", "logits_dense", NARROW),
    ],
    ids=str,
)
def test_a_lora_with_no_slot_is_refused_if_the_sampler_would_round_it(
    kind, family, module, settings, tiny_llama
):
    actor = rl.with_lora(rl.actor_of(Fixture(family).hf), f".*/(out|{module})")
    storage = {"additional_config": {"maxtext_config": settings}}
    with pytest.raises(ConfigError, match=f"LoRA of .*/{module}/kernel.*module_path"):
        rollout_of(kind, actor, tiny_llama, **settings if "dtype" in settings else storage)


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("llama3.1", 1),
        pytest.param("deepseek3", 2, marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.exhaustive])
            for case in [("llama3.1", 4), ("qwen3.5-moe", 2), ("gemma4-small", 1)]
        ),
    ],
)
def test_adapters_beside_the_weights_and_merged_ones_make_one_model(family, devices):
    """A head, and latent attention's second product, are merged."""
    fixture = Fixture(family)
    actor = rl.with_lora(rl.actor_of(fixture.hf, maxtext_config=NARROW), ".*")
    rl.perturb(actor, nnx.LoRAParam)
    nnx.update(actor, jax.device_get(nnx.state(actor, nnx.LoRAParam)))  # As if restored by hand.
    rollout, gap_to = rollout_of("ours", actor, None, rl.mesh_of(range(devices)))
    assert gap_to(actor) < 2e-4
    nnx.update(actor, jax.device_put(nnx.state(actor, nnx.LoRAParam)))
    rl.perturb(actor, nnx.LoRAParam, seed=1)
    rollout.release_for_training()
    rollout.update_params(nnx.state(actor, nnx.LoRAParam))
    assert gap_to(actor) < 2e-4
    plain = rl.actor_of(fixture.hf, maxtext_config=NARROW)
    rollout.update_params(nnx.state(plain))
    assert gap_to(plain) < 2e-4


def test_a_kernel_in_float32_is_fused_with_others_in_16_bits(tiny_llama):
    actor = rl.actor_of(tiny_llama, maxtext_config=NARROW)
    for path, variable in weights(actor).items():
        if path.endswith(("key/kernel", "wi_1/kernel")):
            variable.set_value(variable[...].astype(jnp.float32) * 1.003)
    _, gap_to = rollout_of("ours", actor, None)
    assert gap_to(actor) < 1e-4


@pytest.mark.slow
def test_a_warm_rollout_compiles_nothing_for_its_lora_and_keeps_it_asleep(tiny_llama, compilations):
    actor = rl.with_lora(rl.actor_of(tiny_llama))
    rollout, gap_to = rollout_of("ours", actor, None, enforce_eager=False)
    assert gap_to(actor) < 1e-4  # For the trainer's programs.
    rl.perturb(actor, nnx.LoRAParam)
    compilations.clear()
    rollout.update_params(nnx.state(actor, nnx.LoRAParam))
    rollout.generate(None, rollout._rollout_config, prompt_token_ids=[[5] * 3, [6] * 30, [7]])
    assert not compilations
    rollout._llm.sleep(level=1)
    rollout._llm.wake_up()
    assert gap_to(actor) < 1e-4


def test_a_quantized_state_that_the_sampler_could_not_follow_is_refused():
    rule = {"module_path": "layers/0/attn/q_proj", "weight_qtype": "int8"}
    actor = adapted(rl.actor_of(LLAMA), rule)
    other = adapted(rl.actor_of(LLAMA), rule | {"weight_qtype": "nf4"})
    with pytest.raises(WeightsError, match="qvalue is uint4, and the actor's is int8"):
        synced(nnx.state(other), actor)
    with pytest.raises(WeightsError, match="whose format only the model knows"):
        synced(nnx.state(actor), rl.actor_of(LLAMA))
    actor = adapted(rl.actor_of(LLAMA), rule | {"act_qtype": "int8"})
    with pytest.raises(WeightsError, match="Drop act_qtype"):
        synced(nnx.state(actor), actor)


@pytest.mark.slow
def test_qlora_with_bfloat16_activations_trains_float32_adapters():
    actor = rl.actor_of(LLAMA)
    actor.base.dtype = jnp.dtype(jnp.bfloat16)  # As on an accelerator, with `dtype` unset.
    actor = adapted(actor, {"module_path": "layers/0/.*", "weight_qtype": "nf4", "tile_size": 8})
    gradients = nnx.jit(
        nnx.grad(lambda m: (m(TOKENS)[0] ** 2).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    )(actor)
    of_b = [leaf[...] for path, leaf in nnx.to_flat_state(gradients) if path[-1].endswith("_b")]
    assert [each.dtype for each in of_b] == [jnp.float32] * 7
    assert all(0 < jnp.abs(each).max() < jnp.inf for each in of_b)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("engine", "qtype"),
    [(MaxTextRollout, "nf4"), ("vllm", "int8")],
    ids=["ours-nf4", "stock-int8"],
)
def test_the_sampler_follows_qlora_through_grpo_on_a_mesh(engine, qtype, tiny_llama, tmp_path):
    mesh = rl.mesh_of(range(4), (2, 2)) if engine != "vllm" else rl.mesh_of(range(2))
    rule = {"module_path": PROJ_NAMES, "weight_qtype": qtype, "tile_size": 4}
    actor = adapted(rl.actor_of(tiny_llama, mesh=mesh, remat=True), rule)
    folder = {"rollout_vllm_model_version": str(tiny_llama)} if engine == "vllm" else {"seed": 0}
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2),
        max_steps=1,
        eval_every_n_steps=9,
        checkpoint_root_directory=str(tmp_path),
    )
    cluster = rl_cluster.RLCluster(
        actor=actor,
        tokenizer=rl.tokenizer_of(tiny_llama),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            rollout_engine=engine,
            training_config=training,
            rollout_config=rollout_config(**folder),
            gc_collect_after_weight_sync=False,
        ),
    )
    trained = cluster.actor_trainer.model
    initial = nnx.merge(nnx.graphdef(trained), jax.tree.map(jnp.copy, nnx.state(trained)))

    def reward(prompts, completions, **_):
        return [float(len(text) % 3) for text in completions]

    learner = GRPOLearner(cluster, GRPOConfig(num_generations=4, beta=0.0), reward)
    learner.train([{"prompts": np.array(["w7 w8", "w9"])}])
    assert gap(cluster.rollout, trained) < 1e-4
    assert gap(cluster.rollout, initial) > 1e-2
