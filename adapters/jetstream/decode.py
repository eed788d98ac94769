"""Interleaved inference: streams join the batch while others are generating."""

from maxtext_vllm.adapters.jetstream.chunked_prefill import (
    do_chunked_prefill,
    gen_chunked_padded_tokens,
)
from maxtext_vllm.adapters.jetstream.maxengine import MaxEngine
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.profiling import profiler
from maxtext_vllm.prompts import generation_budget, templated, up_to_stop


def stream_counts(config: Config, slots: int) -> tuple[int, int]:
    """Returns how many streams there are, and how many of them start together."""
    total = config.num_streams or min(5, slots)
    initial = config.initial_prefill_streams or min(2, total)
    if not initial <= total <= slots:
        raise ConfigError(
            f"initial_prefill_streams ({initial}) must not pass num_streams ({total}), nor that "
            f"the {slots} slots. Lower them, or raise per_device_batch_size."
        )
    return total, initial


def decode_multi(config: Config) -> list[str]:
    """Returns each stream's text. After the first streams, one more joins at every step."""
    profile = profiler(config)
    engine = MaxEngine(config.model_copy(update={"stop_strings": None}))
    with profile:
        return [up_to_stop(config, text) for text in _texts(engine, config)]


def _texts(engine: MaxEngine, config: Config) -> list[str]:
    total, initial = stream_counts(config, engine.max_concurrent_decodes)
    tokenizer = engine.build_tokenizer(engine.get_tokenizer())
    prompt = templated(config, tokenizer.tokenizer)
    budget = generation_budget(config, len(prompt))
    params = engine.load_params()
    state = engine.init_decode_state()
    outputs: list[list[int]] = []
    running: set[int] = set()

    def record(slot: int, token: int) -> None:
        outputs[slot].append(token)
        if token in tokenizer.stop_tokens or len(outputs[slot]) == budget:
            running.remove(slot)
            engine.release_pages(slot)

    while running or len(outputs) < total:
        for slot in range(len(outputs), min(max(initial, len(outputs) + 1), total)):
            if engine.use_chunked_prefill:
                chunks = gen_chunked_padded_tokens(prompt, engine.prefill_chunk_size, tokenizer)
                prefix, first = do_chunked_prefill(engine, params, chunks)
            else:
                prefix, first = engine.prefill(
                    params=params, padded_tokens=prompt, true_length=len(prompt)
                )
            state = engine.insert(prefix, state, slot)
            outputs.append([])
            running.add(slot)
            record(slot, first.get_result_at_slot(0).tokens.item())
        state, result = engine.generate(params, state)
        for slot in sorted(running):
            if not (data := result.get_result_at_slot(slot)).valid.item():
                raise ConfigError(
                    f"Stream {slot} ended early: its logits are not finite, or the model's length "
                    "was reached. Set max_target_length."
                )
            record(slot, data.tokens.item())
    return [tokenizer.decode(tokens) for tokens in outputs]
