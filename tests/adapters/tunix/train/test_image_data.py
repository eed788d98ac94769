"""Images in the forms that datasets hold them, and what is refused. No model is loaded."""

import base64
import csv
import io
import json
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from maxtext_vllm import initialize
from maxtext_vllm.adapters.tunix.train.data.pictures import opened, picture_of
from maxtext_vllm.adapters.tunix.train.data.rows import PREPARED_ROWS, Rows, digest_of
from maxtext_vllm.adapters.tunix.train.data.vision import Vision
from maxtext_vllm.adapters.tunix.train.rl import inputs as rl_inputs
from maxtext_vllm.adapters.tunix.train.settings import rl, supervised
from maxtext_vllm.adapters.tunix.train.supervised.inputs import Inputs
from maxtext_vllm.adapters.tunix.train.supervised.objectives import batch_of
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.vision.architecture import MediaConfig
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.training.prefix_trees import forests
from maxtext_vllm.training.samples import Batch
from tests.helpers.train_rl import arguments, write_rows
from tests.helpers.vision_models import picture

picture(0).save(_buffer := io.BytesIO(), "PNG")
PNG = _buffer.getvalue()
ADDRESS = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
PLAIN = {"prompt": "what?", "answer": "this"}


def asking(*parts):
    text = {"type": "text", "text": "what?"}
    reply = {"role": "assistant", "content": [{"type": "text", "text": "this"}]}
    return {"messages": [{"role": "user", "content": [*parts, text]}, reply]}


@pytest.fixture
def read(tiny_vision, tmp_path):
    """Returns the rows that a command would train on."""
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(PNG)
    (tmp_path / "in/cut.png").write_bytes(PNG[:200])
    picture(1).save(tmp_path / "in/b.png")

    def read(rows, command="train-sft", **changes):
        data = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        keys = {"hf_model_name": tiny_vision("qwen3-vl"), "dataset_name": data}
        keys |= {"enable_data_shuffling": False}
        if command != "train-rl":
            argv = ["", *arguments(keys | {"eval_steps": 0}, **changes)]
            return Inputs(*supervised.read_settings(command, argv)).rows.first
        keys |= {"num_batches": 1, "num_test_batches": 0}
        settings, config = rl.read_settings(["", *arguments(keys, **changes)])
        inputs = rl_inputs.Inputs(settings, config)
        first = rl_inputs.load_data(settings, config, inputs.prompts).training.first
        inputs.prepare(first)
        return first

    return read


@pytest.mark.parametrize("command", ["train-sft", "train-rl"])
def test_every_form_gives_the_same_row(command, read, tmp_path):
    def seen(rows, **changes):
        keys = {"reward_functions": "maxtext:match_format_exactly"} if "rl" in command else {}
        row = read(rows, command, **keys, **changes)[0]
        return row.key, row.pictures

    expected = seen([PLAIN | {"image": "in/a.png"}])
    assert expected != seen([PLAIN | {"image": "in/b.png"}])
    human = [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "this"}]
    for row in (
        PLAIN | {"Images": [ADDRESS]},
        PLAIN | {"image": {"bytes": None, "path": str(tmp_path / "in/a.png")}},
        PLAIN | {"image": (tmp_path / "in/a.png").as_uri(), "prompt": "<|image|>what?"},
        {"messages": human, "image": "in\\a.png"},
        asking() | {"images": ["in/a.png"]},
        asking({"type": "image", "image": "in/a.png"}),
        asking({"image": "in/a.png"}),
        asking({"type": "image_url", "image_url": {"url": ADDRESS}}),
    ):
        assert seen([row]) == expected, row
    assert seen([PLAIN | {"photo": "in/a.png"}], train_image_column="photo") == expected

    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([[*PLAIN, "image"], [*PLAIN.values(), "in/a.png"], [*"ab", ""]])
    assert seen(tmp_path / "rows.csv") == expected
    # Arrow gives the text's part a null image, and the image's a null text.
    row = asking({"type": "image", "index": 0}) | {"images": [{"bytes": PNG, "path": "gone.png"}]}
    table = datasets.Dataset.from_list([row]).cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "rows.parquet")
    assert seen(tmp_path / "rows.parquet") == expected


@pytest.mark.parametrize("mode", ["CMYK", "RGBA", "RGB", "P", "L"])
def test_a_file_is_opened_as_transformers_does(mode, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # On its side.
    image = picture(0).convert(mode)
    if mode == "RGBA":
        image.putalpha(picture(1).convert("L"))
    image.save(path := tmp_path / ("a.jpg" if mode == "CMYK" else "a.png"), exif=exif)
    expected = load_image(str(path))
    for source in path, path.read_bytes(), Image.open(path):
        found = picture_of(source, "row 1")
        assert found.size == expected.size == (28, 40)
        np.testing.assert_array_equal(opened({"image": [found]})["image"][0], expected)


def test_no_limit_cuts_an_image_and_none_is_a_target(read):
    reply = {"role": "assistant", "content": "this"}
    second = asking({"type": "image", "image": "in/b.png"})["messages"][0]
    rows = [{"messages": [{"role": "user", "content": "what?"}, reply, second, reply]}]
    (whole,) = read(rows, sft_train_on_completion_only=False)
    ids, trained = whole.sequences[0]
    (places,) = np.nonzero(ids >= 256)
    assert len(places) > 4 and trained.sum() == len(ids) - 1 - len(places)
    cut = read(rows, sft_train_on_completion_only=False, max_target_length=places[3])
    (sample,) = batch_of(cut, 1).samples()
    assert sample.targets.tolist() == ids[1 : places[0]].tolist()
    assert sample.inputs.max() < 256


def test_a_row_is_held_out_by_its_image_too(read, tmp_path):
    rows = [PLAIN | {"image": f"in/{name}.png"} for name in "ab"]
    held_out = write_rows(tmp_path / "test.jsonl", [PLAIN | {"photo": ADDRESS}])
    keys = {"eval_dataset_name": held_out, "eval_steps": 1}
    (kept,) = read(rows, eval_image_column="photo", **keys)
    assert kept.place.startswith("row 2")
    with pytest.raises(ConfigError, match=r"test\.jsonl has no image in a column named image"):
        read(rows, **keys)


def test_a_prompt_with_no_image_may_leave_out_the_column(read, tmp_path):
    keys = {"reward_functions": "maxtext:match_format_exactly", "num_batches": 2}
    without, with_one = read([PLAIN, PLAIN | {"image": "in/a.png"}], "train-rl", **keys)
    assert without.columns["image"] is None
    np.testing.assert_array_equal(opened(with_one.columns["image"]), picture(0))
    picture(1).save(tmp_path / "in/a.png")
    with pytest.raises(ConfigError, match="has changed since"):
        opened(with_one.columns)


def test_the_processors_template_is_used(read, tiny_vision, tmp_path):
    folder = shutil.copytree(tiny_vision("qwen3-vl"), tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    rows = [PLAIN | {"image": "in/a.png"}]
    assert read(rows, hf_model_name=folder)[0].key == read(rows)[0].key


A = PLAIN | {"image": "in/a.png"}
REPEATED_AS_TEXT = {
    "prompt": asking({"type": "image", "image": "in/a.png"})["messages"][:1],
    "chosen": asking()["messages"],
    "rejected": [asking()["messages"][0], {"role": "assistant", "content": "that"}],
}
AGENT = {"command": "train-rl", "rl.env_class": "examples/agent/calculator.py:Calculator"}


@pytest.mark.parametrize(
    ("row", "changes", "error"),
    [
        (PLAIN | {"image": "http://127.0.0.1:1/a.png"}, {}, "none is fetched"),
        (asking({"type": "image", "url": "https://127.0.0.1:1/a"}), {}, "none is fetched"),
        (PLAIN | {"image": "a.png"}, {}, "Found no file 'a.png', an image of row 1"),
        (PLAIN | {"image": "in/cut.png"}, {}, r"Cannot read .*cut\.png, an image of row 1"),
        (PLAIN | {"image": 7}, {}, "must be a file's path"),
        (A | {"images": ["in/b.png"]}, {}, "both image and images"),
        (asking({"type": "image"}), {}, "0 image.* a place for 1"),
        (A | {"prompt": "<image> or <image>"}, {}, "1 image.* a place for 2"),
        (A | {"prompt": "<|image_pad|>"}, {}, r"1 image.* 2 time"),
        (asking({"type": "video"}) | {"image": "in/a.png"}, {}, "Only texts and images"),
        (asking({"type": "video", "video": "v.mp4"}), {}, "has video"),
        (asking({"type": "input_audio"}), {"command": "train-rl"}, "has audio"),
        (PLAIN | {"prompt": "<video>what?", "videos": ["v.mp4"]}, {}, "has video"),
        (PLAIN | {"prompt": "<image>what?", "photo": "in/a.png"}, {}, "<image> in its text"),
        (REPEATED_AS_TEXT, {"command": "train-dpo"}, "needs one prompt"),
        ({"text": "words", "image": "in/a.png"}, {}, "needs the chat template"),
        (A, {"command": "train-rl", "use_chat_template": False}, r"1 image.* 0 time"),
        (A, {"use_multimodal": False}, "use_multimodal is false"),
        (PLAIN, {"use_multimodal": True}, "no image in a column named image"),
        (A, {"train_image_column": "photo"}, "no image in a column named photo"),
        (A, {"freeze_vision_encoder_params": False}, "not implemented"),
        (A, {"mm_processor_kwargs.max_pixel": 512}, "does not take.*max_pixels"),
        (A, {"command": "train-rl", "rl.algo_variant": "ppo"}, "critic takes no images"),
        (A, AGENT, "env_class takes no images"),
        (A, {"command": "train-rl", "reward_functions": "http://127.0.0.1:1"}, "takes none"),
    ],
)
def test_refusals(row, changes, error, read):
    with pytest.raises(ConfigError, match=error):
        read([row], **changes)


def test_an_image_is_never_passed_over(read, tiny_llama, tiny_vision):
    with pytest.raises(ConfigError, match=r"row 2 .* has an image, but .* no vision tower"):
        read([PLAIN, A], hf_model_name=tiny_llama)
    taught = {"teacher_overrides.hf_model_name": tiny_vision("qwen3-vl")}
    with pytest.raises(ConfigError, match="train-distill takes no images"):
        read([A], "train-distill", **taught)
    with pytest.raises(ConfigError, match=r"first rows have none\. Set use_multimodal=true"):
        read([PLAIN] * PREPARED_ROWS + [A], use_chat_template=False)
    assert read([A], train_image_column="")[0].key == read([PLAIN])[0].key


def test_words_that_look_like_media_are_text(read, tiny_llama):
    row = PLAIN | {"prompt": "what are <image> and <video>?"}
    assert read([row], train_image_column="")
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    assert read([row], hf_model_name=tiny_llama, chat_template=template)


def test_a_late_rows_own_image_is_looked_for_at_the_start(read, monkeypatch):
    monkeypatch.setattr(Rows.__init__, "__defaults__", (None, (), 1))
    rows = [asking({"type": "image", "image": f"in/{name}.png"}) for name in ("a", "b", "gone")]
    with pytest.raises(ConfigError, match=r"no file 'in/gone\.png', an image of row 3"):
        read(rows)


def test_a_digest_has_an_images_pixels():
    first, same, other = picture(0), picture(0), picture(1)
    assert digest_of([first]) == digest_of([same]) != digest_of([other])


def test_a_size_that_a_run_sets_holds_in_its_files(tiny_vision, tmp_path):
    from transformers import AutoProcessor

    folder = shutil.copytree(tiny_vision("qwen3-vl"), tmp_path / "model")
    size = {"shortest_edge": 64, "longest_edge": 4096}
    for options in {"max_pixels": 2**20}, {"size": size}:
        vision = Vision(initialize(hf_model_name=str(folder)), options, "")
        vision.processor.write_options(folder)
    assert dict(AutoProcessor.from_pretrained(folder).image_processor.size) == size


def test_the_table_drops_the_image_that_was_used_longest_ago():
    table, encoded = ImageTable(MediaConfig(1), 10, 4, room=2 * 4 * 8), []

    def add(number):
        return table.add(number, [(1, 1), (1, 3)], lambda: encoded.append(number) or rows + number)

    rows = np.arange(4.0)[:, None]
    assert [add(n).tolist() for n in (0, 1, 0)] == [
        [10, 11, 11, 11],
        [12, 13, 13, 13],
        [10, 11, 11, 11],
    ]
    for number in 0, 1, 0, 2, 0, 1:
        np.testing.assert_array_equal(table.rows(add(number)[-1]), rows[1:] + number)
    assert encoded == [0, 1, 2, 1]


def test_samples_whose_experts_differ_within_an_image_share_none_of_it():
    experts = np.zeros((2, 7, 1, 1), int)
    experts[1, 3] = 1
    prompts = np.array([[5, 300, 300, 300, 300, 6]] * 2)
    samples = Batch(prompts, np.ones((2, 1), int), np.ones((2, 7), bool), experts).samples()
    (forest,) = forests(samples, 99, None)
    assert np.intersect1d(*forest.paths).tolist() == [0]
