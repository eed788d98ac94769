"""MaxText's `MaxEngine`, on the step, pages and sampler that vLLM drives."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from maxtext_vllm.adapters.jetstream.engine_api import ExistingPrefix, ResultTokens
from maxtext_vllm.adapters.jetstream.operations import Operations, Prefix
from maxtext_vllm.adapters.jetstream.page_state import PageState, SlotPages
from maxtext_vllm.adapters.jetstream.served import Params, ServedModel, engine_mesh
from maxtext_vllm.adapters.jetstream.state import DecodeState, checked_slot
from maxtext_vllm.adapters.jetstream.token_utils import HuggingFaceTokenizer, TokenizerParameters
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.config import Config
from maxtext_vllm.config.schema import STORAGE_SETTINGS
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.utils import host
from maxtext_vllm.utils.call_queue import CallQueue
from maxtext_vllm.weights.load import companion_files, configured_end_tokens


class MaxEngine:
    """Prefill a prompt, insert it into a slot, and generate for all the slots at once.

    `prefill` and `generate` also take MaxText's `algorithm`, `topk`, `nucleus_topp` and
    `temperature`, over the config's. Any thread may call any method, and a call that raises has
    changed nothing. docs/maxengine.md has the rest.
    """

    samples_per_slot = 1
    colocated_cpus = None

    def __init__(self, config: Config, devices: Sequence[jax.Device] | None = None) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must come from initialize, not be a {type(config).__name__}.")
        if config.stop_strings:
            raise ConfigError("MaxEngine gives tokens, and cannot apply stop_strings. Drop it.")
        config.require_same_for_vllm({"dtype", *STORAGE_SETTINGS})
        self.config = config
        self.mesh: Mesh = engine_mesh(config, devices)
        self._mesh = self.mesh  # MaxText's programs use both names.
        self.replicated_sharding = NamedSharding(self.mesh, jax.P())
        self.max_concurrent_decodes = int(config.per_device_batch_size * self.mesh.size)
        if not self.max_concurrent_decodes:
            raise ConfigError(f"per_device_batch_size gives no slot on {self.mesh.size} devices.")
        self._model = ServedModel(config, self.mesh, self.max_concurrent_decodes)
        self._runner = self._model.runner
        self._operations = Operations(config, self._model, self.max_concurrent_decodes)
        self.max_prefill_length = config.prefill_limit or self._runner.limits.max_length
        self.use_chunked_prefill = config.use_chunked_prefill
        self.prefill_chunk_size = config.prefill_chunk_size
        self.param_layouts: Any = None
        self.decode_state_layouts: Any = None
        self._calls = CallQueue()
        if config.seed is not None:
            self.rng = jax.random.PRNGKey(config.seed)

    @property
    def model(self) -> Transformer:
        """Returns a model that describes the weights and holds none, as in MaxText."""
        return Transformer(self._runner.config, self._runner.dtype)

    @property
    def abstract_params(self) -> Any:
        """Returns the shapes, dtypes and shardings of what `load_params` gave, or None before."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
            self._model.current,
        )

    @property
    def rng(self) -> jax.Array | None:
        """Returns the key for calls that are given none. Each such call replaces it."""
        key = self._operations.chooser.key
        return None if key is None else jax.numpy.asarray(key)

    @rng.setter
    def rng(self, key: Any) -> None:
        self._calls.run(lambda call: self._operations.chooser.reseed(key))

    @property
    def page_manager(self) -> SlotPages:
        def release(slot: int) -> PageState:
            self.release_pages(slot)
            return self.page_state

        pages = self._calls.run(lambda call: self._model.pages)
        length = self._runner.limits.max_length
        slots = self.max_concurrent_decodes
        return SlotPages(
            pages.count, pages.page_size, length, slots, pages.pages_for(length), release
        )

    @property
    def page_state(self) -> PageState:
        """Returns the page tables of the decode state that was used last."""
        return self._calls.run(lambda call: self._operations.page_state())

    @page_state.setter
    def page_state(self, state: PageState) -> None:
        """Raises unless `state` is the current one, and changes nothing.

        MaxText's programs store what `release_pages` gave, which is already in effect.
        """
        if not all(map(np.array_equal, vars(state).values(), vars(self.page_state).values())):
            raise ValueError("The engine owns its page tables. Change them with release_pages.")

    @no_ambient_mesh()
    def load_params(self, rng: Any = None, *, params: Any = None) -> Params:
        """Returns the weights for serving, from the config's files or from `params`.

        `params` is a model or its state, ours or MaxText's.
        """
        loaded = self._model.prepare(params)  # Here, so that Ctrl-C stops it. It changes nothing.
        return self._calls.run(lambda call: self._operations.use(loaded, rng))

    def get_tokenizer(self) -> TokenizerParameters:
        config = self.config
        files = companion_files(self._model.files, config)
        chat = config.use_chat_template, config.system_prompt
        ends = configured_end_tokens(self._model.files, config)
        return TokenizerParameters(config.tokenizer_path or str(files), config.token, *chat, ends)

    def build_tokenizer(self, metadata: TokenizerParameters) -> HuggingFaceTokenizer:
        return HuggingFaceTokenizer(metadata)

    def get_prefix_destination_sharding(self) -> NamedSharding:
        """Returns the sharding of a prefix's arrays. Its pages stay in this engine's KV cache."""
        return self._runner.plan.sharding()

    def init_decode_state(self, rng: Any = None) -> DecodeState:
        """Returns a decode state in which every slot is empty. It needs no `rng`."""
        return self._calls.run(self._operations.init_decode_state)

    def prefill(
        self, *, slot: int | None = None, request_id: Any = None, **arguments: Any
    ) -> tuple[Prefix, ResultTokens]:
        """Runs `prefill_multisampling` for one sample. The prefix fits every slot."""
        if slot is not None:
            checked_slot(slot, self.max_concurrent_decodes)
        return self._calls.run(
            lambda call: self._operations.prefill(call, num_samples=1, **arguments)
        )

    def prefill_multisampling(
        self,
        *,
        params: Params,
        padded_tokens: Any,
        true_length: int,
        existing_prefix: ExistingPrefix | None = None,
        rng: Any = None,
        num_samples: int = 1,
        return_prompt_logp: bool = False,
        **sampling: Any,
    ) -> tuple[Prefix, ResultTokens]:
        """Prefills a prompt, and returns its prefix and each sample's first token.

        The prefix holds its pages until it is dropped.
        """
        given = params, padded_tokens, true_length, existing_prefix, rng, num_samples
        return self._calls.run(
            lambda call: self._operations.prefill(call, *given, return_prompt_logp, **sampling)
        )

    def insert(
        self, prefix: Prefix, decode_state: DecodeState, slot: int, request_id: Any = None
    ) -> DecodeState:
        """Shares the prefix's pages with the slot, and frees those that it held."""
        return self.bulk_insert(prefix, decode_state, [slot])

    def bulk_insert(
        self, prefix: Prefix, decode_state: DecodeState, slots: Sequence[int]
    ) -> DecodeState:
        """Inserts each of the prefix's samples into its slot, or its one sample into them all."""
        thread = threading.get_ident()
        return self._calls.run(
            lambda call: self._operations.insert(call, prefix, decode_state, slots, thread)
        )

    def generate(
        self,
        params: Params,
        decode_state: DecodeState,
        sampler: None = None,
        rng: Any = None,
        **sampling: Any,
    ) -> tuple[DecodeState, ResultTokens]:
        """Generates a token for each slot, and returns the new decode state and the tokens.

        A slot that is empty, or at `max_target_length`, is not `valid`.
        """
        options = {**sampling, "sampler": sampler}
        return self._calls.run(
            lambda call: self._operations.generate(call, params, decode_state, rng, options)
        )

    def release_pages(self, slot: int) -> None:
        """Empties a slot of the decode state that was used last."""
        index = checked_slot(slot, self.max_concurrent_decodes)
        self._calls.run(lambda call: self._operations.release(index))

    def free_resource(self, slot: int) -> None:
        """Acts as `release_pages`, unless another thread has put a new stream in the slot."""
        index = checked_slot(slot, self.max_concurrent_decodes)
        thread = threading.get_ident()
        self._calls.run(lambda call: self._operations.release_unless_reused(index, thread))

    def prefill_aot(
        self, params: Params, padded_tokens: Any, true_length: int, rng: Any = None
    ) -> tuple[Prefix, ResultTokens]:
        return self.prefill(
            params=params, padded_tokens=padded_tokens, true_length=true_length, rng=rng
        )

    def prefill_multisampling_aot(
        self,
        params: Params,
        padded_tokens: Any,
        true_length: int,
        rng: Any = None,
        num_samples: int = 1,
        **sampling: Any,
    ) -> tuple[Prefix, ResultTokens]:
        prompt = {"padded_tokens": padded_tokens, "true_length": true_length}
        return self.prefill_multisampling(
            params=params, rng=rng, num_samples=num_samples, **prompt, **sampling
        )

    def generate_aot(
        self, params: Params, decode_state: DecodeState, rng: Any = None
    ) -> tuple[DecodeState, ResultTokens]:
        return self.generate(params, decode_state, rng=rng)

    def aot_compile(
        self,
        params: Params,
        pass_rng_shape: bool = False,
        xla_flags: Mapping[str, Any] | None = None,
    ) -> tuple[Callable[..., tuple[DecodeState, ResultTokens]], Params, Callable[..., DecodeState]]:
        """Compiles everything, with the layouts that XLA prefers for the weights and the KV cache.

        Gives `generate_aot`, the parameters in those layouts, and `init_decode_state`. Both
        functions take a key or None, whatever `pass_rng_shape` is.
        """
        placed = self._calls.run(lambda call: self._operations.compile(params, xla_flags or {}))
        self.param_layouts = jax.tree.map(lambda array: array.format, placed)
        cache = self._calls.run(
            lambda call: jax.tree.map(lambda array: array.format, self._runner.kv_cache.pools)
        )
        self.decode_state_layouts = {"cache": cache}
        return self.generate_aot, placed, self.init_decode_state

    def print_stats(self, label: str = "") -> None:
        pages, free = self._calls.run(lambda call: (self._model.pages, self._model.pages.free))
        total, available = host.memory()
        print(
            f"{label}: {pages.count - free} of {pages.count} KV pages in use; on each device "
            f"{self._runner.weights.nbytes / 2**20:,.0f} MiB of weights and "
            f"{pages.count * self._runner.kv_cache.page_bytes / 2**20:,.0f} MiB of pool; "
            f"{available / 2**30:.1f} of {total / 2**30:.1f} GiB of host memory free"
        )
