"""The scheduler's half of a transfer from a prefill server to a decode server.

The pages are those of all but the prompt's last token. So the decode server samples the first token
itself, and no token passes twice through a recurrent state.
"""

import collections
import logging
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from maxtext_vllm.adapters.vllm.kv_transfer.base import Connector
from maxtext_vllm.adapters.vllm.kv_transfer.exchange import Exchange, Snapshot, Snapshots
from maxtext_vllm.adapters.vllm.kv_transfer.identity import in_short, prompt_digest
from maxtext_vllm.adapters.vllm.kv_transfer.settings import is_peer
from maxtext_vllm.adapters.vllm.kv_transfer.wire import Ask, Place
from maxtext_vllm.compat.vllm.engine.engine_core import worker_of
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils.integers import cdiv

logger = logging.getLogger(__name__)

_UNANSWERED = RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR


class _Params(msgspec.Struct):
    """`kv_transfer_params`. Routers add fields for other connectors."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_host: str | None = None
    remote_port: int | None = None
    ticket: str = ""
    prompt: str = ""
    server: dict[str, str] = {}

    @property
    def address(self) -> str:
        return f"{self.remote_host}:{self.remote_port}"


class MaxTextConnector(Connector):
    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        worker = worker_of(vllm_config)
        self._exchange: Exchange = worker.page_mover
        self._server = {name: in_short(value) for name, value in self._exchange.layout.items()}
        # Where vLLM has each of our groups, with its spec.
        theirs = kv_cache_config.kv_cache_groups
        self._groups = [(i, theirs[i].kv_cache_spec) for i in worker.model_runner.page_lists.places]
        self._to_offer: dict[str, Request] = {}
        self._offered: dict[str, str] = {}
        self._claims: dict[str, _Params] = {}
        self._holders: collections.Counter[str] = collections.Counter()  # By ticket,
        self._dropped: collections.Counter[str] = collections.Counter()  # and those that are done.
        self._fetching: dict[str, str] = {}  # The request for each ticket.

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def admit(self, request: Request) -> None:
        config = self._kv_transfer_config
        try:
            params = msgspec.convert(request.kv_transfer_params or {}, _Params)
        except msgspec.ValidationError as error:
            raise ConfigError(f"kv_transfer_params is wrong: {error}.") from None
        if (params.do_remote_decode and not config.is_kv_producer) or (
            params.do_remote_prefill and not config.is_kv_consumer
        ):
            raise ConfigError(
                f"kv_transfer_params are not for a {config.kv_role}. Check which servers the "
                "router has for prefill and for decode."
            )
        if params.do_remote_prefill:
            self._check_source(params)
            if params.prompt == prompt_digest(request, self._server):
                self._claims[request.request_id] = params
                self._holders[params.ticket] += 1
            elif not request.abort_immediately:
                logger.warning("A prompt is computed again: the pages on offer are another's.")
        elif params.do_remote_decode or not config.is_kv_consumer:
            self._to_offer[request.request_id] = request

    def _check_source(self, params: _Params) -> None:
        if not is_peer(self._kv_transfer_config, params.remote_host or "", params.remote_port or 0):
            raise ConfigError(
                f"kv_transfer_params names {params.address[:100]!r}, which is not among the peers "
                "in this server's kv_connector_extra_config. Add it there if it is yours."
            )
        for name in self._server | params.server:
            ours, theirs = self._server.get(name), params.server.get(name)
            if ours != theirs:
                raise ConfigError(
                    f"The prefill server differs in {name[:100]}: it has {in_short(theirs)}, and "
                    f"this one has {ours}. Start both alike."
                )

    def ends_step_early(self, request: Request) -> bool:
        return request.request_id in self._to_offer

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Snapshots:
        snapshots = Snapshots()
        for id_, count in scheduler_output.num_scheduled_tokens.items():
            request = self._to_offer.get(id_)
            if request and request.num_computed_tokens + count >= request.num_prompt_tokens:
                del self._to_offer[id_]
                last = request.num_prompt_tokens - 1
                if self._kv_cache_config.has_mamba_layers and request.num_computed_tokens != last:
                    continue  # No state is kept there.
                self._offered[id_] = prompt_digest(request, self._server)
                snapshot = Snapshot(self._offered[id_], {}, {})
                for place, page in self._pages(id_, 0, last).items():
                    is_state = isinstance(self._groups[place[0]][1], MambaSpec)
                    (snapshot.states if is_state else snapshot.keys)[place] = page
                snapshots.of_prompts.append(snapshot)
        return snapshots

    def _pages(self, request_id: str, start: int, end: int) -> dict[Place, int]:
        """Returns the pages that a request needs at `end`, other than whole ones before `start`."""
        tables, pages = self._kv_cache_manager.get_blocks(request_id).blocks, {}
        for group, (theirs, spec) in enumerate(self._groups):
            stop = cdiv(end, spec.block_size)
            first = max(stop - 1, 0) if isinstance(spec, MambaSpec) else start // spec.block_size
            for index, page in enumerate(tables[theirs][first:stop], first):
                if not page.is_null:
                    pages[group, index] = page.block_id
        return pages

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        params = self._claims.get(request.request_id)
        if params and params.ticket in self._fetching:
            return None, False  # Another sample is bringing the prompt into the prefix cache.
        count = request.num_prompt_tokens - 1 - num_computed_tokens if params else 0
        return max(count, 0), count > 0

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        id_ = request.request_id
        if not num_external_tokens:
            self._drop_claim(id_)
            return
        params, last = self._claims[id_], request.num_prompt_tokens - 1
        self._fetching[params.ticket] = id_
        pages = self._pages(id_, last - num_external_tokens, last)
        self._exchange.fetch(id_, params.address, Ask(params.ticket, params.prompt), pages)

    def take_output(self) -> KVConnectorOutput:
        ended = self._exchange.take_ended()
        for id_ in ended:
            del self._fetching[self._claims[id_].ticket]
            self._drop_claim(id_)
        failed = {id_ for id_, whole in ended.items() if not whole}
        return KVConnectorOutput(finished_recving=set(ended), failed_recving=failed)

    def stop_loading(self) -> None:
        for id_ in self._fetching.values():
            self._exchange.end(id_)

    def _drop_claim(self, request_id: str) -> None:
        if params := self._claims.pop(request_id, None):
            ticket = params.ticket
            self._dropped[ticket] += 1
            if self._dropped[ticket] == self._holders[ticket]:
                del self._holders[ticket]
                ask = Ask(ticket, params.prompt, claims=self._dropped.pop(ticket))
                self._exchange.give_up(params.address, ask)

    def forget(self, request: Request) -> None:
        if (prompt := self._offered.get(request.request_id)) and self._exchange.offers is not None:
            self._exchange.offers.withdraw(prompt)

    def request_finished_all_groups(
        self, request: Request, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        id_, exchange = request.request_id, self._exchange
        self._to_offer.pop(id_, None)
        if id_ in self._fetching.values():
            exchange.end(id_)
        else:
            self._drop_claim(id_)
        if (prompt := self._offered.pop(id_, None)) is None or exchange.offers is None:
            return False, None
        if request.status in _UNANSWERED:
            exchange.offers.give_up(prompt)
            return False, None
        ticket = exchange.offers.ticket(prompt) or ""
        params = _Params(False, True, exchange.host, exchange.port, ticket, prompt, self._server)
        return False, msgspec.to_builtins(params)
