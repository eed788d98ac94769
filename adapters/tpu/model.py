"""`MaxTextForCausalLM` as tpu-inference's runner builds and calls it."""

import dataclasses
import logging
import weakref
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array
from tpu_inference.models.common.model_loader import register_model
from vllm.config import VllmConfig

from maxtext_vllm.adapters.tpu.fused_cache import FusedCacheAttention
from maxtext_vllm.adapters.vllm.config.loading import engine_weights, runner_settings
from maxtext_vllm.adapters.vllm.config.parallel import mesh_sizes
from maxtext_vllm.adapters.vllm.config.settings import engine_settings
from maxtext_vllm.adapters.vllm.config.stubs import ARCHITECTURE
from maxtext_vllm.adapters.vllm.environment import TPU_WORKER
from maxtext_vllm.adapters.vllm.log import share_log
from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.tpu.attention import TpuAttention
from maxtext_vllm.backends.xla.attention import XlaAttention
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.lora.merging import require_exact_merge
from maxtext_vllm.mesh_axes import SERVING_AXES
from maxtext_vllm.model.architecture import LayerConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.model.blocks.block import Carry
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.runtime.forward import Program, embedding_and_head, run_layers
from maxtext_vllm.runtime.kv_cache.cache_layout import Route
from maxtext_vllm.runtime.paged_layer import paged_layer
from maxtext_vllm.runtime.sharding_plan import WIDE
from maxtext_vllm.runtime.weights.serving_weights import ServingWeights, prepare_weights
from maxtext_vllm.runtime.weights.weight_preparer import WeightPreparer
from maxtext_vllm.weights.maxtext.conventions import departures
from maxtext_vllm.weights.maxtext.refold import Refolded
from maxtext_vllm.weights.trainer.actor_lora import adapted_ranks
from maxtext_vllm.weights.trainer.live import LiveWeights

logger = logging.getLogger(__name__)


class _Plan:
    """All that the model holds besides arrays.

    It lives outside the module's state, so `eval_shape` keeps it.
    """

    latest: ClassVar[Any] = staticmethod(lambda: None)

    def __init__(self, vllm_config: VllmConfig, mesh: Mesh) -> None:
        share_log()
        sizes = mesh_sizes(vllm_config)
        ours = Mesh(mesh.devices.reshape(1, sizes["expert"], sizes["tensor"]), SERVING_AXES)
        self.source = engine_weights(vllm_config)
        self.settings = engine_settings(vllm_config)
        self.preparer = WeightPreparer(self.source.config, ours, runner_settings(vllm_config))
        if self.preparer.plan.head_axes != WIDE:
            raise ConfigError(f"The heads do not divide among {mesh.size} chips. Use fewer.")
        self.page_size = vllm_config.cache_config.block_size
        self.tree: Any = None
        _Plan.latest = weakref.ref(self)

    def kernel(self, layer: LayerConfig, page_size: int) -> TpuAttention | XlaAttention:
        """Returns the TPU's kernel for ordinary attention, and XLA's for any other kind.

        None of the TPU's other kernels knows the layout of the runner's cache.
        """
        preparer = self.preparer
        attention = preparer.plan.local(layer).softmax_attention
        assert attention
        kernel = preparer.backend.paged_attention(attention, preparer.dtype, page_size, None)
        if isinstance(kernel, TpuAttention):
            return kernel
        plain = Backend(preparer.backend.platform)
        fallback = plain.paged_attention(attention, preparer.dtype, page_size, None)
        assert isinstance(fallback, XlaAttention)
        return fallback

    def check_kernels(self) -> None:
        preparer = self.preparer
        device = preparer.plan.mesh.local_devices[0]
        kernels = {layer: self.kernel(layer, self.page_size) for layer in preparer.config.layers}
        logger.info(
            "Computing in %s in tpu-inference's runner with the %s back end: attention by %s.",
            preparer.dtype,
            preparer.backend.name,
            " and ".join(sorted({kernel.name for kernel in kernels.values()})),
        )
        if any(attention.latent for attention in preparer.config.attentions):
            logger.warning(
                "In tpu-inference's runner, XLA's slower latent attention serves. For the TPU's "
                "kernel, unset %s.",
                TPU_WORKER,
            )
        for layer, kernel in kernels.items():
            local = preparer.plan.local(layer)
            preparer.backend.check_serving(local, kernel, preparer.method, preparer.dtype, device)


class MaxTextForCausalLM(nnx.Module):
    _self_manages_sharding = True  # So that for a dummy load it is built outside any trace.

    def __init__(self, vllm_config: VllmConfig, rng: Any, mesh: Mesh) -> None:
        self.plan = _Plan(vllm_config, mesh)
        if vllm_config.load_config.load_format == "dummy":
            self.load_weights(rng)

    def load_weights(self, rng: Any) -> None:
        with no_ambient_mesh():
            self.plan.check_kernels()
            served = prepare_weights(self.plan.source, self.plan.preparer)
        leaves, self.plan.tree = jax.tree.flatten(served)
        self.served = nnx.List(map(nnx.Param, leaves))

    def modules(self) -> tuple[()]:
        """Returns no torch modules. vLLM looks for them here when its engine is collected."""
        return ()

    def _weights(self) -> ServingWeights:
        weights = ServingWeights(self.plan.preparer)
        weights.update(self.plan.tree.unflatten(leaf.get_value() for leaf in self.served))
        return weights

    def _outer(self, weights: ServingWeights) -> Transformer:
        return embedding_and_head(self.plan.preparer.config, self.plan.preparer.plan, weights.outer)

    def _layer(self, layer: LayerConfig, cache: Array) -> Program:
        preparer = self.plan.preparer
        _, page_size, heads, *rest = cache.shape
        kernel = self.plan.kernel(layer, page_size)
        if isinstance(kernel, XlaAttention):
            slot = heads // preparer.plan.size(*WIDE), *rest
            kernel = FusedCacheAttention(**dataclasses.asdict(kernel), slot=slot)
        cache_spec = PartitionSpec(None, None, WIDE)
        return paged_layer(layer, preparer.backend, kernel, preparer.plan, cache_spec)

    def __call__(
        self, kv_caches: list[Array], input_ids: Array, attention_metadata: Any, *unused: Any
    ) -> tuple[list[Array], Array, list[Array], None]:
        """Returns the new caches, the hidden states, and two empty values.

        The runner expects those two for speculation and for expert replay.
        """
        preparer = self.plan.preparer
        weights = self._weights()
        batch = _forward_batch(input_ids, attention_metadata)
        layers = list(map(self._layer, preparer.config.layers, kv_caches))
        routes = [Route(pool=index, group=0) for index in range(len(layers))]
        with jax.sharding.use_abstract_mesh(preparer.plan.mesh.abstract_mesh):
            x = self._outer(weights).token_embedder(input_ids, preparer.dtype)
            pools = list(map(KVPages, kv_caches))
            (x, *_), caches, _ = run_layers(
                layers, routes, weights.layers, Carry(x), pools, [batch]
            )
        return [cache.keys for cache in caches], x, [], None

    def compute_logits(self, hidden_states: Array) -> Array:
        with jax.sharding.use_abstract_mesh(self.plan.preparer.plan.mesh.abstract_mesh):
            outer = self._outer(self._weights())
            return outer.logits(outer.decoder.decoder_norm(hidden_states))


def _forward_batch(input_ids: Array, metadata: Any) -> ForwardBatch:
    # Past the live sequences the runner's offsets are filler, where ours repeat the last.
    offsets = metadata.query_start_loc
    num_sequences = metadata.request_distribution[2]
    return ForwardBatch(
        token_ids=input_ids,
        positions=metadata.input_positions,
        query_start_loc=offsets[jnp.minimum(jnp.arange(len(offsets)), num_sequences)],
        seq_lens=metadata.seq_lens,
        block_tables=metadata.block_tables.reshape(len(metadata.seq_lens), -1),
    )


def served_state(state: Any, actor: nnx.Module) -> dict[str, Array]:
    """Checks a trainer's state, and returns it as the leaves of the model that was built last."""
    plan = _Plan.latest()
    config = plan.preparer.config
    source = LiveWeights(state, config, actor, plan.settings)
    if departure := next(iter(departures(config, source.config)), None):
        raise WeightsError(
            f"The sampler would not compute the trainer's model: {departure}. Use MaxTextRollout, "
            "which follows the trainer."
        )
    require_exact_merge(adapted_ranks(actor, config), plan.preparer, f"Unset {TPU_WORKER}")
    with no_ambient_mesh():
        served = prepare_weights(Refolded(source, config), plan.preparer, progress=False)
    places = jax.tree.unflatten(plan.tree, range(plan.tree.num_leaves))
    return {
        f"served.{place}": leaf
        for path, value in served.items()
        for place, leaf in zip(*map(jax.tree.leaves, (places[path], value)), strict=True)
    }


def register() -> None:
    register_model(ARCHITECTURE, MaxTextForCausalLM)
