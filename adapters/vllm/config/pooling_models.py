"""Which checkpoints give embeddings or scores, and what vLLM's front end must be told of them."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence, Set
from typing import Any

import transformers
from vllm.config import ModelConfig, PoolerConfig, VllmConfig

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import FAMILIES, read_config
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.pooling.sentence_files import Mode
from maxtext_vllm.weights.pooling.sentence_model import SentenceModel, read_sentence_model

TASKS = {"embed": ("embed", "token_embed"), "classify": ("classify", "token_classify")}
ORIGINAL_RERANKER = "is_original_qwen3_reranker"  # vLLM's field. It serves any family here.
PROMPT_LENGTH = "prompt_length"
"""In `PoolingParams.extra_kwargs`: the number of leading tokens that are not pooled."""

_FAMILIES_OWN = {
    name: model for family in FAMILIES.values() for name, model in family.reward_models.items()
}
_SUFFIXES = "ForSequenceClassification", "ForTokenClassification", *_FAMILIES_OWN
_MODES: dict[str, tuple[Mode, ...]] = {"CLS": ("cls",), "LAST": ("lasttoken",), "MEAN": ("mean",)}
_POOLING_TYPES = {modes: name for name, modes in _MODES.items()}
# The fields of --pooler-config, and those of config.json that only a pooling model reads.
_ALWAYS_HONOURED = """
    enable_flash_late_interaction pooling_type seq_pooling_type task tok_pooling_type use_activation
"""
_HONOURED = {
    "embed": f"{_ALWAYS_HONOURED} dimensions".split(),
    "classify": f"{_ALWAYS_HONOURED} logit_mean logit_sigma returned_token_ids step_tag_id".split(),
}
_OVERRIDES = {
    "embed": {"is_matryoshka", "matryoshka_dimensions"},
    "classify": {"classifier_from_token", ORIGINAL_RERANKER, "method", "use_sep_token"},
}
_DIFFERENCE = "from_2_way_softmax"


@dataclasses.dataclass(frozen=True)
class LabelTokens:
    """The tokens whose logits are the scores. With `against`, each is less that token's."""

    labels: Sequence[str | int]
    against: str | int | None = None


def reward_architecture(values: Mapping[str, Any]) -> str | None:
    names = values.get("architectures") or ()
    return next((name for name in names if str(name).endswith(_SUFFIXES)), None)


def bare_architecture(values: Mapping[str, Any]) -> str | None:
    """Returns the name of transformers' class for a decoder with no head, such as Qwen3Model."""
    names = (name for name in values.get("architectures") or () if str(name).endswith("Model"))
    return next((name for name in names if name in dir(transformers)), None)


def sentence_model(config: Any) -> SentenceModel | None:
    """Returns sentence-transformers' files, for vLLM's `EngineArgs` or its `ModelConfig`."""
    for source in config.model, config.hf_config_path:
        files = (
            source and "://" not in source and ModelFiles(source, config.revision, config.hf_token)
        )
        if files and (found := read_sentence_model(files)):
            return found
    return None


def complete_arguments(arguments: Any, architecture: str | None) -> None:
    """Chooses the runner, and the defaults of a pooling model. `architecture` is a reward model's.

    vLLM reads only a part of sentence-transformers' files, and passes over what it does not know.
    """
    generates = arguments.runner not in ("auto", "pooling")
    if architecture and (generates or arguments.convert == "embed"):
        raise ConfigError(f"A {architecture} only gives scores. Drop --runner and --convert.")
    if generates:
        return
    sentence = sentence_model(arguments)
    if sentence:
        convert = "embed" if sentence.pooling else "classify"
        if arguments.convert not in ("auto", convert) or (architecture and sentence.pooling):
            raise ConfigError(
                f"{sentence.files} is a {sentence.settings.model_type}, whose task is {convert}. "
                "Drop --convert, and any override of architectures."
            )
        arguments.convert = convert
    elif architecture:
        arguments.convert = "classify"
    elif arguments.runner == "auto" and arguments.convert not in TASKS:
        return
    arguments.runner = "pooling"
    given = arguments.pooler_config or {}
    pooler = PoolerConfig(**given) if isinstance(given, Mapping) else copy.copy(given)
    arguments.pooler_config = pooler
    if (own := _FAMILIES_OWN.get(architecture or "")) is not None:
        pooler.task = pooler.task or "token_classify"
        if own.step_tag is None:
            pooler.use_activation = bool(pooler.use_activation)
        else:
            pooler.tok_pooling_type = pooler.tok_pooling_type or "STEP"
            pooler.step_tag_id = own.step_tag if pooler.step_tag_id is None else pooler.step_tag_id
    if sentence and sentence.pooling:
        _take_pooling(arguments, sentence.pooling.pooling_mode)
        if pooler.use_activation is None:
            pooler.use_activation = sentence.normalizes
    if arguments.enable_chunked_prefill is None:
        arguments.enable_chunked_prefill = True
    logging.getLogger("vllm.engine.arg_utils").addFilter(_hide_chunking_warning)


def _take_pooling(arguments: Any, modes: tuple[Mode, ...]) -> None:
    pooler = arguments.pooler_config
    if modes in _POOLING_TYPES:
        pooler.seq_pooling_type = pooler.seq_pooling_type or _POOLING_TYPES[modes]
    elif pooler.seq_pooling_type:
        raise ConfigError(
            f"The model pools by {' and '.join(modes)}, which --pooler-config cannot change. Drop "
            "its pooling_type."
        )
    elif arguments.enable_prefix_caching is None:
        arguments.enable_prefix_caching = False


def _hide_chunking_warning(record: logging.LogRecord) -> bool:
    """vLLM's own poolers cannot all take a prompt in chunks. Ours can."""
    return "does not officially support chunked prefill" not in record.getMessage()


def overrides_read(model: ModelConfig) -> Set[str]:
    return _OVERRIDES.get(model.convert_type, set())


def complete_model_config(model: ModelConfig, values: Mapping[str, Any]) -> None:
    """Tells vLLM the sizes of the result, and the longest input that the model was made for."""
    if model.runner_type != "pooling":
        return
    sentence = sentence_model(model)
    if model.convert_type == "embed":
        _refuse_own_code(values, sentence)
    if model.convert_type == "embed" and sentence:
        embed_dim = read_config(values).vocab.embed_dim
        model.hf_config.embedding_size = sentence.embedding_size(embed_dim)
    elif model.convert_type == "classify" and (tokens := label_tokens(model, sentence)):
        model.hf_config.num_labels = len(tokens.labels)
    if sentence and sentence.max_length and model.original_max_model_len in (None, -1):
        model.max_model_len = min(model.max_model_len, sentence.max_length)


def _refuse_own_code(values: Mapping[str, Any], sentence: SentenceModel | None) -> None:
    """Some embedding models have a decoder's config, and code that attends in both directions."""
    known = {"MaxTextForCausalLM", *dir(transformers)}
    names = [name for name in values.get("architectures") or () if name not in known]
    if sentence and (code := (values.get("auto_map") or {}).get("AutoModel")):
        names.append(code)
    if names:
        raise ConfigError(
            f"This model's class is {names[0]}, which is not transformers' and may not be causal. "
            "If it computes what transformers' does, replace architectures and auto_map with "
            "--hf-overrides. Otherwise run it with sentence-transformers."
        )


def config_field(model: ModelConfig, name: str) -> Any:
    return getattr(model.hf_config, name, getattr(model.hf_text_config, name, None))


def label_tokens(model: ModelConfig, sentence: SentenceModel | None) -> LabelTokens | None:
    """Returns None for a model whose scores come from a head of its own."""
    tokens = config_field(model, "classifier_from_token")
    is_original = config_field(model, ORIGINAL_RERANKER)
    method = _DIFFERENCE if is_original else config_field(model, "method")
    if tokens is None and method is None:
        score = sentence and sentence.logit_score
        return LabelTokens([score.true_token_id], score.false_token_id) if score else None
    if isinstance(tokens, list) and all(isinstance(token, str) for token in tokens):
        if method == _DIFFERENCE and len(tokens) == 2:
            return LabelTokens(tokens[1:], tokens[0])
        if method == "no_post_processing" and tokens:
            return LabelTokens(tokens)
    raise ConfigError(
        f"classifier_from_token is {tokens!r}, and method is {method!r}. In --hf-overrides, give "
        f'two tokens such as ["no", "yes"] with {ORIGINAL_RERANKER} or the method '
        f"{_DIFFERENCE}, or any tokens with the method no_post_processing."
    )


def joins_pairs(model: ModelConfig) -> bool:
    """Returns whether a pair is tokenized as one text, which is vLLM's default beside a method."""
    separates = config_field(model, "use_sep_token")
    return (
        bool(config_field(model, "classifier_from_token")) if separates is None else not separates
    )


def pooling_modes(model: ModelConfig, sentence: SentenceModel | None) -> tuple[Mode, ...]:
    if sentence and sentence.pooling and sentence.pooling.pooling_mode not in _POOLING_TYPES:
        return sentence.pooling.pooling_mode
    return _MODES[model.pooler_config.seq_pooling_type]


def check_pooler(vllm_config: VllmConfig) -> None:
    model = vllm_config.model_config
    pooler = model.pooler_config
    if model.runner_type != "pooling":
        if pooler is not None:
            raise ConfigError(
                "--pooler-config is for embeddings and scores. Drop it, or add --runner pooling."
            )
        if model.convert_type != "none":
            raise ConfigError("--convert has no effect beside --runner generate. Drop one of them.")
        return
    if vllm_config.lora_config:
        raise ConfigError("A pooling model has no adapter for each request. Drop --enable-lora.")
    embeds = model.convert_type == "embed"
    plain = PoolerConfig()
    names = {field.name for field in dataclasses.fields(pooler)} - {*_HONOURED[model.convert_type]}
    refused = [name for name in sorted(names) if getattr(pooler, name) != getattr(plain, name)]
    if pooler.task not in (None, *TASKS[model.convert_type]):
        refused.append(f"task {pooler.task}")
    if pooler.seq_pooling_type != "LAST" and not embeds:
        refused.append(f"pooling_type {pooler.seq_pooling_type}")
    if pooler.tok_pooling_type == "STEP" and embeds:
        refused.append("pooling_type STEP")
    if pooler.step_tag_id is not None and pooler.tok_pooling_type != "STEP":
        refused.append("step_tag_id without pooling_type STEP")
    if refused:
        raise ConfigError(
            f"maxtext-vllm does not implement {refused[0]} in --pooler-config with --convert "
            f"{model.convert_type}. Drop it."
        )
    if embeds:
        _check_embeddings(vllm_config)


def _check_embeddings(vllm_config: VllmConfig) -> None:
    model = vllm_config.model_config
    pooler = model.pooler_config
    sentence = sentence_model(model)
    if model.skip_tokenizer_init:
        raise ConfigError("vLLM's /score needs the model's tokenizer. Drop --skip-tokenizer-init.")
    modes = pooling_modes(model, sentence)
    if modes != _MODES["LAST"] and vllm_config.cache_config.enable_prefix_caching:
        raise ConfigError(
            f"Pooling by {' and '.join(modes)} reads hidden states that a prefix hit would skip. "
            "Use --no-enable-prefix-caching."
        )
    if pooler.task == "token_embed" and sentence and sentence.layers:
        raise ConfigError(
            f"{sentence.layers[0][0]} in {sentence.files} is for a whole text's embedding, and "
            "token_embed has none. Drop the task from --pooler-config."
        )
    if pooler.dimensions is None:
        return
    if not model.is_matryoshka:
        raise ConfigError(
            "dimensions in --pooler-config is for a Matryoshka model. Drop it, or if the model was "
            """trained so, add --hf-overrides '{"is_matryoshka": true}'."""
        )
    sizes = model.matryoshka_dimensions or range(1, model.embedding_size + 1)
    if pooler.dimensions not in sizes:
        allowed = model.matryoshka_dimensions or f"1 to {model.embedding_size}"
        raise ConfigError(f"dimensions in --pooler-config is {pooler.dimensions}. Use {allowed}.")
