"""Tunix's two ways to make PPO's critic, from our actor."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from tunix.rl import common, rl_cluster
from tunix.rl.ppo.ppo_learner import PPOConfig, PPOLearner
from tunix.rl.utils import TransformerWithScoreHead, create_critic_model

from maxtext_vllm import MaxTextRollout
from maxtext_vllm.errors import ConfigError
from tests.helpers import models, rl
from tests.helpers.models import TOKENS, Fixture, assert_close
from tests.helpers.rl import gap, rollout_config


def with_score_head(actor):
    copy = nnx.merge(nnx.graphdef(actor), jax.tree.map(lambda x: x.copy(), nnx.state(actor)))
    return TransformerWithScoreHead(copy, nnx.Rngs(0))


def head_of(critic):
    head = critic.score if isinstance(critic, TransformerWithScoreHead) else critic.lm_head
    return np.array(head.kernel[...])


@pytest.mark.parametrize("make", [create_critic_model, with_score_head])
@pytest.mark.parametrize(("family", "tied"), [("llama3.1", False), ("gemma2", True)])
def test_values_are_transformers_hidden_states_times_the_head(family, tied, make):
    import torch

    folder = Fixture(family).hf
    actor = rl.actor_of(folder)
    assert actor.base.config.vocab.tied == tied
    critic = make(actor)
    row = TOKENS[:1, :20]
    padded = np.pad(row[:, :12], ((0, 0), (3, 0)), constant_values=-1)
    values = common.compute_score(critic, padded, row[:, 12:], pad_id=-1, eos_id=-1)
    hidden = models.reference_model(folder).model(torch.tensor(row).long()).last_hidden_state
    assert_close(values[:, 3:], hidden.numpy() @ head_of(critic)[:, 0])
    assert_close(actor(TOKENS)[0], models.reference_logits(folder))


def test_a_critic_keeps_no_unused_head():
    critic = create_critic_model(rl.actor_of(Fixture("llama3.1").hf))
    assert "logits_dense" not in nnx.state(critic)["base"]["decoder"]


def cluster_of(actor, critic, folder, mesh, engine=MaxTextRollout):
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2),
        critic_optimizer=optax.adam(1e-3),
        max_steps=1,
        eval_every_n_steps=9,
    )
    return rl_cluster.RLCluster(
        actor=actor,
        critic=critic,
        tokenizer=rl.tokenizer_of(folder),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            rollout_engine=engine,
            training_config=training,
            rollout_config=rollout_config(seed=0),
            gc_collect_after_weight_sync=False,
        ),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "lora", "explicit"),
    [
        (create_critic_model, True, False),
        pytest.param(create_critic_model, False, True, marks=pytest.mark.exhaustive),
        pytest.param(with_score_head, False, False, marks=pytest.mark.exhaustive),
        pytest.param(with_score_head, False, True, marks=pytest.mark.exhaustive),
    ],
)
def test_a_ppo_step_trains_the_actor_and_the_critics_head(make, lora, explicit, tiny_llama):
    mesh = jax.make_mesh((2, 1), ("fsdp", "tp")) if explicit else rl.mesh_of([0, 1], (2, 1))
    actor = rl.actor_of(tiny_llama, mesh=mesh)
    actor = rl.with_lora(actor) if lora else actor
    critic = make(actor)
    head = head_of(critic)
    cluster = cluster_of(actor, critic, tiny_llama, mesh)
    learner = PPOLearner(cluster, PPOConfig(beta=0.0), lambda prompts, **_: [1.0, 3.0])
    learner.train([{"prompts": np.array(["w7 w8", "w9"])}])
    # Adam's first step moves each number by the learning rate.
    assert_close(np.abs(head_of(cluster.critic_trainer.model) - head), 1e-3, 1e-5)
    assert gap(cluster.rollout, cluster.actor_trainer.model) < 1e-4
    assert gap(cluster.rollout, rl.actor_of(tiny_llama)) > 1e-2


def test_tunixs_own_sampler_is_refused_with_the_remedy(tiny_llama):
    with pytest.raises(ConfigError, match="MaxTextRollout"):
        cluster_of(rl.actor_of(tiny_llama), None, tiny_llama, rl.mesh_of([0]), "vanilla")
