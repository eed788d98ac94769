"""A run's rewards. A completion's reward is their weighted sum."""

import functools
import itertools
import logging
import multiprocessing
import re
import signal
import sys
from collections.abc import Sequence
from multiprocessing.pool import Pool

import numpy as np

from maxtext_vllm.adapters.tunix.train.data import user_code
from maxtext_vllm.adapters.tunix.train.data.prompts import Row
from maxtext_vllm.adapters.tunix.train.rewards import maths
from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rewards.functions import Result, RewardFunction
from maxtext_vllm.adapters.tunix.train.rewards.served import KEY, ServedReward, is_address
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host

logger = logging.getLogger(__name__)

_BUILT_IN = "maxtext"  # In place of a module's name.
_SETS_ALARMS = re.compile(rb"import math_verify|from math_verify|signal\.(alarm|setitimer)")
_TRIAL_COMPLETION = "This tries the reward function."


class Rewards:
    def __init__(self, settings: Settings, config: Config) -> None:
        self._settings = settings
        self._config = config
        self._pool: Pool | None = None
        names = settings.reward_functions
        if not (names or settings.env_class or settings.reward_functions_path):
            logger.info("No reward_functions are named, so these are MaxText's rewards for math.")
            names = list(maths.NAMES)
        if any(is_address(name) and "@" in name for name in names):
            raise ConfigError(f"An address in reward_functions is recorded. Put its key in {KEY}.")
        if len(set(names)) < len(names):
            raise ConfigError("reward_functions has a name twice. Give each once.")
        if len(settings.reward_weights or names) != len(names):
            raise ConfigError(f"reward_weights must have a number for each of {names}.")
        self.weights = dict(zip(names, settings.reward_weights, strict=False))
        places = {name: _place(name, settings) for name in names if not is_address(name)}
        if settings.reward_functions_path not in (None, *places.values()):
            raise ConfigError(
                "No name in reward_functions is from reward_functions_path. Name one, or unset it."
            )
        had_math_verify = "math_verify" in sys.modules
        modules = {place: user_code.load_module(place) for place in dict.fromkeys(places.values())}

        def named(name: str) -> RewardFunction | ServedReward:
            if is_address(name):
                return ServedReward(name, config)
            function = user_code.function_in(modules[places[name]], name.rpartition(":")[2])
            return RewardFunction(name, function, config)

        self._functions = {name: named(name) for name in names}
        own = [each for each in modules.values() if each is not maths]
        self.digest = user_code.digest(own)
        self._workers = settings.reward_num_workers
        if self._workers < 0:
            self._workers = host.cpu_threads()
        # Rewards run on a thread, where a time limit by signal fails. A worker has a main thread.
        imported = "math_verify" in sys.modules and not had_math_verify
        if not self._workers and (imported or _SETS_ALARMS.search(user_code.source(own))):
            self._workers = 1

    def check(self, rows: Sequence[Row], group: int) -> None:
        """Raises unless each function has its arguments in each row, and scores a made-up text."""
        for function, row in itertools.product(self._functions.values(), rows):
            function.check(Completion(row, _TRIAL_COMPLETION))
        self([Completion(rows[0], _TRIAL_COMPLETION, [0])] * group, step=0)

    def __call__(self, completions: Sequence[Completion], step: int) -> dict[str, Result]:
        """Returns each function's result. `step` steps have been taken."""
        if not self._workers:
            return {name: each(completions, step) for name, each in self._functions.items()}
        return {name: self._in_workers(name, completions, step) for name in self._functions}

    def _in_workers(self, name: str, completions: Sequence[Completion], step: int) -> Result:
        """Gives each worker a share, and keeps a prompt's completions together."""
        settings, count = self._settings, self._workers
        if self._pool is None:
            self._pool = multiprocessing.get_context("spawn").Pool(count, _start_worker)
        groups = [list(each) for _, each in itertools.groupby(completions, lambda c: id(c.row))]
        shares = [each for each in np.array_split(range(len(groups)), 2 * count - 1) if len(each)]
        calls = [(name, [c for index in share for c in groups[index]], step) for share in shares]
        pending = self._pool.starmap_async(functools.partial(_work, settings, self._config), calls)
        try:
            parts = pending.get(settings.reward_worker_timeout_seconds)
        except multiprocessing.TimeoutError:
            raise ConfigError(
                f"The reward function {name} gave no answer in "
                f"{settings.reward_worker_timeout_seconds:g} s, or its process died. If it is only "
                "slow, raise reward_worker_timeout_seconds."
            ) from None
        whole = Result()
        for part in parts:
            whole.scores += part.scores
            whole.metrics += part.metrics
            for column, values in part.extras.items():
                whole.log_extra(column, values)
        return whole

    def close(self) -> None:
        if self._pool:
            self._pool.terminate()


_in_this_worker: list[Rewards] = []


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The run ends it.
    multiprocessing.current_process().daemon = False  # A function may start processes of its own.


def _work(
    settings: Settings, config: Config, name: str, completions: list[Completion], step: int
) -> Result:
    if not _in_this_worker:
        _in_this_worker.append(Rewards(settings, config))
    return _in_this_worker[0]._functions[name](completions, step)


def _place(name: str, settings: Settings) -> str:
    if place := name.rpartition(":")[0] or settings.reward_functions_path:
        return maths.__name__ if place == _BUILT_IN else place
    if name in maths.NAMES:
        return maths.__name__
    raise ConfigError(
        f"reward_functions={name} does not say where it is. Set reward_functions_path=FILE.py, or "
        f"write MODULE:{name}."
    )
