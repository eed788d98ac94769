"""Images given to `LLM`, in an engine with the default settings."""

import io
import json
import subprocess
import uuid

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError

from maxtext_vllm.errors import ConfigError
from tests.helpers import servers
from tests.helpers.engines import engine
from tests.helpers.media_files import image_part, photos, saved, user, web_server
from tests.helpers.vision_models import ask, gap, marker, picture

TOLERANCE = 1e-3
SIZES = {"max_model_len": 256, "max_num_batched_tokens": 80, "max_logprobs": -1}
PARAMS = SamplingParams(temperature=0, max_tokens=2, logprobs=-1, ignore_eos=True)
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
PROMPT = f"{marker('idefics3')}what is it;"


class TestDefaults:
    @pytest.fixture(scope="class")
    def folder(self, tiny):
        return tiny("idefics3")

    @pytest.fixture(scope="class")
    def llm(self, folder):
        with engine(folder, **SIZES) as llm:
            yield llm

    def test_photos_as_files_and_as_pil_images(self, llm, folder):
        for name, file in photos().items():
            images = [load_image(Image.open(io.BytesIO(file)))]
            parts = image_part(file), {"image_pil": Image.open(io.BytesIO(file))}
            results = llm.chat([user(p, "what is it") for p in parts], PARAMS, use_tqdm=False)
            results += ask(llm, [(PROMPT, [Image.open(io.BytesIO(file))])])
            assert max(gap(folder, PROMPT, r, images=images) for r in results) < TOLERANCE, name

    def test_no_id_stands_for_an_image(self, llm, folder):
        for seed in 30, 31:
            image = picture(seed)
            image.getexif()[Image.ExifTags.Base.ImageID] = uuid.UUID(int=1)
            for given in image, np.asarray(picture(seed)):
                request = {"prompt": PROMPT, "multi_modal_data": {"image": given}}
                for ids in {}, {"multi_modal_uuids": {"image": ["same"]}}:
                    (result,) = llm.generate(request | ids, PARAMS, use_tqdm=False)
                    assert gap(folder, PROMPT, result, images=[picture(seed)]) < TOLERANCE
        for data in {}, {"multi_modal_data": {"image": [None]}}:
            with pytest.raises(VLLMValidationError, match="each time"):
                llm.generate({"prompt": PROMPT} | data | ids, PARAMS)

    def test_only_data_addresses_are_read(self, llm, tmp_path):
        (tmp_path / "a.png").write_bytes(saved(picture(0)))
        with pytest.raises(VLLMValidationError, match="--allowed-local-media-path"):
            llm.chat(user(image_part(f"file://{tmp_path}/a.png")))
        with web_server({"/a": saved(picture(0))}) as (port, asked):
            url = f"http://127.0.0.1:{port}/a"
            for each in url, url.upper(), f" {url}":
                with pytest.raises(VLLMValidationError, match="as a data: address"):
                    llm.chat(user(image_part(each)))
            with pytest.raises(VLLMValidationError, match="must be a PIL image"):
                ask(llm, [(PROMPT, [url])])
        assert not asked

    @pytest.mark.parametrize(
        ("prompt", "images", "message"),
        [
            (PROMPT, [picture(0)] * 2, "1 of the marker <image> for 2"),
            (PROMPT * 2, [picture(0)], "2 of the marker <image> for 1"),
            (PROMPT, [Image.new("1", (8200, 8200))], "VLLM_MAX_IMAGE_PIXELS"),
            (PROMPT * 3, [Image.new("1", (8000, 8000))] * 3, "REQUEST_DECODE_BYTES"),
            (PROMPT, [Image.new("RGB", (0, 0))], "0 x 0"),
            (PROMPT, [torch.zeros(4, 48)], "must be a PIL image"),
        ],
    )
    def test_refusals(self, llm, prompt, images, message):
        with pytest.raises(VLLMValidationError, match=message):
            ask(llm, [(prompt, images)])

    def test_a_prompt_that_is_too_long_is_refused_before_all_is_decoded(self, llm):
        damaged = Image.open(io.BytesIO(saved(picture(0))[:-200]))
        with pytest.raises(VLLMValidationError, match="with its images"):
            ask(llm, [("<image>" * 20, [picture(0)] * 19 + [damaged])])


@pytest.mark.parametrize(
    ("name", "own", "smaller", "refused"),
    [
        pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.exhaustive], id=case[0])
        for case in [
            ("idefics3", {}, {"do_image_splitting": False}, {"do_image_splitting": 2}),
            ("llama4", {"max_patches": 2}, {}, {"max_patches": 1}),
            ("gemma3", CROPS, {"do_pan_and_scan": False}, {"pan_and_scan_max_num_crops": 9}),
            ("gemma4", {"max_soft_tokens": 140}, {"max_soft_tokens": 70}, {"max_soft_tokens": 280}),
        ]
    ],
)
def test_a_requests_options_and_odd_shapes(tiny, name, own, smaller, refused):
    folder, prompt = tiny(name), f"{marker(name)}what is it"
    sizes = SIZES | {"max_num_batched_tokens": 160, "max_model_len": 320}
    with engine(folder, **sizes, mm_processor_kwargs=own) as llm:

        def answer(image, options):
            request = {"prompt": prompt, "multi_modal_data": {"image": image}}
            return llm.generate(request, PARAMS, mm_processor_kwargs=options, use_tqdm=False)[0]

        for image in picture(0), picture(0, 1, 1), picture(0, 5, 3), picture(0, 60, 12):
            for options in {}, smaller:
                result = answer(image, options)
                assert gap(folder, prompt, result, images=[image], **own | options) < TOLERANCE
        with pytest.raises(VLLMValidationError, match="--mm-processor-kwargs"):
            answer(picture(0), refused)
        filler = {"llama4": "<|patch|>", "idefics3": "<image>"}.get(name, "<image_soft_token>")
        with pytest.raises(VLLMValidationError, match="Remove"):
            ask(llm, [(prompt + filler, [picture(0)])])


@pytest.mark.slow
def test_llm_follows_redirects_only_within_the_list(tiny):
    folder = tiny("idefics3")
    settings = {"allowed_media_domains": ["127.0.0.1"], "mm_processor_cache_gb": 0}
    pages = {"/a": saved(picture(0)), "/in": "/a"}
    with web_server(pages) as (port, asked), engine(folder, **SIZES, **settings) as llm:
        pages["/out"] = f"http://localhost:{port}/secret"
        part = image_part(f"http://127.0.0.1:{port}/in")
        (result,) = llm.chat(user(part, part), PARAMS, use_tqdm=False)
        assert gap(folder, "<image><image>;", result, images=[picture(0)] * 2) < TOLERANCE
        with pytest.raises(VLLMValidationError, match="leads to localhost"):
            llm.chat(user(image_part(f"http://127.0.0.1:{port}/out")))
    assert "/secret" not in asked


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"allowed_media_domains": ["https://a.example"]}, "would match nothing"),
        ({"allowed_local_media_path": "no-such-folder"}, "not a folder"),
        ({"media_io_kwargs": {"video": {"num_frames": 8}}}, "max_frames"),
        ({"mm_processor_kwargs": {"fps": 1}}, "--media-io-kwargs"),
        ({"mm_processor_cache_type": "shm"}, "--mm-processor-cache-type"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(tiny, arguments, message):
    with pytest.raises(ConfigError, match=message):
        EngineArgs(model=str(tiny("idefics3")), **arguments).create_engine_config()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_run_batch_fetches_nothing_and_refuses_each_line_alone(tiny, tmp_path):
    model, file = str(tiny("idefics3")), saved(picture(0))
    with web_server({"/a": file}) as (port, asked):
        sources = file[:-200], f"http://127.0.0.1:{port}/a", file
        bodies = [{"model": model, "messages": user(image_part(each))} for each in sources]
        line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
        lines = [line | {"body": body | {"max_tokens": 1}} for body in bodies]
        (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
        flags = f"-i in -o out --model {model} --max-model-len 64 --enforce-eager".split()
        environment = servers.watched_environment(tmp_path)
        subprocess.run(
            [servers.VLLM, "run-batch", *flags], cwd=tmp_path, env=environment, check=True
        )
    answers = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [answer["response"]["status_code"] for answer in answers] == [400, 400, 200]
    assert not asked
