"""The sampler's experts reach Tunix's learners, each row on the token that was routed so."""

import numpy as np
import pytest
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner

from maxtext_vllm import ConfigError, MaxTextRollout
from tests.helpers import agents, models, rl
from tests.helpers.experts import reference_experts
from tests.helpers.tunix_models import tunix_model

REPLAY = {"return_routed_experts": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its first layer is dense."""
    folder = models.copy_of("deepseek3", tmp_path_factory.mktemp("moe") / "m")
    models.write_tokenizer(folder)
    return folder


def assert_aligned(folder, batch):
    """Padding has no experts, nor has the last token, which predicts nothing."""
    for (tokens, places), found in zip(agents.sequences(batch), batch.routed_experts, strict=True):
        expected = np.full(found.shape, -1)
        expected[places[:-1]] = reference_experts(folder, tokens[:-1].tolist())
        np.testing.assert_array_equal(np.sort(found), expected)


def first_batch(learner, cluster):
    """Without the training step, which takes long to compile."""
    batches = []
    cluster.update_actor = lambda examples, *_, **__: batches.extend(examples)
    learner.train([dict(agents.BATCH)])
    return batches[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine",
    [MaxTextRollout, pytest.param("vllm", marks=pytest.mark.exhaustive)],
    ids=["ours", "stock"],
)
def test_both_learners_get_each_tokens_experts(engine, folder):
    seed = None if engine == "vllm" else 0
    config = agents.config_of(folder, seed=seed, **REPLAY)
    cluster = agents.cluster_of(folder, engine, config)
    try:
        episodes = first_batch(agents.agentic_learner(cluster), cluster)
        grpo = GRPOLearner(
            cluster,
            GRPOConfig(num_generations=4, beta=0.0),
            lambda prompts, completions, **_: [0.0] * len(completions),
        )
        completions = first_batch(grpo, cluster)
    finally:
        if engine == "vllm":
            cluster.rollout._sampler.stop()
    assert (np.diff(episodes.completion_mask, prepend=0) == 1).sum(axis=1).max() == agents.TURNS
    assert_aligned(folder, episodes)
    assert_aligned(folder, completions)


def test_a_rollout_by_itself_has_a_row_for_every_token(folder):
    config = rl.rollout_config(**REPLAY)
    rollout = MaxTextRollout(rl.actor_of(folder), None, None, config)
    output = rollout.generate(None, config, prompt_token_ids=rl.PROMPTS)
    for prompt, tokens, rows in zip(rl.PROMPTS, output.tokens, output.routed_experts, strict=True):
        expected = reference_experts(folder, [*prompt, *tokens[:-1].tolist()])
        np.testing.assert_array_equal(np.sort(rows[:-1]), expected)
        assert (rows[-1] == -1).all()
    assert (
        rollout.generate(None, rl.rollout_config(), prompt_token_ids=[[7]]).routed_experts is None
    )
    late = rl.rollout_config(rollout_vllm_sampling_kwargs={"routed_experts_prompt_start": 1})
    with pytest.raises(ConfigError, match="wrong tokens"):
        rollout.generate(None, late, prompt_token_ids=rl.PROMPTS)


def test_an_actor_that_cannot_replay_is_refused(tiny_llama):
    with pytest.raises(ConfigError, match="no experts"):
        MaxTextRollout(rl.actor_of(tiny_llama), None, None, rl.rollout_config(**REPLAY))
    with pytest.raises(ConfigError, match="cannot replay"):
        MaxTextRollout(tunix_model("qwen3-moe"), None, None, rl.rollout_config(**REPLAY))
