"""Mixtures of experts. No token is dropped, and only the chosen experts are computed."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import MlpConfig, MoeConfig
from maxtext_vllm.backends.xla.matmul import grouped_product, product
from maxtext_vllm.layers.mlp import Mlp, gated
from maxtext_vllm.layers.parameters import MoEBiasVar, declare
from maxtext_vllm.layers.tokens import Tokens


class Router(nnx.Module):
    def __init__(self, embed_dim: int, config: MoeConfig) -> None:
        self.config = config
        self.kernel = declare((embed_dim, config.experts), ("embed_router", None))
        if config.scoring == "sigmoid":
            self.bias = declare((config.experts,), (None,), MoEBiasVar)
        elif config.expert.bias:
            self.bias = declare((config.experts,), (None,))

    def __call__(
        self, x: Float[Array, "tokens embed"]
    ) -> tuple[Float[Array, "tokens chosen"], Int[Array, "tokens chosen"]]:
        config = self.config
        logits = product(x, self.kernel[...], 1)
        if config.scoring == "sigmoid":
            scores = jax.nn.sigmoid(logits)
            ranking = self._within_best_groups(scores + self.bias[...])
        else:
            ranking = logits + self.bias[...] if config.expert.bias else logits
            scores = jax.nn.softmax(ranking)
        _, experts = jax.lax.top_k(ranking, config.chosen)
        shares = jnp.take_along_axis(scores, experts, axis=-1)
        if config.normalize:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        return shares * config.scale, experts

    def _within_best_groups(
        self, ranking: Float[Array, "tokens experts"]
    ) -> Float[Array, "tokens experts"]:
        groups = self.config.groups
        grouped = ranking.reshape(len(ranking), groups, -1)
        _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), self.config.chosen_groups)
        kept = (best[..., None] == jnp.arange(groups)).any(axis=1)
        return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(ranking.shape)


class Moe(nnx.Module):
    def __init__(self, embed_dim: int, config: MoeConfig) -> None:
        self.config = config
        experts, width = config.experts, config.expert.width
        self.gate = Router(embed_dim, config)
        self.wi_0 = declare((experts, embed_dim, width), ("exp", "embed_moe", "mlp_moe"))
        self.wi_1 = declare((experts, embed_dim, width), ("exp", "embed_moe", "mlp_moe"))
        self.wo = declare((experts, width, embed_dim), ("exp", "mlp_moe", "embed_moe"))
        if config.expert.bias:
            self.wi_0_bias = declare((experts, width), ("exp", "mlp_moe"))
            self.wi_1_bias = declare((experts, width), ("exp", "mlp_moe"))
            self.wo_bias = declare((experts, embed_dim), ("exp", "embed_moe"))

    def __call__(
        self, x: Float[Array, "*tokens embed"], tokens: Tokens
    ) -> Float[Array, "*tokens embed"]:
        config, flat = self.config, x.reshape(-1, x.shape[-1])
        shares, experts = self.gate(flat)
        first, count = tokens.own_experts(config.experts)
        ours = (experts >= first) & (experts < first + count)
        if tokens.live is not None:
            ours &= jnp.arange(len(flat))[:, None] < tokens.live
        # Padding and other devices' experts sort last, outside every group.
        experts, shares = jnp.where(ours, experts - first, count), jnp.where(ours, shares, 0)
        order = jnp.argsort(experts.ravel())
        owners = experts.ravel()[order]
        sizes = jnp.bincount(owners, length=count + 1)[:-1]

        def project(name: str, rows: Array) -> Array:
            y = grouped_product(rows, getattr(self, name).get_value(), sizes)
            return y + getattr(self, f"{name}_bias")[...][owners] if config.expert.bias else y

        rows = flat[order // config.chosen]
        hidden = gated(config.expert.activation, project("wi_0", rows), project("wi_1", rows))
        y = project("wo", hidden.astype(x.dtype))[jnp.argsort(order)]
        y = (y.reshape(len(flat), config.chosen, -1) * shares[..., None]).sum(axis=1)
        return y.reshape(x.shape).astype(x.dtype)


class MoeWithShared(nnx.Module):
    def __init__(self, embed_dim: int, config: MoeConfig, shared: MlpConfig) -> None:
        self.MoeBlock_0 = Moe(embed_dim, config)
        self.shared_experts = Mlp(embed_dim, shared)

    def __call__(
        self, x: Float[Array, "*tokens embed"], tokens: Tokens
    ) -> Float[Array, "*tokens embed"]:
        return self.MoeBlock_0(x, tokens) + self.shared_experts(x, tokens)
