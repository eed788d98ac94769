"""Tunix's own models, tiny, with random weights in which every tensor matters."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3

SIZES = {
    "num_layers": 2,
    "embed_dim": 48,
    "hidden_dim": 64,
    "num_heads": 4,
    "head_dim": 16,
    "num_kv_heads": 2,
}
_LLAMA_LIKE = {"vocab_size": 256, "rope_theta": 500, "norm_eps": 1e-2}
_LLAMA = _LLAMA_LIKE | {"rope_theta": 1_000_000}
_GEMMA = {
    "num_embed": 256,
    "final_logit_softcap": None,
    "use_post_attn_norm": False,
    "use_post_ffw_norm": False,
    "attention_types": (gemma.AttentionType.GLOBAL,) * 2,
}
_GEMMA2 = {
    "num_embed": 256,
    "final_logit_softcap": 8.0,
    "attn_logits_soft_cap": 2.0,
    "use_post_attn_norm": True,
    "use_post_ffw_norm": True,
    "sliding_window_size": 8,
    "attention_types": (gemma.AttentionType.LOCAL_SLIDING, gemma.AttentionType.GLOBAL),
}
_GEMMA3 = {
    "num_layers": 6,
    "num_embed": 256,
    "sliding_window_size": 8,
    "local_base_frequency": 100,
    "global_base_frequency": 2000,
    "local_scale_factor": 2.0,
    "global_scale_factor": 8.0,
    "query_pre_attn_norm": (
        gemma3.QueryPreAttentionNormalisation.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS
    ),
    "param_dtype": jnp.float32,
}
KINDS = {
    "llama3": (llama3, llama3.Llama3, _LLAMA),
    "llama3-tied": (llama3, llama3.Llama3, _LLAMA | {"weight_tying": True}),
    "qwen2": (qwen2, qwen2.Qwen2, _LLAMA_LIKE | {"use_tied_embedding": True}),
    "qwen3": (qwen3, qwen3.Qwen3, _LLAMA_LIKE),
    "qwen3-moe": (qwen3, qwen3.Qwen3, _LLAMA_LIKE | {"num_experts": 4, "num_experts_per_tok": 2}),
    # With as many heads as the width, a weight with its axes swapped would still fit.
    "gemma": (gemma, gemma.Gemma, _GEMMA | {"embed_dim": 8, "num_heads": 8, "num_kv_heads": 8}),
    "gemma2": (gemma, gemma.Gemma, _GEMMA2),
    "gemma3": (gemma3, gemma3.Gemma3, _GEMMA3),
}


def tunix_model(kind, **changes):
    module, model_class, fields = KINDS[kind]
    config = module.ModelConfig(**SIZES | fields | changes)
    graph, state = nnx.split(nnx.eval_shape(lambda: model_class(config, rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(0)

    def random(path, leaf):
        noise = rng.standard_normal(leaf.shape, np.float32)
        if leaf.ndim > 1:
            values = noise / config.embed_dim**0.5
        else:  # A scale named `w` is stored whole, and the others less 1.
            values = 0.3 * noise + ("['w']" in jax.tree_util.keystr(path))
        return jax.device_put(values.astype(leaf.dtype))

    return nnx.merge(graph, jax.tree.map_with_path(random, state))
