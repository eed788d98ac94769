"""The worker's half of `MaxTextConnector`: it offers prompts' pages, and fetches them."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from maxtext_vllm.adapters.vllm.kv_transfer.base import PageMover
from maxtext_vllm.adapters.vllm.kv_transfer.settings import TransferSettings
from maxtext_vllm.adapters.vllm.kv_transfer.wire import Ask, Offers, Place, TransferError, dialling
from maxtext_vllm.runtime.kv_cache.host_pages import HostPage, PageCopier
from maxtext_vllm.runtime.kv_cache.portable_pages import PortablePages
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.utils import host

logger = logging.getLogger(__name__)

# On a CPU a piece is written between two steps, and so delays every stream.
_PIECE_BYTES = {True: 1 << 20, False: 32 << 20}
_FETCHES_AT_ONCE = 8  # From each peer, so that a silent one holds up no other.
_GOODBYE_SECONDS = 1


class Snapshot(NamedTuple):
    """The pages of a prompt whose last token is in this step.

    The step changes the recurrent states, so they are read before it. Keys and values are read
    after it, since a prefix hit may be on pages that another request computes in the same step.
    """

    prompt: str
    states: dict[Place, int]
    keys: dict[Place, int]


@dataclasses.dataclass
class Snapshots(KVConnectorMetadata):
    of_prompts: list[Snapshot] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Fetch:
    threads: ThreadPoolExecutor
    left: int
    deadline: float
    pieces: queue.Queue[dict[int, HostPage]] = dataclasses.field(
        default_factory=lambda: queue.Queue(1)
    )
    ended: threading.Event = dataclasses.field(default_factory=threading.Event)

    def is_over(self) -> bool:
        return self.ended.is_set() or time.monotonic() > self.deadline


class Exchange(PageMover):
    """Only the engine's thread writes pages, so a fetch that has ended writes no more."""

    def __init__(self, vllm_config: VllmConfig, runner: ModelRunner, model: dict[str, str]) -> None:
        config, cache = vllm_config.kv_transfer_config, runner.kv_cache
        settings = TransferSettings.of(config)
        self._copier = PageCopier(cache, runner.plan)
        self._portable = PortablePages(runner.config, runner.plan, cache.layout)
        self.layout = model | self._portable.describe()
        self._seconds = settings.timeout_seconds
        self._paced = runner.plan.on_cpu
        self._largest = max(map(self._portable.size, range(len(cache.layout.groups))))
        self._threads = weakref.WeakValueDictionary[str, ThreadPoolExecutor]()  # By peer.
        self._states: dict[str, dict[Place, Future[HostPage]]] = {}  # This step's, by prompt.
        self._fetches: dict[str, _Fetch] = {}
        self.host = settings.host
        self.port = config.kv_port + vllm_config.parallel_config.data_parallel_index
        self.offers: Offers | None = None
        if config.is_kv_producer:
            room = settings.buffer_gib * 2**30 if settings.buffer_gib else host.memory()[0] / 4
            pages = int(room // (cache.page_bytes * runner.plan.mesh.size))
            address = f"{self.host}:{self.port}"
            self.offers = Offers(address, self._portable.pack, pages, self._seconds)

    def warm_up(self) -> None:
        self._copier.warm_up()

    def before_step(self, metadata: Snapshots) -> None:
        states = {each.prompt: each.states for each in metadata.of_prompts}
        self._states = {prompt: self._read(pages) for prompt, pages in states.items()}

    def after_step(self, metadata: Snapshots, busy: bool) -> None:
        for snapshot in metadata.of_prompts:
            assert self.offers is not None
            count = len(snapshot.states) + len(snapshot.keys)
            self.offers.offer(snapshot.prompt, count, functools.partial(self._read_rest, snapshot))
        self._states = {}
        for fetch in self._fetches.values():
            if not (fetch.pieces.empty() or fetch.ended.is_set()):
                piece = fetch.pieces.get()
                self._copier.write(list(piece), list(piece.values()))
                fetch.left -= len(piece)
                if busy and self._paced:
                    break

    def _read_rest(self, snapshot: Snapshot) -> dict[Place, Future[HostPage]]:
        return self._states[snapshot.prompt] | self._read(snapshot.keys)

    def _read(self, pages: dict[Place, int]) -> dict[Place, Future[HostPage]]:
        return dict(zip(pages, self._copier.read(list(pages.values())), strict=True))

    def fetch(self, request_id: str, address: str, ask: Ask, pages: dict[Place, int]) -> None:
        deadline = time.monotonic() + self._seconds
        fetch = self._fetches[request_id] = _Fetch(self._threads_for(address), len(pages), deadline)
        fetch.threads.submit(self._fetch, fetch, address, ask, pages)

    def _threads_for(self, address: str) -> ThreadPoolExecutor:
        """Returns the peer's threads. They end when no fetch holds them and their work is done."""
        return self._threads.setdefault(address, ThreadPoolExecutor(_FETCHES_AT_ONCE, "kv-fetch"))

    def _fetch(self, fetch: _Fetch, address: str, ask: Ask, pages: dict[Place, int]) -> None:
        count = max(1, _PIECE_BYTES[self._paced] // self._largest)
        try:
            with dialling(address, self._largest, fetch.is_over) as get:
                for places in itertools.batched(pages, count):
                    packed = zip(places, get(Ask(ask.ticket, ask.prompt, places)), strict=True)
                    piece = {pages[at]: self._portable.unpack(at[0], x) for at, x in packed}
                    _put(fetch.pieces, piece, fetch.is_over)
        except Exception as error:
            if not fetch.ended.is_set():
                logger.warning("A prompt from %s is computed again: %s.", address, error)
            fetch.ended.set()

    def end(self, request_id: str) -> None:
        if fetch := self._fetches.get(request_id):
            fetch.ended.set()

    def take_ended(self) -> dict[str, bool]:
        """Returns the fetches that have ended, and whether each wrote all its pages."""
        fetches = self._fetches.items()
        ended = {id_: not own.left for id_, own in fetches if own.ended.is_set() or not own.left}
        for id_ in ended:
            del self._fetches[id_]
        return ended

    def give_up(self, address: str, ask: Ask) -> None:
        deadline = time.monotonic() + _GOODBYE_SECONDS

        def tell() -> None:
            with (
                contextlib.suppress(TransferError),  # The offer will expire.
                dialling(address, 0, lambda: time.monotonic() > deadline) as get,
            ):
                get(ask)

        self._threads_for(address).submit(tell)

    def close(self) -> None:
        for fetch in self._fetches.values():
            fetch.ended.set()
        for threads in list(self._threads.values()):
            threads.shutdown(cancel_futures=True)
        if self.offers is not None:
            self.offers.close()


def _put[T](pieces: queue.Queue[T], piece: T, is_over: Callable[[], bool]) -> None:
    while not is_over():
        with contextlib.suppress(queue.Full):
            return pieces.put(piece, timeout=0.1)
    raise TransferError("it took too long")
