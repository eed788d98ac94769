"""Each test shows the fault that a patch for learners is for. When one fails, drop that patch."""

import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
from tunix.rl import advantages, algo_core, common, rl_cluster, utils
from tunix.rl.ppo import ppo_learner
from tunix.rl.rl_learner import RLLearner
from tunix.sft.peft_trainer import PeftTrainer

from maxtext_vllm.compat.tunix.learners import mend_learners


def test_ppo_makes_only_its_rewards_with_zeros_like_and_from_token_ids():
    source = inspect.getsource(ppo_learner)
    assert source.count("zeros_like") == source.count("jnp.zeros_like(jax_completion_ids)") == 1


def test_equal_rewards_get_an_advantage(monkeypatch):
    stats = inspect.unwrap(advantages._grouped_valid_stats)
    monkeypatch.setattr(advantages, "_grouped_valid_stats", stats)
    assert np.abs(advantages.compute_advantages([100.1] * 7, 7)).min() > 0.5


def test_the_trainer_updates_weights_in_their_own_dtype():
    source = inspect.getsource(PeftTrainer.__init__)
    assert "nnx.Optimizer(self.model, optimizer, wrt=wrt_target)" in source
    assert "float32" not in source


def test_micro_batches_mix_the_values_of_rows():
    cut = inspect.unwrap(RLLearner._create_micro_batch_iterator)
    batches = cut(types.SimpleNamespace(), iter([{"pair": np.array([[1, 2], [3, 4]])}]), 1)
    assert next(batches)["pair"].tolist() == [1]


def test_a_resumed_learner_skips_a_batch_for_each_update():
    line = "self._last_iter_step = self.rl_engine.actor_trainer.iter_steps\n"
    assert line in inspect.getsource(RLLearner.__init__)


def test_only_grpos_loss_replays_experts():
    for code in (
        rl_cluster.RLEngine.get_actor_per_token_logps,
        algo_core.ppo_policy_loss_fn,
        ppo_learner,
        utils,
    ):
        assert "routed_experts" not in inspect.getsource(code)


def test_ppo_and_packing_ignore_the_correction():
    assert "sampler_is" not in inspect.getsource(ppo_learner) + inspect.getsource(utils)


def test_only_the_patched_kl_penalty_has_the_divergences_gradient():
    """The other side is the exact divergence between two distributions over five tokens."""
    mend_learners()
    logits, reference = np.random.default_rng(0).standard_normal((2, 5), np.float32)
    reference = jax.nn.log_softmax(reference)

    def exact(logits):
        own = jax.nn.log_softmax(logits)
        return jnp.exp(own) @ (own - reference)

    def mean_over_samples(estimate):
        weights = jax.nn.softmax(logits)
        penalty = jax.value_and_grad(
            lambda logits: weights @ estimate(jax.nn.log_softmax(logits), reference, "kl")
        )
        return penalty(logits)

    value, gradient = mean_over_samples(common.compute_kl_divergence)
    np.testing.assert_allclose(value, exact(logits), atol=1e-6)
    np.testing.assert_allclose(gradient, jax.grad(exact)(logits), atol=1e-6)
    _, unpatched = mean_over_samples(inspect.unwrap(common.compute_kl_divergence))
    assert np.abs(unpatched).max() < 1e-6 < 0.1 < np.abs(gradient).max()
