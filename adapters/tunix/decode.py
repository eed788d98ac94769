"""Runs one prompt through a Tunix rollout, as MaxText's `decode_with_tunix` does."""

import dataclasses

from flax import nnx
from jax.sharding import Mesh
from tunix.rl.rollout.base_rollout import RolloutConfig

from maxtext_vllm.adapters.tunix.model import TunixMaxTextAdapter
from maxtext_vllm.adapters.tunix.rollout import MaxTextRollout
from maxtext_vllm.config import Config
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.profiling import profiler
from maxtext_vllm.prompts import generation_budget, sampling_options, templated, up_to_stop
from maxtext_vllm.weights.tokenizer import load_tokenizer


def decode_with_tunix(config: Config, model: nnx.Module, mesh: Mesh | None = None) -> str:
    """Returns the text with which `model` continues `config.prompt`. See docs/settings.md."""
    config.require_text_only("decode")
    tokenizer = load_tokenizer(config)
    ids = templated(config, tokenizer)
    budget = generation_budget(config, len(ids))
    profile = profiler(config)
    values = {
        "seed": config.seed,
        "max_tokens_to_generate": budget,
        "max_prompt_length": len(ids),
        "kv_cache_size": len(ids) + budget,
        "data_type": config.dtype,
        "rollout_vllm_hbm_utilization": config.hbm_utilization_vllm,
        "rollout_vllm_max_num_seqs": config.max_num_seqs or 1,
        "rollout_vllm_kwargs": {"enforce_eager": True},  # One prompt needs few shapes.
        "rollout_vllm_sampling_kwargs": {"skip_special_tokens": True},  # As in the text below.
        **sampling_options(config),
    }
    known = {field.name for field in dataclasses.fields(RolloutConfig)}
    rollout_config = RolloutConfig(**{name: values[name] for name in values.keys() & known})
    actor = TunixMaxTextAdapter(base_model=model) if isinstance(model, Transformer) else model
    rollout = MaxTextRollout(actor, tokenizer, mesh, rollout_config, config=config)
    with profile:
        (tokens,) = rollout.generate(None, rollout_config, prompt_token_ids=[ids]).tokens
    return up_to_stop(config, tokenizer.decode(tokens.tolist(), skip_special_tokens=True))
