"""Requests that must each get a 4xx: a name for each, its body, and a word of its error."""

import json

NAN, INF = float("nan"), float("inf")
WORST_REGEX = {"structured_outputs": {"regex": r"(\w{1,20}\s?){1,100}"}}
_WIDE = {"type": "object", "properties": {f"field{n}": {"type": "string"} for n in range(5000)}}
_CROWDED = {
    "type": "object",
    "properties": {f"p{n}": {} for n in range(1000)},
    "minProperties": 400,
}
_DEEP = {"type": "string"}
for _ in range(300):
    _DEEP = {"type": "array", "items": _DEEP}


def _schema(schema):
    return {"structured_outputs": {"json": schema}}


_FIELDS = {
    "id too high": ({"prompt": [5, 99999]}, "vocabulary"),
    "id over 32 bits": ({"prompt": [[5], [2**40]]}, "vocabulary"),
    "id negative": ({"prompt": [-1]}, "vocabulary"),
    "bias id too high": ({"logit_bias": {"99999": 1}}, "logit_bias"),
    "bias id negative": ({"logit_bias": {"-1": 1}}, "logit_bias"),
    "bias NaN": ({"logit_bias": {"5": NAN}}, "finite"),
    "allowed id too high": ({"allowed_token_ids": [99999]}, "allowed_token_ids"),
    "stop id too high": ({"stop_token_ids": [2**70]}, "stop_token_ids"),
    "nothing allowed": ({"allowed_token_ids": [2], "min_tokens": 1}, "rules out all"),
    "temperature NaN": ({"temperature": NAN}, "finite"),
    "temperature huge": ({"temperature": 1e300}, "temperature"),
    "top_p infinite": ({"top_p": INF}, "finite"),
    "top_k huge": ({"top_k": 10**30, "temperature": 1}, "top_k"),
    "penalty tiny": ({"repetition_penalty": 1e-30}, "repetition_penalty"),
    "penalty huge": ({"frequency_penalty": 1e300}, "frequency_penalty"),
    "seed huge": ({"seed": 10**30}, "seed"),
    "seed counts to none": ({"seed": -2, "n": 2, "temperature": 1}, "seed"),
    "interval huge": ({"stream_interval": 10**30}, "stream_interval"),
    "priority": ({"priority": 1}, "scheduling-policy"),
    "prompt empty": ({"prompt": ""}, "prompt"),
    "prompt of no ids": ({"prompt": []}, "prompt"),
    "prompt too long": ({"prompt": "word " * 20_000}, "context length"),
    "prompt of too many ids": ({"prompt": [5] * 20_000}, "context length"),
    "prompt a number": ({"prompt": 1.5}, "prompt"),
    "half a character": ({"stop": ["\ud83d"]}, "surrogate"),
    "max_tokens too many": ({"max_tokens": 10**6}, "max_"),
    "max_tokens negative": ({"max_tokens": -1}, "max_tokens"),
    "n enormous": ({"n": 10**9, "temperature": 1}, "times n"),
    "n times prompts": ({"n": 1000, "prompt": ["a"] * 1000, "temperature": 1}, "times n"),
    "logprobs enormous": ({"logprobs": 10**6}, "logprobs"),
    "prompt_logprobs of all": ({"prompt_logprobs": -1}, "logprobs"),
    "schema enormous": (_schema(_WIDE), "KiB"),
    "schema crowded": (_schema(_CROWDED), "properties"),
    "schema crowded, as text": (_schema(json.dumps(_CROWDED)), "properties"),
    "schema deep": (_schema(_DEEP), "nest"),
    "schema malformed": (_schema("{"), "JSON"),
    "schema not enforced": (_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    "schema of itself": (_schema({"$ref": "#"}), "$ref"),
    "grammar of itself": ({"structured_outputs": {"grammar": "root ::= root"}}, "dead end"),
    "regex too costly": (WORST_REGEX | {"max_tokens": 60, "logit_bias": {"3575": 100}}, "costly"),
    "regex against the allowed ids": (
        {"structured_outputs": {"regex": r"\d+"}, "allowed_token_ids": [3575]},
        "rules out all",
    ),
    "choice with ignore_eos": (
        {"structured_outputs": {"choice": ["a"]}, "ignore_eos": True},
        "ignore_eos",
    ),
    "guided_choice": ({"guided_choice": ["a"]}, "structured_outputs"),
    "best_of": ({"best_of": 3}, "best_of"),
    "a misspelt field": ({"temprature": 0}, "Did you mean 'temperature'"),
    "a schema where none is read": (
        {"response_format": {"type": "json_object", "schema": {"type": "object"}}},
        "schema",
    ),
    "two constraints": (
        {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
        "only one",
    ),
    "length_penalty alone": ({"length_penalty": 2}, "use_beam_search"),
    "regex malformed": ({"structured_outputs": {"regex": "(["}}, "regex"),
    "whitespace": ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "no effect"),
    "beams with stop": ({"use_beam_search": True, "stop": "."}, "ignores stop"),
    "beams overflow": ({"use_beam_search": True, "length_penalty": -1e308}, "length_penalty"),
    "embeddings without the flag": ({"prompt_embeds": "AAAA"}, "--enable-prompt-embeds"),
    "options for images": ({"mm_processor_kwargs": {"max_pixels": 9}}, "no effect"),
    "xargs": ({"vllm_xargs": {"a": 1}}, "vllm_xargs"),
    "another model": ({"model": "absent"}, "does not exist"),
}
BAD = {
    **{
        name: (json.dumps({"model": "m", "prompt": "Paris is", **fields}).encode(), word)
        for name, (fields, word) in _FIELDS.items()
    },
    "not JSON": (b'{"prompt": ', "JSON"),
    "not UTF-8": (b'{"prompt": "\xff"}', "body"),
    "not an object": (b"[1]", "valid"),
    "nested deeply": (b"[" * 100_000, "nested"),
}
