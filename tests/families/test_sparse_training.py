"""Training the families in helpers/sparse_models.py."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

from maxtext_vllm import MaxTextRollout, TunixMaxTextAdapter, load_model
from maxtext_vllm.adapters.tunix.train.models import make_actor
from maxtext_vllm.adapters.tunix.train.optimizer import adamw
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.errors import ConfigError
from tests.helpers import models, packed, rl
from tests.helpers.models import TOKENS, assert_close
from tests.helpers.sparse_models import (
    GLM,
    GLM_FLASH,
    QWEN,
    V4,
    V32,
    families,
    with_fields,
)


@families(in_ci=[V4, GLM_FLASH])
def test_gradients_are_transformers(folder):
    """The embedding's gradient has passed back through every layer. The rest go by their norm."""
    weights = np.random.default_rng(0).standard_normal((*TOKENS.shape, 256), np.float32)
    theirs = models.reference_model.__wrapped__(folder).requires_grad_(True)
    logits = theirs(torch.tensor(TOKENS).long(), use_cache=False).logits
    (logits * torch.tensor(weights)).mean().backward()
    expected = theirs.get_input_embeddings().weight.grad.numpy()
    model = load_model(folder, dtype="float32")
    found = nnx.grad(lambda model: (model(TOKENS) * weights).mean())(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    rows = np.arange(256) != theirs.get_input_embeddings().padding_idx
    ours = np.asarray(found["token_embedder"]["embedding"][...])
    assert_close(ours[rows], expected[rows], 1e-4 * np.abs(expected).max())

    def norms(arrays):
        return sum(float(np.square(np.asarray(x, np.float64)).sum()) for x in arrays)

    del found["token_embedder"]
    table = theirs.get_input_embeddings().weight
    others = [p.grad for p in theirs.parameters() if p.grad is not None and p is not table]
    # MaxText's DeepSeek V4 has a learned scale in that norm, and transformers' has none.
    shared = [leaf[...] for path, leaf in nnx.to_flat_state(found) if "mhc_norm" not in path]
    assert norms(shared) == pytest.approx(norms(others), rel=1e-4)
    idle = [path for path, leaf in nnx.to_flat_state(found) if not np.any(leaf[...])]
    assert all("indexer" in path for path in idle), idle


def trainer_settings(**fields):
    return Settings.model_construct(**fields)


@families(V4, among=[V32, V4])
def test_the_default_lora_adapts_attention_and_no_indexer(name, folder):
    def adapted(**fields):
        base = TunixMaxTextAdapter(load_model(folder, dtype="float32"))
        actor = make_actor(base, trainer_settings(enable_lora=True, lora_rank=2, **fields))
        return [path for path, _ in nnx.to_flat_state(nnx.state(actor, nnx.LoRAParam))]

    paths = adapted()
    own = {"wkv", "o_b_proj"} if name == V4 else {"wkv_a", "out"}
    assert {path[-2] for path in paths} == {"wq_a", "wq_b", "wi_0", "wi_1", "wo", *own}
    assert not any("indexer" in path for path in paths)
    with pytest.raises(ConfigError, match="matches no projection"):
        adapted(lora_module_path=".*weights_proj")


def test_weight_decay_spares_an_indexer(folder_of):
    params = nnx.state(load_model(folder_of(V32), dtype="float32"), nnx.Param)
    optimizer = adamw(trainer_settings(), lambda _: 1.0)
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(optimizer.update)(zeros, optimizer.init(params), params)
    for path, update in nnx.to_flat_state(updates):
        assert np.any(update[...]) == ("indexer" not in path), path


@families(in_ci=[QWEN])
def test_packed_segments_and_left_padding_change_nothing(folder):
    model, expected = load_model(folder, dtype="float32"), models.reference_logits(folder)
    row = np.r_[TOKENS[1, :5], TOKENS[0, :22], TOKENS[1, :21]][None]
    segments = np.repeat([0, 1, 2], [5, 22, 21])[None]
    positions = np.r_[0:5, 0:22, 0:21][None]
    assert_close(model(row, positions, segments)[0, 5:], np.r_[expected[0, :22], expected[1, :21]])
    mask = np.broadcast_to(np.arange(48) >= 5, (1, 48, 48))
    assert_close(model(row, np.arange(-5, 43).clip(0)[None], mask=mask)[0, 5:27], expected[0, :22])


@families(in_ci=[GLM])
def test_prefix_trees_take_the_padded_step(folder, tmp_path):
    # The first streams are equal, so with a small epsilon the norm cancels their mixing weights.
    folder = with_fields(folder, tmp_path / "model", rms_norm_eps=0.3)
    batch = [packed.example()]
    found = packed.packed_step(rl.actor_of(folder), batch)
    packed.assert_same_step(found, packed.step(rl.actor_of(folder), batch))


@families(in_ci=[V4])
def test_a_rollout_follows_its_actor(folder):
    actor = rl.actor_of(folder)
    rollout = MaxTextRollout(actor, None, None, rl.rollout_config())
    rl.perturb(actor)
    assert rl.gap(rollout, actor) > 1e-2
    rollout.update_params(nnx.state(actor, nnx.Param))
    assert rl.gap(rollout, actor) < 1e-4
