"""`--enable-lora`: the adapters that requests name, read and kept on the host.

An adapter is known by its contents. So new files under an old name share no cached prefix with the
old ones, and a request keeps the adapter that it began with.
"""

import collections
import functools
import logging
import threading
from collections.abc import Mapping
from typing import NamedTuple

from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST
from maxtext_vllm.errors import ConfigError, suggest
from maxtext_vllm.lora.slots import Factors, LoraLimits, can_adapt
from maxtext_vllm.lora.unmerged import UnmergedLora, summed
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HEAD, Transformer
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.weights.weight_preparer import serving_specs
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.lora.adapter import Adapter
from maxtext_vllm.weights.lora.adapter_reader import AdapterReader
from maxtext_vllm.weights.lora.peft_factors import all_links, is_routed, linear_links, modules_of

logger = logging.getLogger(__name__)

# vLLM's names for modules that it fuses.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class ReadLora(LoRARequest):
    """The `LoRARequest` that the scheduler sees in place of the client's.

    It has an adapter, or else a failure.
    """

    adapter: Adapter | None = None
    failure: str | None = None


class _Held(NamedTuple):
    path: str
    changed: int
    adapter: Adapter


def _adaptable(config: ModelConfig) -> dict[str, list[str]]:
    """Returns vLLM's names for the modules of each weight whose LoRA can differ between tokens."""
    specs = serving_specs(Transformer(config))
    table = all_links(config)
    modules = {path: ["experts"] for path, link in table.items() if is_routed(link)}
    for path, link in {EMBEDDING: table[EMBEDDING], **linear_links(config)}.items():
        is_gate = path.endswith("gate/kernel")  # A router, or a shared expert's gate.
        if path in (EMBEDDING, HEAD) or is_gate or can_adapt(path, specs[path]):
            modules[path] = [module.rpartition(".")[2] for module in modules_of(link)]
    return modules


def lora_limits(lora: LoRAConfig, config: ModelConfig) -> LoraLimits:
    modules = _adaptable(config)
    known = {name for names in modules.values() for name in names}
    fused = {name: parts for name, parts in _FUSED.items() if name not in known}
    wanted = {part for name in lora.target_modules or known for part in fused.get(name, [name])}
    if unknown := wanted - known:
        raise ConfigError(
            f"--lora-target-modules has {min(unknown)!r}.{suggest(min(unknown), known)} This "
            f"model's are: {', '.join(sorted(known))}."
        )
    ranks = {p: lora.max_lora_rank * len(m) for p, m in modules.items() if wanted.intersection(m)}
    return LoraLimits(lora.max_loras, ranks)


class AdapterStore:
    """The LoRA adapters that are kept on the host. The engine calls it from two threads."""

    def __init__(self, reader: AdapterReader, limits: LoraLimits, capacity: int) -> None:
        self._reader = reader
        self._limits = limits
        self._capacity = capacity
        self._held: collections.OrderedDict[int, _Held] = collections.OrderedDict()
        self._pinned: set[int] = set()
        self._lock = threading.Lock()

    def resolved(self, request: LoRARequest) -> ReadLora:
        name = request.lora_name
        try:
            adapter = self.load(request, afresh=request.load_inplace)
        except Exception as error:  # Whatever is wrong with one adapter, the others go on.
            logger.warning("The adapter %r cannot be served. %s", name, error)
            failure = f"{BAD_REQUEST}The adapter {name!r} cannot be served. {error}"
            return ReadLora(name, request.lora_int_id, "unreadable", failure=failure)
        return ReadLora(name, 1 + int(adapter.digest[:15], 16), adapter.digest, adapter=adapter)

    def load(self, request: LoRARequest, *, afresh: bool) -> Adapter:
        """Returns a request's adapter. With `afresh`, it is read again if its files changed."""
        path = request.lora_path
        with self._lock:
            held = self._held.get(request.lora_int_id)
        if not held or held.path != path or (afresh and held.changed != _last_change(path)):
            held = _Held(path, _last_change(path), self._read(path))
        with self._lock:
            self._held[request.lora_int_id] = held
            self._held.move_to_end(request.lora_int_id)
            evictable = [id_ for id_ in self._held if id_ not in self._pinned]
            for id_ in evictable[: max(0, len(self._held) - self._capacity)]:
                del self._held[id_]
        return held.adapter

    def _read(self, path: str) -> Adapter:
        adapter = self._reader.read_for_requests(path)
        for kernel, update in adapter.updates.items():
            if kernel not in self._limits.ranks:
                raise ConfigError(
                    f"It adapts {kernel}, which is outside --lora-target-modules, or cannot differ "
                    "between requests. Merge it, with hf_lora_adapter_path or lora_restore_path."
                )
            if update.rank > self._limits.ranks[kernel]:
                raise ConfigError(f"Its rank of {update.rank} is too high. Raise --max-lora-rank.")
        return adapter

    def remove(self, id_: int) -> bool:
        with self._lock:
            self._pinned.discard(id_)
            return self._held.pop(id_, None) is not None

    def pin(self, id_: int) -> bool:
        with self._lock:
            if id_ in self._held:
                self._pinned.add(id_)
            return id_ in self._held

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._held)


def _last_change(path: str) -> int:
    """Returns when an adapter's files last changed, or 0 for an adapter on the hub."""
    folder = ModelFiles(path).folder
    files = [file for file in folder.rglob("*") if file.exists()] if folder else []
    return max((file.stat().st_ctime_ns for file in files), default=0)


def slots_for(
    executor: ModelRunner, named: Mapping[str, Adapter | None], actors: UnmergedLora | None
) -> dict[str, int]:
    """Puts a step's adapters on the device, and returns the slot of each request that needs one.

    `named` has each request's adapter, by its id. The actor's LoRA is part of the model, so every
    slot holds it too.
    """
    keys = {id_: each.digest if each else "actor" for id_, each in named.items() if each or actors}
    wanted = {
        key: functools.partial(_factors, named[id_], actors, executor.config)
        for id_, key in keys.items()
    }
    slots = executor.lora.activate(wanted) if executor.lora else {}
    return {id_: slots[key] for id_, key in keys.items()}


def _factors(named: Adapter | None, actors: UnmergedLora | None, config: ModelConfig) -> Factors:
    return summed([actors.factors if actors else {}, named.factors(config) if named else {}])
