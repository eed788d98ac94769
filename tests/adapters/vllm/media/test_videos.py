"""A video's file gives the frames that a whole one would, or a refusal."""

import numpy as np
import pytest
from vllm.exceptions import VLLMValidationError

from maxtext_vllm.adapters.vllm.media.videos import VideoFiles
from tests.helpers import ROOT
from tests.helpers.media_files import video_file

FRAMES = 40


def load(data):
    return VideoFiles("Qwen3VLVideoProcessor", {}, None).load_bytes(data)


@pytest.mark.parametrize("suffix", ["mp4", "avi", "mkv", "webm"])
def test_a_lost_stretch_never_passes_for_a_shorter_video(suffix, tmp_path):
    whole = video_file(tmp_path / f"clip.{suffix}", FRAMES)
    _, expected = load(whole)
    assert expected["total_num_frames"] == FRAMES
    rng, refused = np.random.default_rng(0), 0
    for _ in range(60):
        start = rng.integers(len(whole) // 4, len(whole))
        size = min(2 ** rng.integers(4, 15), len(whole) - start)
        filler = bytes(size) if rng.random() < 0.5 else rng.bytes(size)
        try:
            _, metadata = load(whole[:start] + filler + whole[start + size :])
        except VLLMValidationError:
            refused += 1
        else:
            assert metadata == expected, (start, size)
    assert refused > 15


@pytest.mark.parametrize(
    ("name", "frames"),
    [("hidden-frames.webm", 100), ("live-with-longer-sound.webm", 100), ("varying-rate.mkv", 40)],
)
def test_matroska_as_recorders_write_it(name, frames):
    _, metadata = load((ROOT / "tests/data/videos" / name).read_bytes())
    assert metadata["total_num_frames"] == frames == metadata["frames_indices"][-1] + 1
    assert metadata["duration"] == pytest.approx(4, abs=0.15)
