"""Reads the addresses in a request, but only those that the operator allows.

vLLM's own connector fetches from any host unless given a list, and follows redirects out of it.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp
from PIL import Image
from vllm import envs
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMUnprocessableEntityError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from maxtext_vllm.adapters.vllm.media.images import ImageFiles
from maxtext_vllm.adapters.vllm.media.videos import VideoFiles
from maxtext_vllm.adapters.vllm.options import refuse
from maxtext_vllm.compat.patch import copy_with
from maxtext_vllm.compat.vllm import hooks

_AS_DATA = "Send the file itself, in base64, as a data: address"


def register() -> None:
    @MEDIA_CONNECTOR_REGISTRY.register("http")
    def connector(**arguments: Any) -> MediaConnector:
        return (_Connector if hooks.is_active() else MediaConnector)(**arguments)


class _Connector(MediaConnector):
    def __init__(self, **arguments: Any) -> None:
        downloads: Any = _Downloads(arguments.get("allowed_media_domains") or [])
        super().__init__(connection=downloads, **arguments)

    def fetch_image(self, image_url: str, **_: Any) -> Image.Image:
        with self._reading("image_url", image_url):
            timeout = envs.VLLM_IMAGE_FETCH_TIMEOUT
            return self.load_from_url(image_url, ImageFiles(), fetch_timeout=timeout)

    async def fetch_image_async(self, image_url: str, **_: Any) -> Image.Image:
        with self._reading("image_url", image_url):
            timeout = envs.VLLM_IMAGE_FETCH_TIMEOUT
            return await self.load_from_url_async(image_url, ImageFiles(), fetch_timeout=timeout)

    def fetch_video(self, video_url: str, *, video_processor: str | None = None, **_: Any) -> Any:
        with self._reading("video_url", video_url):
            files, timeout = self._videos(video_processor), envs.VLLM_VIDEO_FETCH_TIMEOUT
            return self.load_from_url(video_url, files, fetch_timeout=timeout)

    async def fetch_video_async(
        self, video_url: str, *, video_processor: str | None = None, **_: Any
    ) -> Any:
        with self._reading("video_url", video_url):
            files, timeout = self._videos(video_processor), envs.VLLM_VIDEO_FETCH_TIMEOUT
            return await self.load_from_url_async(video_url, files, fetch_timeout=timeout)

    def _videos(self, processor: str | None) -> VideoFiles:
        return VideoFiles(processor, self.media_io_kwargs.get("video", {}), self.decoded_budget)

    @contextlib.contextmanager
    def _reading(self, name: str, url: str) -> Iterator[None]:
        """Refuses an address that is not allowed, and makes each failure to read one a 400."""
        scheme = str(url)[:6].lower().partition(":")[0]
        if scheme in ("http", "https"):
            if not self.allowed_media_domains:
                remedy = f"{_AS_DATA}, or name its host in --allowed-media-domains"
                refuse(name, f"is a web address, and this engine fetches none. {remedy}")
        elif scheme == "file":
            if not self.allowed_local_media_path:
                remedy = f"{_AS_DATA}, or name its folder in --allowed-local-media-path"
                refuse(name, f"is a file's address, and this engine reads none. {remedy}")
        elif scheme != "data":
            refuse(name, f"must start with data:, http:, https: or file:. {_AS_DATA}")
        try:
            yield
        except TimeoutError:
            refuse(name, f"took too long to fetch. {_AS_DATA}")
        except (
            aiohttp.ClientError,
            NotImplementedError,
            OSError,
            ValueError,
            VLLMUnprocessableEntityError,
        ) as error:
            refuse(name, f"could not be read: {str(error)[:300].rstrip('.')}. {_AS_DATA}")


class _Downloads:
    """Each download has a session of its own, so that no cookie passes between requests."""

    def __init__(self, domains: list[str]) -> None:
        self._domains = domains

    async def async_get_bytes(self, url: str, **options: Any) -> bytes:
        async with aiohttp.ClientSession(middlewares=[self._check], trust_env=True) as session:
            connection = copy_with(HTTPConnection(), _async_client=session)
            data: bytes = await connection.async_get_bytes(url, **options)
            return data

    def get_bytes(self, url: str, **options: Any) -> bytes:
        with ThreadPoolExecutor(1) as thread:  # The caller's may have a running loop.
            return thread.submit(asyncio.run, self.async_get_bytes(url, **options)).result()

    async def _check(self, request: aiohttp.ClientRequest, send: Any) -> Any:
        """aiohttp calls this before each connection, a redirect's too."""
        if (host := request.url.raw_host) not in self._domains:
            reason = f"leads to {str(host)[:100]}, which is not in --allowed-media-domains"
            refuse("url", f"{reason}. {_AS_DATA}")
        return await send(request)
