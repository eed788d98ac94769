"""Tunix's model interface over the transformer. It imports nothing of Tunix's until a sync."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from maxtext_vllm.adapters.vllm.environment import uses_tpu_inference
from maxtext_vllm.adapters.vllm.rl.tunix_actors import parcel_of
from maxtext_vllm.compat.qwix import quantized as qwix_quantized
from maxtext_vllm.compat.qwix import rules as qwix_rules
from maxtext_vllm.compat.tunix.learners import mend_learners
from maxtext_vllm.compat.tunix.routing import keep_routed_experts
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.weights.trainer.parcel import PARCEL

NO_TOKEN = -1
"""Padding that no sampler can produce."""


_NO_CACHE = (
    "This model keeps no cache for Tunix's own sampler. Set rollout_engine to "
    'MaxTextRollout or "vllm".'
)


@dataclasses.dataclass(frozen=True)
class _ShardingConfig:
    score_weight_d1: tuple[()] = ()  # A score head is one column, which every device holds.


@dataclasses.dataclass(frozen=True)
class _ModelConfig:
    """What Tunix reads from the `config` of its own models."""

    embed_dim: int
    shd_config: _ShardingConfig = _ShardingConfig()

    @property
    def num_layers(self) -> int:
        """Always raises: only Tunix's own sampler asks for this, to make its cache."""
        raise ConfigError(_NO_CACHE)


class TunixMaxTextAdapter(nnx.Module):
    """Trains under Tunix's trainers and learners, in full or with Qwix's LoRA.

    Args:
        base_model: From `load_model`.
        use_standalone_mappings: In MaxText, this and `use_no_op_mappings` say whose model the
            sampler runs. Here it runs the same one, so every value gives the same sync.
        pad_id: The token that is padding, in a call with no mask and no segment ids.
        remat: Recomputes each layer in the backward pass, to save memory.
    """

    def __init__(
        self,
        base_model: Transformer,
        use_standalone_mappings: bool = True,
        use_no_op_mappings: bool = False,
        pad_id: int | None = None,
        *,
        remat: bool = False,
    ) -> None:
        if not isinstance(base_model, Transformer):
            raise TypeError(f"base_model must come from load_model, not be a {type(base_model)}.")
        mend_learners(TunixMaxTextAdapter)
        self.base = base_model
        self.use_no_op_mappings = use_no_op_mappings
        self.remat = remat
        self._pad_id = pad_id

    def __call__(
        self,
        input_tokens: ArrayLike,
        positions: ArrayLike | None = None,
        cache: None = None,
        attention_mask: ArrayLike | None = None,
        decoder_segment_ids: ArrayLike | None = None,
        output_hidden_states: bool = False,
        forced_routed_experts: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        skip_lm_head: bool = False,
    ) -> tuple[Array, None]:
        """Returns float32 logits, or hidden states with `skip_lm_head`, and None for the cache.

        Only `attention_mask` (`[batch, length, length]` or `[batch, length]`) and the segment ids
        say what is padding. A token's id does only with `pad_id`: it is often the end token too.

        `forced_routed_experts` is `[batch, length, layers, top_k]`: the experts that each input
        token is to use. Layers with no experts count too, and -1 leaves the choice to the router.
        """
        if cache is not None:
            raise ConfigError(_NO_CACHE)
        if segment_ids is not None and decoder_segment_ids is not None:
            raise ValueError("segment_ids and decoder_segment_ids are one thing. Give only one.")
        xp = jnp if isinstance(input_tokens, Array) else np
        tokens = xp.asarray(input_tokens)
        segments = decoder_segment_ids if segment_ids is None else segment_ids
        if attention_mask is None and segments is None and self._pad_id is not None:
            segments = (tokens != self._pad_id).astype(xp.int32)
        mask = None if attention_mask is None else _square(attention_mask, tokens.shape)
        if positions is None and mask is not None:
            positions = jnp.maximum(jnp.cumsum(jnp.diagonal(mask, axis1=1, axis2=2), axis=1) - 1, 0)
        hidden = skip_lm_head or output_hidden_states or self._is_critic

        def forward(base: Transformer, *inputs: Any) -> Array:
            *rows, mask, experts = inputs
            return base(*rows, mask=mask, forced_experts=experts, hidden=hidden, remat=self.remat)

        tokens = xp.where(tokens == NO_TOKEN, 0, tokens)
        inputs = tokens, positions, segments, mask, forced_routed_experts
        result = _automatically_sharded(forward, self.base, *inputs)
        if output_hidden_states:
            self.sow(nnx.Intermediate, "all_hidden_states", result)
        return self._head(result) if hidden and not skip_lm_head else result, None

    def compute_final_logits(self, hidden: Float[Array, "... embed"]) -> Float[Array, "... vocab"]:
        head = getattr(self.base.decoder, "logits_dense", None)
        if head and (hasattr(head, "kernel_lora_a") or qwix_quantized.is_box(head.kernel)):
            raise ConfigError(
                "Qwix does not watch this call, and would leave out its changes to logits_dense. "
                "Do not adapt that module (Tunix's lm_head), or set compute_logps_chunk_size to 0."
            )
        return self._head(hidden)

    def _head(self, hidden: Array) -> Array:
        if self._is_critic:
            return self.value_head(hidden.astype(jnp.float32))
        return _automatically_sharded(Transformer.logits, self.base, hidden)

    @property
    def _is_critic(self) -> bool:
        return hasattr(self, "value_head")

    @property
    def lm_head(self) -> Any:
        """Returns a critic's value head, or else only the shape of the vocabulary's head.

        Tunix's `create_critic_model` reads its shape and then replaces it.
        """
        if self._is_critic:
            return self.value_head
        vocab = self.base.config.vocab
        return jax.ShapeDtypeStruct((vocab.embed_dim, vocab.size), self.base.dtype)

    @lm_head.setter
    def lm_head(self, head: nnx.Linear) -> None:
        if hasattr(self.base.decoder, "logits_dense"):  # The optimizer would keep state for it.
            del self.base.decoder.logits_dense
        qwix_rules.rename(head, qwix_rules.NO_NAME)
        if jax.tree.leaves(nnx.state(self, nnx.LoRAParam)):  # Tunix then trains no other kind.
            head.kernel = nnx.LoRAParam(head.kernel.get_value())
        self.value_head = head

    @property
    def config(self) -> _ModelConfig:
        """Returns what Tunix's `TransformerWithScoreHead` reads. The model's is `base.config`."""
        return _ModelConfig(self.base.config.vocab.embed_dim)

    @property
    def num_embed(self) -> int:
        return self.base.config.vocab.embed_dim

    def get_model_input(self) -> dict[str, Any]:
        """Returns an example input for `qwix.apply_lora_to_model`."""
        return {"input_tokens": jnp.zeros((1, 2), jnp.int32)}

    def to_hf_mappings(self, backend: str | None = None) -> dict[str, tuple[str, None]]:
        """Returns a mapping that passes on what `preprocess_src_state` makes of the state.

        The sampler checks the state itself.
        """
        from tunix.rl.rollout.vllm_rollout import VllmRollout

        if backend not in (None, "vllm_jax"):
            raise ConfigError(f'There is no mapping for {backend}. Use rollout_engine="vllm".')
        if uses_tpu_inference():
            return {"served.*": ("served.*", None)}
        keep_routed_experts(VllmRollout)
        return {PARCEL: (PARCEL, None)}

    def preprocess_src_state(self, backend: str | None = None) -> Callable[..., dict[str, Any]]:
        if uses_tpu_inference():
            from maxtext_vllm.adapters.tpu.model import served_state

            return lambda state, tp_size=1: served_state(state, self)
        return lambda state, tp_size=1: parcel_of(state, self)

    def lora_to_hf_mappings(self, backend: str | None = None) -> None:
        """Returns None, since the sampler finds LoRA in the state itself."""

    def to_hf_transpose_keys(self, backend: str | None = None) -> None:
        """Returns None, since the sampler has the same tree."""

    to_hf_hook_fns = to_hf_transpose_keys


def _automatically_sharded(function: Callable[..., Array], base: Transformer, *rest: Any) -> Array:
    """Calls `function` with the mesh's explicit axes, if any, made automatic.

    The layers leave sharding to the compiler, and `jax.make_mesh` gives explicit axes.
    """
    mesh = jax.typeof(base.decoder.decoder_norm.scale.get_value()).sharding.mesh
    if not mesh.explicit_axes:
        return function(base, *rest)
    if qwix_rules.is_being_adapted(base):
        raise ConfigError(
            "On a mesh with explicit axes, Qwix would adapt only a copy of the model. Apply it to "
            "the model as load_model returns it, and move that to the mesh afterwards."
        )
    batch = tuple(jax.typeof(rest[0]).sharding.spec)[:1]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=jax.P(*batch))(base, *rest)


def _square(attention_mask: ArrayLike, shape: tuple[int, ...]) -> Array:
    mask = jnp.asarray(attention_mask, bool)
    square = (*shape, *shape[1:])
    if mask.shape not in (shape, square, (1, *square[1:])):
        raise ValueError(f"attention_mask is {mask.shape}, and must be {square} or {shape}.")
    return jnp.broadcast_to(mask[:, None] if mask.ndim == 2 else mask, square)
