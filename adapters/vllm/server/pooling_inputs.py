"""The token ids of a text that is to be embedded, or of a pair that is to be scored."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase
from vllm.entrypoints.pooling.scoring.utils import truncate_text_to_tokens
from vllm.pooling_params import PoolingParams
from vllm.renderers import TokenizeParams

from maxtext_vllm.adapters.vllm.config import pooling_models
from maxtext_vllm.adapters.vllm.server.refusals import refuse
from maxtext_vllm.compat.vllm.front_end.pooling_inputs import PROMPT

# Encodes a text or a pair. Its keywords are the tokenizer's, for truncation.
type _Encode = Callable[..., list[int]]

# `LLM.score` has no arguments for these, and takes them in `PoolingParams.extra_kwargs`.
_SCORE_OPTIONS = {"chat_template_kwargs", "max_tokens_per_doc", "max_tokens_per_query"}
_NOT_VARIABLES = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
} - {"add_generation_prompt"}
_PROBES = "a probe of the query", "a probe of the document", "a probe of the instruction"


class PoolingInputs:
    """Follows the model's sentence-transformers files, if it has any."""

    def __init__(self, processor: Any) -> None:
        model = processor.model_config
        self._renderer = processor.renderer
        self._template = processor.chat_template
        self._embeds = model.convert_type == "embed"
        self._compares = processor.name in ("bi-encoder", "late-interaction")
        self._needs_template = pooling_models.config_field(model, pooling_models.ORIGINAL_RERANKER)
        self._joins = pooling_models.joins_pairs(model)
        self._sentence = sentence = pooling_models.sentence_model(model)
        self._prompt = sentence.default_prompt if sentence else None
        message = sentence and sentence.transformer.modality_config.message
        self._format = message.format if message else None
        self._template_kwargs = (
            sentence.transformer.processing_kwargs.chat_template if sentence else {}
        )

    @property
    def _tokenizer(self) -> Any:
        return self._renderer.get_tokenizer()

    def text(self, item: dict[str, Any]) -> dict[str, Any]:
        if not self._embeds:
            return item
        options = item["tok_params"]
        if options.pad_prompt_tokens is not None:
            refuse("padding", "would be embedded as a part of the text. Leave it out")
        if item["params"].late_chunking_params:  # vLLM would blame the tokenizer.
            refuse("late_chunking_params", "is not implemented. Average the rows of token_embed")
        if self._compares:
            self._check_comparison(item)
            item = item | {"params": _without_score_options(item["params"])}
        given = item.get("prompts")
        if not isinstance(given, Mapping) or given.keys() & {"prompt_token_ids", "prompt_embeds"}:
            return item
        if not isinstance(text := given.get("prompt"), str):
            return item  # vLLM refuses it.
        prompt = item.get(PROMPT, self._prompt) or ""
        params = item["params"]
        if self._format:
            encode = self._chat_encoder(["user"], prompt, self._template, {}, special=False)
        else:
            encode = self._plain_encoder(prompt, options.add_special_tokens)
            if prompt and params.task == "embed" and self._skips_prompt():
                params = params.clone()
                length = {pooling_models.PROMPT_LENGTH: self._prompt_length(encode)}
                params.extra_kwargs = (params.extra_kwargs or {}) | length
        ids = self._fitted(encode, [text], options)
        return item | {"prompts": {**given, "prompt_token_ids": ids}, "params": params}

    def pair(self, item: dict[str, Any]) -> dict[str, Any]:
        extras = dict(item["prompt_extras"] or {})
        variables = dict(extras.pop("chat_template_kwargs", None) or {})
        options = item["tok_params"]
        texts = []
        for name, limit in ("data_1", "max_tokens_per_query"), ("data_2", "max_tokens_per_doc"):
            text, count = item[name], item[limit]
            if not isinstance(text, str):
                refuse(name, "must be text, since a pair is scored as one prompt. Send a string")
            texts.append(truncate_text_to_tokens(text, self._tokenizer, count) if count else text)
        template = item["chat_template"] or self._template
        if template or self._format:
            # As in vLLM, a template that the user gives need not begin with a BOS.
            special = bool(template) and not self._format and options.add_special_tokens
            encode = self._pair_encoder(template, variables, special)
        elif self._needs_template:
            refuse(
                "chat_template",
                "is needed, since this reranker was trained on a prompt around each pair. Give "
                "the server --chat-template, or LLM.score its chat_template",
            )
        elif variables:
            refuse(min(variables), "has no effect without --chat-template. Leave it out")
        else:
            encode = self._plain_encoder(self._prompt or "", options.add_special_tokens)
        return item | {
            "prompts": {"prompt_token_ids": self._fitted(encode, texts, options)},
            "prompt_extras": {"cache_salt": extras["cache_salt"]}
            if "cache_salt" in extras
            else None,
            "params": _without_score_options(item["params"]),
        }

    def _check_comparison(self, item: Mapping[str, Any]) -> None:
        for extras in item["prompt_extras"], item["params"].extra_kwargs:
            if variables := (extras or {}).get("chat_template_kwargs"):
                reason = "has no effect where each text is embedded alone. Put it in the query"
                refuse(min(variables), reason)
        if self._sentence and item["params"].task == "embed":
            settings = self._sentence.settings
            is_unit = self._sentence.normalizes and not settings.truncate_dim
            if settings.similarity_fn_name not in (None, "cosine", *(["dot"] if is_unit else [])):
                refuse(
                    "similarity_fn_name",
                    f"of this model is {settings.similarity_fn_name}, and a score is always a "
                    "cosine. Ask for the embeddings, and compare those",
                )

    def _skips_prompt(self) -> bool:
        pooling = self._sentence and self._sentence.pooling
        return bool(pooling and not pooling.include_prompt)

    def _prompt_length(self, encode: _Encode) -> int:
        """Returns the number of tokens in the prompt, less an end token that the tokenizer adds."""
        ids = encode("")
        return len(ids) - any(last in self._tokenizer.all_special_ids for last in ids[-1:])

    def _plain_encoder(self, prompt: str, special: bool) -> _Encode:
        def encode(first: str, *others: str, **truncation: Any) -> list[int]:
            texts = [prompt + first, *others]
            if self._joins:
                texts = ["".join(texts)]
            return list(self._tokenizer(*texts, add_special_tokens=special, **truncation).input_ids)

        return encode

    def _chat_encoder(
        self,
        roles: Sequence[str],
        prompt: str,
        template: str | None,
        variables: Mapping[str, Any],
        *,
        special: bool,
    ) -> _Encode:
        def encode(*texts: str, **truncation: Any) -> list[int]:
            """The tokenizer is not asked to truncate, since it would cut the template."""
            text = self._render(dict(zip(roles, texts, strict=True)), prompt, template, variables)
            return list(self._tokenizer(text, add_special_tokens=special).input_ids)

        return encode

    def _render(
        self,
        turns: Mapping[str, str],
        prompt: str,
        template: str | None,
        variables: Mapping[str, Any],
    ) -> str:
        structured = self._format == "structured"
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if structured else text}
            for role, text in ({"system": prompt, **turns} if prompt else turns).items()
        ]
        keywords = self._template_kwargs | dict(variables)
        keywords |= {"chat_template": template} if template else {}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **keywords))
        except (jinja2.TemplateError, TypeError) as error:
            refuse("chat_template", f"failed on this input: {error}. Correct one of them")

    def _pair_encoder(
        self, template: str | None, variables: dict[str, Any], special: bool
    ) -> _Encode:
        """Returns an encoder that shows the model both texts, and every one of `variables`.

        `instruction` is the system message, unless the template has a variable of that name.
        """
        source = self._tokenizer.get_chat_template(
            template or self._template_kwargs.get("chat_template")
        )
        tags = " ".join(re.findall(r"{[{%].*?[%}]}", source, re.DOTALL))
        code = re.sub(r"""(["'])(?:\\.|(?!\1).)*\1""", "", tags, flags=re.DOTALL)
        known = set(re.findall(r"(?<![.\w])\w+", code)) - _NOT_VARIABLES
        prompt = self._prompt or ""
        probe = prompt
        if "instruction" in variables.keys() - known:
            prompt = str(variables.pop("instruction"))
            probe = _PROBES[2]
        if unread := variables.keys() - known:
            refuse(min(unread), "is not a variable of the chat template. Leave it out")
        turns = {"query": _PROBES[0], "document": _PROBES[1]}
        shown = self._render(turns, probe, template, variables)
        for role, text in turns.items():
            if text not in shown:
                refuse(
                    "chat_template",
                    f"leaves out the message whose role is {role}, so the model would never see "
                    "it. Give one that shows the roles query and document",
                )
        if probe == _PROBES[2] and probe not in shown:
            refuse("instruction", "is not shown by the chat template. Leave it out")
        return self._chat_encoder(list(turns), prompt, template, variables, special=special)

    def _fitted(self, encode: _Encode, texts: Sequence[str], options: TokenizeParams) -> list[int]:
        """Returns the ids, cut as asked. What surrounds the text is kept, as an end token is."""
        texts = [
            options.apply_pre_tokenization(self._tokenizer, {"prompt": text})["prompt"]
            for text in texts
        ]
        limit = options.truncate_prompt_tokens
        if limit is None:
            return encode(*texts)
        limit = options.max_truncation_tokens if limit < 0 else limit
        empty = encode(*[""] * len(texts))
        if limit <= len(empty):
            refuse(
                "truncate_prompt_tokens",
                f"leaves no room for text beside the model's own {len(empty)} tokens. Raise it",
            )
        side = options.truncation_side
        # Of a pair, the tokenizer shortens the longer text.
        by_tokenizer = len(texts) > 1 and side is None
        ids = encode(*texts, **({"truncation": True, "max_length": limit} if by_tokenizer else {}))
        if (excess := len(ids) - limit) <= 0:
            return ids
        if (side or self._tokenizer.truncation_side) == "left":
            start = _shared(ids, empty)
        else:
            start = limit - _shared(ids[::-1], empty[::-1])
        return ids[:start] + ids[start + excess :]


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _without_score_options(params: PoolingParams) -> PoolingParams:
    params = params.clone()
    others = {k: v for k, v in (params.extra_kwargs or {}).items() if k not in _SCORE_OPTIONS}
    params.extra_kwargs = others or None
    return params
