"""Tunix's parts, small."""

import contextlib
import time

import jax
import numpy as np
import optax
import qwix
import transformers
from flax import nnx
from jax.experimental import multihost_utils
from tunix.rl.rollout.base_rollout import RolloutConfig

from maxtext_vllm import MaxTextRollout, TunixMaxTextAdapter, load_model
from maxtext_vllm.adapters.tunix.verify import log_ratios
from maxtext_vllm.utils.placement import on_host
from tests.helpers.models import TOKENS

PROMPTS = [TOKENS[0, :20].tolist(), TOKENS[1, :7].tolist()]
NARROW = {"weight_dtype": "bfloat16"}


def mesh_of(devices, shape=None):
    chosen = np.array([jax.devices()[index] for index in devices])
    return jax.sharding.Mesh(chosen.reshape(shape or (1, len(chosen))), ("fsdp", "tp"))


def actor_of(folder, *, remat=False, **options):
    return TunixMaxTextAdapter(load_model(folder, dtype="float32", **options), remat=remat)


def with_lora(actor, modules=".*(query|value|out|wi_0)"):
    provider = qwix.LoraProvider(module_path=modules, rank=4, alpha=6.0)
    return qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def narrow_sampler(**arguments):
    """vLLM's arguments for weights in bfloat16. The activations' dtype is still the actor's."""
    return {"enforce_eager": True, "additional_config": {"maxtext_config": NARROW}, **arguments}


def rollout_config(**changes):
    values = {
        "max_tokens_to_generate": 6,
        "max_prompt_length": 24,
        "kv_cache_size": 128,
        "temperature": 0.8,
        "return_logprobs": True,
        "rollout_vllm_max_num_seqs": 4,
        "rollout_vllm_max_num_batched_tokens": 16,
        "rollout_vllm_kwargs": {"enforce_eager": True},
    }
    return RolloutConfig(**values | changes)


def perturb(model, kind=nnx.Param, seed=0, scale=0.05):
    rng = np.random.default_rng(seed)

    def move(x):
        moved = on_host(x) + scale * rng.standard_normal(x.shape, np.float32)
        return jax.device_put(moved, x.sharding)

    nnx.update(model, jax.tree.map(move, nnx.state(model, kind)))


def small_update(model):
    """Moves LoRA by less than bfloat16 can add to most weights."""
    perturb(model, nnx.LoRAParam, scale=1e-3)


def gap(rollout, actor, config=None):
    """The largest difference between the sampler's log-probabilities and the trainer's."""
    config = config or rollout_config()
    output = rollout.generate(None, config, prompt_token_ids=PROMPTS)
    # The prompts are random ids, so pad with one that cannot be among them.
    output.left_padded_prompt_tokens = np.array([[-1] * (24 - len(p)) + p for p in PROMPTS])
    return np.abs(log_ratios(actor, output, -1, config)).max()


def served_gap(server, actor, prompt, model="m"):
    """The same for a server, over the tokens that it samples after this prompt."""
    fields = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    choice = server.complete(model=model, prompt=prompt, temperature=1, seed=0, **fields)
    tokens = choice["token_ids"]
    logits = actor(np.array([prompt + tokens]))[0][0, len(prompt) - 1 : -1]
    expected = np.asarray(jax.nn.log_softmax(logits))[range(len(tokens)), tokens]
    return np.abs(expected - choice["logprobs"]["token_logprobs"]).max()


@contextlib.contextmanager
def recorded_steps(runner, before=lambda count: None):
    """For each step, how many tokens of each sequence it computes."""
    steps = []
    forward = runner.executor.forward

    def recording(chunks, *arguments, **options):
        before(len(steps))
        steps.append([len(chunk.token_ids) for chunk in chunks])
        return forward(chunks, *arguments, **options)

    runner.executor.forward = recording
    try:
        yield steps
    finally:
        del runner.executor.forward


def queue_up(rollout, pool, calls):
    """Each from a thread of its own, in this order. The engine's thread must be held."""
    futures = []
    for call in calls:
        queued = rollout._calls._jobs.qsize()
        futures.append(pool.submit(call))
        while rollout._calls._jobs.qsize() == queued and not futures[-1].done():
            time.sleep(0.001)
    return futures


def whole_weights(model):
    def whole(array):
        return np.asarray(multihost_utils.process_allgather(array, tiled=True))

    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(map(str, path)): whole(variable[...]) for path, variable in flat}


def one_grpo_step(folder, devices=range(4), shape=(2, 2)):
    """The new weights, and what was sampled for the step and after its sync."""
    from tunix.rl import rl_cluster
    from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner

    mesh = mesh_of(devices, shape)
    config = rollout_config(seed=0)
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.sgd(0.1), max_steps=1, eval_every_n_steps=9
    )
    cluster = rl_cluster.RLCluster(
        actor=actor_of(folder, mesh=mesh),
        tokenizer=tokenizer_of(folder),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            rollout_engine=MaxTextRollout,
            training_config=training,
            rollout_config=config,
            gc_collect_after_weight_sync=False,
        ),
    )
    texts = []

    def reward(prompts, completions, **_):
        texts.extend(completions)
        return [float(len(text) % 3) for text in completions]

    learner = GRPOLearner(cluster, GRPOConfig(num_generations=4, beta=0.0), reward)
    learner.train([{"prompts": np.array(["w7 w8", "w9"])}])
    texts += cluster.rollout.generate(["w7 w8"] * 4, config).text
    return whole_weights(cluster.actor_trainer.model), texts
