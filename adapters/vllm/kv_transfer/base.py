"""What both connectors share. Each has a half in the scheduler, and a `PageMover` in the worker."""

import abc
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request


class PageMover(abc.ABC):
    """Carries out a step's `kv_connector_metadata`."""

    @abc.abstractmethod
    def warm_up(self) -> None: ...

    def before_step(self, metadata: Any) -> None:  # noqa: B027
        """Runs once the step's copies of pages are queued, and before its forward pass is."""

    @abc.abstractmethod
    def after_step(self, metadata: Any, busy: bool) -> None:
        """Runs once they are. A step that is not `busy` had no tokens."""

    def close(self) -> None:  # noqa: B027
        """Runs when the worker shuts down."""


class Connector(KVConnectorBase_V1, SupportsHMA):
    """The scheduler shares its process with the first host's worker, and so needs no replies."""

    @abc.abstractmethod
    def take_output(self) -> KVConnectorOutput:
        """Returns the copies that have ended since the last call."""

    def admit(self, request: Request) -> None:
        """Raises a `ConfigError` if the request is to be refused."""

    def ends_step_early(self, request: Request) -> bool:
        """Returns whether a step must end before the prompt's last token, for the state there."""
        return False

    def stop_loading(self) -> None:
        """Ends the loads that are under way, so that `take_output` has them all."""

    def forget(self, request: Request) -> None:
        """Drops what has been kept of a request whose pages may be wrong."""

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Only vLLM's own workers call a connector.")

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv
