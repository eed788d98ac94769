"""The adapter as Tunix's trainers call it."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from tunix.rl import common
from tunix.sft import peft_trainer, utils

from maxtext_vllm import load_model
from maxtext_vllm.errors import ConfigError
from tests.helpers import models, rl
from tests.helpers.models import TOKENS, Fixture, assert_close

LLAMA = Fixture("llama3.1").hf


@pytest.mark.parametrize(
    ("name", "chunk"),
    [
        ("llama3.1", 0),
        ("llama3.1", 4),
        ("qwen3.5", 0),
        *(pytest.param(name, 0, marks=pytest.mark.slow) for name in ("llama4", "gemma4-small")),
    ],
)
def test_unpadded_left_padded_and_packed_score_alike_when_the_pad_id_is_eos(name, chunk):
    folder = Fixture(name).hf
    row, eos = TOKENS[0, :20].copy(), 2
    row[[5, 19]] = eos
    logits = models.reference_logits(folder, [row])[0]
    expected = models.log_softmax(logits)[np.arange(11, 19), row[12:]]

    def score(prompt, completion, **more):
        split, ids = nnx.split(rl.actor_of(folder)), {"pad_id": eos, "eos_id": eos}
        rows = np.array([prompt], np.int32), np.array([completion], np.int32)
        return common.compute_per_token_logps(*split, *rows, **ids, chunk_size=chunk, **more)[0]

    assert_close(score(row[:12], row[12:], token_mask=np.ones((1, 20))), expected)
    mask = np.array([[0] * 3 + [1] * 20 + [0] * 2])
    padded = score([eos] * 3 + [*row[:12]], [*row[12:], eos, eos], token_mask=mask)
    assert_close(padded[:8], expected)
    segments = {
        "segment_ids": np.array([[1] * 9 + [2] * 20 + [0] * 3]),
        "segment_positions": np.array([[*range(9), *range(20), 0, 0, 0]]),
    }
    assert_close(score([], [*TOKENS[1, :9], *row, eos, eos, eos], **segments)[21:29], expected)


def test_hidden_states_a_plain_padding_mask_and_bad_arguments():
    actor, expected = rl.actor_of(LLAMA), models.reference_logits(LLAMA)
    hidden, cache = actor(TOKENS, skip_lm_head=True)
    assert cache is None and hidden.shape == (2, 48, actor.num_embed)
    assert_close(actor.compute_final_logits(hidden), expected)
    assert_close(actor(TOKENS, output_hidden_states=True)[0], expected)
    assert_close(nnx.pop(actor, nnx.Intermediate)["all_hidden_states"].get_value()[0], hidden, 0)
    shifted = np.roll(TOKENS, 5, axis=1)
    mask = np.tile(np.arange(48) >= 5, (2, 1))
    assert_close(actor(shifted, attention_mask=mask)[0][:, 5:], expected[:, :43])
    with pytest.raises(ValueError, match="attention_mask"):
        actor(TOKENS, attention_mask=np.ones((2, 48, 64)))
    with pytest.raises(ConfigError, match="MaxTextRollout"):
        actor(TOKENS, cache={})


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_remat_gives_the_same_gradients_and_keeps_less(lora):
    def gradients(remat):
        actor = rl.actor_of(LLAMA, remat=remat)
        graph, params, rest = nnx.split(rl.with_lora(actor) if lora else actor, nnx.Param, ...)

        def loss(params, rest):
            return (nnx.merge(graph, params, rest)(TOKENS)[0] ** 2).mean()

        kept = jax.eval_shape(lambda p: jax.vjp(loss, p, rest)[1], params)
        return jax.jit(jax.grad(loss))(params, rest), sum(x.size for x in jax.tree.leaves(kept))

    (plain, all_kept), (rematted, few_kept) = gradients(False), gradients(True)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), plain, rematted)
    assert few_kept < all_kept / 2


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_the_sft_trainer_lowers_the_loss_on_a_sharded_model(lora, tmp_path):
    mesh = rl.mesh_of(range(4), (2, 2))
    actor = rl.actor_of(LLAMA, mesh=mesh)
    actor = rl.with_lora(actor) if lora else actor
    mask = np.ones_like(TOKENS, bool)
    inputs = {
        "input_tokens": TOKENS,
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }

    def loss(logits):
        return -np.take_along_axis(
            models.log_softmax(logits)[:, :-1], TOKENS[:, 1:, None], 2
        ).mean()

    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=9, max_steps=3, checkpoint_root_directory=str(tmp_path)
    )
    with mesh:
        trainer = peft_trainer.PeftTrainer(actor, optax.adam(1e-2), config)
        trainer.train([inputs] * 3)
    logits = np.asarray(nnx.jit(lambda model: model(TOKENS)[0])(actor))
    assert loss(logits) < loss(models.reference_logits(LLAMA)) - 0.2
    moments = [x for x in jax.tree.leaves(nnx.state(trainer.optimizer)) if x.ndim > 1]
    assert not any(x.sharding.is_fully_replicated for x in moments)
    if not lora:
        assert_close(load_model(LLAMA, load_parameters_path=tmp_path)(TOKENS), logits)


@pytest.mark.parametrize(
    ("packed", "chunk", "explicit"),
    [(False, 0, False), pytest.param(True, 4, True, marks=pytest.mark.slow)],
    ids=["padded", "packed, chunked, explicit axes"],
)
def test_the_experts_that_tunix_forces_reach_their_tokens(packed, chunk, explicit):
    """Against torch, whose routers are overruled by a hook."""
    import torch

    folder, row = Fixture("mixtral").hf, TOKENS[0, :20]
    theirs = models.reference_model.__wrapped__(folder)
    top_k = theirs.config.num_experts_per_tok
    for layer in theirs.model.layers:
        layer.mlp.gate.weight.zero_()  # So that any choice of experts has the same weights.
    experts = np.random.default_rng(0).random((20, len(theirs.model.layers), 4)).argsort()
    experts = experts[..., :top_k]
    for index, layer in enumerate(theirs.model.layers):
        chosen = torch.tensor(experts[:, index])
        layer.mlp.gate.register_forward_hook(lambda _, x, y, chosen=chosen: (*y[:2], chosen))
    logits = theirs(torch.tensor(row[None]).long()).logits[0].numpy()
    expected = models.log_softmax(logits)[np.arange(11, 19), row[12:]]

    actor = rl.actor_of(folder, remat=packed)
    for block, _ in actor.base.layers():
        block.MoeBlock_0.gate.kernel[...] *= 0
    if explicit:
        everywhere = jax.NamedSharding(jax.make_mesh((2, 1), ("fsdp", "tp")), jax.P())
        nnx.update(actor, jax.device_put(nnx.state(actor), everywhere))
    forced = common.align_routed_experts([experts], [8], prompt_width=15, completion_width=10)
    tokens = np.array([[-1] * 3 + [*row] + [-1] * 2], np.int32)
    if packed:
        tokens[0, :3] = TOKENS[1, :3]
        rows = tokens[:, :0], tokens
        layout = {
            "segment_ids": np.array([[1] * 3 + [2] * 20 + [0] * 2]),
            "segment_positions": np.array([[*range(3), *range(20), 0, 0]]),
        }
    else:
        rows = tokens[:, :15], tokens[:, 15:]
        layout = {}

    def score(routed):
        options = {"pad_id": -1, "eos_id": -1, "chunk_size": chunk, "routed_experts": routed}
        logps = common.compute_per_token_logps(*nnx.split(actor), *rows, **options, **layout)
        return np.asarray(logps)[0, -10:-2]

    assert_close(score(forced), expected)
    assert np.abs(score(np.full_like(forced, -1)) - expected).max() > 1e-2
