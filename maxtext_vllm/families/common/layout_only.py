"""MaxText's layout, for a family that MaxText's decoder does not have.

The weights keep transformers' numbers. One norm is named after the family, so that neither MaxText
nor `inspect` can take the checkpoint for that of a model with the same shapes and other maths.
"""

from typing import Any

from maxtext_vllm.families.common.family import MaxTextModel
from maxtext_vllm.model.architecture import LayerNames


def _marker(model_type: str) -> str:
    return f"{model_type}_mlp_norm"


def names(model_type: str, mlp: str = "mlp") -> LayerNames:
    return LayerNames(mlp=mlp, mlp_norm=_marker(model_type))


def model(model_type: str, **settings: Any) -> MaxTextModel:
    settings.setdefault("name_pattern", model_type)
    settings.setdefault("decoder_block", model_type)
    settings.setdefault("default_name", model_type)
    settings.setdefault("marker", _marker(model_type))
    return MaxTextModel(implemented=False, **settings)
