"""The rewards for math that MaxText's rl.yml uses when it names none."""

import functools
import json
import multiprocessing
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from maxtext_vllm.utils import host

NAMES = "match_format_exactly", "match_format_approximately", "check_numbers"
_BOX = "\\boxed{"


def _markers(config: Any) -> list[str]:
    """Returns the four markers in order. One that the prompt has written is empty."""
    opening = "" if config.reasoning_start_token_in_prompt else config.reasoning_start_token
    rest = config.reasoning_end_token, config.solution_start_token, config.solution_end_token
    return [opening, *rest]


def match_format_exactly(completions: list[str], tmvp_config: Any) -> list[float]:
    def in_order(text: str) -> bool:
        *opening, closing = _markers(tmvp_config)
        for marker in opening:
            text = text.partition(marker)[2] if marker else text
        return closing in text[1:]

    return [tmvp_config.reward_exact_format_match * in_order(text) for text in completions]


def match_format_approximately(completions: list[str], tmvp_config: Any) -> list[float]:
    worth = tmvp_config.penalty_incorrect_format, tmvp_config.reward_partial_format_match
    markers = _markers(tmvp_config)
    return [sum(worth[not m or text.count(m) == 1] for m in markers) for text in completions]


def final_answer(text: str, config: Any) -> str | None:
    """Returns what the last answer's last box holds, or else that answer, or else None."""
    pattern = f"{re.escape(config.solution_start_token)}(.+?){re.escape(config.solution_end_token)}"
    tagged = re.findall(pattern, text, re.DOTALL)
    _, box, rest = (tagged[-1] if tagged else text).rpartition(_BOX)
    depth = 1
    for index, letter in enumerate(rest if box else ""):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return rest[:index].strip()
    return tagged[-1].strip() if tagged else None


def check_numbers(completions: list[str], answer: list[str], tmvp_config: Any) -> list[float]:
    config = tmvp_config
    scores, doubtful = [], {}
    for index, (text, listed) in enumerate(zip(completions, answer, strict=True)):
        guess = final_answer(text, config)
        rights = [each.rpartition("\n#### ")[2] for each in json.loads(listed)]  # As in GSM8K.
        if not guess:
            scores.append(config.penalty_incorrect_answer)
        elif guess in rights:
            scores.append(config.reward_exact_answer)
        elif guess in map(str.strip, rights):
            scores.append(config.reward_white_space_format_match)
        else:
            scores.append(config.penalty_incorrect_format)
            doubtful[index] = guess, rights
    compare = functools.partial(_is_equal, config.math_verify_timeout)
    # math-verify's time limit is a signal, which only a process's main thread gets.
    here = threading.current_thread() is threading.main_thread() or not doubtful
    each = map if here else _pool(config.math_verify_num_procs).map
    for index, is_right in zip(doubtful, each(compare, doubtful.values()), strict=True):
        scores[index] = config.reward_exact_answer if is_right else scores[index]
    return scores


@functools.cache
def _pool(processes: int | None) -> ProcessPoolExecutor:
    count = processes or min(host.cpu_threads(), 8)
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _is_equal(seconds: int, pair: tuple[str, list[str]]) -> bool:
    import math_verify

    guess, *rights = (
        math_verify.parse(each if _BOX in each else f"{_BOX}{each}}}", parsing_timeout=seconds)
        for each in (pair[0], *dict.fromkeys(pair[1]))
    )
    return any(math_verify.verify(right, guess, timeout_seconds=seconds) for right in rights)
