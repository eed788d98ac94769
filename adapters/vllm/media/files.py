"""What files of images and of video have in common: a limit on their bytes and on their pixels."""

from pathlib import Path

import pybase64
from vllm import envs
from vllm.multimodal.media import MediaIO
from vllm.multimodal.media.base import MediaDecodedBudget

from maxtext_vllm.adapters.vllm.options import refuse

MAX_ASPECT_RATIO = 200


class MediaFiles[T](MediaIO[T]):
    """vLLM limits the size of a file only as it downloads it."""

    kind: str

    def load_base64(self, media_type: str, data: str) -> T:
        self._check_bytes(len(data) * 3 // 4)
        loaded: T = self.load_bytes(pybase64.b64decode(data, validate=True))
        return loaded

    def load_file(self, filepath: Path) -> T:
        if not filepath.is_file():  # Reading a pipe would never end.
            refuse(self.kind, f"{filepath} is not a file. Correct the address")
        self._check_bytes(filepath.stat().st_size)
        loaded: T = self.load_bytes(filepath.read_bytes())
        return loaded

    def _check_bytes(self, size: int) -> None:
        if 0 < (limit := envs.VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB) < size / 2**20:
            remedy = "Compress it, or raise VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
            refuse(self.kind, f"is a file of over {limit} MiB. {remedy}")


def check_size(kind: str, width: int, height: int) -> None:
    if 0 < (limit := envs.VLLM_MAX_IMAGE_PIXELS) < width * height:
        remedy = "Scale it down, or raise VLLM_MAX_IMAGE_PIXELS"
        refuse(kind, f"has {width} x {height} pixels, which is over {limit:,}. {remedy}")
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        reason = f"has {width} x {height} pixels, an aspect ratio of over {MAX_ASPECT_RATIO}"
        refuse(kind, f"{reason}. Crop or pad it")


def charge(budget: MediaDecodedBudget, kind: str, size: int) -> None:
    """Counts an image or a video towards what one prompt may decode."""
    try:
        budget.charge(size)
    except ValueError:
        refuse(
            kind,
            f"takes the prompt over {envs.VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES:,} bytes of pixels. "
            "Send fewer or smaller images or frames, or raise VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES",
        )
