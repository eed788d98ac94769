"""What this package changes in vLLM's commands."""

import argparse

from maxtext_vllm.errors import ConfigError

_MIDDLEWARE = "http_guard.Guard", "stopping.FailWhatIsLeft"


def adapt(parser: argparse.ArgumentParser) -> None:
    from maxtext_vllm.adapters.vllm.stopping import heed_signals_while_starting

    heed_signals_while_starting()
    for action in parser._actions:
        if action.dest in ("model_tag", "model", "tokenizer", "hf_config_path"):
            action.type = _model_path
        elif action.dest == "middleware":  # The flag appends to this.
            action.default = [f"{__package__}.{name}" for name in _MIDDLEWARE]


def _model_path(text: str) -> str | None:
    from maxtext_vllm.weights.hub import ModelFiles

    try:
        return None if text in ("", "None") else ModelFiles(text).for_transformers()
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
