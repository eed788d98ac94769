"""What this package changes in vLLM's commands."""

import argparse

from maxtext_vllm.compat import vllm_parser
from maxtext_vllm.errors import ConfigError

_PATH_ARGUMENTS = ("model_tag", "model", "tokenizer", "hf_config_path")
_MIDDLEWARE = (
    "maxtext_vllm.adapters.vllm.http_guard.Guard",
    "maxtext_vllm.compat.failed_requests.ReportsFailures",
    "maxtext_vllm.compat.stopping.FailWhatIsLeft",
)


def adapt(parser: argparse.ArgumentParser) -> None:
    from maxtext_vllm.compat.stopping import heed_signals_while_starting

    heed_signals_while_starting()
    vllm_parser.set_type(parser, _PATH_ARGUMENTS, _model_path)
    vllm_parser.add_middleware(parser, _MIDDLEWARE)


def _model_path(text: str) -> str | None:
    from maxtext_vllm.weights.hub import ModelFiles

    try:
        return None if text in ("", "None") else ModelFiles(text).for_transformers()
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
