"""Carries pages from a prefill server to a decode server, over ZeroMQ.

The decode server asks for some pages of an offer, and gets a frame of checksums and a frame for
each page. Asking for none gives the offer up. JAX's transfer server would not do: its pulls have
no time limit, and its offers cannot be withdrawn.
"""

import contextlib
import dataclasses
import logging
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import msgspec
import numpy as np
import zmq

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.kv_cache.host_pages import HostPage

logger = logging.getLogger(__name__)

type Place = tuple[int, int]
"""A cache group, and a page's index within its sequence."""

_LONGEST_ASK = 1 << 20
_POLL_MS = 100


class TransferError(Exception):
    pass


class Ask(msgspec.Struct):
    ticket: str
    prompt: str  # Its digest.
    places: Sequence[Place] = ()
    claims: int = 1  # How many are given up, if it asks for no page.

    def checksum(self, place: Place, page: np.ndarray) -> int:
        return zlib.crc32(page.data, zlib.crc32(f"{self.ticket} {place}".encode()))


@dataclasses.dataclass
class _Offer:
    ticket: str
    pages: dict[Place, Future[HostPage]]
    claims: int = 0
    expires: float = 0


class Offers:
    """Keeps prompts' pages until they are fetched, expire, or must make room for newer ones."""

    def __init__(
        self, address: str, pack: Callable[[int, HostPage], np.ndarray], room: int, seconds: float
    ) -> None:
        self._pack = pack
        self._room = room  # In pages.
        self._seconds = seconds
        self._by_prompt: dict[str, _Offer] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._socket = _socket(zmq.REP, _LONGEST_ASK)
        try:
            self._socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._socket.close()
            raise ConfigError(
                f"The KV transfer cannot listen on {address}: {error}. Change kv_port or host."
            ) from None
        self._thread = threading.Thread(target=self._serve, name="kv-offers", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._by_prompt)

    def offer(
        self, prompt: str, count: int, read: Callable[[], dict[Place, Future[HostPage]]]
    ) -> None:
        """Adds a claim on the prompt's pages. It reads them unless they are on offer already."""
        if count > self._room:
            logger.warning("A prompt's pages are more than the buffer holds. Raise buffer_gib.")
            return
        offer = self._by_prompt.get(prompt) or _Offer(secrets.token_hex(16), read())
        with self._lock:
            self._by_prompt.pop(prompt, None)
            self._by_prompt[prompt] = offer
            offer.claims += 1
            offer.expires = time.monotonic() + self._seconds
            held = sum(len(each.pages) for each in self._by_prompt.values())
            while held > self._room:
                logger.warning("A prompt's pages were dropped before use. Raise buffer_gib.")
                held -= len(self._by_prompt.pop(next(iter(self._by_prompt))).pages)

    def ticket(self, prompt: str) -> str | None:
        offer = self._by_prompt.get(prompt)
        return offer.ticket if offer else None

    def give_up(self, prompt: str, claims: int = 1) -> None:
        with self._lock:
            if offer := self._by_prompt.get(prompt):
                offer.claims -= claims
                if offer.claims <= 0:
                    del self._by_prompt[prompt]

    def withdraw(self, prompt: str) -> None:
        with self._lock:
            self._by_prompt.pop(prompt, None)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _serve(self) -> None:
        with self._socket as socket:
            while not self._closed.is_set():
                if socket.poll(_POLL_MS):
                    socket.send_multipart(self._answer(socket.recv_multipart()[0]), copy=False)
                with self._lock:
                    now, offers = time.monotonic(), self._by_prompt.items()
                    self._by_prompt = {key: each for key, each in offers if each.expires > now}

    def _answer(self, message: bytes) -> list[bytes | np.ndarray]:
        none: list[bytes | np.ndarray] = [msgspec.msgpack.encode([])]
        try:
            ask = msgspec.msgpack.decode(message, type=Ask)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return none
        offer = self._by_prompt.get(ask.prompt)
        if not (offer and secrets.compare_digest(offer.ticket.encode(), ask.ticket.encode())):
            return none
        if len(offer.pages.keys() & ask.places) < len(ask.places):
            return none
        if not ask.places:
            self.give_up(ask.prompt, ask.claims)
        pages = [self._pack(place[0], offer.pages[place].result()) for place in ask.places]
        return [msgspec.msgpack.encode(list(map(ask.checksum, ask.places, pages))), *pages]


@contextlib.contextmanager
def dialling(
    address: str, largest_page: int, gives_up: Callable[[], bool]
) -> Iterator[Callable[[Ask], list[np.ndarray]]]:
    """Yields a function that fetches checked pages, or raises a `TransferError`."""
    broken = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_CLOSED
    socket = _socket(zmq.REQ, max(largest_page, _LONGEST_ASK))

    def fetch(ask: Ask) -> list[np.ndarray]:
        socket.send(msgspec.msgpack.encode(ask))
        while socket not in (ready := dict(poller.poll(_POLL_MS))):
            if ready:
                raise TransferError("the connection failed")
            if gives_up():
                raise TransferError("it took too long")
        checksums, *frames = socket.recv_multipart(copy=False)
        pages = [np.frombuffer(frame.buffer, np.uint8) for frame in frames]
        if len(pages) != len(ask.places):
            raise TransferError("the pages are no longer on offer")
        if checksums.bytes != msgspec.msgpack.encode(list(map(ask.checksum, ask.places, pages))):
            raise TransferError("a page was damaged")
        return pages

    with socket, socket.get_monitor_socket(broken, f"inproc://{secrets.token_hex(8)}") as monitor:
        poller = zmq.Poller()
        poller.register(socket, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        socket.connect(f"tcp://{address}")
        try:
            yield fetch
        finally:
            socket.disable_monitor()


def _socket(kind: int, longest_frame: int) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.maxmsgsize = longest_frame
    return socket
