"""The user's environment, which answers an agent's turns. Its interface is that of Tunix's."""

import contextlib
import copy
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from maxtext_vllm.adapters.tunix.train import processes
from maxtext_vllm.adapters.tunix.train.data import user_code
from maxtext_vllm.adapters.tunix.train.data.messages import Messages, as_messages, template_options
from maxtext_vllm.adapters.tunix.train.data.prompts import Row
from maxtext_vllm.adapters.tunix.train.data.turns import Chat, shows
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

type Observation = str | Messages

_REPLY = (
    "Reply0"  # Stands for a turn, in a conversation that shows what the template puts after it.
)
_TRIAL_ACTION = "This tries the environment."


class Environments:
    """Makes an instance of the user's class for each episode."""

    def __init__(self, settings: Settings, config: Config, tokenizer: Any) -> None:
        place, _, name = str(settings.env_class).rpartition(":")
        if not place:
            raise ConfigError("rl.env_class must be FILE.py:CLASS, or MODULE:CLASS.")
        module = user_code.load_module(place)
        self._class = user_code.function_in(module, name)
        self._settings = settings
        self._tokenizer = tokenizer if config.use_chat_template else None
        self.digest = user_code.digest([module])

    def check(self, row: Row) -> None:
        with self.opened([row]) as (session, _):
            observation, _, done = session.step({0: _TRIAL_ACTION})[0]
        if not done:
            self.written(observation, row)

    @contextlib.contextmanager
    def opened(self, rows: Sequence[Row]) -> Iterator[tuple["Session", list[Observation | None]]]:
        """Starts an episode for each row, and gives what each begins with, if not its prompt."""

        def make(row: Row) -> Any:
            task = copy.deepcopy(row.columns) | {"prompts": row.prompt}
            return self._class(task, **copy.deepcopy(self._settings.env_kwargs))

        with ThreadPoolExecutor(self._settings.max_concurrency) as pool:
            session = Session(rows, pool)
            try:
                yield session, session.reset(make)
            finally:
                session.close()

    def written(self, observation: Observation, row: Row) -> tuple[str, Messages]:
        """Returns all the text between two turns of the assistant, and the same as messages."""
        is_text = isinstance(observation, str)
        messages: Any = [{"role": "user", "content": observation}] if is_text else observation
        if self._tokenizer is None:
            if not isinstance(observation, str):
                raise ConfigError("An observation that is messages needs use_chat_template=true.")
            return observation, messages
        earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        options = template_options(row.columns, row.place)
        chat = Chat(self._tokenizer, options, f"an observation for {row.place}")
        text = chat.text(earlier + messages, as_prompt=True).partition(_REPLY)[2]
        if not (text and shows(text, messages)):
            raise ConfigError(
                f"The chat template ignores the role {messages[0]['role']!r}. Have the environment "
                "answer with a text, or give a chat_template_path that shows that role."
            )
        return text, messages


class Session:
    """The environments of a batch, which run in threads. They live on the first host alone."""

    def __init__(self, rows: Sequence[Row], pool: ThreadPoolExecutor) -> None:
        self._rows = rows
        self._pool = pool
        self._instances: dict[int, Any] = {}

    def _each[T](self, function: Callable[[int], T], numbers: Iterable[int]) -> list[T]:
        def blamed(number: int) -> T:
            with user_code.blaming(f"The environment, on {self._rows[number].place},"):
                return function(number)

        return processes.from_first(lambda: list(self._pool.map(blamed, numbers)))

    def reset(self, make: Callable[[Row], Any]) -> list[Observation | None]:
        def reset(number: int) -> Observation | None:
            instance = self._instances[number] = make(self._rows[number])
            result = user_code.awaited(instance.reset()) if hasattr(instance, "reset") else None
            opening = result[0] if isinstance(result, tuple) else result
            return None if opening in (None, self._rows[number].prompt) else _observation(opening)

        return self._each(reset, range(len(self._rows)))

    def step(self, actions: Mapping[int, str]) -> dict[int, tuple[Observation, float, bool]]:
        def step(number: int) -> tuple[Observation, float, bool]:
            result = user_code.awaited(self._instances[number].step(actions[number]))
            if not isinstance(result, tuple) or len(result) not in (3, 4):
                raise TypeError(
                    f"step must return (observation, reward, done), not {result!r:.80}."
                )
            observation, reward, done = result[:3]
            return "" if done else _observation(observation), _finite(reward), bool(done)

        return dict(zip(actions, self._each(step, actions), strict=True))

    def final_rewards(self) -> list[float]:
        def final(number: int) -> float:
            function = getattr(self._instances[number], "final_reward_fn", None)
            return _finite(user_code.awaited(function())) if function else 0.0

        return self._each(final, range(len(self._rows)))

    def close(self) -> None:
        for instance in list(self._instances.values()):
            with user_code.blaming("Closing the environment"):
                user_code.awaited(getattr(instance, "close", lambda: None)())


def _observation(value: Any) -> Observation:
    if isinstance(value, str):
        return value
    if messages := as_messages([value] if isinstance(value, dict) else value):
        return messages
    raise TypeError(f"An observation must be a text or chat messages, not {value!r:.80}.")


def _finite(reward: Any) -> float:
    if not (isinstance(reward, numbers.Real) and math.isfinite(reward)):
        raise TypeError(f"A reward must be a finite number, not {reward!r:.80}.")
    return float(reward)
