"""A model's tokenizer.json and chat template, without transformers, which would import torch."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import tokenizers

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.hub import ModelFiles, read_json

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class PlainTokenizer:
    """The part of a transformers tokenizer that prompts need."""

    def __init__(self, files: ModelFiles) -> None:
        if not (path := files.find("tokenizer.json")):
            raise ConfigError(
                f"Found no tokenizer.json in {str(files)!r}. Set tokenizer_path to a Hugging Face "
                "model or folder that has one."
            )
        self._inner = tokenizers.Tokenizer.from_str(json.dumps(read_json(path)))
        self._inner.no_truncation()
        self._inner.no_padding()
        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= read_json(found) if (found := files.find(name)) else {}
        given = {role: settings[role] for role in _ROLES if settings.get(role)}
        self._special = {k: v["content"] if isinstance(v, dict) else v for k, v in given.items()}
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = (
            self._inner.token_to_id(self._special[role]) if role in given else None
            for role in _ROLES
        )
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        file = files.find("chat_template.jinja")
        self.chat_template: str | None = file.read_text("utf-8-sig") if file else template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def apply_chat_template(
        self, messages: Sequence[Mapping[str, str]], *, tokenize: bool, add_generation_prompt: bool
    ) -> str | list[int]:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        text = environment.from_string(self.chat_template or "").render(
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            tools=None,
            raise_exception=_template_error,
            strftime_now=datetime.datetime.now().strftime,
            **self._special,
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text


def _template_error(message: str) -> NoReturn:
    raise ConfigError(f"The chat template refuses these messages: {message}")
