"""Checks a video's file before FFmpeg sees it.

FFmpeg takes a file that is cut short for a shorter video, and opens playlists, which name others.
"""

from maxtext_vllm.adapters.vllm.media import matroska
from maxtext_vllm.adapters.vllm.options import refuse

_MOST_BOXES = 100_000


def require_whole_file(data: bytes) -> None:
    if data[4:8] == b"ftyp":
        length = _mp4_length(data)
    elif data[:4] == b"RIFF" and data[8:12] == b"AVI ":
        length = 8 + int.from_bytes(data[4:8], "little")
    elif data[:4] == matroska.MAGIC:
        length = matroska.length(data)
    else:
        refuse("video", "is none of MP4, MOV, WebM, MKV and AVI. Convert it to one")
    if length > len(data):
        refuse("video", f"is cut short, at {len(data):,} of {length:,} bytes. Send the whole file")


def _mp4_length(data: bytes) -> int:
    """Returns where the box with the last frames ends. Cameras put data of their own after it."""
    start = end = 0
    for _ in range(_MOST_BOXES):
        size, name = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        if size == 1:
            size = int.from_bytes(data[start + 8 : start + 16])
        if size < 8:
            break
        start += size
        if name in (b"mdat", b"moof", b"moov"):
            end = start
    return end
