"""The whole tensors in a PEFT adapter: `modules_to_save`, biases, and the embedding and head."""

import re
from collections.abc import Mapping

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.weights.huggingface.checkpoint import LinkedTensors, usual_name
from maxtext_vllm.weights.huggingface.tables import ExpertStack
from maxtext_vllm.weights.huggingface.tensor_files import Stored
from maxtext_vllm.weights.lora.peft_config import PeftConfig
from maxtext_vllm.weights.lora.peft_factors import all_links

_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")


def unwrapped(name: str) -> str:
    """Returns a tensor's name as it is without PEFT's modules around it."""
    return _WRAPPER.sub("", name)


def read_saved(
    stored: Mapping[str, Stored], config: ModelConfig, peft: PeftConfig, where: str
) -> dict[str, np.ndarray]:
    """Returns the weights that replace the base's, by path. A tied head counts as a weight."""
    table = all_links(config)
    # PEFT trains a copy of each of `modules_to_save`, and loads the rest into the base's tensors.
    copies: dict[str, Stored] = {}
    in_place: dict[str, Stored] = {}
    for name, tensor in stored.items():
        usual = usual_name(config, unwrapped(name))
        is_copy = peft.copies(unwrapped(name)) and ".original_module." not in name
        (copies if is_copy else in_place)[usual] = tensor
    ends = table[EMBEDDING].name, table[HEAD].name
    if config.vocab.tied and (shared := in_place.get(ends[1]) or in_place.get(ends[0])):
        in_place |= dict.fromkeys(ends, shared)
    tensors = in_place | copies
    for name in ends:
        if name in tensors:
            _require_same_vocabulary(name, tensors[name], config, where)
    shapes = {}
    for path, link in table.items():
        names = (
            [ExpertStack.of(config, path, link).name] if link.form is Form.EXPERTS else link.names
        )
        if any(map(peft.copies, names)) or not tensors.keys().isdisjoint([*names, *link.names]):
            shapes[path] = link.shape
    return dict(LinkedTensors(config, tensors, shapes, f"The adapter in {where}").tensors())


def _require_same_vocabulary(name: str, tensor: Stored, config: ModelConfig, where: str) -> None:
    if tensor.shape[1:] == (config.vocab.embed_dim,) and tensor.shape[0] != config.vocab.size:
        raise WeightsError(
            f"{name} in {where} has {tensor.shape[0]} tokens, and the model has "
            f"{config.vocab.size}. As for PEFT, resize the base first: call transformers' "
            f"resize_token_embeddings({tensor.shape[0]}), and save it with the adapter's tokenizer."
        )
