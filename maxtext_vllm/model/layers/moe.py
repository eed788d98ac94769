"""Mixtures of experts: their weights, and their router's."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.xla.experts import ExpertShard, ExpertWeights, Routed, Routing
from maxtext_vllm.model.architecture import MoeConfig
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Matrices
from maxtext_vllm.model.layers.parameters import MoEBiasVar, Tid2EidVar, declare
from maxtext_vllm.quant.base import ServingMatrix


class Router(nnx.Module):
    def __init__(self, embed_dim: int, config: MoeConfig) -> None:
        self.config = config
        self.kernel = declare((embed_dim, config.experts), ("embed_router", None))
        if config.selection_bias:
            self.bias = declare((config.experts,), (None,), MoEBiasVar)
        elif config.expert.bias:
            self.bias = declare((config.experts,), (None,))

    def __call__(
        self, x: Float[Array, "tokens embed"], context: ForwardContext, given: Array | None = None
    ) -> Routing:
        has_bias = self.config.selection_bias or self.config.expert.bias
        if isinstance(kernel := self.kernel.get_value(), ServingMatrix):  # It has a LoRA.
            (logits,) = kernel.method.matmul(x, kernel.arrays, [self.config.experts], None, True)
        else:
            logits = context.backend.matmul(x, self.kernel[...], in_float32=True)
        return context.route(self.config, logits, self.bias[...] if has_bias else None, given)


class Moe(nnx.Module):
    matrices = Matrices(("wi_0", "wi_1"), grouped=True), Matrices(("wo",), grouped=True)

    def __init__(self, embed_dim: int, config: MoeConfig) -> None:
        self.config = config
        experts = config.experts
        width = config.expert.width
        self.gate = Router(embed_dim, config)
        self.wi_0 = declare((experts, embed_dim, width), ("exp", "embed_moe", "mlp_moe"))
        self.wi_1 = declare((experts, embed_dim, width), ("exp", "embed_moe", "mlp_moe"))
        self.wo = declare((experts, width, embed_dim), ("exp", "mlp_moe", "embed_moe"))
        if config.expert.bias:
            self.wi_0_bias = declare((experts, width), ("exp", "mlp_moe"))
            self.wi_1_bias = declare((experts, width), ("exp", "mlp_moe"))
            # Every device has all of it, to add after the all-reduce.
            self.wo_bias = declare((experts, embed_dim), (None, "embed_moe"))
        if config.sharing == "normed":
            self.per_expert_scale = declare((experts,), (None,))
        if config.token_table:
            self.tid2eid = declare((config.token_table, config.top_k), (None, None), Tid2EidVar)

    def __call__(
        self,
        x: Float[Array, "*tokens embed"],
        context: ForwardContext,
        *,
        shared: Array | None = None,
        router_input: Array | None = None,
    ) -> Float[Array, "*tokens embed"]:
        """Returns the weighted sum of the outputs of each token's experts.

        `shared` is this device's part of the shared experts' output, to sum with its own.
        """
        config = self.config
        tokens = x.reshape(-1, x.shape[-1])
        routed = tokens if router_input is None else router_input.reshape(tokens.shape)
        given = None
        if config.token_table:
            given = self.tid2eid[...][context.token_ids.ravel()].astype(jnp.int32)
        routing_weights, experts = self.gate(routed, context, given)
        if config.sharing == "normed":
            routing_weights *= self.per_expert_scale[...][experts]
        y = context.split_experts(
            functools.partial(Moe._mix, backend=context.backend, num_tokens=context.num_tokens),
            self,
            Routed(tokens, experts, routing_weights),
            config.experts,
        )
        if shared is not None:
            y += shared.reshape(y.shape)
        y = context.all_reduce_mlp(y)
        if config.expert.bias:
            y += (self.wo_bias[...][experts] * routing_weights[..., None]).sum(axis=1)
        return y.reshape(x.shape).astype(x.dtype)

    def _mix(
        self, routed: Routed, shard: ExpertShard, backend: Backend, num_tokens: Array | None
    ) -> Float[Array, "tokens embed"]:
        def matrices(*weights: nnx.Variable[Any]) -> Sequence[Array] | ServingMatrix:
            served = weights[0].get_value()
            return served if isinstance(served, ServingMatrix) else [w[...] for w in weights]

        biases = (self.wi_0_bias[...], self.wi_1_bias[...]) if self.config.expert.bias else ()
        weights = ExpertWeights(matrices(self.wi_0, self.wi_1), matrices(self.wo), biases)
        return backend.mix_experts(self.config, weights, routed, shard, num_tokens)
