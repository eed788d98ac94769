"""The devices of a run, and the models on them."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from jax.sharding import Mesh

from maxtext_vllm.adapters.tunix.model import TunixMaxTextAdapter
from maxtext_vllm.adapters.tunix.train.settings import rl
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.config.schema import whole_experts
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.layers.parameters import stays_float32, weights
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles, read_json
from maxtext_vllm.weights.load import companion_files, config_values, configured_model
from maxtext_vllm.weights.maxtext.overrides import checked_config
from maxtext_vllm.weights.tokenizer import read_tokenizer

BATCH_AXES = ("data", "fsdp")
_PROJECTIONS = "query|key|value|out|wi_0|wi_1|wo"
# Only with sparse attention: in DeepSeek V2 and V3 they would not fit the runs that users have.
_LOW_RANK_PROJECTIONS = "wq_a|wq_b|wkv_a|wkv|o_b_proj"
_MATRIX = re.compile(r".*/(embedding|wi_0|wi_1|wo|(?<!conv1d/)kernel)")


def trainer_mesh(settings: Settings, config: Config, devices: Sequence[jax.Device]) -> Mesh:
    sizes = {
        "ici_data_parallelism": config.ici_data_parallelism,
        "ici_fsdp_parallelism": settings.ici_fsdp_parallelism,
        "ici_expert_parallelism": config.ici_expert_parallelism,
        "ici_tensor_parallelism": config.ici_tensor_parallelism,
    }
    grid = np.array(devices).reshape(_shape(sizes, devices, "trainer"))
    return Mesh(grid, (*BATCH_AXES, "expert", "tensor"))


def meshes(settings: rl.Settings, config: Config, devices: list[jax.Device]) -> tuple[Mesh, Mesh]:
    """Returns the trainer's mesh and the sampler's. As in MaxText, they share a single VM.

    Several hosts share all their devices too, since each must take part in every program.
    """
    trainer = sampler = devices
    if len({device.process_index for device in devices}) > 1:
        fractions = "trainer_devices_fraction sampler_devices_fraction"
        settings.refuse_unread(fractions, "on several hosts, whose devices all do both")
    elif settings.use_pathways and len(devices) // settings.chips_per_vm >= 2:
        trainer = devices[: int(len(devices) * settings.trainer_devices_fraction)]
        sampler = devices[len(devices) - int(len(devices) * settings.sampler_devices_fraction) :]
    training = trainer_mesh(settings, config, trainer)
    names = (f"rollout_{axis}_parallelism" for axis in ("data", "expert", "tensor"))
    data, expert, tensor = _shape({n: getattr(settings, n) for n in names}, sampler, "sampler")
    if config.enable_expert_parallel:
        expert, tensor = whole_experts(expert, tensor)
    return training, serving_mesh(sampler, data=data, expert=expert, tensor=tensor)


def _shape(sizes: dict[str, int], devices: Sequence[jax.Device], role: str) -> list[int]:
    if not devices:
        raise ConfigError(f"{role}_devices_fraction leaves the {role} no device. Raise it.")
    values = list(sizes.values())
    rest = len(devices) // max(abs(math.prod(values)), 1)
    shape = [rest if size == -1 else size for size in values]
    if values.count(-1) > 1 or math.prod(shape) != len(devices):
        given = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ConfigError(
            f"{given} must multiply to the {role}'s {len(devices)} device(s). One may be -1, for "
            "all the rest."
        )
    return shape


def checked_model(settings: Settings, config: Config) -> tuple[ModelConfig, Any]:
    """Returns the model's description and its tokenizer. No weight is read."""
    files = ModelFiles(config.source, token=config.token)
    model = checked_config(config_values(files, config), config)
    lora_pattern(settings, model)
    named = config.tokenizer_path and ModelFiles(config.tokenizer_path, token=config.token)
    tokenizer = read_tokenizer(named or companion_files(files, config))
    template = settings.chat_template
    if settings.chat_template_path:
        path = Path(settings.chat_template_path).expanduser()
        is_json = path.suffix == ".json"
        template = read_json(path).get("chat_template") if is_json else path.read_text("utf-8-sig")
        if not template:
            raise ConfigError(f"{path} has no chat_template. Give a file of Jinja.")
    tokenizer.chat_template = template or tokenizer.chat_template
    return model, tokenizer


def actor_and_reference(
    base: TunixMaxTextAdapter, settings: Settings, config: Config, *, with_reference: bool
) -> tuple[TunixMaxTextAdapter, TunixMaxTextAdapter | None]:
    actor = make_actor(base, settings)
    reference = make_reference(base, actor, settings) if with_reference else None
    if settings.enable_lora and not config.weight_dtype:
        narrow_frozen(actor, reference)
    return actor, reference


def load_base(config: Config, mesh: Mesh) -> TunixMaxTextAdapter:
    model = configured_model(ModelFiles(config.source, token=config.token), config, mesh)
    return TunixMaxTextAdapter(model)


def make_actor(base: TunixMaxTextAdapter, settings: Settings) -> TunixMaxTextAdapter:
    if not settings.enable_lora:
        return base
    provider = qwix.LoraProvider(
        module_path=lora_pattern(settings, base.base.config),
        rank=settings.lora_rank,
        alpha=settings.lora_alpha,
        weight_qtype=settings.lora_weight_qtype,
        tile_size=settings.lora_tile_size,
    )
    rngs = nnx.Rngs(settings.init_weights_seed)
    actor: TunixMaxTextAdapter = qwix.apply_lora_to_model(
        base, provider, **base.get_model_input(), rngs=rngs
    )
    return actor


def make_reference(
    base: TunixMaxTextAdapter, actor: TunixMaxTextAdapter, settings: Settings
) -> TunixMaxTextAdapter:
    """Returns the starting model. It shares the actor's arrays, which no update writes to.

    Only the adapted model can read QLoRA's weights, and its adapters start at 0. Without LoRA the
    reference will hold a copy, so its matrices take the dtype in which they are multiplied.
    """
    reference = nnx.clone(actor if settings.lora_weight_qtype else base)
    dtype = base.base.dtype
    for path, variable in {} if settings.enable_lora else weights(reference).items():
        if _MATRIX.fullmatch(path) and variable.dtype.itemsize > dtype.itemsize:
            variable.set_value(variable.get_value().astype(dtype))
    return reference


def narrow_frozen(actor: TunixMaxTextAdapter, reference: TunixMaxTextAdapter | None) -> None:
    """Keeps the matrices that LoRA leaves frozen in bfloat16, if that changes none of them."""
    matrices = {
        path: variable
        for path, variable in weights(actor).items()
        if _MATRIX.fullmatch(path) and variable.dtype == jnp.float32 and not stays_float32(variable)
    }
    if all(_for_each(_is_bfloat16, list(matrices.values()))):
        twins = weights(reference) if reference else {}
        for path, variable in matrices.items():
            variable.set_value(variable.get_value().astype(jnp.bfloat16))
            twins.get(path, variable).set_value(variable.get_value())


def lora_pattern(settings: Settings, model: ModelConfig) -> str:
    """Returns the regular expression for the modules that LoRA adapts.

    MaxText's patterns start at the decoder, and write `layers/` for any layer.
    """
    sparse = any(layer.sparse_attention for layer in model.layers)
    usual = f"{_PROJECTIONS}|{_LOW_RANK_PROJECTIONS}" if sparse else _PROJECTIONS
    pattern = settings.lora_module_path or f".*/({usual})"
    try:
        re.compile(whole := f"(?:base/)?(?:{pattern.replace('layers/', r'layers(?:_\d+)?/')})")
    except re.error as error:
        raise ConfigError(
            f"lora.lora_module_path={pattern!r} is not a regular expression: {error.msg}."
        ) from None
    return whole


def digest(model: nnx.Module) -> str:
    """Returns a digest of the weights. It is the same on any mesh, since it sums integers."""
    sums = _for_each(_sum_of_bits, nnx.state(model, nnx.Param))
    return hashlib.sha256(np.array(sums).tobytes()).hexdigest()[:16]


def is_finite(model: nnx.Module) -> bool:
    trained = nnx.state(model, nnx.LoRAParam) or nnx.state(model, nnx.Param)
    return bool(_all_finite(jax.tree.leaves(trained)))


def _for_each(reduce: Callable[[jax.Array], jax.Array], state: Any) -> list[np.ndarray]:
    """Reduces each array of `state`, one at a time.

    CPU devices deadlock when many programs with collectives are in flight.
    """
    return [np.asarray(reduce(leaf)) for leaf in jax.tree.leaves(state)]


@jax.jit
def _sum_of_bits(array: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32).sum()


@jax.jit
def _is_bfloat16(array: jax.Array) -> jax.Array:
    return ~(jax.lax.bitcast_convert_type(array, jnp.uint32) & 0xFFFF).any()


@jax.jit
def _all_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()
