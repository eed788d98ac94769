"""The embedding table, which may also be the output head, and the layers' own embeddings."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.xla.matmul import trained_matmul
from maxtext_vllm.model.architecture import VocabConfig
from maxtext_vllm.model.layers.linear import Dense, kernels_of
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare
from maxtext_vllm.quant.base import FloatLinearMethod, ServingMatrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TiedTable:
    """A served table that is also the head. It has `rows` only if the head is rounded apart."""

    head: ServingMatrix[FloatLinearMethod]
    rows: Float[Array, "vocab embed"] | None = None

    def __getitem__(self, token_ids: Array) -> Array:
        if self.rows is not None:
            return self.rows[token_ids]
        return self.head.method.lookup(self.head.arrays, token_ids)


def rounds_head(config: VocabConfig, dtype: jnp.dtype) -> bool:
    return config.head_in_bfloat16 and dtype != jnp.bfloat16


def round_to(x: Array, dtype: jnp.dtype) -> Array:
    """Rounds to `dtype`, in float32. Unlike a pair of casts, XLA may not optimise this away."""
    bits = jnp.finfo(dtype)
    return jax.lax.reduce_precision(x.astype(jnp.float32), bits.nexp, bits.nmant)


class Embed(nnx.Module):
    def __init__(self, config: VocabConfig) -> None:
        self.config = config
        self.embedding = declare((config.size, config.embed_dim), ("vocab", "embed_vocab"))

    def __call__(
        self, tokens: Int[Array, "*tokens"], dtype: jnp.dtype
    ) -> Float[Array, "*tokens embed"]:
        x = self.embedding.get_value()[tokens]
        # An id outside the table gives NaN rather than some other token's row.
        x = jnp.where(((tokens >= 0) & (tokens < self.config.size))[..., None], x, jnp.nan)
        return x.astype(dtype) * jnp.asarray(self.config.embedding_scale, dtype)

    def attend(
        self, x: Float[Array, "*tokens embed"], num_tokens: Array | None
    ) -> Float[Array, "*tokens vocab"]:
        table = self.embedding.get_value()
        if isinstance(table, TiedTable):
            method = table.head.method
            head = method.table_as_head(table.head.arrays)
            return method.matmul(x, head, [self.config.size], num_tokens, in_float32=True)[0]
        if rounds_head(self.config, table.dtype):
            table = round_to(table, jnp.dtype(jnp.bfloat16)).astype(table.dtype)
        return trained_matmul(x, table, jnp.float32, transposed=True)


class PerLayerEmbed(nnx.Module):
    matrices = (kernels_of("per_layer_model_projection"),)

    def __init__(self, config: VocabConfig, layers: int, width: int) -> None:
        self.width = width
        total = layers * width
        self.embed_tokens_per_layer = declare((config.size, total), ("vocab", "embed_vocab"))
        self.per_layer_model_projection = Dense((config.embed_dim,), (total,), ("embed", None))
        self.per_layer_projection_norm = RMSNorm(width, config.norm)

    def __call__(
        self,
        tokens: Int[Array, "*tokens"],
        x: Float[Array, "*tokens embed"],
        is_filler: Array | None = None,
    ) -> list[Float[Array, "*tokens width"]]:
        """Returns each layer's own embedding of the tokens. `x` is their ordinary embedding.

        An image's filler is the pad token, whose row transformers does not train.
        """
        shape = (*tokens.shape, -1, self.width)
        rows = self.embed_tokens_per_layer[...][tokens].astype(jnp.float32).reshape(shape)
        if is_filler is not None:
            rows = jnp.where(is_filler[..., None, None], jax.lax.stop_gradient(rows), rows)
        projected = self.per_layer_model_projection(x, in_float32=True) * x.shape[-1] ** -0.5
        mixed = rows * self.width**0.5 + self.per_layer_projection_norm(projected.reshape(shape))
        return list(jnp.unstack((mixed * 0.5**0.5).astype(x.dtype), axis=-2))
