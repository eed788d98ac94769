"""Adds to the checks that vLLM makes of a `SamplingParams`."""

from vllm.sampling_params import SamplingParams


def verify_fields(params: SamplingParams) -> None:
    """Repeats the checks that vLLM makes only when it constructs one.

    One route changes the fields afterwards, and the request then hangs when the engine's process
    refuses to decode it. This can go when `SamplingParams.verify` makes those checks.
    """
    params._verify_args()
