"""Qwix's LoRA, merged into a kernel: W + (alpha / rank) A B."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxtext_vllm.compat import qwix_rules
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.stacking import tree_path

SUFFIXES = ("_lora_a", "_lora_b")


def is_adapter(path: str) -> bool:
    return path.endswith(SUFFIXES)


def scales(actor: nnx.Module | None, adapters: Mapping[str, Any]) -> dict[str, float]:
    """By the path of each adapted kernel. An error unless `adapters` are exactly the actor's.

    A state does not hold the scale. It is in the rules that Qwix keeps on the model's class.
    """
    if not adapters:
        return {}
    modules = [] if actor is None else list(nnx.iter_modules(actor))
    providers = qwix_rules.providers(module for _, module in modules)
    if len(providers) != 1:
        raise WeightsError(
            f"The state holds LoRA weights ({next(iter(adapters))}), whose scale only the model "
            "knows. Make the rollout from the model that `qwix.apply_lora_to_model` returned."
        )
    found = {}
    expected = {}
    for parts, module in modules:
        for name, variable in vars(module).items():
            if isinstance(variable, nnx.LoRAParam):
                path = tree_path([*map(str, parts), name]) or name
                rule = _rule(providers[0], module, path, name)
                found[path[: -len(SUFFIXES[0])]] = rule.alpha / rule.rank
                expected[path] = variable.shape
    require_match({path: a.shape for path, a in adapters.items()}, expected, "The LoRA state")
    return found


def _rule(provider: Any, module: Any, path: str, name: str) -> Any:
    rule = qwix_rules.matmul_rule(provider, module)
    if not name.startswith("kernel_") or getattr(module, name).ndim != 2 or rule is None:
        raise WeightsError(f"{path} cannot be merged. Adapt only an unscanned model's projections.")
    return rule


@functools.partial(jax.jit, static_argnums=3)
def merged(kernel: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    delta = jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32)
    return kernel.astype(jnp.float32) + scale * delta.reshape(kernel.shape)
