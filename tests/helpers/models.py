"""Tiny models, and what transformers and MaxText compute from them."""

import dataclasses
import functools
import json
import re
import shutil

import numpy as np
import pytest

from maxtext_vllm import load_model
from tests.helpers import ROOT

DATA = ROOT / "tests" / "data" / "checkpoints"
FAMILIES = """
    llama3.1 llama4 qwen2.5 qwen3 qwen3-moe qwen3-next qwen3.5 qwen3.5-moe gemma2 gemma3 gemma4
    gemma4-moe gemma4-small mixtral gpt-oss deepseek2 deepseek3 olmo3
""".split()
TRAINED = ["llama3.1-train", "llama3.1-sft", "llama3.1-rl"]
TOKENS = np.load(DATA / "llama3.1" / "expected.npz")["tokens"]


@dataclasses.dataclass(frozen=True)
class Fixture:
    """One checkpoint that MaxText wrote."""

    name: str
    layout: str = ""  # By default scanned, if MaxText can scan this family.

    def __post_init__(self):
        if not self.layout:
            object.__setattr__(self, "layout", min(self.meta["checkpoints"]))

    def __str__(self):
        return f"{self.name}-{self.layout}"

    @property
    def meta(self):
        return json.loads((DATA / self.name / "maxtext.json").read_text())

    @property
    def hf(self):
        return DATA / self.name / "hf"

    @property
    def path(self):
        return DATA / self.name / self.meta["checkpoints"][self.layout]["load_parameters_path"]

    @property
    def model_name(self):
        return self.meta["model_name"]

    @property
    def logits(self):
        return np.load(DATA / self.name / "expected.npz")["logits"]

    @property
    def noise(self):
        """How far float32 is from float64, for families that magnify rounding."""
        return json.loads((DATA / self.name / "check.json").read_text()).get("float32_noise", 0)

    @property
    def tolerance(self):
        return max(2e-4, 4 * self.noise)

    @property
    def live_state(self):
        """The paths of MaxText's live model, each with its kind of variable and its shape."""
        listed = json.loads((DATA / self.name / "check.json").read_text())["nnx_state"][self.layout]
        parts = {path: text.split(" ", 1) for path, text in listed.items()}
        return {path: (kind, tuple(json.loads(shape))) for path, (kind, shape) in parts.items()}

    def load(self, **changes):
        options = {
            "load_parameters_path": self.path,
            "model_name": self.model_name,
            "dtype": "float32",
        }
        return load_model(self.hf, **options | changes)


CHECKPOINTS = [
    Fixture(name, layout)
    for name in FAMILIES + TRAINED
    for layout in Fixture(name).meta["checkpoints"]
]


def slow_unless(quick, value, in_ci=True):
    marks = [pytest.mark.slow] if in_ci else [pytest.mark.slow, pytest.mark.exhaustive]
    return pytest.param(value, marks=[] if quick else marks, id=str(value))


UNLIKE = ("llama3.1", "deepseek3", "qwen3.5", "gpt-oss", "gemma3", "gemma4-small")


def sampled(fixtures, in_ci=FAMILIES + TRAINED):
    """Parameters for a test of each checkpoint. Three are quick, and CI has these families'."""
    return [
        slow_unless(
            each.name in UNLIKE[:3] and each == Fixture(each.name), each, each.name in in_ci
        )
        for each in fixtures
    ]


def assert_close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(
        np.asarray(actual), expected, atol=tolerance, rtol=0, equal_nan=False
    )


def config_of(name):
    return json.loads((DATA / name / "hf" / "config.json").read_text())


def copy_of(name, folder, **changes):
    """A fixture's Hugging Face folder, with these fields of config.json changed."""
    shutil.copytree(DATA / name / "hf", folder)
    (folder / "config.json").write_text(json.dumps(config_of(name) | changes))
    return folder


_GLM_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
_GLM_TOWER |= {"out_hidden_size": 48, "projection_intermediate_size": 8}


def _loader(config):
    return (
        "AutoModelForMultimodalLM" if config.model_type == "glm5_next" else "AutoModelForCausalLM"
    )


def random_model(folder, model_type, **fields):
    """Writes a model through transformers, with every tensor large enough to matter."""
    import torch
    import transformers

    sizes = {
        "vocab_size": 256,
        "hidden_size": 48,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    }
    values = {"model_type": model_type, **sizes, **fields}
    if model_type == "glm5_next_text":  # Only the multimodal model has a head.
        values = {"model_type": "glm5_next", "text_config": values, "vision_config": _GLM_TOWER}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    model = getattr(transformers, _loader(config)).from_config(config, dtype=torch.float32)
    config = config.get_text_config()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            scores = torch.rand((len(tensor), config.n_routed_experts), generator=generator)
            tensor.copy_(scores.topk(tensor.shape[1]).indices)
        elif not tensor.is_floating_point():
            continue
        elif "norm" in name:
            tensor.add_(0.3 * noise)  # To 1, or to 0 in a family that adds 1 itself.
        else:
            tensor.copy_(noise * 1.5 / tensor.shape[-1] ** 0.5)
        # Or a deep model is chaotic, and float32's rounding alone moves its logits by 1e-3.
        if re.search(r"\.(o|out|down)_proj", name):
            tensor.mul_(min(1, 2 / config.num_hidden_layers) ** 2)
    model.save_pretrained(folder)
    # As it was given, not as transformers rewrites it.
    (folder / "config.json").write_text(
        json.dumps(values | {"architectures": [type(model).__name__]})
    )
    return folder


@functools.cache
def reference_model(folder, loader=None):
    import torch
    import transformers

    loader = loader or _loader(transformers.AutoConfig.from_pretrained(folder))
    model, report = getattr(transformers, loader).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def reference_logits(folder, tokens=TOKENS):
    import torch

    return reference_model(folder)(
        torch.tensor(np.asarray(tokens)).long(), use_cache=False
    ).logits.numpy()


def rounded_reference_logits(folder):
    """With every weight rounded to bfloat16, and float32 arithmetic."""
    import torch

    rounded = reference_model.__wrapped__(folder)
    for parameter in rounded.parameters():
        parameter.copy_(parameter.bfloat16())
    return rounded(torch.tensor(TOKENS).long()).logits.numpy()


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def reference_rows(folder, prompt, completion):
    """The logits from which each token of the completion was to be chosen."""
    return reference_logits(folder, [[*prompt, *completion[:-1]]])[0, len(prompt) - 1 :]


def assert_greedy(folder, prompt, completion):
    """If each token is the argmax after those before it, the whole is transformers' greedy text."""
    assert list(completion) == reference_rows(folder, prompt, completion).argmax(-1).tolist()


def write_tokenizer(folder, *, bos=True, size=256):
    """Token n is the word `wn`; 0 to 2 are padding, BOS and EOS."""
    import tokenizers
    import transformers

    words = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, size))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<pad>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if bos:
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="</s>",
        bos_token="<s>" if bos else None,
    )
    turns = "{% for m in messages %} w4 {{ m.content }}{% endfor %} w5"
    tokenizer.chat_template = "<s>" + turns if bos else turns
    tokenizer.save_pretrained(folder)
    return tokenizer


def mxfp4_pair(root):
    """A gpt-oss model with MXFP4 experts, and its twin with them decoded by transformers."""
    import torch
    from safetensors.numpy import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
    }
    plain = random_model(root / "plain", "gpt_oss", **sizes)
    tensors, rng = load_file(plain / "model.safetensors"), np.random.default_rng(0)
    encoded = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = encoded.pop(name).shape
        blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(120, 124, blocks.shape[:-1], np.uint8)
        encoded |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = (
            convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
        )
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    packed = shutil.copytree(plain, root / "packed")
    save_file(encoded, packed / "model.safetensors", {"format": "pt"})
    values = json.loads((plain / "config.json").read_text())
    (packed / "config.json").write_text(
        json.dumps(values | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return plain, packed


def with_score_head(family, folder, kind, **fields):
    """Writes a fixture's decoder as transformers' `Sequence` or `Token` classifier."""
    import torch
    import transformers

    torch.manual_seed(0)
    classifier = getattr(transformers, f"AutoModelFor{kind}Classification")
    model = classifier.from_pretrained(
        DATA / family / "hf", dtype=torch.float32, attn_implementation="eager", **fields
    )
    for parameter in model.requires_grad_(False).score.parameters():
        parameter.normal_(std=0.2)
    model.save_pretrained(folder)
    return model
