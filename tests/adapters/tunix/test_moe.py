"""Mixtures of experts in the trainer, and synced to a sharded sampler."""

import jax
import numpy as np
import pytest
from flax import nnx

from maxtext_vllm import MaxTextRollout, load_model
from maxtext_vllm.families import read_config, text_config
from maxtext_vllm.model.architecture import MoeConfig
from tests.helpers import models, rl
from tests.helpers.models import TOKENS, Fixture
from tests.helpers.rl import gap, rollout_config

MOE_FAMILIES = [
    name
    for name in models.FAMILIES
    if any(isinstance(each.mlp, MoeConfig) for each in read_config(models.config_of(name)).layers)
]
_QWEN_SIZES = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
RESIZED = {
    "qwen3-next": _QWEN_SIZES,
    "qwen3.5-moe": _QWEN_SIZES,
    "mixtral": {"num_local_experts": 4},
    "gpt-oss": {"num_local_experts": 4},
}


def sampled(*in_ci):
    return [models.slow_unless(False, name, in_ci=name in in_ci) for name in MOE_FAMILIES]


def divisible(name, folder):
    """The fixture, or a model like it whose experts and widths divide among 2 x 2 devices."""
    if name not in RESIZED:
        return Fixture(name).hf
    fields = {**text_config(models.config_of(name)), **RESIZED[name]}
    return models.random_model(folder, fields.pop("model_type"), **fields)


def expert_mesh(devices, shape):
    return jax.sharding.Mesh(np.array(jax.devices())[devices].reshape(shape), ("expert", "tp"))


def torch_gradients(folder, out):
    """By our paths. They are saved as a model's weights, so that our reader arranges them."""
    import torch

    model = models.reference_model.__wrapped__(folder)
    # Buffers too: Gemma 4's `layer_scalar` is one in transformers, and a parameter in MaxText.
    tensors = {each.requires_grad_() for each in model.state_dict(keep_vars=True).values()}
    (model(torch.tensor(TOKENS).long(), use_cache=False).logits ** 2).mean().backward()
    for tensor in tensors:
        tensor.data = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    model.save_pretrained(out)
    return nnx.state(load_model(out, dtype="float32"), nnx.Param)


@pytest.mark.parametrize("name", sampled("deepseek3"))
def test_every_gradient_of_a_sharded_trainer_is_torchs(name, tmp_path):
    folder = divisible(name, tmp_path / "model")
    expected = dict(nnx.to_flat_state(torch_gradients(folder, tmp_path / "gradients")))
    actor = rl.actor_of(folder, mesh=expert_mesh([0, 1, 2, 3], (2, 2)))
    gradients = nnx.jit(nnx.grad(lambda actor: (actor(TOKENS)[0] ** 2).mean()))(actor)
    found = dict(nnx.to_flat_state(gradients["base"]))
    assert found.keys() == expected.keys()
    # A gradient that is zero, such as that of a scale before a norm, comes out as rounding noise.
    noise = np.finfo(np.float32).eps * max(np.abs(leaf[...]).max() for leaf in expected.values())
    for path, leaf in expected.items():
        largest = np.abs(leaf[...]).max()
        if path[-1] in ("wi_0", "wi_1", "wo") or path[-2:] == ("gate", "kernel"):
            assert largest > 100 * noise, path
        error = np.abs(np.asarray(found[path][...]) - leaf[...]).max()
        assert error <= Fixture(name).tolerance * largest + noise, path


@pytest.mark.parametrize("name", sampled("gpt-oss"))
def test_a_sampler_sharded_by_experts_and_tensors_follows_the_trainer(name, tmp_path):
    actor = rl.actor_of(divisible(name, tmp_path), mesh=expert_mesh([5, 4], (2, 1)))
    config = rollout_config(expert_parallel_size=2, tensor_parallel_size=2)
    rollout = MaxTextRollout(actor, None, rl.mesh_of(range(4)), config)
    assert dict(rollout._runner.mesh.shape) == {"data": 1, "expert": 2, "model": 2}
    rl.perturb(actor)
    assert gap(rollout, actor) > 1e-2
    rollout.release_for_training()
    rollout.update_params(nnx.state(actor, nnx.Param))
    assert gap(rollout, actor) < Fixture(name).tolerance
