"""Decodes the frames that the model samples from a video, or refuses the video.

vLLM counts a video's bytes only after decoding them, and leaves out frames that it cannot read.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.media.base import MediaDecodedBudget
from vllm.multimodal.video import (
    VIDEO_LOADER_REGISTRY,
    VideoSourceMetadata,
    VideoTargetMetadata,
    get_video_loader_backend_for_processor,
)
from vllm.multimodal.video_decoders.opencv import OpenCVVideoBackendMixin as OpenCV

from maxtext_vllm.adapters.vllm.media import matroska
from maxtext_vllm.adapters.vllm.media.containers import require_whole_file
from maxtext_vllm.adapters.vllm.media.files import MediaFiles, charge, check_size
from maxtext_vllm.adapters.vllm.media.images import as_rgb, checked_images
from maxtext_vllm.adapters.vllm.options import refuse
from maxtext_vllm.utils import host

MAX_FRAMES = "MAXTEXT_VLLM_MAX_VIDEO_FRAMES"
_FULL_HD = 1920 * 1080  # A larger frame counts for more than one.
_DAMAGED = "is damaged, or has a codec that OpenCV lacks. Encode it again, as H.264 in MP4"

type Video = tuple[Any, dict[str, Any]]


def max_frames() -> int:
    """Returns how many frames a file may have. Each is decoded, whether it is sampled or not."""
    return host.count(MAX_FRAMES, 18_000)


class VideoFiles(MediaFiles[Video]):
    kind = "video"

    def __init__(
        self, processor: str | None, options: Mapping[str, Any], budget: MediaDecodedBudget | None
    ) -> None:
        sampling = get_video_loader_backend_for_processor(processor)
        self._sampler = VIDEO_LOADER_REGISTRY.load(sampling)
        self._options = dict(options)
        self._target = VideoTargetMetadata(-1, self._options.pop("fps", 2), -1)
        self._budget = budget or MediaDecodedBudget()

    def load_bytes(self, data: bytes) -> Video:
        require_whole_file(data)
        times = matroska.frame_times(data) if data.startswith(matroska.MAGIC) else None
        # On a stream, as vLLM gives it, a damaged index can make OpenCV crash the process.
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(data)
            try:
                return self._sampled(cv2.VideoCapture(file.name, cv2.CAP_FFMPEG), times)
            except (ValueError, cv2.error):
                refuse("video", _DAMAGED)

    def _sampled(self, capture: cv2.VideoCapture, times: list[float] | None) -> Video:
        """`times` are those of the frames, for a file whose header does not count them."""
        width, height, count = (
            int(capture.get(each))
            for each in (
                cv2.CAP_PROP_FRAME_WIDTH,
                cv2.CAP_PROP_FRAME_HEIGHT,
                cv2.CAP_PROP_FRAME_COUNT,
            )
        )
        rate = capture.get(cv2.CAP_PROP_FPS)
        if times is not None:
            count = len(times)
            span = times[-1] - times[0] if times else 0
            if span and abs(span * rate - (count - 1)) > 1:  # The rate varies. MP4 gives the mean.
                rate = (count - 1) / span
        if min(width, height, count, rate) <= 0:
            refuse("video", _DAMAGED)
        if count == 1:
            refuse("video", "has only one frame. Send it as an image")
        check_size("video", width, height)
        if count > (most := max_frames() * _FULL_HD // max(width * height, _FULL_HD)):
            remedy = f"Cut it, or raise {MAX_FRAMES}"
            refuse("video", f"has over {most:,} frames of {width} x {height}. {remedy}")
        if not times and (shown := OpenCV.get_video_metadata(capture).total_frames_num) != count:
            reason = f"shows {shown} of its {count} frames"
            refuse("video", f"{reason}: it is damaged, or only marked as trimmed. Encode it again")
        source = VideoSourceMetadata(count, rate, count / rate)
        wanted = self._sampler.compute_frames_index_to_sample(source, self._target, **self._options)
        charge(self._budget, "video", len(wanted) * width * height * 3)
        frames, read = OpenCV.read_frames(capture, wanted, source.total_frames_num)
        if read != wanted:
            refuse("video", _DAMAGED)
        metadata = self._sampler.create_hf_metadata(source, read, "opencv")
        return frames, metadata | {"do_sample_frames": False}


def checked_videos(given: Any) -> list[Video]:
    """Returns a prompt's videos as bare frames and metadata, which vLLM then hashes."""
    return [_checked(each) for each in (given if isinstance(given, list) else [given])]


def _checked(given: Any) -> Video:
    video = given.media if isinstance(given, MediaWithBytes) else given
    if video is None:
        refuse("video", "is missing. Send it each time: no uuid can stand for it")
    frames: Any
    frames, metadata = video if isinstance(video, tuple) and len(video) == 2 else (None, None)
    if isinstance(frames, list) and frames:
        frames = np.stack([np.asarray(as_rgb(image)) for image in checked_images(frames)])
    is_array = isinstance(frames, np.ndarray | torch.Tensor)
    if not (is_array and frames.ndim == 4 and isinstance(metadata, dict)):
        refuse("video", "must be a pair of an array [frames, height, width, 3] and its metadata")
    height, width = frames.shape[1:3] if frames.shape[3] == 3 else frames.shape[2:]
    check_size("video", width, height)
    return frames, metadata
