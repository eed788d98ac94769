"""Images, video and embeddings through a real server: transformers' answer, or a 400."""

import base64
import io
import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

from tests.helpers import servers
from tests.helpers.media_files import (
    data_url,
    image_part,
    photos,
    saved,
    tensor_text,
    user,
    video_file,
    web_server,
)
from tests.helpers.vision_models import VIDEO, continued, marker, picture, reference

TOLERANCE = 1e-3
IMAGE = marker("qwen")
TEMPLATE = (
    "{{ tools | length if tools else '' }}{% for m in messages %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'video' %}"
    f"{VIDEO}{{% else %}}{IMAGE}{{% endif %}}{{% endfor %}};{{% endfor %}}"
)
LIMITS = {
    "MAXTEXT_VLLM_MAX_VIDEO_FRAMES": "40",
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": "30",
    "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": str(64 << 20),
}
PNG = saved(picture(0))
ROWS = torch.randn(21, 48, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3-vl")


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    (home / "photos").mkdir()
    flags = f"""
        --dtype float32 --enforce-eager --max-model-len 256 --max-num-seqs 4 --enable-scale-out
        --max-num-batched-tokens 128 --long-prefill-token-threshold 16 --enable-prompt-embeds
        --allowed-media-domains 127.0.0.1 --allowed-local-media-path {home}/photos
        --trust-request-mm-kwargs --enable-prompt-tokens-details
    """.split()
    with servers.serving(
        folder, home, *flags, "--chat-template", TEMPLATE, environment=LIMITS
    ) as s:
        yield s


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(client, *parts, **fields):
    options = {"logprobs": True, "top_logprobs": 5, "max_tokens": 2, "temperature": 0}
    extra = {"return_tokens_as_token_ids": True, "ignore_eos": True, **fields}
    return client.chat.completions.create(
        model="m", messages=user(*parts), **options, extra_body=extra
    )


def number(token):
    return int(token.removeprefix("token_id:"))


def assert_as_transformers(folder, answer, text, **media):
    model, processor = reference(folder)
    inputs = processor(text=text, **media, return_tensors="pt")
    assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
    for choice in answer.choices:
        steps = choice.logprobs.content
        assert_steps(steps, continued(model, inputs, [number(step.token) for step in steps]))


def assert_steps(steps, expected):
    for step, row in zip(steps, expected, strict=True):
        assert max(abs(t.logprob - row[number(t.token)]) for t in step.top_logprobs) < TOLERANCE


def assert_sees(client, folder, part, file=PNG):
    image = load_image(Image.open(io.BytesIO(file)))
    text = f"{IMAGE}what is in this one;"
    assert_as_transformers(folder, chat(client, part, "what is in this one"), text, images=[image])


def assert_refused(client, word, *parts, **fields):
    with pytest.raises(openai.BadRequestError, match=word):
        chat(client, *parts, **fields)


@pytest.mark.parametrize("name", photos())
def test_a_photo_gives_what_transformers_gives(client, folder, name):
    file = photos()[name]
    assert_sees(client, folder, image_part(file), file)


def test_a_large_photo_fits_in_the_body(client, folder):
    file = saved(picture(0, 3600, 2500), "BMP")
    assert len(data_url(file)) > 32 << 20
    assert_sees(client, folder, image_part(file), file)


def test_a_uuid_neither_fetches_nor_plants_an_image(client, folder):
    for file in saved(picture(10)), saved(picture(11)):
        assert_sees(client, folder, image_part(file, uuid="same"), file)
    assert_refused(client, "no uuid", {"type": "image_url", "image_url": None, "uuid": "same"})


def test_the_hash_of_an_image_cannot_be_claimed(server, client, folder):
    file = saved(picture(12))
    _, rendered = server.ask("v1/chat/completions/render", messages=user(image_part(file)))
    (claimed,) = rendered["features"]["mm_hashes"]["image"]
    assert_sees(client, folder, image_part(PNG, uuid=claimed))
    assert_sees(client, folder, image_part(file), file)
    for name, value in ("features", rendered["features"]), ("content_parts", [{"uuid": claimed}]):
        body = {"token_ids": rendered["token_ids"], "sampling_params": {}, name: value}
        status, answer = server.ask("inference/v1/generate", **body)
        assert status == 400 and f"{name} has no effect" in str(answer)


def test_web_addresses_and_redirects_stay_within_the_list(client, folder):
    with web_server({"/secret": PNG}) as (other, reached):
        outside = f"http://localhost:{other}/secret"
        pages = {"/a": PNG, "/in": "/a", "/out": outside, "/on": "/out", "/loop": "/loop"}
        pages |= {"/large": bytes(31 << 20), "/file": "file:///a.png"}
        with web_server(pages) as (port, asked):
            site = f"http://127.0.0.1:{port}"
            tools = [{"type": "function", "function": {"name": "f"}}]
            chat(client, image_part(f"{site}/a"), tools=tools, tool_choice="none")
            assert asked == ["/a"]
            assert_sees(client, folder, image_part(f"{site}/in"))
            for url in outside, f"{site}/out", f"{site}/on", outside.replace("//", "//127.0.0.1@"):
                assert_refused(client, "allowed.(media-)?domains", image_part(url))
            for path in "loop", "absent", "large", "file":
                assert_refused(client, "could not be read", image_part(f"{site}/{path}"))
    assert not reached


def test_files_stay_within_the_folder(server, client, folder):
    inside = server.folder / "photos"
    for path in inside / "a.png", server.folder / "secret.png":
        path.write_bytes(PNG)
    (inside / "link.png").symlink_to(server.folder / "secret.png")
    os.mkfifo(inside / "pipe")
    assert_sees(client, folder, image_part(f"file://{inside}/a.png"))
    for name in "../secret.png", "link.png":
        assert_refused(client, "subpath", image_part(f"file://{inside}/{name}"))
    for name in "pipe", "absent":
        assert_refused(client, "not a file", image_part(f"file://{inside}/{name}"))


def blank(width, height):
    return image_part(saved(Image.new("1", (width, height))))


GOOD = image_part(PNG)
LOW = {"type": "image_url", "image_url": GOOD["image_url"] | {"detail": "low"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
BAD = {
    "not an image": ("none of JPEG", [image_part(b"words")], {}),
    "another format": ("none of JPEG", [image_part(saved(picture(0), "ICO"))], {}),
    "a cut PNG": ("cut short", [image_part(PNG[:-200])], {}),
    "a cut JPEG": ("cut short", [image_part(saved(picture(0), "JPEG")[:-200])], {}),
    "a cut WebP": ("damaged", [image_part(saved(picture(0), "WEBP")[:-200])], {}),
    "not base64": ("could not be read", [image_part("data:image/png;base64,!!")], {}),
    "no encoding": ("could not be read", [image_part("data:image/png,abc")], {}),
    "a bare path": ("must start with", [image_part("photo.png")], {}),
    "too many pixels": ("VLLM_MAX_IMAGE_PIXELS", [blank(8200, 8200)], {}),
    "too many in all": ("REQUEST_DECODE_BYTES", [blank(3000, 3000)] * 2, {}),
    "too thin": ("aspect ratio", [blank(402, 2)], {}),
    "too wide for the tower": ("tokens at once", [blank(1600, 8)], {}),
    "too many images": ("At most 32", [GOOD] * 33, {}),
    "too long by its images": ("with its images", [blank(64, 64)] * 6, {}),
    "too long with its text": ("maximum context length", [blank(64, 64), "a" * 200], {}),
    "a further marker": ("2 of the marker", [GOOD, "<|image_pad|>"], {}),
    "a marker alone": ("1 of the marker", ["<|image_pad|>"], {}),
    "a video's marker": ("video_pad", [GOOD, VIDEO], {}),
    "cut through an image": ("split or drop", [GOOD], {"truncate_prompt_tokens": 8}),
    "cut of its marker": (
        "0 of the marker",
        ["a" * 9, GOOD, "a" * 9],
        {"truncate_prompt_tokens": 4},
    ),
    "detail": ("auto or high", [LOW], {}),
    "an image in a text part": ("Split the part", [GOOD | {"type": "text", "text": "a"}], {}),
    "image_embeds": ("not implemented", [{"type": "image_embeds", "image_embeds": "AAAA"}], {}),
    "audio": ("audio input is not served", [AUDIO], {}),
    "code": ("trust_remote_code", [GOOD], {"mm_processor_kwargs": {"trust_remote_code": True}}),
    "another model's option": (
        "may have max_pix",
        [GOOD],
        {"mm_processor_kwargs": {"do_pan_and_scan": False}},
    ),
    "enlarged": ("engine's own 4096", [GOOD], {"mm_processor_kwargs": {"min_pixels": 10**10}}),
    "a mode": ("image_mode", [GOOD], {"media_io_kwargs": {"image": {"image_mode": None}}}),
    "a decoder": ("backend", [GOOD], {"media_io_kwargs": {"video": {"backend": "torchcodec"}}}),
    "unheeded frames": ("num_frames", [GOOD], {"media_io_kwargs": {"video": {"num_frames": 4}}}),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_fails_alone(client, folder, name):
    word, parts, fields = BAD[name]
    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(assert_sees, client, folder, GOOD)
        assert_refused(client, word, *parts, **fields)
        beside.result()


@pytest.mark.parametrize(
    ("seed", "fields"), [(20, {"truncate_prompt_tokens": 8}), (21, {"allowed_token_ids": [999]})]
)
def test_an_image_works_after_its_first_request_was_refused(client, folder, seed, fields):
    file = saved(picture(seed))
    assert_refused(client, min(fields), image_part(file), **fields)
    assert_sees(client, folder, image_part(file), file)


def test_a_request_may_ask_for_a_smaller_image(client, folder):
    assert_sees(client, folder, GOOD)
    answer = chat(client, GOOD, mm_processor_kwargs={"max_pixels": 512})
    size = {"shortest_edge": 256, "longest_edge": 512}
    assert_as_transformers(folder, answer, f"{IMAGE};", images=[picture(0)], size=size)


def test_the_other_routes(server, client):
    def bodies(url):
        given = {"type": "input_image", "image_url": url, "detail": "auto"}
        block = {"type": "image", "source": {"type": "url", "url": url}}
        return {
            "v1/responses": {"input": user(given), "max_output_tokens": 1},
            "v1/messages": {"messages": user(block), "max_tokens": 1},
            "v1/messages/count_tokens": {"messages": user(block)},
            "v1/chat/completions/batch": {"messages": [user(image_part(url))], "max_tokens": 1},
            "tokenize": {"messages": user(image_part(url))},
        }

    length = chat(client, GOOD).usage.prompt_tokens
    for route, body in bodies(data_url(PNG)).items():
        status, answer = server.ask(route, **body)
        assert status == 200, answer
        usage = answer.get("usage", answer)
        names = "count", "prompt_tokens", "input_tokens", "cache_read_input_tokens"
        names += ("cache_creation_input_tokens",)
        assert sum(usage.get(name) or 0 for name in names) == length, route
    with web_server({"/a": PNG}) as (port, asked):
        for url in f"http://localhost:{port}/a", data_url(PNG[:-200]):
            for route, body in bodies(url).items():
                assert server.ask(route, **body)[0] == 400, route
    assert not asked


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


@pytest.mark.parametrize(("suffix", "fps"), [("mp4", None), ("mkv", 4), ("avi", None)])
def test_a_video_and_its_first_part(client, folder, tmp_path, suffix, fps):
    import cv2

    data = video_file(path := tmp_path / f"clip.{suffix}")
    capture = cv2.VideoCapture(str(path))
    frames = np.stack([capture.read()[1][..., ::-1] for _ in range(12)])
    answer = chat(client, video_part(data), media_io_kwargs=fps and {"video": {"fps": fps}})
    media = {"videos": [frames], "video_metadata": [{"fps": 4.0, "total_num_frames": 12}]}
    assert_as_transformers(folder, answer, f"{VIDEO};", **media, fps=fps or 2)
    assert_refused(client, "cut short", video_part(data[: len(data) * 3 // 4]))


def test_a_bad_video(client, tmp_path):
    path = tmp_path / "clip.mp4"
    whole = video_file(path)
    start, end = whole.index(b"mdat") + 4, whole.index(b"moov") - 4
    middle = (start + end) // 2
    assert_refused(
        client, "damaged", video_part(whole[:middle] + bytes(end - middle) + whole[end:])
    )
    assert_refused(client, "none of MP4", video_part(b"#EXTM3U\nclip.ts\n"))
    assert_refused(client, "over 40 frames", video_part(video_file(path, 41)))
    assert_refused(client, "one frame", video_part(video_file(path, 1)))
    too_few = {"video": {"max_frames": 1}}
    assert_refused(client, "not suit", video_part(whole), media_io_kwargs=too_few)
    large = video_part(video_file(path, 12, (1920, 1080), flat=True))
    assert_refused(client, "DECODE_BYTES", large, media_io_kwargs={"video": {"fps": 4}})


def after_rows(folder, rows, tokens):
    model, _ = reference(folder)
    more = model.get_input_embeddings()(torch.tensor(tokens[:-1], dtype=torch.long))
    logits = model(inputs_embeds=torch.cat([rows, more])[None], use_cache=False).logits
    return logits[0, -len(tokens) :].log_softmax(-1).numpy()


def complete(server, embeddings, **fields):
    options = {"max_tokens": 3, "logprobs": 5, "return_tokens_as_token_ids": True, **fields}
    return server.ask("v1/completions", prompt_embeds=embeddings, ignore_eos=True, **options)


def test_embeddings_in_a_completion(server, folder):
    for rows, cached in (ROWS, False), (ROWS, True), (-ROWS, False):
        status, answer = complete(server, tensor_text(rows), n=2, seed=0)
        assert status == 200, answer
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] or not cached
        for choice in answer["choices"]:
            logprobs = choice["logprobs"]
            expected = after_rows(folder, rows, list(map(number, logprobs["tokens"])))
            for top, row in zip(logprobs["top_logprobs"], expected, strict=True):
                assert max(abs(top[token] - row[number(token)]) for token in top) < TOLERANCE
    for fields in {"echo": True}, {"prompt_logprobs": 1}:
        assert complete(server, tensor_text(ROWS), **fields)[0] == 400
    assert "times n" in str(complete(server, ["a"] * 600, n=2))


def test_embeddings_in_a_chat_and_beside_an_image(client, folder):
    model, processor = reference(folder)
    words = "these words come as rows"
    rows = model.get_input_embeddings()(torch.tensor(processor.tokenizer.encode(words)))
    part = {"type": "prompt_embeds", "data": tensor_text(rows)}
    assert_as_transformers(folder, chat(client, "a", part, "b", part), f"a{words}b{words};")
    answer = chat(client, part, GOOD, part, "b", n=2, temperature=1)
    assert_as_transformers(folder, answer, f"{words}{IMAGE}{words}b;", images=[picture(0)])
    assert_refused(client, "prompt_logprobs", part, GOOD, prompt_logprobs=1)
    cut = {"truncate_prompt_tokens": 30, "truncation_side": "right"}
    assert_refused(client, "truncate_prompt_tokens", GOOD, "a" * 40, part, **cut)


def compressed(text):
    source, file = zipfile.ZipFile(io.BytesIO(base64.b64decode(text))), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return base64.b64encode(file.getvalue()).decode()


BAD_TENSORS = {
    "not base64": "!!",
    "not a file": "AAAA",
    "cut short": tensor_text(ROWS)[:400],
    "a dict": tensor_text({"rows": ROWS}),
    "empty": tensor_text(ROWS[:0]),
    "narrow": tensor_text(ROWS[:, :40]),
    "a batch": tensor_text(torch.stack([ROWS, ROWS])),
    "integers": tensor_text(ROWS.long()),
    "NaN": tensor_text(ROWS.log()),
    "too large for the dtype": tensor_text(ROWS.double() * 1e300),
    "sparse": tensor_text(ROWS.to_sparse()),
    "without numbers": tensor_text(ROWS[:1].to("meta")),
    "expanded": tensor_text(ROWS[:1].expand(100, 48)),
    "compressed": compressed(tensor_text(torch.zeros(100, 48))),
}


@pytest.mark.parametrize("name", BAD_TENSORS)
def test_a_malformed_tensor(server, client, name):
    status, answer = complete(server, BAD_TENSORS[name])
    assert status == 400 and "prompt_embeds" in json.dumps(answer), answer
    part = {"type": "prompt_embeds", "data": BAD_TENSORS[name]}
    assert_refused(client, "prompt_embeds", part)
    assert_refused(client, "prompt_embeds", part, GOOD)
