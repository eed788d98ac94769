"""What a pooling model makes of a prompt's hidden states: scores, or embeddings."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.pooler.activations import get_act_fn
from vllm.pooling_params import PoolingParams

from maxtext_vllm.adapters.vllm.config import pooling_models
from maxtext_vllm.adapters.vllm.config.loading import model_files
from maxtext_vllm.adapters.vllm.config.model import config_values
from maxtext_vllm.adapters.vllm.config.settings import engine_settings
from maxtext_vllm.adapters.vllm.worker.poolers import Pooler, SequencePooler, TokenPooler
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.scorer import HeadLayers
from maxtext_vllm.source import Source
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.pooling.embedding_model import open_embedding_model
from maxtext_vllm.weights.pooling.reward_model import open_reward_model, open_token_scorer
from maxtext_vllm.weights.pooling.sentence_files import Dense, LayerNorm
from maxtext_vllm.weights.pooling.sentence_model import Layer, SentenceModel
from maxtext_vllm.weights.tokenizer import read_tokenizer


class PoolingHead(Protocol):
    layers: HeadLayers  # The device applies them to each token that is pooled.

    def trimmed(self, tokens: list[int], params: PoolingParams) -> list[int]:
        """Returns the part of a prompt that is to be computed."""

    def pooler(self, tokens: Sequence[int], params: PoolingParams) -> Pooler: ...

    def refusal(self, tokens: Sequence[int], params: PoolingParams) -> str | None: ...

    def finish(self, pooled: torch.Tensor, params: PoolingParams) -> torch.Tensor: ...


def open_pooling_model(vllm_config: VllmConfig) -> tuple[Source, PoolingHead]:
    model = vllm_config.model_config
    where = config_values(model), model_files(vllm_config), engine_settings(vllm_config)
    sentence = pooling_models.sentence_model(model)
    if model.convert_type == "embed":
        source = open_embedding_model(*where)
        return source, EmbeddingHead(model, sentence, source.config.vocab.embed_dim)
    if tokens := pooling_models.label_tokens(model, sentence):
        source, layers = open_token_scorer(*where, *_token_ids(model, tokens))
        pad = None
    else:
        source, layers = open_reward_model(*where)
        pad = getattr(model.hf_text_config, "pad_token_id", None)
    return source, ScoreHead(model, layers, _activation(model, sentence), pad)


def _token_ids(
    model: ModelConfig, tokens: pooling_models.LabelTokens
) -> tuple[list[int], int | None]:
    @functools.cache
    def vocabulary() -> Mapping[str, int]:
        files = ModelFiles(model.tokenizer, model.tokenizer_revision, model.hf_token)
        return dict(read_tokenizer(files).get_vocab())

    def id_of(token: str | int) -> int:
        if isinstance(token, int):
            return token
        if token not in vocabulary():
            raise ConfigError(
                f"classifier_from_token has {token!r}, which is not one token of "
                f"{model.tokenizer}. Spell it as the tokenizer's vocabulary does."
            )
        return vocabulary()[token]

    against = None if tokens.against is None else id_of(tokens.against)
    return [id_of(token) for token in tokens.labels], against


def _activation(model: ModelConfig, sentence: SentenceModel | None) -> torch.nn.Module:
    """Returns the folder's activation, unless vLLM's fields have replaced the folder's head."""
    name = sentence and sentence.settings.activation_fn
    if name and not pooling_models.config_field(model, "classifier_from_token"):
        activation: torch.nn.Module = getattr(torch.nn, name)()
    else:
        activation = get_act_fn(model.hf_config, static_num_labels=False)
    return activation


class ScoreHead:
    def __init__(
        self, model: ModelConfig, layers: HeadLayers, activation: torch.nn.Module, pad: int | None
    ) -> None:
        self.layers = layers
        self._labels = len(layers[-1][1])
        self._config = model.pooler_config
        self._activation = activation
        self._pad = pad

    def trimmed(self, tokens: list[int], params: PoolingParams) -> list[int]:
        """transformers scores a sequence at its last token that is no padding."""
        if params.task != "classify":
            return tokens
        last = max((at for at, token in enumerate(tokens) if token != self._pad), default=0)
        return tokens[: last + 1]

    def pooler(self, tokens: Sequence[int], params: PoolingParams) -> Pooler:
        if params.task == "classify":
            return SequencePooler(("lasttoken",), range(len(tokens)))
        tag = params.step_tag_id
        return TokenPooler(lambda at: tag is None or tokens[at] == tag, self._labels)

    def refusal(self, tokens: Sequence[int], params: PoolingParams) -> str | None:
        if any(not 0 <= label < self._labels for label in params.returned_token_ids or ()):
            return f"returned_token_ids must be among the model's {self._labels} labels."
        return None

    def finish(self, pooled: torch.Tensor, params: PoolingParams) -> torch.Tensor:
        if params.task != "classify" and params.returned_token_ids:
            pooled = pooled[:, params.returned_token_ids]
        scores = (pooled - (self._config.logit_mean or 0)) / (self._config.logit_sigma or 1)
        return self._activation(scores) if params.use_activation else scores


class EmbeddingHead:
    layers: HeadLayers = ()

    def __init__(self, model: ModelConfig, sentence: SentenceModel | None, embed_dim: int) -> None:
        self._modes = pooling_models.pooling_modes(model, sentence)
        self._embed_dim = embed_dim
        self._default_size = sentence.settings.truncate_dim if sentence else None
        self._after_pooling: list[Callable[[torch.Tensor], torch.Tensor]] = []
        if sentence:
            self._after_pooling += (
                _function_of(layer, sentence.tensors(folder, layer))
                for folder, layer in sentence.layers
            )

    def trimmed(self, tokens: list[int], params: PoolingParams) -> list[int]:
        return tokens

    def pooler(self, tokens: Sequence[int], params: PoolingParams) -> Pooler:
        if params.task == "embed":
            return SequencePooler(self._modes, range(_prompt_length(params), len(tokens)))
        return TokenPooler(lambda at: True, self._embed_dim)

    def refusal(self, tokens: Sequence[int], params: PoolingParams) -> str | None:
        if _prompt_length(params) >= len(tokens):
            return "The model pools only what follows its prompt, and nothing does. Send more text."
        return None

    def finish(self, pooled: torch.Tensor, params: PoolingParams) -> torch.Tensor:
        for layer in self._after_pooling:
            pooled = layer(pooled)
        pooled = pooled[..., : params.dimensions]
        if params.use_activation:
            pooled = functional.normalize(pooled, dim=-1)
        if params.task == "embed" and params.dimensions is None:
            return pooled[: self._default_size]  # sentence-transformers cuts after it normalizes.
        return pooled


def _prompt_length(params: PoolingParams) -> int:
    length: int = (params.extra_kwargs or {}).get(pooling_models.PROMPT_LENGTH, 0)
    return length


def _function_of(
    layer: Layer, arrays: Mapping[str, np.ndarray]
) -> Callable[[torch.Tensor], torch.Tensor]:
    weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if isinstance(layer, LayerNorm):
        scale, bias = weights["norm.weight"], weights["norm.bias"]
        return lambda x: functional.layer_norm(x, scale.shape, scale, bias)
    if not isinstance(layer, Dense):
        return lambda x: functional.normalize(x, dim=-1)
    activation = getattr(torch.nn, layer.activation_function)()

    def dense(x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = activation(
            functional.linear(x, weights["linear.weight"], weights.get("linear.bias"))
        )
        if "residual.weight" in weights:
            return y + functional.linear(x, weights["residual.weight"])
        return y + x if layer.use_residual else y

    return dense
