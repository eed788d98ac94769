"""The packed step gives the loss, metrics and gradients of Tunix's padded one."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx
from tunix.rl import algo_core, common
from tunix.rl.ppo.ppo_learner import PPOConfig

from maxtext_vllm import ConfigError, TunixMaxTextAdapter, load_model
from maxtext_vllm.model.layers.parameters import weights
from maxtext_vllm.training import packing, scorer
from maxtext_vllm.training.passes import Pass
from tests.helpers import models, packed, rl
from tests.helpers.packed import PAD, assert_same_step, example, packed_step, step

# Dense, windowed, latent with experts, and hybrid.
KINDS = "llama3.1", "gemma3", "deepseek3", "qwen3.5"
AXES = "data", "fsdp", "expert", "tp"


def actor_of(name, mesh=None):
    """Gemma 4's norms are lowered. As stored, each weight's last bit moves a gradient by 4e-3."""
    actor = rl.actor_of(models.DATA / name / "hf", mesh=mesh)
    if name.startswith("gemma4"):
        for path, variable in weights(actor).items():
            variable[...] *= 0.2 if re.search("(query|post_.*)_norm/", path) else 1
        last, _ = actor.base.layers()[-1]  # The final norm undoes its scale, which has no gradient.
        last.layer_scalar = nnx.Variable(last.layer_scalar[...])
    return actor


def mesh_of(*shape):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, AXES)


@functools.cache
def padded_step(name, prompts=(37, 70)):
    return step(actor_of(name), [example(prompts)])


@pytest.fixture
def backward_passes(monkeypatch):
    """For each backward pass, how many layers it computed again and how many targets it had."""
    seen = []
    backward = Pass.backward

    def recording(self, tape, cotangents, gradients):
        if not self.dry:
            seen.append((tape.recomputed, len(cotangents.logprobs)))
        backward(self, tape, cotangents, gradients)

    monkeypatch.setattr(Pass, "backward", recording)
    return seen


@pytest.mark.parametrize(
    "name",
    [models.slow_unless(name in KINDS, name, name in models.UNLIKE) for name in models.FAMILIES],
)
def test_on_one_device(name, backward_passes):
    assert_same_step(packed_step(actor_of(name), [example()]), padded_step(name))
    assert backward_passes == [(0, example().completion_mask.sum())]


@pytest.mark.parametrize(
    "name", [models.slow_unless(name == "deepseek3", name, name == "qwen3.5") for name in KINDS]
)
def test_one_row_that_devices_split(name):
    mesh = mesh_of(1, 2, 2, 2)
    assert_same_step(packed_step(actor_of(name, mesh), [example()], mesh=mesh), padded_step(name))


@pytest.mark.parametrize("name", [models.slow_unless(False, n, n == "qwen3.5") for n in KINDS])
def test_a_row_for_each_device(name):
    mesh = mesh_of(2, 2, 1, 1)
    prompts = 37, 70, 5, 1, 20, 64, 9, 33
    found = packed_step(actor_of(name, mesh), [example(prompts)], mesh=mesh)
    assert_same_step(found, padded_step(name, prompts))


@pytest.mark.slow
def test_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"))
    actor = actor_of("llama3.1", mesh)

    def explicit(x):
        return jax.device_put(x, jax.NamedSharding(mesh, x.sharding.spec))

    nnx.update(actor, jax.tree.map(explicit, nnx.state(actor)))
    assert_same_step(packed_step(actor, [example()], mesh=mesh), padded_step("llama3.1"))


@pytest.mark.parametrize("name", [models.slow_unless(name == "llama3.1", name) for name in KINDS])
def test_samples_that_see_each_other_are_caught(name, monkeypatch):
    arrays = packing.arrays

    def leaking(*arguments):
        inputs, targets = arrays(*arguments)
        ends = inputs.batch.trees.ends[0]
        first_leaf = np.argmax(ends == np.arange(len(ends)) + 1)
        ends[first_leaf - 1 : first_leaf + 1] = ends[first_leaf + 1]
        return inputs, targets

    monkeypatch.setattr(packing, "arrays", leaking)
    found = packed_step(actor_of(name), [example()])
    assert max(packed.gaps(found, padded_step(name)).values()) > 1e-3


@pytest.mark.parametrize(
    "name", ["llama3.1", models.slow_unless(False, "gemma4-small", in_ci=False)]
)
def test_layers_are_recomputed_as_far_as_memory_requires(name, monkeypatch, backward_passes):
    actor = actor_of(name)
    layers = len(actor.base.config.layers)
    for room in 0, 1:
        monkeypatch.setattr(scorer.Budget, "room", lambda self, tokens, room=room: room)
        assert_same_step(packed_step(actor, [example()]), padded_step(name))
    packed_step(actor, [example()], remat="none")
    monkeypatch.setattr(scorer.Budget, "room", lambda self, tokens: 2**40)
    packed_step(actor, [example()], remat="full")
    assert [recomputed for recomputed, _ in backward_passes] == [layers, layers - 1, 0, layers]


def test_a_group_that_outgrows_the_budget_is_split(backward_passes):
    batch = example(prompts=(100, 9), samples=8, longest=40)
    actor = actor_of("llama3.1")
    assert_same_step(packed_step(actor, [batch], max_tokens=256), step(actor, [batch]))
    assert len(backward_passes) > 2


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_algo": "gspo-token", "loss_agg_mode": "token-mean", "use_rollout_logps": False},
        models.slow_unless(False, {"loss_agg_mode": "sequence-mean-token-scale"}),
        models.slow_unless(False, {"sampler_is": "token", "seq_logprob_error_threshold": 9.0}),
    ],
)
def test_micro_batches_with_an_old_policy(settings):
    batches = [example(seed=seed) for seed in range(2)]
    batches = [each.replace(old_per_token_logps=each.ref_per_token_logps - 0.3) for each in batches]
    actor, loss = actor_of("llama3.1"), packed.grpo_loss(epsilon=0.9, **settings)
    assert_same_step(packed_step(actor, batches, loss, max_tokens=256), step(actor, batches, loss))


def test_ppo_with_a_bonus_for_entropy():
    config = PPOConfig(entropy_coef=0.5, epsilon=0.9)
    config.temperature = 1.3
    batch = example()
    batch = batch.replace(old_per_token_logps=batch.ref_per_token_logps)

    def loss(model, example):
        return algo_core.ppo_policy_loss_fn(model, example, config, PAD, 2)

    actor = actor_of("llama3.1")
    assert_same_step(packed_step(actor, [batch], loss), step(actor, [batch], loss))


@pytest.mark.parametrize("quantized", [None, models.slow_unless(False, "int8")])
def test_lora(quantized):
    actor = actor_of("qwen3")
    pattern = ".*(layers_0.*query|value|wi_0|wo|logits_dense)"
    provider = qwix.LoraProvider(module_path=pattern, rank=4, alpha=6.0, weight_qtype=quantized)
    actor = qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))
    rl.perturb(actor, nnx.LoRAParam)
    found = packed_step(actor, [example()])
    assert_same_step(found, step(actor, [example()]))
    assert all("lora" in name for name in found.gradients)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), models.slow_unless(False, (1, 1, 4, 1))])
def test_replayed_experts(shape):
    """Nearly all go to the first experts, which overfills the device that holds those."""
    mesh = mesh_of(*shape)
    actor = actor_of("qwen3-moe", mesh)
    config, batch = actor.base.config, example(prompts=(230, 220), longest=60)
    size = 8, 292, len(config.layers), config.moe.top_k
    experts = np.broadcast_to(np.arange(config.moe.top_k, dtype=np.int16), size).copy()
    experts[0, 50:60] = config.moe.experts - 1 - experts[0, 50:60]  # So its prompt is not shared.
    experts[:, 20] = -1
    batch = batch.replace(routed_experts=experts)
    expected = step(actor_of("qwen3-moe"), [batch])
    assert_same_step(packed_step(actor, [batch], mesh=mesh), expected)


def test_a_group_with_no_advantage_has_no_backward_pass(backward_passes):
    advantages = np.array([0, 0, 0, 0, 1, 0, -2, 1], np.float32)
    batch = example(advantages=advantages, ref_per_token_logps=None)
    actor, loss = actor_of("llama3.1"), packed.grpo_loss(beta=0.0)
    assert_same_step(packed_step(actor, [batch], loss), step(actor, [batch], loss))
    idle = packed_step(actor, [batch.replace(advantages=0 * advantages)], loss)
    assert not any(gradient.any() for gradient in idle.gradients.values())
    assert backward_passes == [(0, batch.completion_mask[4:].sum())]


def logprobs_of(model, example, **options):
    rows = example.prompt_ids, example.completion_ids, PAD, 2
    logprobs = common.compute_per_token_logps(
        *nnx.split(model), *rows, stop_gradient=False, **options
    )
    return jnp.where(example.completion_mask, logprobs, 0)


def test_a_loss_that_couples_the_rows_of_different_packs(backward_passes):
    def loss(model, example):
        means = logprobs_of(model, example).mean(axis=1)
        return (means[:4] * jnp.tanh(means[4:] / 9)).sum()

    actor = actor_of("llama3.1")
    batch = example(prompts=(150, 160))
    assert_same_step(packed_step(actor, [batch], loss, max_tokens=256), step(actor, [batch], loss))
    assert backward_passes


def test_an_agents_mask_says_what_is_padding():
    batch = example()
    tokens = np.concatenate([batch.prompt_ids, batch.completion_ids], axis=1)
    ids = {name: np.maximum(getattr(batch, name), 0) for name in ("prompt_ids", "completion_ids")}
    batch = dataclasses.replace(batch, **ids)

    def loss(model, example):
        return logprobs_of(model, example, token_mask=tokens != PAD).sum()

    actor = actor_of("llama3.1")
    assert_same_step(packed_step(actor, [batch], loss), step(actor, [batch], loss))


def with_decay(model, example):
    squares = sum((x**2).sum() for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    return logprobs_of(model, example).mean() + 1e-3 * squares


def twice(model, example):
    return (logprobs_of(model, example) * logprobs_of(model, example, temperature=2.0)).mean()


@pytest.mark.parametrize("loss", [with_decay, pytest.param(twice, marks=pytest.mark.slow)])
def test_a_loss_that_needs_more_than_scores_gets_tunixs_step(loss, log, backward_passes):
    actor, batches = actor_of("llama3.1"), [example(seed=seed) for seed in range(2)]
    assert_same_step(packed_step(actor, batches, loss), step(actor, batches, loss))
    assert not backward_passes
    assert "The loss runs on Tunix's padded batches" in log.text


def test_such_a_loss_is_refused_with_an_option_that_only_packing_honours():
    trainer = packed.trainer_of(actor_of("llama3.1"), with_decay, scorer.PackedScorer("full"))
    trainer._options = ["remat"]
    with pytest.raises(ConfigError, match="remat has no effect on the loss"):
        trainer.train([example()])


@pytest.mark.parametrize(
    "name", [models.slow_unless(False, name, name == "qwen3") for name in ("qwen3", "qwen3.5-moe")]
)
def test_bfloat16_is_as_near_to_float32_as_in_tunixs_step(name):
    actor = TunixMaxTextAdapter(load_model(models.DATA / name / "hf", dtype="bfloat16"))
    ours, theirs, exact = (
        np.concatenate([np.float32(each).ravel() for each in result.gradients.values()])
        for result in (packed_step(actor, [example()]), step(actor, [example()]), padded_step(name))
    )
    assert np.linalg.norm(ours - exact) < 1.5 * np.linalg.norm(theirs - exact)
