"""`maxtext-vllm decode`."""

import argparse

from maxtext_vllm.adapters.cli.shared import log_to_stderr, settings_of
from maxtext_vllm.errors import ConfigError, optional_import


def run(args: argparse.Namespace) -> None:
    config = settings_of(args)
    log_to_stderr()
    if config.use_tunix and config.engine != "vllm":
        raise ConfigError("use_tunix rolls out through vLLM. Drop it, or engine.")
    if config.use_tunix:
        from maxtext_vllm.sharding import configured_mesh
        from maxtext_vllm.weights.hub import ModelFiles
        from maxtext_vllm.weights.load import configured_model

        decode = optional_import("adapters.tunix.decode").decode_with_tunix
        files = ModelFiles(config.source, token=config.token)
        mesh = configured_mesh(config)
        print(decode(config, configured_model(files, config, mesh), mesh))
    elif config.engine == "maxengine":
        from maxtext_vllm.adapters.jetstream.decode import decode_multi

        for text in decode_multi(config):
            print(text)
    else:
        from maxtext_vllm.adapters.vllm.decode import decode as through_vllm

        print(through_vllm(config))
