"""Adds to the checks that vLLM makes of a `SamplingParams`, and drops one."""

from typing import Any

from vllm.sampling_params import SamplingParams

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks


def verify_fields(params: SamplingParams) -> None:
    """Repeats the checks that vLLM makes only when it constructs one.

    One route changes the fields afterwards, and the request then hangs when the engine's process
    refuses to decode it. This can go when `SamplingParams.verify` makes those checks.
    """
    params._verify_args()


def allow_every_option_with_drafts() -> None:
    """vLLM's own sampler lacks `min_p` and `logit_bias` there. This can go when it has them."""

    @patch(SamplingParams, "_validate_spec_decode")
    def validate(original: Any, *args: Any) -> None:
        if not hooks.is_active():
            original(*args)
