"""transformers' tokenizer for MaxEngine, which does not import torch.

`AutoTokenizer` imports torch, and the tokenizer that it makes does not. Reading tokenizer.json
directly would give other ids, since many tokenizer classes rebuild parts of it. So another process
makes the tokenizer, and this one unpickles it.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.tokenizer import read_tokenizer


def read_without_torch(files: ModelFiles) -> Any:
    """Returns the tokenizer. If torch is already imported, it is made here, which saves seconds."""
    if "torch" in sys.modules:
        return read_tokenizer(files)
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


def _main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts sooner.
    files = pickle.load(sys.stdin.buffer)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = read_tokenizer(files)
    except ConfigError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
