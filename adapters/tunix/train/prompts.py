"""From a dataset's row to the text that the model is given."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from maxtext_vllm.adapters.tunix.train.settings import Settings
from maxtext_vllm.adapters.tunix.train.user_code import blaming, function_in, load_module
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.hub import read_json

_QUESTIONS = ("problem", "prompt", "question", "prompts")  # The first that a row has is used.
_MARKERS = (
    "reasoning_start_token",
    "reasoning_end_token",
    "solution_start_token",
    "solution_end_token",
)


@dataclasses.dataclass(frozen=True)
class Row:
    prompt: str
    question: Any
    columns: dict[str, Any]
    dataset: str
    place: str

    def copy_of(self, column: str) -> Any:
        """A group's samples share a row, and a reward function may change what it is given."""
        return copy.deepcopy(self.columns.get(column))


class PromptMaker:
    def __init__(self, settings: Settings, config: Config, tokenizer: Any) -> None:
        self._settings = settings
        self._config = config
        self._tokenizer = tokenizer
        path = settings.data_template_path
        self._template = read_json(Path(path)) if path else None
        self._processor = None
        if settings.dataset_processor_path:
            if config.system_prompt:
                raise ConfigError(
                    "dataset_processor_path makes the whole prompt. Unset system_prompt."
                )
            module = load_module(settings.dataset_processor_path)
            self._processor = function_in(module, "process_data")
        elif config.use_chat_template and not tokenizer.chat_template:
            raise ConfigError(
                "The tokenizer has no chat template. Set use_chat_template=false to send each "
                "prompt as it is, or tokenizer_path to an instruction-tuned model."
            )

    def __call__(self, columns: Any, dataset: str, place: str) -> Row:
        if not isinstance(columns, dict):
            raise ConfigError(f"{place} must be an object with a prompt, not {columns!r:.80}.")
        if self._processor:
            with blaming(f"process_data, on {place},"):
                columns = self._processor(
                    dataset, self._tokenizer, self._template, self._config, columns
                )
            prompt = columns.get("prompts") if isinstance(columns, dict) else None
            if not isinstance(prompt, str) or not prompt.strip():
                raise ConfigError(
                    f"process_data must return a dict whose `prompts` is a text. For {place} it "
                    f"returned {columns!r:.200}."
                )
            question = columns.get("question")
        else:
            question = _question(columns, place)
            prompt = self._prompt(question, place)
        if taken := columns.keys() & {"completions", "tmvp_config"}:
            raise ConfigError(
                f"{place} has a column {min(taken)!r}, a name that a reward function is given "
                "for something else. Rename it."
            )
        return Row(prompt, question, columns, dataset, place)

    def _prompt(self, question: str | list[Any], place: str) -> str:
        if not isinstance(question, str):
            if self._template is not None or not self._config.use_chat_template:
                raise ConfigError(
                    f"{place} has chat messages. They need use_chat_template=true, and "
                    "data_template_path unset."
                )
            messages = question
        elif self._config.use_chat_template:
            messages = [{"role": "user", "content": self._filled(question)}]
        else:
            return question
        if self._config.system_prompt:
            messages = [{"role": "system", "content": self._config.system_prompt}, *messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template raises what it likes.
            raise ConfigError(f"The chat template does not take {place}: {error}") from None
        return text

    def _filled(self, question: str) -> str:
        if self._template is None:
            return question
        markers = {name: getattr(self._settings, name) for name in _MARKERS}
        try:
            instruction = self._template["SYSTEM_PROMPT"].format(**markers)
            text: str = self._template["TEMPLATE"].format(
                system_prompt=instruction, question=question
            )
            if question not in text:
                raise KeyError("question")
        except (AttributeError, LookupError, ValueError) as error:
            raise ConfigError(
                f"{self._settings.data_template_path} is no template ({error!r}). It needs a "
                "SYSTEM_PROMPT, and a TEMPLATE with {question} and optionally {system_prompt}. "
                "Double any other brace."
            ) from None
        return text


def _question(columns: dict[str, Any], place: str) -> str | list[Any]:
    name = next((name for name in _QUESTIONS if name in columns), None)
    if name is None:
        raise ConfigError(
            f"{place} has no column named prompt, question or problem, only {list(columns)}. "
            "Rename one, or set dataset_processor_path."
        )
    question = columns[name]
    if isinstance(question, str) and question.strip():
        return question
    if isinstance(question, list) and question and all(map(_is_message, question)):
        return question
    raise ConfigError(
        f"The {name} of {place} is {question!r:.80}. It must be a text, or a list of messages that "
        "each have a role and content."
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and {"role", "content"} <= value.keys()
