"""The ways to put an MLP that every token takes beside the routed experts."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.elementwise import normalized
from maxtext_vllm.model.architecture import MlpConfig, MoeConfig, Norm
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Dense
from maxtext_vllm.model.layers.mlp import Mlp
from maxtext_vllm.model.layers.moe import Moe
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare

type Activations = Float[Array, "*tokens embed"]


class MoeWithShared(nnx.Module):
    def __init__(self, embed_dim: int, config: MoeConfig, shared: MlpConfig) -> None:
        assert not shared.bias, "each shard would add it"
        self.MoeBlock_0 = Moe(embed_dim, config)
        self.shared_experts = Mlp(embed_dim, shared)

    def __call__(self, x: Activations, context: ForwardContext) -> Activations:
        shared = self.shared_experts(x, context, all_reduce=False)
        return self.MoeBlock_0(x, context, shared=shared)


class MoeWithGatedShared(nnx.Module):
    def __init__(self, embed_dim: int, config: MoeConfig, shared: MlpConfig) -> None:
        assert not shared.bias, "each shard would add it"
        self.routed_experts = Moe(embed_dim, config)
        self.shared_expert = Mlp(embed_dim, shared)
        self.shared_expert_gate = Dense((embed_dim,), (1,), ("embed", None))

    def __call__(self, x: Activations, context: ForwardContext) -> Activations:
        gate = jax.nn.sigmoid(self.shared_expert_gate(x, in_float32=True))
        shared = gate * self.shared_expert(x, context, all_reduce=False)
        return self.routed_experts(x, context, shared=shared)


class NormedMoe(nnx.Module):
    """The experts and their router each norm the residual stream for themselves."""

    def __init__(self, embed_dim: int, config: MoeConfig, shared: MlpConfig, norm: Norm) -> None:
        self.epsilon = norm.epsilon
        self.moe_block = MoeWithShared(embed_dim, config, shared)
        self.pre_forward_scale_2 = declare((embed_dim,), ("norm",))
        self.pre_feedforward_layernorm_2 = RMSNorm(embed_dim, norm)
        self.post_feedforward_layernorm_1 = RMSNorm(embed_dim, norm)
        self.post_feedforward_layernorm_2 = RMSNorm(embed_dim, norm)

    def __call__(
        self, x: Activations, context: ForwardContext, residual: Activations
    ) -> Activations:
        shared = self.moe_block.shared_experts(x, context)
        gains = self.pre_forward_scale_2[...] * x.shape[-1] ** -0.5
        routed = self.moe_block.MoeBlock_0(
            self.pre_feedforward_layernorm_2(residual),
            context,
            router_input=(normalized(residual, self.epsilon) * gains).astype(x.dtype),
        )
        return self.post_feedforward_layernorm_1(shared) + self.post_feedforward_layernorm_2(routed)
