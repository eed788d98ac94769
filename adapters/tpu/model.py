"""`MaxTextForCausalLM` as tpu-inference's runner builds and calls it."""

import weakref
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array
from tpu_inference.models.common.model_loader import register_model
from vllm.config import VllmConfig

from maxtext_vllm.adapters import tpu
from maxtext_vllm.adapters.tpu.fused_cache import FusedCacheAttention
from maxtext_vllm.adapters.vllm.loading import engine_layout, engine_weights
from maxtext_vllm.adapters.vllm.model import ARCHITECTURE
from maxtext_vllm.adapters.vllm.parallel import mesh_sizes
from maxtext_vllm.adapters.vllm.settings import engine_settings
from maxtext_vllm.backends.paged import RaggedBatch
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.layers.block import Block
from maxtext_vllm.layers.parameters import weights as weights_of
from maxtext_vllm.runtime import programs
from maxtext_vllm.runtime.layout import Served
from maxtext_vllm.runtime.split import WIDE
from maxtext_vllm.sharding import SERVING_AXES, no_ambient_mesh
from maxtext_vllm.transformer import Transformer
from maxtext_vllm.weights.conventions import departures
from maxtext_vllm.weights.live import LiveWeights
from maxtext_vllm.weights.load import served_weights
from maxtext_vllm.weights.refold import Refolded


class _Plan:
    """What is not an array. It lives outside the module's state, so `eval_shape` keeps it."""

    latest: ClassVar[Any] = staticmethod(lambda: None)

    def __init__(self, vllm_config: VllmConfig, mesh: Mesh) -> None:
        sizes = mesh_sizes(vllm_config)
        devices = mesh.devices.reshape(1, sizes["expert"], sizes["tensor"])
        self.source, self.settings = engine_weights(vllm_config), engine_settings(vllm_config)
        self.layout = engine_layout(vllm_config, self.source.config, Mesh(devices, SERVING_AXES))
        if self.layout.split.head_axes != WIDE:
            raise ConfigError(f"The heads do not divide among {mesh.size} chips. Use fewer.")
        self.tree: Any = None
        _Plan.latest = weakref.ref(self)


class MaxTextForCausalLM(nnx.Module):
    _self_manages_sharding = True  # So that for a dummy load it is built outside any trace.

    def __init__(self, vllm_config: VllmConfig, rng: Any, mesh: Mesh) -> None:
        self.plan = _Plan(vllm_config, mesh)
        if vllm_config.load_config.load_format == "dummy":
            self.load_weights(rng)

    def load_weights(self, rng: Any) -> None:
        with no_ambient_mesh():
            served = served_weights(self.plan.source, self.plan.layout)
        leaves, self.plan.tree = jax.tree.flatten(served)
        self.served = nnx.List(map(nnx.Param, leaves))

    def modules(self) -> tuple[()]:
        """vLLM looks for torch modules in a runner's model when its engine is collected."""
        return ()

    def _weights(self) -> dict[str, Served]:
        return dict(jax.tree.unflatten(self.plan.tree, [leaf.get_value() for leaf in self.served]))

    def _ends(self) -> Transformer:
        return programs.ends_of(self.plan.layout.config, self.plan.layout.split, self._weights())

    def __call__(
        self, kv_caches: list[Array], input_ids: Array, attention_metadata: Any, *unused: Any
    ) -> tuple[list[Array], Array, list[Array], None]:
        """The new caches, and hidden states. The last two are for speculation and expert replay."""
        layout, given, weights = self.plan.layout, attention_metadata, self._weights()
        config, split, page_size = layout.config, layout.split, kv_caches[0].shape[1]
        table = given.block_tables.reshape(len(given.seq_lens), -1)
        # Past the live sequences the runner's offsets are filler, where ours repeat the last.
        offsets, live = given.query_start_loc, given.request_distribution[2]
        starts = offsets[jnp.minimum(jnp.arange(len(offsets)), live)]
        batch = RaggedBatch(input_ids, given.input_positions, starts, given.seq_lens, table)
        offer, caches = tpu.kernel_offer(layout.platform), []
        with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
            x = self._ends().token_embedder(input_ids, layout.dtype)
            for block, layer, cache in zip(config.blocks, config.layers, kv_caches, strict=True):
                kernel = offer and offer(split.local(layer).attention, layout.dtype, page_size)
                kernel = kernel or FusedCacheAttention(page_size)
                run = programs.layer_function(layer, kernel, split, PartitionSpec(None, None, WIDE))
                own = {
                    name: weights[f"decoder/{block}/{name}"] for name in weights_of(Block(layer))
                }
                x, (written,) = run(own, x, (cache,), batch)
                caches.append(written)
        return caches, x, [], None

    def compute_logits(self, hidden_states: Array) -> Array:
        with jax.sharding.use_abstract_mesh(self.plan.layout.mesh.abstract_mesh):
            ends = self._ends()
            return ends.logits(ends.decoder.decoder_norm(hidden_states))


def served_state(state: Any, actor: nnx.Module) -> dict[str, Array]:
    """A trainer's state, checked, as the leaves of the model that this process built last."""
    plan = _Plan.latest()
    config = plan.layout.config
    source = LiveWeights(state, config, actor, plan.settings)
    for departure in departures(config, source.config):
        raise WeightsError(
            f"The sampler would not compute the trainer's model: {departure}. Use MaxTextRollout, "
            "which follows the trainer."
        )
    with no_ambient_mesh():
        served = served_weights(Refolded(source, config), plan.layout, progress=False)
    places = jax.tree.unflatten(plan.tree, range(plan.tree.num_leaves))
    return {
        f"served.{place}": leaf
        for path, value in served.items()
        for place, leaf in zip(*map(jax.tree.leaves, (places[path], value)), strict=True)
    }


def register() -> None:
    register_model(ARCHITECTURE, MaxTextForCausalLM)
