"""Tiny vision models with their processors, as transformers saves them, and what it computes."""

import functools
import string

import numpy as np
from PIL import Image

from tests.helpers import models
from tests.helpers.engines import engine

TOLERANCE = 1e-3
_SPECIAL = (
    """
    <pad> <s> </s> <image> <fake_token_around_image> <end_of_utterance> <global-img>
    <start_of_image> <end_of_image> <image_soft_token> <|video|> <|audio|> <|vision_start|>
    <|vision_end|> <|image_pad|> <|video_pad|> <|image|> <|image_start|> <|image_end|> <|patch|>
    <|tile_x_separator|> <|tile_y_separator|>
""".split()
    + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
)
_PIECES = [*_SPECIAL, *string.printable, "\n\n", "\n\n\n", "\n\n\n\n"]
ID = {piece: index for index, piece in enumerate(_PIECES)}

_VIT = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 4, "patch_size": 4}
_TEXT = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 3}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_QWEN_IDS = {
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "vision_end_token_id": ID["<|vision_end|>"],
}
_QWEN_VIT = {"hidden_size": 32, "intermediate_size": 40, "depth": 3, "num_heads": 4}
_QWEN_VIT |= {"patch_size": 4, "num_position_embeddings": 25}
_GEMMA4_VIT = _VIT | {"num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 64}
_GEMMA4_VIT |= {"pooling_kernel_size": 2, "default_output_length": 70}
_GEMMA4_IDS = {
    "image_token_id": ID["<image_soft_token>"],
    "boi_token_id": ID["<start_of_image>"],
    "eoi_token_id": ID["<end_of_image>"],
    "video_token_id": ID["<|video|>"],
    "audio_token_id": ID["<|audio|>"],
}
_MARKERS = {
    "idefics3": "<image>",
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<image_soft_token>",
    "llama4": "<|image|>",
}
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


def _text(name, **changes):
    """A text fixture's config, cut down to a few layers."""
    values = models.config_of(name) | changes
    for key in "layer_types", "no_rope_layers":
        if values.get(key) and key not in changes:
            values[key] = values[key][-values["num_hidden_layers"] :]
    return values | {"pad_token_id": 0}


def _qwen(model_type, text, **vision):
    vision = _QWEN_VIT | {"out_hidden_size": text["hidden_size"]} | vision
    return model_type, {"text_config": text, "vision_config": vision, **_QWEN_IDS}


def _gemma4(text, **vision):
    fields = {"text_config": text, "vision_config": _GEMMA4_VIT | vision, **_GEMMA4_IDS}
    return "gemma4", fields


def _config(name):
    deepstack = {"deepstack_visual_indexes": [0, 1]}
    qwen = _TEXT | {"rope_parameters": _QWEN_ROPE}
    match name:
        case "idefics3":
            vision = _VIT | {"image_size": 16}
            ids = {"image_token_id": ID["<image>"], "pad_token_id": 0}
            return name, {"text_config": dict(_TEXT), "vision_config": vision, **ids}
        case "qwen3-vl":
            return _qwen("qwen3_vl", qwen, **deepstack)
        case "qwen3-vl-moe":
            moe = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
            return _qwen("qwen3_vl_moe", qwen | moe | {"tie_word_embeddings": False}, **deepstack)
        case "qwen3.5" | "qwen3.5-moe":
            model_type = {"qwen3.5": "qwen3_5", "qwen3.5-moe": "qwen3_5_moe"}[name]
            return _qwen(model_type, _text(name, num_hidden_layers=4))
        case "gemma3":
            kinds = ["sliding_attention"] * 5 + ["full_attention"]
            return name, {
                "text_config": _text(
                    name, num_hidden_layers=6, layer_types=kinds, sliding_window=12
                ),
                "vision_config": _VIT | {"image_size": 32, "vision_use_head": False},
                "mm_tokens_per_image": 16,
                "boi_token_index": ID["<start_of_image>"],
                "eoi_token_index": ID["<end_of_image>"],
                "image_token_index": ID["<image_soft_token>"],
            }
        case "gemma4":
            text = _text(name, num_hidden_layers=6, use_bidirectional_attention="vision")
            layers = text.get("per_layer_config") or {}
            text["per_layer_config"] = {key: layers[key] for key in layers if int(key) < 6}
            return _gemma4(text, standardize=True)
        case "gemma4-small":
            return _gemma4(_text(name), use_clipped_linears=True)
        case "llama4":
            widths = dict.fromkeys(("projector_input_dim", "projector_output_dim"), 24)
            vision = _VIT | widths | {"image_size": 16, "intermediate_size": 128}
            return name, {
                "text_config": _text(name, num_hidden_layers=4, moe_layers=None),
                "vision_config": vision | {"vision_output_dim": 24},
                "image_token_index": ID["<|patch|>"],
            }


NAMES = """
    idefics3 qwen3-vl qwen3-vl-moe qwen3.5 qwen3.5-moe gemma3 gemma4 gemma4-small llama4
""".split()


def marker(name):
    """What stands for an image in a prompt."""
    return next(text for start, text in _MARKERS.items() if name.startswith(start))


def _tokenizer(name):
    """A token for each character, and Gemma's for runs of new lines."""
    import tokenizers
    import transformers

    merges = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ID, merges))
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens(_SPECIAL)
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    if name.startswith("gemma"):
        named["extra_special_tokens"] = {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
            **dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|audio|>"),
        }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named)


def _processor(name):
    import transformers as t

    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
        + marker(name)
        + "{% endif %}{% endfor %}{% endif %};{% endfor %}"
    )
    shared = {"tokenizer": _tokenizer(name), "chat_template": template}
    if name == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        return t.Idefics3Processor(t.Idefics3ImageProcessor(**sizes), image_seq_len=4, **shared)
    if name.startswith("qwen"):
        pixels = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
        videos = t.Qwen3VLVideoProcessor(**pixels)
        return t.Qwen3VLProcessor(
            t.Qwen2VLImageProcessor(**pixels), video_processor=videos, **shared
        )
    if name == "gemma3":
        images = t.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        return t.Gemma3Processor(images, image_seq_length=16, **shared)
    if name == "llama4":
        images = t.Llama4ImageProcessor(size={"height": 16, "width": 16}, max_patches=4)
        return t.Llama4Processor(images, patch_size=4, **shared)
    sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    parts = {
        "feature_extractor": t.Gemma4AudioFeatureExtractor(),
        "image_processor": t.Gemma4ImageProcessor(**sizes),
        "video_processor": t.Gemma4VideoProcessor(**sizes),
    }
    return t.Gemma4Processor(**parts, image_seq_length=70, **shared)


def write(name, folder, seed=0, vision=None, **changes):
    """Writes a model in which every tensor is large enough to matter."""
    import torch
    import transformers

    model_type, fields = _config(name)
    fields |= {"vision_config": fields["vision_config"] | (vision or {}), **changes}
    tied = {"tie_word_embeddings": fields["text_config"].get("tie_word_embeddings", False)}
    config = transformers.AutoConfig.for_model(model_type, **fields, **tied)
    torch.manual_seed(seed)  # Some vectors start at random, and other values may tie two experts.
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if key.endswith(("_min", "_max")):
            tensor.fill_(-1.5 if key.endswith("_min") else 1.4)
        elif key.endswith("bias"):
            tensor.copy_(0.3 * noise)
        elif key.endswith("std_scale"):
            tensor.copy_(1 + 0.2 * noise)
        elif model_type == "gemma4" and key.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.copy_((1 + 0.2 * noise) * len(tensor) ** -0.25)  # Its only scale for queries.
        elif tensor.ndim == 1:
            tensor.add_(0.2 * noise)
        else:
            inputs = tensor[0].numel() if "patch_emb" in key else tensor.shape[-1]
            tensor.copy_(noise / inputs**0.5)
    model.save_pretrained(folder)
    _processor(name).save_pretrained(folder)
    return folder


def picture(seed, width=40, height=28):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


_uncached_model = models.reference_model.__wrapped__


@functools.cache
def reference(folder):
    import transformers

    model = _uncached_model(folder, "AutoModelForImageTextToText")
    return model, transformers.AutoProcessor.from_pretrained(folder)


def continued(model, inputs, completion):
    """The log-probabilities from which each token of the completion was to be chosen."""
    import torch

    inputs = {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    more = torch.tensor([list(completion[:-1])], dtype=torch.long)
    for key in inputs.keys() & {
        "input_ids",
        "attention_mask",
        "token_type_ids",
        "mm_token_type_ids",
    }:
        added = {"input_ids": more, "attention_mask": torch.ones_like(more)}.get(key, 0 * more)
        inputs[key] = torch.cat([inputs[key], added], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, -len(completion) :]
    return logits.float().log_softmax(-1).numpy()


def gap(folder, prompt, result, **media):
    """How far one of vLLM's results, with all log-probabilities, is from transformers'."""
    model, processor = reference(folder)
    inputs = processor(text=prompt, **media, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == list(result.prompt_token_ids)
    gaps = []
    for output in result.outputs:
        expected = continued(model, inputs, output.token_ids)
        actual = [[row[token].logprob for token in sorted(row)] for row in output.logprobs]
        gaps.append(np.abs(np.array(actual) - expected).max())
    return np.max(gaps)


def ask(llm, prompts, *, lora=None, **options):
    """Generates for pairs of a prompt and its images, with every token's log-probabilities."""
    from vllm import SamplingParams

    options = {"temperature": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": -1, **options}
    requests = [
        {"prompt": text, "multi_modal_data": {"image": images}} if images else text
        for text, images in prompts
    ]
    return llm.generate(requests, SamplingParams(**options), use_tqdm=False, lora_request=lora)


def vision_engine(folder, name, **arguments):
    """Its steps cut an image, unless the image's tokens must see each other."""
    tokens = {"gemma3": 24, "gemma4": 80}.get(name, 16)
    sizes = {"max_model_len": 256, "max_num_batched_tokens": tokens, "max_logprobs": -1}
    return engine(folder, **sizes | arguments)


def prompts_for(name):
    image = marker(name)
    return [
        (f"look at {image} and say", [picture(0)]),
        (f"{image}, or else {image}?", [picture(1, 24, 56), picture(2)]),
        ("only some words", None),
    ]


def worst_gap(llm, folder, prompts):
    pairs = zip(prompts, ask(llm, prompts), strict=True)
    return max(gap(folder, text, result, images=images) for (text, images), result in pairs)
