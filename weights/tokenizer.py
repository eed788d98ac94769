"""A model's tokenizer, through transformers."""

from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.hub import ModelFiles

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def has_tokenizer(files: ModelFiles) -> bool:
    """Returns whether there is a vocabulary. Without one, transformers makes an empty tokenizer."""
    return any(files.find(name) for name in _VOCABULARIES)


def load_tokenizer(config: Config) -> Any:
    return read_tokenizer(ModelFiles(config.tokenizer_path or config.source, token=config.token))


def read_tokenizer(files: ModelFiles) -> Any:
    if not has_tokenizer(files):
        raise ConfigError(
            f"Found no tokenizer in {str(files)!r}. Set tokenizer_path to a model that has one."
        )
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            files.for_transformers(), token=files.token, trust_remote_code=False
        )
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ConfigError(
            f"transformers cannot read the tokenizer of {str(files)!r}: {error}\nCheck that its "
            "files are whole, and are saved as plain UTF-8."
        ) from error
