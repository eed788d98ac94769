"""The feed-forward blocks: with a gate, and without."""

from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.elementwise import activated, gated
from maxtext_vllm.model.architecture import MlpConfig
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Dense, kernels_of, project
from maxtext_vllm.quant.base import ServingMatrix


class Mlp(nnx.Module):
    matrices = kernels_of("wi_0", "wi_1"), kernels_of("wo")

    def __init__(self, embed_dim: int, config: MlpConfig) -> None:
        self.activation = config.activation
        embed = (embed_dim,)
        width = (config.width,)
        self.wi_0 = Dense(embed, width, ("embed", "mlp"), bias=config.bias)
        self.wi_1 = Dense(embed, width, ("embed", "mlp"), bias=config.bias)
        self.wo = Dense(width, embed, ("mlp", "embed"), bias=config.bias)

    def __call__(
        self, x: Float[Array, "*tokens embed"], context: ForwardContext, *, all_reduce: bool = True
    ) -> Float[Array, "*tokens embed"]:
        hidden = self._hidden(x, context).astype(x.dtype)
        reduce = context.all_reduce_mlp if all_reduce else None
        return self.wo(hidden, context.num_tokens, all_reduce=reduce)

    def _hidden(self, x: Array, context: ForwardContext) -> Array:
        kernel = self.wi_0.kernel.get_value()
        if isinstance(kernel, ServingMatrix) and self.wi_0.bias is None and self.wi_0.fuses:
            fused = context.backend.gated_matmul(x, kernel, self.activation, context.num_tokens)
            if fused is not None:
                return fused
        return gated(self.activation, *project(x, (self.wi_0, self.wi_1), context.num_tokens))


class PlainMlp(nnx.Module):
    matrices = kernels_of("wi"), kernels_of("wo")

    def __init__(self, embed_dim: int, config: MlpConfig) -> None:
        self.activation = config.activation
        self.wi = Dense((embed_dim,), (config.width,), ("embed", "mlp"), bias=config.bias)
        self.wo = Dense((config.width,), (embed_dim,), ("mlp", "embed"), bias=config.bias)

    def __call__(
        self, x: Float[Array, "*tokens embed"], context: ForwardContext
    ) -> Float[Array, "*tokens embed"]:
        hidden = activated(self.activation, self.wi(x, context.num_tokens)).astype(x.dtype)
        return self.wo(hidden, context.num_tokens, all_reduce=context.all_reduce_mlp)
