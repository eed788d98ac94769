"""A task for `maxtext-vllm train-rl` with images: a part passes inspection if it is blue.

Every prompt is the same, and half the parts pass. So a model that does not look at the drawing gets
half right. Run this file to draw the data into a new folder:

    python examples/images/parts.py parts

With `--blank` the answers are the same, and every drawing is empty.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

PROMPT = "A blue part passes inspection. Does this part pass? Answer yes or no."
ROWS = {"train": 32, "test": 32}
SIDE = 128


def correct(completions: list[str], answer: list[str]) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [float(text.strip(" .").lower() == right) for text, right in pairs]


def drawing(rng: random.Random, blue: bool) -> Image.Image:
    """Returns a polygon of any shape, size, place and shade."""
    strong, weak, other = rng.randint(170, 255), rng.randint(0, 80), rng.randint(0, 80)
    radius = rng.randint(25, 45)
    circle = rng.randint(radius, SIDE - radius), rng.randint(radius, SIDE - radius), radius
    color = (weak, other, strong) if blue else (strong, other, weak)
    image = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(image).regular_polygon(circle, rng.randint(3, 8), rng.randrange(360), color)
    return image


def write(folder: Path, blank: bool) -> None:
    rng = random.Random(0)
    folder.mkdir()
    for number, (split, count) in enumerate(ROWS.items()):
        # A row is not trained on if its image is held out, so each split has a blank of its own.
        empty = Image.new("RGB", (SIDE + number, SIDE + number), "white")
        with (folder / f"{split}.jsonl").open("w") as file:
            for index in range(count):
                name, blue = f"{split}_{index}.png", index % 2 == 0
                (empty if blank else drawing(rng, blue)).save(folder / name)
                row = {"prompt": PROMPT, "image": name, "answer": "yes" if blue else "no"}
                file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blank", action="store_true")
    write(**vars(parser.parse_args()))
