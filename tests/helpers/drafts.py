"""Engines that draft, and prompts on which drafts are accepted."""

import contextlib

import numpy as np

from maxtext_vllm.backends.base import Backend
from tests.helpers.engines import engine
from tests.helpers.models import TOKENS
from tests.helpers.runners import serving_on

PROMPTS = [TOKENS[0, :20].tolist() * 2, TOKENS[1, :7].tolist(), TOKENS[0, :1].tolist()]
FEW = {"allowed_token_ids": [7, 8, 9]}  # So that random weights repeat themselves.


def stepping_as(accelerator):
    """An accelerator's step runs on any device. Its drafter starts before the host has tokens."""
    return serving_on(Backend("gpu")) if accelerator else contextlib.nullcontext()


@contextlib.contextmanager
def drafting(folder, config, accelerator=False, **arguments):
    arguments |= {"speculative_config": dict(config), "disable_log_stats": False}
    with stepping_as(accelerator), engine(folder, **arguments) as llm:
        yield llm


def by_model(folder, **more):
    return {"model": str(folder), "method": "draft_model", "num_speculative_tokens": 3, **more}


def counts(llm):
    """The drafts so far and those accepted, from vLLM's metrics."""
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    names = (f"vllm:spec_decode_num_{kind}_tokens" for kind in ("draft", "accepted"))
    return np.array([metrics[name].value for name in names])
