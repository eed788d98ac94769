"""Labels every token with the version of the weights that made it.

vLLM replaces the weights in one call and their version in the next, and steps run between the two.
This can go when one call does both.
"""

from typing import Any

from maxtext_vllm.compat.patch import patch


def change_version_with_weights(engine: Any) -> None:
    """`engine` is vLLM's `AsyncLLM`."""

    @patch(engine, "finish_weight_update")
    async def finish(original: Any, weight_version: str | None = None) -> None:
        if weight_version is None or await engine.is_paused():
            await original(weight_version)
            return
        await engine.pause_generation(mode="keep", clear_cache=False)
        try:
            await original(weight_version)
        finally:
            await engine.resume_generation()
