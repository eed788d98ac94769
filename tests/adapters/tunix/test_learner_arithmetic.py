"""Rewards, rows, routing and small updates all reach the weights through Tunix's learners."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from tunix.rl import advantages, common, rl_cluster
from tunix.rl.grpo.dapo_learner import DAPOConfig, DAPOLearner
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.ppo.ppo_learner import PPOConfig, PPOLearner
from tunix.rl.utils import create_critic_model
from tunix.sft import peft_trainer

from maxtext_vllm import ConfigError, MaxTextRollout, TunixMaxTextAdapter, load_model
from tests.helpers import agents, models, rl
from tests.helpers.models import TOKENS, assert_close

PROMPTS = np.array(["w7 w8", "w9", "w10 w11 w12", "w13"])


@pytest.mark.parametrize("lora", [False, True])
def test_no_update_of_a_bfloat16_actor_is_lost(lora, tiny_llama):
    actor = TunixMaxTextAdapter(load_model(tiny_llama, dtype="bfloat16"))
    actor = rl.with_lora(actor) if lora else actor
    kind = nnx.LoRAParam if lora else nnx.Param
    before = jax.tree.map(lambda x: np.asarray(x, np.float32), nnx.state(actor, kind))

    def loss(model, tokens):
        return sum(leaf.sum() for leaf in jax.tree.leaves(nnx.state(model, kind)))

    config = peft_trainer.TrainingConfig(eval_every_n_steps=9, max_steps=3)
    trainer = peft_trainer.PeftTrainer(actor, optax.adam(1e-5), config).with_loss_fn(loss)
    with rl.mesh_of([0]):
        trainer.train([{"tokens": TOKENS}] * 3)
    jax.tree.map(lambda a, b: assert_close(a - b, 3e-5, 1e-6), before, nnx.state(actor, kind))
    assert actor(TOKENS, skip_lm_head=True)[0].dtype == jnp.bfloat16
    assert actor.base.token_embedder.embedding.dtype == (jnp.bfloat16 if lora else jnp.float32)


def test_equal_rewards_have_no_advantage_and_close_ones_keep_theirs(tiny_llama):
    rl.actor_of(tiny_llama)
    assert not advantages.compute_advantages([100.1] * 7, 7).any()
    close = advantages.compute_advantages([1e9, 1e9 + 1, np.nan, 1e9 + 2], 4)
    assert_close(close, [-1, 0, 0, 1])


def with_other_router(cluster):
    """The sampler then chooses other experts than the trainer, as if each were a near-tie."""
    state = nnx.state(cluster.actor_trainer.model, nnx.Param)
    other = nnx.map_state(lambda path, v: v.replace(-v[...]) if "gate" in path else v, state)
    cluster.rollout.update_params(other)
    return cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = models.copy_of("mixtral", tmp_path_factory.mktemp("learners") / "m")
    mesh = rl.mesh_of([0])
    actor = rl.actor_of(folder, mesh=mesh)
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.sgd(0.0),
        critic_optimizer=optax.sgd(0.01),
        max_steps=9,
        eval_every_n_steps=9,
        compute_logps_micro_batch_size=1,
    )
    cluster = rl_cluster.RLCluster(
        actor=actor,
        critic=create_critic_model(actor),
        tokenizer=models.write_tokenizer(folder),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh)
            | {rl_cluster.Role.ROLLOUT: rl.mesh_of([1])},
            rollout_engine=MaxTextRollout,
            training_config=training,
            rollout_config=rl.rollout_config(seed=0, return_routed_experts=True),
            gc_collect_after_weight_sync=False,
        ),
    )
    return with_other_router(cluster)


def prepared(learner):
    learner._rollout_micro_batch_size = len(PROMPTS)
    return learner._generate_and_compute_advantage({"prompts": PROMPTS})


def scored(cluster, batch, experts):
    return batch.completion_mask * common.compute_per_token_logps(
        *nnx.split(cluster.actor_trainer.model),
        prompt_tokens=batch.prompt_ids,
        completion_tokens=batch.completion_ids,
        pad_id=cluster.rollout.pad_id(),
        eos_id=cluster.rollout.eos_id(),
        temperature=0.8,
        routed_experts=experts,
    )


def fractions(prompts, completions, **_):
    return [0.9, 0.1, -0.4, 2.5]


@pytest.mark.slow
@pytest.mark.parametrize("ppo", [False, True], ids=["grpo", "ppo"])
def test_the_old_policy_and_the_loss_both_use_the_samplers_experts(ppo, cluster):
    learner, config = (PPOLearner, PPOConfig) if ppo else (GRPOLearner, GRPOConfig)
    batch = prepared(learner(cluster, config(beta=0.0, sampler_is="token"), fractions))
    old = batch.old_per_token_logps * batch.completion_mask
    assert_close(old, scored(cluster, batch, batch.routed_experts))
    assert np.abs(old - scored(cluster, batch, None)).max() > 0.01

    trainer = cluster.actor_trainer
    loss = trainer.loss_fn(trainer.model, **trainer.gen_model_input_fn(batch)).primary_loss
    # With a ratio of 1, a token's loss is its weighted advantage.
    if ppo:
        expected = np.average(batch.advantages, weights=batch.completion_mask)
    else:
        weighted = batch.advantages[:, None] * batch.sampler_is_weights
        expected = np.average(weighted, axis=1, weights=batch.completion_mask).mean()
    assert_close(loss.compute(), -expected, 1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_agentic_learners_old_policy_uses_the_samplers_experts(tmp_path):
    folder = models.copy_of("mixtral", tmp_path / "m")
    models.write_tokenizer(folder)
    config = agents.config_of(folder, seed=0, return_routed_experts=True)
    cluster = with_other_router(agents.cluster_of(folder, MaxTextRollout, config))
    learner = agents.agentic_learner(cluster)
    learner.algo_config.sampler_is = "token"
    learner._can_fuse_agreement_in_loss = lambda: False  # As with several updates a batch.
    batches = []
    cluster.update_actor = lambda examples, *_, **__: batches.extend(examples)
    learner.train([dict(agents.BATCH)])
    batch = batches[0]
    old = batch.old_per_token_logps * batch.completion_mask
    assert_close(old, scored(cluster, batch, batch.routed_experts))
    assert np.abs(old - scored(cluster, batch, None)).max() > 0.01


@pytest.mark.slow
def test_ppo_gets_the_rewards_as_given_and_weighs_by_the_correction(cluster, monkeypatch):
    output = cluster.rollout.generate(PROMPTS, cluster.get_rollout_config(rl_cluster.Mode.TRAIN))
    monkeypatch.setattr(cluster.rollout, "generate", lambda *_: output)
    plain, corrected = (
        prepared(PPOLearner(cluster, PPOConfig(beta=0.0, gae_lambda=1.0, **keys), fractions))
        for keys in ({}, {"sampler_is": "token"})
    )
    assert_close(plain.returns[:, 0], fractions(None, None))
    assert_close(plain.old_per_token_logps[0, :1], output.logprobs[0][:1])
    weights = np.minimum(np.exp(corrected.old_per_token_logps - plain.old_per_token_logps), 2)
    real = np.asarray(plain.completion_mask)
    assert np.abs(weights[real] - 1).max() > 0.01
    assert_close(corrected.advantages[real], (plain.advantages * weights)[real])


@pytest.mark.slow
def test_ppo_takes_values_from_the_critic_as_trained(cluster):
    batch = prepared(PPOLearner(cluster, PPOConfig(beta=0.0), fractions))
    inputs = batch.prompt_ids, batch.completion_ids, cluster.rollout.pad_id(), 2
    before = cluster.get_values(*inputs)
    cluster.update_critic([batch], None)
    after = cluster.get_values(*inputs)
    assert np.abs(after - before).max() > 0.01
    assert_close(after, common.compute_score(cluster.critic_trainer.model, *inputs))


@pytest.mark.slow
def test_rows_stay_whole_and_a_resumed_learner_skips_only_its_batches(cluster, monkeypatch):
    monkeypatch.setattr(cluster.actor_trainer, "_iter_steps", 6)
    learner = GRPOLearner(cluster, GRPOConfig(num_iterations=3), fractions)
    assert learner._last_iter_step == 2
    rows = {"prompts": PROMPTS, "pair": np.arange(8).reshape(4, 2)}
    parts = list(learner._create_micro_batch_iterator(iter([rows]), 2))
    np.testing.assert_equal(parts, [{k: v[n : n + 2] for k, v in rows.items()} for n in (0, 2)])


@pytest.mark.slow
def test_a_correction_that_would_be_ignored_is_refused(cluster, monkeypatch):
    training = cluster.cluster_config.training_config
    monkeypatch.setattr(training, "max_seq_tokens_per_device", 64)
    with pytest.raises(ConfigError, match="return_routed_experts has no effect"):
        GRPOLearner(cluster, GRPOConfig(), fractions)
    monkeypatch.setattr(cluster.cluster_config.rollout_config, "return_logprobs", False)
    with pytest.raises(ConfigError, match="return_logprobs=True"):
        GRPOLearner(cluster, GRPOConfig(sampler_is="token"), fractions)


@pytest.mark.slow
def test_a_key_that_tunix_never_reads_is_refused(cluster):
    with pytest.raises(ConfigError, match="never reads dynamic_sampling"):
        DAPOLearner(cluster, DAPOConfig(), fractions)
