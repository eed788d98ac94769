"""Engines that draft, and prompts on which drafts are accepted."""

import numpy as np

from tests.helpers.engines import engine
from tests.helpers.models import TOKENS

PROMPTS = [TOKENS[0, :20].tolist() * 2, TOKENS[1, :7].tolist(), TOKENS[0, :1].tolist()]
FEW = {"allowed_token_ids": [7, 8, 9]}  # So that random weights repeat themselves.


def drafting(folder, config, **arguments):
    return engine(folder, speculative_config=dict(config), disable_log_stats=False, **arguments)


def counts(llm):
    """The drafts so far and those accepted, from vLLM's metrics."""
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    names = (f"vllm:spec_decode_num_{kind}_tokens" for kind in ("draft", "accepted"))
    return np.array([metrics[name].value for name in names])
