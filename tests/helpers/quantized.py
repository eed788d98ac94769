"""Quantized checkpoints, each written by its format's own library."""

import json
import shutil
import types

import numpy as np

from tests.helpers import models

DATA = models.DATA.parent / "quantized"
FORMATS = sorted(path.parent.name for path in DATA.glob("*/config.json"))


def expected_logprobs(name):
    """For the first row of `TOKENS`."""
    return np.load(DATA / name / "expected.npy")


def changed_copy(name, folder, **changes):
    """With these fields of quantization_config changed."""
    shutil.copytree(DATA / name, folder)
    values = json.loads((folder / "config.json").read_text())
    values["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def as_older_modelopt(name, folder):
    """With the scheme in hf_quant_config.json alone."""
    shutil.copytree(DATA / name, folder)
    values = json.loads((folder / "config.json").read_text())
    del values["quantization_config"]
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def fp8_pair(source, root, block=(4, 8)):
    """`source` decoded from transformers' block-wise FP8, which is DeepSeek's, and in it."""
    import transformers
    from safetensors.torch import load_file, save_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = types.SimpleNamespace(quantization_config=config)
    decoded = load_file(source / "model.safetensors")
    encoded = dict(decoded)
    for name, tensor in decoded.items():
        is_matrix = ".layers." in name and "proj" in name and "bias" not in name
        written = Fp8Quantize(quantizer).convert({name: tensor}) if is_matrix else {}
        if len(written) == 2:
            encoded |= written
            decoded[name] = Fp8Dequantize(quantizer)._dequantize_one(
                *written.values(), tensor.dtype
            )
    plain, packed = (shutil.copytree(source, root / name) for name in ("plain", "packed"))
    for folder, tensors in (plain, decoded), (packed, encoded):
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    values = json.loads((source / "config.json").read_text())
    values["quantization_config"] = config.to_dict()
    (packed / "config.json").write_text(json.dumps(values))
    return plain, packed
