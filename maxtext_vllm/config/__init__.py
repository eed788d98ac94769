"""Settings, with MaxText's key names and MaxText's way of passing them."""

from maxtext_vllm.config.arguments import initialize
from maxtext_vllm.config.schema import Config, make_config

__all__ = ["Config", "initialize", "make_config"]
