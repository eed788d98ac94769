"""Each vision family gives transformers' log-probabilities through vLLM."""

from unittest import mock

import numpy as np
import pytest

from maxtext_vllm.model.vision.spans import Spans
from tests.helpers.engines import runner_of
from tests.helpers.models import slow_unless
from tests.helpers.vision_models import (
    NAMES,
    TOLERANCE,
    VIDEO,
    ask,
    gap,
    marker,
    picture,
    prompts_for,
    vision_engine,
    worst_gap,
)


@pytest.mark.parametrize("name", [slow_unless(n in ("qwen3-vl", "gemma3"), n) for n in NAMES])
def test_in_chunks_and_after_a_prefix_hit(name, tiny):
    prompts = prompts_for(name)
    with vision_engine(tiny(name), name) as llm:
        assert worst_gap(llm, tiny(name), prompts) < TOLERANCE
        again = [(prompts[1][0] + " and more", prompts[1][1])]
        assert worst_gap(llm, tiny(name), again) < TOLERANCE
        assert ask(llm, again)[0].num_cached_tokens or name.startswith("qwen3.5")
        other = [(prompts[0][0], [picture(9)])]
        assert worst_gap(llm, tiny(name), other) < TOLERANCE


@pytest.mark.parametrize("name", [slow_unless(False, n, n == "qwen3-vl-moe") for n in NAMES])
def test_sharded(name, tiny):
    with vision_engine(tiny(name), name, tensor_parallel_size=2) as llm:
        layer = runner_of(llm).tower.weights.layers[0]["attention/out/kernel"]
        assert not layer.arrays.sharding.is_fully_replicated
        assert worst_gap(llm, tiny(name), prompts_for(name)) < TOLERANCE


@pytest.mark.parametrize("name", [slow_unless(False, n) for n in ("gemma3", "gemma4")])
def test_gemma_fails_if_an_images_tokens_are_causal(name, tiny):
    causal = mock.patch.object(Spans, "last_visible", lambda _, start, stop: np.arange(start, stop))
    with vision_engine(tiny(name), name) as llm, causal:
        assert worst_gap(llm, tiny(name), prompts_for(name)[:1]) > 10 * TOLERANCE


@pytest.mark.slow
def test_qwen_fails_without_deepstack_or_its_rope(tiny):
    name = "qwen3-vl"
    with vision_engine(tiny(name), name, enable_prefix_caching=False) as llm:
        programs = runner_of(llm).programs
        embed = programs.embed

        def without_deepstack(*arguments):
            x, batches, _, tables = embed(*arguments)
            return x, batches, [], tables

        with mock.patch.object(programs, "embed", without_deepstack):
            assert worst_gap(llm, tiny(name), prompts_for(name)[:1]) > 10 * TOLERANCE
        with mock.patch.object(Spans, "rope_positions", lambda _, *ends: np.arange(*ends)[:, None]):
            assert worst_gap(llm, tiny(name), prompts_for(name)[:1]) > 10 * TOLERANCE
        assert worst_gap(llm, tiny(name), prompts_for(name)[:1]) < TOLERANCE


@pytest.mark.parametrize("name", [slow_unless(False, n, n == "qwen3-vl") for n in NAMES[1:4:2]])
def test_video(name, tiny):
    from vllm import SamplingParams

    frames = np.stack([np.asarray(picture(seed, 24, 16)) for seed in range(6)])
    metadata = {"fps": 2.0, "duration": 3.0, "total_num_frames": 6, "frames_indices": [*range(6)]}
    prompt = f"watch {VIDEO} and {marker(name)} then"
    video = frames, metadata | {"do_sample_frames": False, "video_backend": "opencv"}
    request = {"prompt": prompt, "multi_modal_data": {"video": video, "image": picture(0)}}
    with vision_engine(tiny(name), name) as llm:
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=-1, ignore_eos=True)
        (result,) = llm.generate(request, params, use_tqdm=False)
    media = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
    assert gap(tiny(name), prompt, result, images=[picture(0)], **media) < TOLERANCE
