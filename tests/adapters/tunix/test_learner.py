"""Tunix's real cluster and learner, with each kind of rollout."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from tunix.generate.mappings import MappingConfig
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.vllm_rollout import VllmRollout

from maxtext_vllm import MaxTextRollout, TunixMaxTextAdapter
from maxtext_vllm.errors import WeightsError
from tests.helpers import models, rl
from tests.helpers.models import Fixture
from tests.helpers.rl import gap, rollout_config


def stock_config(folder, **changes):
    return rollout_config(rollout_vllm_model_version=str(folder), **changes)


def reward(prompts, completions, **_):
    return [float(len(text) % 3) for text in completions]


@pytest.mark.parametrize(
    ("engine", "lora", "family"),
    [
        (MaxTextRollout, False, "mixtral"),
        pytest.param(MaxTextRollout, True, "qwen3", marks=pytest.mark.slow),
        pytest.param("vllm", False, "llama3.1", marks=pytest.mark.slow),
        pytest.param("vllm", True, "llama3.1", marks=pytest.mark.slow),
    ],
    ids=["ours-full-moe", "ours-lora", "stock-full", "stock-lora"],
)
def test_the_sampler_follows_the_trainer_through_grpo(engine, lora, family, tmp_path):
    folder, mesh = models.copy_of(family, tmp_path / "m"), rl.mesh_of([0])
    if family == "qwen3":  # `make_mesh` gives explicit axes, unless told otherwise.
        mesh = jax.make_mesh((2, 1), ("fsdp", "tp"))
    tokenizer = models.write_tokenizer(folder)
    actor = rl.actor_of(folder, mesh=mesh)
    config = stock_config(folder) if engine == "vllm" else rollout_config(seed=0)
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2), max_steps=2, eval_every_n_steps=9
    )
    cluster = rl_cluster.RLCluster(
        actor=rl.with_lora(actor) if lora else actor,
        tokenizer=tokenizer,
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            rollout_engine=engine,
            training_config=training,
            rollout_config=config,
            gc_collect_after_weight_sync=False,
        ),
    )
    trained = cluster.actor_trainer.model
    initial = nnx.merge(nnx.graphdef(trained), jax.tree.map(np.array, nnx.state(trained)))
    assert gap(cluster.rollout, initial) < 1e-4
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=4, beta=0.0), reward)
    learner.train([{"prompts": np.array(["w7 w8", "w9"])}] * 2)
    assert gap(cluster.rollout, trained) < 1e-4
    assert gap(cluster.rollout, initial) > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    "server", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["offline", "server"]
)
def test_the_stock_rollout_starts_on_dummy_weights_and_equals_ours(server, tiny_llama):
    fixture, tokenizer = Fixture("llama3.1-sft"), rl.tokenizer_of(tiny_llama)
    actor = TunixMaxTextAdapter(fixture.load())  # In MaxText's form, which the folder is not.
    config = stock_config(tiny_llama, temperature=0.0, rollout_vllm_server_mode=server)
    stock = VllmRollout(actor, tokenizer, 128, rl.mesh_of([0, 1] if server else [0]), config)
    try:
        greedy = rollout_config(temperature=0.0)
        ours = MaxTextRollout(actor, tokenizer, None, greedy).generate(["w7 w8", "w9"], greedy)
        theirs = stock.generate(["w7 w8", "w9"], config)
        assert theirs.text == ours.text
        models.assert_greedy(fixture.hf, [1, 7, 8], theirs.tokens[0])
        models.assert_close(np.concatenate(theirs.logprobs), np.concatenate(ours.logprobs))

        state = dict(nnx.to_flat_state(nnx.state(actor)))
        state.popitem()
        with pytest.raises(WeightsError, match="Missing"):
            stock.update_params(state)
        assert stock.generate(["w7 w8", "w9"], config).text == ours.text
        rl.perturb(actor)
        stock.update_params(nnx.state(actor, nnx.Param))
        assert gap(stock, actor) < 1e-4
    finally:
        stock._sampler.stop()


def test_a_mapping_that_matches_nothing_is_an_error(tiny_llama):
    mapping = MappingConfig(to_hf_mappings={"embedder": ("model.embed.embedding", None)})
    config = stock_config(tiny_llama, rollout_mapping_config=mapping)
    with pytest.raises(WeightsError, match="None of the trainer's weights"):
        VllmRollout(
            rl.actor_of(tiny_llama), rl.tokenizer_of(tiny_llama), 128, rl.mesh_of([0]), config
        )
