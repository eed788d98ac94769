"""SmolVLM on new images: the time to the first token, and a batch's rate.

Each side gets the same drawings, and does its own preprocessing within the time. We run through
vLLM with default flags, and llama.cpp as `llama-server` in f16. transformers runs both
in float32 and in its default, bfloat16.
"""

import argparse
import base64
import contextlib
import ctypes
import io
import itertools
import json
import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from benchmarks import llama_cpp
from benchmarks.common import VISION_MODEL, downloaded, mkl_at_full_speed, report, spread, timed
from maxtext_vllm.utils import host

QUESTION = "Describe this image."
BATCH = 8
NEW_TOKENS = 64
_COLORS = "red", "blue", "green", "orange", "purple"

type Engine = Callable[[list[Image.Image], int], object]


def drawing(seed: int, width: int, height: int) -> Image.Image:
    """A disc on white. Neighbouring seeds have different colours."""
    image = Image.new("RGB", (width, height), "white")
    radius = min(width, height) // 3
    center = np.random.default_rng(seed).integers(radius, (width - radius, height - radius))
    ImageDraw.Draw(image).circle(tuple(center), radius, _COLORS[seed % len(_COLORS)])
    return image


def as_address(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _messages(image: Image.Image) -> list[dict[str, Any]]:
    part = {"type": "image_url", "image_url": {"url": as_address(image)}}
    return [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]


def ours() -> Engine:
    from vllm import LLM, SamplingParams

    llm = LLM(str(downloaded(VISION_MODEL)))

    def run(images: list[Image.Image], tokens: int) -> object:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return llm.chat(list(map(_messages, images)), params, use_tqdm=False)

    return run


def with_transformers(dtype: str) -> Engine:
    import torch
    import transformers

    folder = downloaded(VISION_MODEL)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    torch.set_num_threads(host.cpu_threads())
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)

    def run(images: list[Image.Image], tokens: int) -> object:
        each = {"text": [text] * len(images), "images": [[image] for image in images]}
        inputs = processor(**each, return_tensors="pt")
        return model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens)

    return run


@contextlib.contextmanager
def with_llama_cpp(source: Path) -> Iterator[Engine]:
    tower = source / "build" / f"mmproj-{Path(VISION_MODEL).name}-f16.gguf"
    if not tower.exists():
        convert = [sys.executable, source / "convert_hf_to_gguf.py", downloaded(VISION_MODEL)]
        flags = ["--mmproj", "--outtype", "f16", "--outfile", tower]
        subprocess.run([*convert, *flags], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"-m": llama_cpp.gguf(source, VISION_MODEL, "f16"), "--mmproj": tower}
    options |= {"--host": "127.0.0.1", "--port": port, "-t": host.cpu_threads()}
    options |= {"-np": BATCH, "-c": BATCH * 2048}
    command = [source / "build/bin/llama-server", *map(str, itertools.chain(*options.items()))]

    def post(image: Image.Image, tokens: int) -> bytes:
        body = {"messages": _messages(image), "max_tokens": tokens, "temperature": 0}
        data = json.dumps(body | {"ignore_eos": True}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", data) as reply:
            return bytes(reply.read())

    def run(images: list[Image.Image], tokens: int) -> object:
        with ThreadPoolExecutor(BATCH) as pool:
            return list(pool.map(post, images, itertools.repeat(tokens)))

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.2)
            yield run
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="for the first token")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), help="width and height")
    parser.add_argument("--llama-cpp", type=Path, help="as for `throughput`")
    args = parser.parse_args()
    seeds = itertools.count()

    def turn(count: int, tokens: int) -> dict[str, float]:
        images = [drawing(next(seeds), *args.size) for _ in range(count)]
        return {name: timed(lambda run=run: run(images, tokens)) for name, run in engines.items()}

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ctypes.CDLL(mkl_at_full_speed(folder), ctypes.RTLD_GLOBAL)
        engines = {"Ours": ours()}
        engines |= {f"transformers {d}": with_transformers(d) for d in ("float32", "bfloat16")}
        if args.llama_cpp:
            engines["llama.cpp f16"] = stack.enter_context(with_llama_cpp(args.llama_cpp))
        for run in engines.values():
            run([drawing(next(seeds), 800, 200)], 2)
        firsts = [turn(1, 1) for _ in range(args.rounds)]
        batch = turn(BATCH, NEW_TOKENS)
    rows = [["Seconds to the first token"], [f"Tokens a second, {BATCH} requests"]]
    for name in engines:
        seconds = [each[name] for each in firsts]
        rows[0].append(spread(seconds))
        rows[1].append(f"{BATCH * NEW_TOKENS / batch[name]:.2f}")
        if name != "Ours":
            own = statistics.median(each["Ours"] for each in firsts)
            rows[0][-1] += f", {statistics.median(seconds) / own:.2f}x"
            rows[1][-1] += f", {batch[name] / batch['Ours']:.2f}x"
    report(
        ["", *engines], rows, "{}, on images of {} x {}".format(Path(VISION_MODEL).name, *args.size)
    )
    for process in multiprocessing.active_children():  # vLLM's, which this one's end would await.
        process.terminate()


if __name__ == "__main__":
    main()
