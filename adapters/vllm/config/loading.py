"""The weights and the settings that a vLLM config asks for, in either worker."""

import logging

import jax.numpy as jnp
from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.config.model import config_values
from maxtext_vllm.adapters.vllm.config.parallel import asks_for_dp_attention
from maxtext_vllm.adapters.vllm.config.settings import engine_settings
from maxtext_vllm.config import Config
from maxtext_vllm.families import consolidated
from maxtext_vllm.model.vision.tower import TowerSource
from maxtext_vllm.source import Source
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights
from maxtext_vllm.weights.tower import open_tower

logger = logging.getLogger(__name__)


def engine_weights(vllm_config: VllmConfig) -> Source:
    model = vllm_config.model_config
    settings = engine_settings(vllm_config)
    if settings.load_format == "dummy":
        logger.warning("The weights are random, as --load-format dummy asks.")
    return open_weights(config_values(model), model_files(vllm_config), settings)


def engine_tower(vllm_config: VllmConfig, decoder: Source) -> TowerSource | None:
    """Returns the tower for the weights from `engine_weights`, if the engine takes images."""
    model = vllm_config.model_config
    if not model.supports_multimodal_inputs:
        return None
    settings = engine_settings(vllm_config)
    return open_tower(config_values(model), model_files(vllm_config), settings, decoder)


def runner_settings(vllm_config: VllmConfig) -> Config:
    """Returns `maxtext_config`, with the dtype that vLLM has settled on."""
    dtype = vllm_config.model_config.dtype  # tpu-inference swaps torch's for JAX's while it loads.
    name = str(dtype)[6:] if str(dtype).startswith("torch.") else jnp.dtype(dtype).name
    settings = engine_settings(vllm_config)
    dp_attention = settings.enable_dp_attention or asks_for_dp_attention(vllm_config)
    return settings.model_copy(update={"dtype": name, "enable_dp_attention": dp_attention})


def model_files(vllm_config: VllmConfig) -> ModelFiles:
    model = vllm_config.model_config
    folder = vllm_config.load_config.download_dir
    native = vllm_config.load_config.load_format == consolidated.VLLM_NAME
    return ModelFiles(model.model, model.revision, model.hf_token, folder, consolidated=native)
