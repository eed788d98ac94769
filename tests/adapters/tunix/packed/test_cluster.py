"""Tunix's learners end with the same weights on our cluster as on their own."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.dapo_learner import DAPOConfig, DAPOLearner
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.ppo.ppo_learner import PPOConfig, PPOLearner
from tunix.rl.utils import create_critic_model

from maxtext_vllm import ConfigError, MaxTextRollout, RLCluster
from maxtext_vllm.adapters.tunix.packed.models import can_pack
from tests.helpers import agents, models, rl

PROMPTS = np.array(["w7 w8 w9 w10", "w9", "w11 w12", "w40 w41 w42"])
slow = pytest.mark.slow


def reward(prompts, completions, **_):
    return [float(len(text) % 3) + 0.1 * index for index, text in enumerate(completions)]


@dataclasses.dataclass(frozen=True)
class Case:
    algorithm: dict = dataclasses.field(default_factory=dict)
    training: dict = dataclasses.field(default_factory=dict)
    rollout: dict = dataclasses.field(default_factory=dict)
    learner: tuple = GRPOLearner, GRPOConfig
    family: str = "llama3.1"
    lora: bool = False
    devices: tuple = (0,)
    engine: object = MaxTextRollout


def cluster_of(kind, case, folder, **options):
    mesh = rl.mesh_of(case.devices, (len(case.devices), 1))
    actor = rl.actor_of(folder, mesh=mesh)
    reference = nnx.clone(actor)
    roles = {"actor": rl.with_lora(actor) if case.lora else actor, "reference": reference}
    if case.learner[0] is PPOLearner:
        roles["critic"] = create_critic_model(actor)
    sgd = optax.sgd(0.05)
    training = {"max_steps": 99, "eval_every_n_steps": 99, "critic_optimizer": sgd}
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=case.engine,
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=sgd, **training | case.training
        ),
        rollout_config=rl.rollout_config(
            **{"seed": 0, "rollout_vllm_model_version": str(folder)} | case.rollout
        ),
        gc_collect_after_weight_sync=False,
    )
    return kind(**roles | options, tokenizer=rl.tokenizer_of(folder), cluster_config=config)


def weights_of(model):
    return jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model)))


def assert_same_change(ours, theirs, start):
    pairs = jax.tree.leaves(
        jax.tree.map(lambda a, b, c: np.stack([a - c, b - c]), ours, theirs, start)
    )
    largest = max(np.abs(expected).max() for _, expected in pairs)
    assert largest > 1e-3
    assert max(np.abs(found - expected).max() for found, expected in pairs) < 1e-3 * largest


def trained(kind, case, folder, eval_ds=None):
    cluster = cluster_of(kind, case, folder)
    start = weights_of(cluster.actor_trainer.model)
    metrics = {}
    cluster.with_external_metrics_logger(lambda buffer: metrics.update(buffer.metrics))
    learner, config = case.learner
    group = {} if learner is PPOLearner else {"num_generations": 4}
    learner(cluster, config(**group | case.algorithm), reward).train(
        [{"prompts": PROMPTS}] * 2, eval_ds
    )
    return cluster, start, metrics


CASES = {
    "corrected": Case({"sampler_is": "token", "beta": 0.5}),
    "mini-batches of micro-batches": Case(
        {"num_iterations": 2, "use_rollout_logps": False},
        {"mini_batch_size": 2, "train_micro_batch_size": 1},
    ),
    "corrected in mini-batches": Case({"sampler_is": "token"}, {"mini_batch_size": 2}),
    "lora on two devices": Case({"num_iterations": 2}, lora=True, devices=(0, 1)),
    "replayed experts": Case(
        {"num_iterations": 2, "sampler_is": "token"},
        rollout={"return_routed_experts": True},
        family="mixtral",
    ),
    "dapo": Case(learner=(DAPOLearner, functools.partial(DAPOConfig, dynamic_sampling=False))),
    "ppo": Case({"use_rollout_logps": False}, learner=(PPOLearner, PPOConfig)),
    "the stock rollout": Case(engine="vllm"),
    "a budget of tokens": Case({"beta": 0.0}, {"max_seq_tokens_per_device": 256}),
}
IN_CI = "mini-batches of micro-batches", "lora on two devices", "ppo"


@pytest.mark.parametrize(
    "name",
    [
        models.slow_unless(name == "corrected", name, name in (*IN_CI, "corrected"))
        for name in CASES
    ],
)
def test_two_steps(name, tmp_path, monkeypatch, log):
    case = CASES[name]
    folder = models.copy_of(case.family, tmp_path / "m")
    models.write_tokenizer(folder)
    theirs, start, their_metrics = trained(rl_cluster.RLCluster, case, folder)
    with monkeypatch.context() as patches:
        if name != "ppo":  # Its critic is Tunix's.
            patches.setattr(common, "process_ids", None)  # Every padded pass begins with this.
            jax.clear_caches()
        ours, _, metrics = trained(RLCluster, case, folder)
    ends = [weights_of(each.actor_trainer.model) for each in (ours, theirs)]
    assert_same_change(*ends, start)
    assert "padded batches" not in log.text
    assert their_metrics.keys() <= metrics.keys()
    assert rl.gap(ours.rollout, ours.actor_trainer.model, ours.get_rollout_config(None)) < 1e-4
    if name == "corrected":
        assert "old_policy" not in ours.clock.take()
        assert 0 < max(metrics["sampler_trainer/logp_diff_max"][0]) < 1e-4


@slow
def test_evaluation(tiny_llama):
    case = Case(training={"eval_every_n_steps": 1})
    losses = []
    for kind in rl_cluster.RLCluster, RLCluster:
        cluster, _, _ = trained(kind, case, tiny_llama, [{"prompts": PROMPTS}])
        logger = cluster.actor_trainer.metrics_logger
        losses.append(logger.get_metric_history("actor", "entropy", "eval"))
    np.testing.assert_allclose(*losses, rtol=1e-4)


@slow
def test_an_agents_step(tiny_llama):
    config = agents.config_of(tiny_llama, seed=0)
    ours = agents.cluster_of(tiny_llama, MaxTextRollout, config, RLCluster, optax.sgd(0.05))
    start = weights_of(ours.actor_trainer.model)
    batch = agents.trained_on(agents.agentic_learner(ours), ours)
    assert "optimizer" in ours.clock.take()
    theirs = agents.cluster_of(tiny_llama, MaxTextRollout, config, optimizer=optax.sgd(0.05))
    agents.agentic_learner(theirs)
    theirs.update_actor([batch], None)
    assert_same_change(*(weights_of(each.actor_trainer.model) for each in (ours, theirs)), start)


def test_lora_with_dropout_is_left_to_tunix(tiny_llama, log):
    actor = rl.actor_of(tiny_llama, mesh=rl.mesh_of([0]))
    provider = qwix.LoraProvider(module_path=".*query", rank=4, alpha=4.0, dropout=0.1)
    actor = qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))
    with pytest.raises(ConfigError, match="remat has no effect on the actor"):
        cluster_of(RLCluster, Case(), tiny_llama, actor=actor, remat="full")
    assert not can_pack(actor, "actor", ())
    assert "The actor runs on Tunix's padded batches" in log.text
    with pytest.raises(ConfigError, match="remat must be one of"):
        cluster_of(RLCluster, Case(), tiny_llama, remat=True)


def test_a_limit_of_tokens_is_checked_at_once(tiny_llama):
    limit = {"max_seq_tokens_per_device": 256}
    with pytest.raises(ValueError, match="256"):
        cluster_of(RLCluster, Case({}, limit, {"max_tokens_to_generate": 300}), tiny_llama)
    with pytest.raises(ConfigError, match="no effect on the critic"):
        cluster_of(RLCluster, Case({}, limit, learner=(PPOLearner, PPOConfig)), tiny_llama)
