"""Lists the frames in a WebM or MKV file.

Its header has only a duration, which may be the sound's. And FFmpeg passes over a damaged stretch
in silence, which would leave a shorter video.
"""

import itertools
from collections.abc import Iterator

from maxtext_vllm.adapters.vllm.options import refuse

MAGIC = b"\x1a\x45\xdf\xa3"

_TRACK, _TRACK_NUMBER, _TRACK_TYPE, _CODEC = 0xAE, 0xD7, 0x83, 0x86
_INFO, _TICK, _CLUSTER_TIME = 0x1549A966, 0x2AD7B1, 0xE7
_BLOCKS = 0xA3, 0xA1
_ENTERED = 0x18538067, 0x1654AE6B, 0x1F43B675, 0xA0  # The segment, tracks, clusters, block groups.
# All else that those may hold, by RFC 9559.
_PASSED = {0xEC, 0xBF, 0x114D9B74, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367}
_PASSED |= {0xA7, 0xAB, 0x5854, 0x75A1, 0x9B, 0xFA, 0xFB, 0xA4, 0x75A2}
_MOST_ELEMENTS = 1_000_000
_MOST_FIELDS = 64


def length(data: bytes) -> int:
    """Returns where the segment ends. A live recording does not say, and ends with the file."""
    _, _, header_end = _element(data, 0)
    _, start, end = _element(data, header_end)
    return max(len(data), start) if end == start else end


def frame_times(data: bytes) -> list[float]:
    """Returns the seconds at which the first video track's frames show, in order."""
    tracks: dict[int, dict[int, bytes]] = {}
    shown: list[int] = []
    hidden: set[int] = set()
    headers = itertools.count()
    video, cluster_time, tick = None, 0, 1_000_000
    for name, start, end in _elements(data, _element(data, 0)[2], length(data), _ENTERED):
        if name in (_INFO, _TRACK) and next(headers) > _MOST_FIELDS:
            refuse("video", "has too many tracks. Keep only one")
        if name == _INFO:
            tick = int.from_bytes(_fields(data, start, end).get(_TICK, b"")[:8]) or tick
        elif name == _TRACK:
            track = _fields(data, start, end)
            tracks[number := int.from_bytes(track.get(_TRACK_NUMBER, b""))] = track
            if video is None and int.from_bytes(track.get(_TRACK_TYPE, b"")) == 1:
                video = number
        elif name == _CLUSTER_TIME:
            cluster_time = int.from_bytes(data[start:end][:8])
        elif name in _BLOCKS:
            number, at = _integer(data, start)
            if number not in tracks:
                _refuse_at(start)
            if number == video:
                time = cluster_time + int.from_bytes(data[at : at + 2], signed=True)
                is_vp8 = tracks[number].get(_CODEC) == b"V_VP8"
                if is_vp8 and not int.from_bytes(data[at + 3 : at + 4]) & 0x10:
                    hidden.add(time)
                else:
                    shown.append(time)
        elif name not in _PASSED:
            _refuse_at(start)
    # VP8 gives a hidden frame a block, beside a shown one. If it stands alone, it is damaged.
    beside = {time + gap for time in shown for gap in (-1, 0, 1)}
    return [time * tick / 1e9 for time in sorted([*shown, *hidden - beside])]


def _fields(data: bytes, start: int, end: int) -> dict[int, bytes]:
    return {name: data[first:last] for name, first, last in _elements(data, start, end)}


def _elements(
    data: bytes, start: int, limit: int, entered: tuple[int, ...] = ()
) -> Iterator[tuple[int, int, int]]:
    """Yields the elements up to `limit`. One that is `entered` gives way to its children."""
    for _ in range(_MOST_ELEMENTS if entered else _MOST_FIELDS):
        if start == limit:
            return
        name, content, end = _element(data, start)
        if end > limit:
            _refuse_at(start)
        if name not in entered:
            yield name, content, end
        start = content if name in entered else end
    refuse("video", "has too many blocks. Cut it, or leave out its sound")


def _element(data: bytes, start: int) -> tuple[int, int, int]:
    """Returns an element's id, and its content's start and end. An unknown size counts as 0."""
    _, after_id = _integer(data, start)
    size, content = _integer(data, after_id)
    is_unknown = size + 1 == 1 << 7 * (content - after_id)
    return int.from_bytes(data[start:after_id]), content, content + (0 if is_unknown else size)


def _integer(data: bytes, start: int) -> tuple[int, int]:
    """Returns an integer whose leading zeros give its own width, and where it ends."""
    width = 9 - int.from_bytes(data[start : start + 1]).bit_length()
    return int.from_bytes(data[start : start + width]) % (1 << 7 * width), start + width


def _refuse_at(place: int) -> None:
    refuse("video", f"is damaged or cut short, near byte {place:,}. Send a whole copy")
