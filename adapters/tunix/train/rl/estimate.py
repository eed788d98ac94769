"""Compiles a step of `train-rl` for devices that are absent, and adds up its memory and FLOPs.

The step is the largest that the settings allow: every prompt and every completion is at its limit.
"""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext_vllm.adapters.tunix.model import TunixMaxTextAdapter
from maxtext_vllm.adapters.tunix.packed.models import parts_of
from maxtext_vllm.adapters.tunix.train import models
from maxtext_vllm.adapters.tunix.train.data.lengths import Lengths, choose_lengths, prompt_limit
from maxtext_vllm.adapters.tunix.train.rl.algorithm import with_correction
from maxtext_vllm.adapters.tunix.train.rl.cluster import optimizer
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.backends.select import training_backend
from maxtext_vllm.compat.jax.cross_compile import as_if_on
from maxtext_vllm.compat.tunix.precision import widen_trained
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.mesh_axes import expert_axes
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.layers.expert_parallel import HEADROOM
from maxtext_vllm.model.layers.parameters import stays_float32, weights
from maxtext_vllm.model.transformer import Transformer, default_dtype
from maxtext_vllm.runtime.compilation.aot import temporary_bytes
from maxtext_vllm.runtime.memory import working_bytes
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.runtime.sharding_plan import check_sharding
from maxtext_vllm.sharding import sharding_for
from maxtext_vllm.training import packing
from maxtext_vllm.training.flops import forward_flops
from maxtext_vllm.training.programs import bytes_on_device
from maxtext_vllm.training.samples import Batch
from maxtext_vllm.training.scorer import Job, PackedScorer
from maxtext_vllm.utils.integers import cdiv
from maxtext_vllm.weights.trainer.actor_lora import served_lora

_FLASH_KERNEL = re.compile(r"tree_attention_dkv|splash_mha_dkv")  # The GPU's, and the TPU's.
_USUAL_PROMPT = 256


def step_report(
    model: ModelConfig,
    settings: Settings,
    config: Config,
    devices: list[jax.Device],
    room: int,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Returns the rows of `compile --train`. `room` is the bytes that JAX may use on a device."""
    if settings.is_ppo:
        raise ConfigError("compile --train does not count PPO's critic. Unset rl.algo_variant.")
    # With only their sum limited, the largest step has the shortest prompt.
    prompt = config.prefill_limit or (1 if config.max_target_length else _USUAL_PROMPT)
    prompt = min(prompt, prompt_limit(config, model.max_positions))
    lengths = choose_lengths(config, model.max_positions, [prompt])
    lengths.check_fits(settings.max_seq_token_per_tpu)
    given = settings.model_fields_set
    chosen = {} if "chips_per_vm" in given else {"chips_per_vm": len(devices)}
    settings = settings.model_copy(update=chosen)
    mesh, sampler_mesh = models.meshes(settings, config, devices)
    with as_if_on(mesh):
        actor, reference = _models(model, settings, config, mesh)
        parts = parts_of(actor)
        held = _held_bytes(actor, reference, settings)
    gradients = bytes_on_device(parts.trained)
    shares_chips = bool(set(mesh.devices.flat) & set(sampler_mesh.devices.flat))
    if shares_chips and not settings.free_kv_cache_during_weight_sync:
        raise ConfigError(
            "With free_kv_cache_during_weight_sync=false, the KV cache keeps whatever was free on "
            "the trainer's chips. Set it to true."
        )
    beside_sampler = sum(held.values()) * shares_chips
    limits = Limits(lengths.total, 256, 2048, lora=served_lora(actor, model))
    free_to_split = not any(re.fullmatch("rollout_.*_parallelism", name) for name in given)
    for split in _sampler_splits(model, sampler_mesh.size) if free_to_split else [{}]:
        _, sampler_mesh = models.meshes(settings.model_copy(update=split), config, devices)
        sampler = _sampler_bytes(model, config, sampler_mesh, limits)
        if beside_sampler + 2 * sampler <= room:  # So that there is as much for the KV cache.
            break
    report = {
        "settings_to_add": " ".join(f"{key}={value}" for key, value in (chosen | split).items()),
        "trainer_mesh": " ".join(f"{axis}={size}" for axis, size in mesh.shape.items()),
        "prompt_tokens": lengths.prompt,
        "completion_tokens": lengths.completion,
        "samples": settings.batch_size * settings.num_generations,
        **held,
        "gradient_bytes_per_chip": gradients,
        "sampling_bytes_per_chip": beside_sampler + sampler,
    }
    resident = sum(held.values()) + gradients
    if resident >= room:
        return report | {"compiled": False, "fits": False}

    settings = with_correction(settings, config, has_experts=bool(model.moe), mesh=mesh)
    batch = _largest_batch(model, settings, lengths)
    scorer = PackedScorer(settings.remat, settings.max_seq_token_per_tpu, options)
    job = scorer.job(parts, batch, batch.samples(), room - resident)
    plans = job.plans(batch.samples())
    length = max(plan.length for plan in plans)
    with as_if_on(mesh):
        tape = job.dry_run(length, parts.trained)
    assert tape is not None
    programs = [
        each for key, each in job.passes.programs.compiled.items() if key[0].__name__ != "zeros"
    ]
    activations = tape.nbytes + max(map(temporary_bytes, programs))
    flops = sum(_flops(job, plan, settings, tape.recomputed) for plan in plans)
    passes = settings.batch_size // (settings.train_micro_batch_size or settings.batch_size)
    return report | {
        "activation_bytes_per_chip": activations,
        "training_bytes_per_chip": resident + activations,
        "compiled": True,
        "packs": len(plans) * passes,
        "pack_tokens": job.layout.rows * length,
        "recomputed_layers": tape.recomputed,
        "flash_attention": any(_FLASH_KERNEL.search(each.as_text()) for each in programs),
        "flops": int(flops * passes),
        "fits": max(resident + activations, beside_sampler + sampler) <= room,
    }


def _models(model: ModelConfig, settings: Settings, config: Config, mesh: Mesh) -> tuple[Any, Any]:
    """Returns the actor as the trainer holds it, and the reference, with shapes for weights."""
    device = mesh.devices.flat[0]
    base = Transformer(model, config.dtype or default_dtype(device))
    base.backend = training_backend(device)
    stored = config.weight_dtype or config.dtype or jnp.float32
    for variable in weights(base).values():
        spec = sharding_for(mesh, variable.logical_axes, variable.shape).spec
        dtype = jnp.float32 if stays_float32(variable) else stored
        variable.set_raw_value(jax.ShapeDtypeStruct(variable.shape, dtype))
        variable.set_metadata(out_sharding=tuple(spec), eager_sharding=False)

    def both(base: TunixMaxTextAdapter) -> tuple[Any, Any]:
        actor = models.make_actor(base, settings)
        reference = models.make_reference(base, actor, settings) if settings.grpo_beta else None
        widen_trained(actor)
        return actor, reference

    pair = jax.eval_shape(both, TunixMaxTextAdapter(base))
    for variable in jax.tree.leaves(pair, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        spec = PartitionSpec(*variable.get_metadata().get("out_sharding") or ())
        variable.set_raw_value(variable.get_raw_value().update(sharding=NamedSharding(mesh, spec)))
    actor, reference = pair
    return actor, reference


def _held_bytes(actor: Any, reference: Any, settings: Settings) -> dict[str, int]:
    """Returns what the trainer holds at all times. LoRA's reference shares the actor's weights."""
    trained = jax.tree.leaves(parts_of(actor).trained)
    state = jax.tree.leaves(jax.eval_shape(optimizer(settings).init, trained))
    whole = sum(each.size * each.dtype.itemsize for each in state)
    share = bytes_on_device(trained) / (4 * sum(each.size for each in trained))
    return {
        "weight_bytes_per_chip": bytes_on_device(actor),
        "optimizer_bytes_per_chip": int(whole * share),
        "reference_bytes_per_chip": 0 if settings.enable_lora else bytes_on_device(reference),
    }


def _sampler_splits(model: ModelConfig, chips: int) -> list[dict[str, int]]:
    """Returns the ways to split the sampler's weights, from not at all to the most."""
    splits = []
    for size in (n for n in range(1, chips + 1) if chips % n == 0):
        for axis, sizes in ("expert", (size, 1)), ("tensor", (1, size)):
            try:
                check_sharding(model, *sizes)
            except ConfigError:
                continue
            splits.append({f"rollout_{axis}_parallelism": size} if size > 1 else {})
            break
    return splits


def _sampler_bytes(model: ModelConfig, config: Config, mesh: Mesh, limits: Limits) -> int:
    """Returns the least that the sampler needs: weights, LoRA, a step and one sequence's cache."""
    runner = ModelRunner.build(model, mesh, limits, config)
    with as_if_on(mesh):
        runner.weights.update(runner.preparer.abstract(runner.dtype, {}))
    cache = runner.kv_cache.layout.pages_held(limits.max_length) * runner.kv_cache.page_bytes
    lora = runner.lora.nbytes if runner.lora else 0
    return int(runner.weights.nbytes + lora + working_bytes(runner) + cache)


def _largest_batch(model: ModelConfig, settings: Settings, lengths: Lengths) -> Batch:
    """Returns a micro-batch whose samples share their prompt, and nothing else."""
    prompts = settings.train_micro_batch_size or settings.batch_size
    rows = np.arange(prompts * settings.num_generations)[:, None]
    shape = len(rows), lengths.prompt + lengths.completion
    experts = None
    if model.moe and settings.return_routed_experts:
        experts = np.zeros((*shape, len(model.layers), model.moe.top_k), np.int16)
    return Batch(
        np.repeat(rows // settings.num_generations, lengths.prompt, axis=1),
        np.repeat(rows, lengths.completion, axis=1),
        np.ones(shape, bool),
        experts,
    )


def _flops(job: Job, plan: packing.Plan, settings: Settings, recomputed: int) -> float:
    """Returns a pack's FLOPs in all of a step's passes, summed over the devices."""
    parts = job.passes.parts
    model = parts.config
    inputs, targets = packing.arrays(plan, job.layout.rows, job.values)
    assert inputs.batch.trees is not None
    positions = np.asarray(inputs.batch.positions)[inputs.batch.trees.levels >= 0]
    scored = cdiv(len(targets.rows), job.passes.chunk) * job.passes.chunk
    forward = forward_flops(model, positions, inputs.tokens.size, scored)
    holders = expert_axes(parts.mesh.shape, model.moe.experts) if model.moe else ()
    backward = forward.backward(
        frozen=settings.enable_lora,
        recomputed=recomputed / len(model.layers),
        experts_again=math.prod(parts.mesh.shape[name] for name in holders) > HEADROOM,
    )
    updates = settings.num_iterations
    old_policy = updates > 1 and (bool(settings.sampler_is) or not settings.use_rollout_logps)
    return (bool(settings.grpo_beta) + old_policy + updates) * sum(forward) + updates * backward
