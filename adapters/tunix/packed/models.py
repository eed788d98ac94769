"""Which models and batches can be packed, and their form for that."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx
from tunix.sft.utils import is_lora_enabled

from maxtext_vllm.adapters.tunix.model import TunixMaxTextAdapter
from maxtext_vllm.compat.qwix import rules as qwix_rules
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.training.parts import Parts
from maxtext_vllm.training.samples import Batch

logger = logging.getLogger(__name__)


def can_pack(model: nnx.Module, role: str, options: Sequence[str]) -> bool:
    """Returns whether the model's passes can be packed, and says why if they cannot."""
    call = getattr(qwix_rules.original_class(model), "__call__", None)  # noqa: B004
    if not isinstance(model, TunixMaxTextAdapter) or call is not TunixMaxTextAdapter.__call__:
        return stays_padded(role, "it is not a plain TunixMaxTextAdapter", options)
    providers = qwix_rules.providers([model, model.base])
    if len(providers) > 1 or not all(map(qwix_rules.is_stateless, providers)):
        return stays_padded(role, "Qwix has given it more than LoRA with no dropout", options)
    return True


def stays_padded(role: str, reason: str, options: Sequence[str]) -> bool:
    """Warns, or raises if the user has given `options` that only packed passes honour."""
    if options:
        raise ConfigError(
            f"{options[0]} has no effect on the {role}, which needs Tunix's padded batches: "
            f"{reason}. Leave it unset, or use Tunix's own RLCluster."
        )
    logger.warning("The %s runs on Tunix's padded batches, which is slower: %s.", role, reason)
    return False


def trained_kind(model: nnx.Module) -> type[nnx.Variable[Any]]:
    return nnx.LoRAParam if is_lora_enabled(model) else nnx.Param


def parts_of(model: Any) -> Parts:
    return Parts(model.base, trained_kind(model), *qwix_rules.providers([model, model.base]))


def batch_of(prompts: Any, completions: Any, pad_id: Any, token_mask: Any, experts: Any) -> Batch:
    """Returns the arguments of Tunix's `compute_per_token_logps` as a batch on the host."""
    prompts, completions = np.asarray(prompts), np.asarray(completions)
    tokens = np.concatenate([prompts, completions], axis=1)
    real = tokens != pad_id if token_mask is None else np.asarray(token_mask, bool)
    if real.shape != tokens.shape:
        raise ValueError(f"token_mask is {real.shape}, but the tokens are {tokens.shape}.")
    return Batch(prompts, completions, real, None if experts is None else np.asarray(experts))
