"""transformers' tokenizer for MaxEngine, which does not import torch.

`AutoTokenizer` imports torch, and the tokenizer that it makes does not. Reading tokenizer.json
directly would give other ids, since many tokenizer classes rebuild parts of it. So another process
makes the tokenizer, and this one unpickles it.
"""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.tokenizer import read_tokenizer


def read_without_torch(files: ModelFiles) -> Any:
    """A process that has torch already saves the seconds that another one takes to start."""
    if "torch" in sys.modules:
        return _read(files)
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps(files),
        stdout=subprocess.PIPE,
        env=os.environ | variables,
        check=True,
    )
    result = pickle.loads(done.stdout)
    if isinstance(result, ConfigError):
        raise result
    return result


def _read(files: ModelFiles) -> Any:
    """transformers takes JSON only as plain UTF-8, so it gets a copy of any other."""
    entries = files.find_all("*") if files.folder else []
    others = [path for path in entries if path.suffix == ".json" and _encoding(path) != "utf-8"]
    if not others:
        return read_tokenizer(files)
    with tempfile.TemporaryDirectory(prefix="maxtext-vllm-") as folder:
        for path in entries:
            if path in others:
                Path(folder, path.name).write_text(
                    path.read_text(_encoding(path), "replace"), "utf-8"
                )
            else:
                Path(folder, path.name).symlink_to(path.absolute())
        return read_tokenizer(ModelFiles(folder))


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def _main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts sooner.
    files = pickle.load(sys.stdin.buffer)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = _read(files)
    except ConfigError as error:
        result = error
    except Exception as error:  # The tokenizers library raises a bare Exception.
        result = ConfigError(f"transformers cannot read the tokenizer of {str(files)!r}: {error}")
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
