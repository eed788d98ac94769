"""Checks that the real MaxText loads what `maxtext-vllm convert` writes, and agrees on the logits.

    ./run python -m tests.against_maxtext MAXTEXT_PYTHON [FIXTURE_OR_MODEL ...]

MAXTEXT_PYTHON is the interpreter of MaxText's own environment (docs/contributing.md).
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.helpers import offline

TOLERANCE = 2e-4


def run_maxtext(jobs):
    """In MaxText's environment."""
    from tests.data.checkpoints import make

    for out in json.loads(jobs):
        keys = json.loads(Path(out, "keys.json").read_text())
        checkpoint = {key: keys.pop(key) for key in ("load_parameters_path", "scan_layers")}
        meta = {"model_name": keys.pop("model_name"), "overrides": keys, "run_overrides": make.RUN}
        logits, _ = make.maxtext_logits(meta, Path(out), checkpoint, np.load(f"{out}/tokens.npy"))
        np.save(f"{out}/logits.npy", logits)


def main(python, *names):
    from maxtext_vllm import initialize, load_model
    from maxtext_vllm.weights.export.convert import to_maxtext
    from maxtext_vllm.weights.hub import ModelFiles
    from tests.helpers import models

    with tempfile.TemporaryDirectory() as root:
        ours = {}
        allowed = {}
        for name in names or models.FAMILIES:
            source = models.Fixture(name).hf if name in models.FAMILIES else name
            scans = name != "gemma4-small"  # MaxText cannot.
            for layout in ("scanned", "unscanned") if scans else ("unscanned",):
                out = Path(root, f"{Path(name).name}-{layout}")
                keys = to_maxtext(
                    ModelFiles(source),
                    initialize(),
                    out,
                    scanned=layout == "scanned",
                    allow_other_logits=True,
                )
                known = name in models.FAMILIES
                allowed[out.name] = models.Fixture(name).tolerance if known else TOLERANCE
                (out / "keys.json").write_text(json.dumps(keys))
                np.save(out / "tokens.npy", models.TOKENS)
                model = load_model(out, load_parameters_path=out, dtype="float32")
                ours[str(out)] = np.asarray(model(models.TOKENS))
        command = [python, "-m", __spec__.name, "--in-maxtext", json.dumps(list(ours))]
        subprocess.run(command, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        gaps = {Path(k).name: np.abs(np.load(f"{k}/logits.npy") - v).max() for k, v in ours.items()}
    for name, gap in gaps.items():
        print(f"{name:32} largest logit gap {gap:.1e}")
    return int(not all(gap <= allowed[name] for name, gap in gaps.items()))


if __name__ == "__main__":
    offline.apply()
    sys.exit(run_maxtext(sys.argv[2]) if sys.argv[1] == "--in-maxtext" else main(*sys.argv[1:]))
