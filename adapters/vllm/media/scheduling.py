"""What vLLM's scheduler must do differently for images."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from maxtext_vllm.adapters.vllm.media.features import Media
from maxtext_vllm.compat.vllm.engine.failed_requests import FailsRequestsAlone
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.vision.spans import Spans
from maxtext_vllm.runtime.media.embeddings import MediaLimits


class SchedulesMedia(FailsRequestsAlone):
    def __init__(self, *args: Any, media: MediaLimits | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._media = media
        self._two_way: dict[str, Spans] = {}
        if media and media.tower:
            # No drafter reads an image. With vLLM's margin for that, a request would wait for ever
            # between two adjacent images that the encoder cache does not hold together.
            self.num_prefill_lookahead = 0

    def add_request(self, request: Request) -> None:
        """Fails a request that the model cannot take, before its pages can pass for computed."""
        super().add_request(request)
        try:
            media = Media.of(request, self._media, rows=False)
        except ConfigError as error:
            self.refuse(request, str(error))
            return
        if media and self._media and self._media.config.two_way:
            self._two_way[request.request_id] = media.spans

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._two_way.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def _try_schedule_encoder_inputs(
        self, request: Request, computed: int, count: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Ends no chunk within a frame whose tokens see each other.

        vLLM's own option for this lets one do so after a prefix hit that ends within the image.
        """
        count = self._whole_frames(request, computed, count)
        return super()._try_schedule_encoder_inputs(request, computed, count, *args, **kwargs)

    def _reserve_prefill_lookahead(self, request: Request, computed: int, count: int) -> int:
        """Does the same for a trainer's images, which vLLM takes for tokens."""
        count = super()._reserve_prefill_lookahead(request, computed, count)
        return count if request.mm_features else self._whole_frames(request, computed, count)

    def _whole_frames(self, request: Request, computed: int, count: int) -> int:
        spans = self._two_way.get(request.request_id)
        return max(spans.uncut(computed + count) - computed, 0) if spans else count

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Gives the worker the pixels within a prefix hit too, which a preemption may lose."""
        output = super().schedule(*args, **kwargs)
        for new in output.scheduled_new_reqs:
            new.mm_features = self.requests[new.req_id].mm_features
        return output
