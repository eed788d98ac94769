"""Published models' shapes, with random weights in each format, adapters and a draft head."""

import argparse
import functools
import json
import math
import zlib
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from maxtext_vllm.families import FAMILIES, read_config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.quant.coded import CodedMatrix, Layout, code_dtype
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.huggingface.checkpoint import expected_layouts
from maxtext_vllm.weights.random_weights import RandomWeights
from tests.helpers import published

type Values = dict[str, Any]
"""What a config.json holds."""

_QWEN_3 = {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True}
MODELS = {
    "llama-8b": published.LLAMA_8B,
    "qwen-1.7b": published.llama(2048, 6144, 28, 16, 151_936) | _QWEN_3,
    "qwen-30b-a3b": published.QWEN_30B,
    "qwen3.5-35b-a3b": published.QWEN_35B,
    "tiny": published.llama(256, 512, 4, 4, vocab=1024, kv_heads=2),  # Tries a command on a CPU.
    "tiny-3.5": published.QWEN_35B | published.llama(256, 512, 4, 4, 1024, 2) | {"num_experts": 8},
}
_ROUTERS = {"modules_to_not_convert": ["mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b"]}
SCHEMES: dict[str, Values | None] = {
    "bfloat16": None,
    "fp8": {"quant_method": "fp8", **_ROUTERS},
    "fp8-blocks": {"quant_method": "fp8", "weight_block_size": [128, 128], **_ROUTERS},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, **_ROUTERS},
}
FIRST_WORD = 3  # The tokens before it are special.
LORA_RANK = 16


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int, help="fewer leave more room for the KV cache")


def chosen(args: argparse.Namespace) -> Values:
    values = MODELS[args.model] | {"max_position_embeddings": 32_768, "dtype": "bfloat16"}
    values["num_hidden_layers"] = args.layers or values["num_hidden_layers"]
    architecture = FAMILIES[values["model_type"]].architecture
    return values | {"architectures": [architecture], "eos_token_id": 2}


def write_config(folder: Path, values: Values) -> str:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    return str(folder)


def write_model(folder: Path, values: Values) -> str:
    """Writes config.json, and a tokenizer in which token n is the word `wn`."""
    from tests.helpers.models import write_tokenizer

    write_tokenizer(folder, size=values["vocab_size"])
    return write_config(folder, values)


def eagle3_head(values: Values) -> Values:
    """Returns the config of a head as EAGLE publishes them: one dense layer, and 32,000 tokens."""
    sizes = (values[name] for name in ("hidden_size", "intermediate_size"))
    head = published.llama(*sizes, 1, values["num_attention_heads"], values["vocab_size"], 2)
    head |= {"num_key_value_heads": values["num_key_value_heads"]}
    predicted = min(32_000, values["vocab_size"] // 2)
    return head | {"draft_vocab_size": predicted, "architectures": ["LlamaForCausalLMEagle3"]}


def write_adapter(folder: Path, values: Values, seed: int) -> str:
    """Writes PEFT's files for LoRA on every projection but the routed experts'."""
    import peft
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    names = "(q|k|v|o|gate|up|down|out)_proj|in_proj_(qkv|z)"
    config = peft.LoraConfig(r=LORA_RANK, target_modules=rf".*\.({names})")
    with torch.device("meta"):
        shapes = transformers.AutoConfig.for_model(**values)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(shapes), config)
    factors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    config.save_pretrained(folder)
    tensors = {name: 0.02 * torch.randn(each.shape) for name, each in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def layouts(values: Values) -> dict[str, Layout]:
    scheme = read_scheme(values)
    return expected_layouts(read_config(values), scheme) if scheme else {}


class RandomCodes(RandomWeights):
    """Random weights, as a checkpoint with the config's `quantization_config` would hold them."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.layouts = layouts(json.loads(config.config_json))

    def coded_tensors(self, paths: Set[str]) -> Iterator[tuple[str, Any]]:
        for path, tensor in self.tensors():
            yield path, self._coded(path) if path in paths else tensor

    def _coded(self, path: str) -> CodedMatrix:
        *first, last = shape = model_shapes(self.config)[path]
        if "attention/out/" in path:
            shape = math.prod(first), last
        elif "attention/" in path:
            shape = shape[0], math.prod(shape[1:])
        return random_codes(jax.random.key(zlib.crc32(path.encode())), self.layouts[path], shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_codes(key: jax.Array, layout: Layout, shape: tuple[int, ...]) -> CodedMatrix:
    """Returns a matrix whose numbers have a deviation of about 0.02."""
    if layout.code == "fp8":
        codes, deviation = (64 * jax.random.normal(key, shape)).astype(jnp.float8_e4m3fn), 64
    else:
        codes, deviation = jax.random.randint(key, shape, -7, 8, np.int8).view(np.uint8) & 15, 4
    scales = jnp.full(layout.abstract(shape).scales.shape, 0.02 / deviation, layout.scale_dtype)
    return CodedMatrix(layout.code, layout.group, codes.view(code_dtype(layout.code)), scales)
