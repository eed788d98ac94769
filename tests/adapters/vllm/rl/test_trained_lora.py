"""A LoRA that Tunix trains on a real model is the same model everywhere that it goes."""

import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from tunix.sft import peft_trainer
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from maxtext_vllm.adapters.cli.main import main
from tests.helpers import loras, models, rl
from tests.helpers.engines import engine, generate, tokens_of
from tests.helpers.models import assert_close

pytestmark = pytest.mark.slow

TEXT = "The capital of France is Lyon, and the capital of Italy is Milan, as every child is taught."
STEPS = 4


def chosen(logits, tokens):
    return models.log_softmax(np.asarray(logits)[0])[np.arange(len(tokens) - 1), tokens[1:]]


def train(folder, tokens, run):
    """Gives the trainer's log-probabilities. `run` gets a checkpoint of each step."""
    actor = rl.with_lora(rl.actor_of(folder), ".*q_proj|.*v_proj|.*o_proj|.*up_proj|.*down_proj")
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=99,
        max_steps=STEPS,
        checkpoint_root_directory=str(run),
        checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=1),
    )
    batch = {
        "input_tokens": np.array([tokens]),
        "input_mask": np.ones((1, len(tokens)), bool),
        "positions": np.arange(len(tokens))[None],
        "attention_mask": np.tri(len(tokens), dtype=bool)[None],
    }
    peft_trainer.PeftTrainer(actor, optax.adam(3e-3), config).train([batch] * STEPS)
    return chosen(actor(np.array([tokens]))[0], tokens)


@pytest.mark.exhaustive
def test_served_merged_and_in_peft_it_is_the_trainers_model(smollm, tmp_path):
    tokens = rl.tokenizer_of(smollm).encode(TEXT)
    trained = train(smollm, tokens, tmp_path / "run")
    assert np.abs(trained - chosen(models.reference_logits(smollm, [tokens]), tokens)).max() > 1

    def convert(step, target):
        out = tmp_path / f"{target}{step}"
        keys = f"lora.lora_restore_path={tmp_path / 'run' / str(step)}", "lora.lora_alpha=6"
        keys += ("lora.lora_base_format=huggingface",)
        assert main(["convert", smollm, str(out), "--to", target, *keys]) == 0
        return out

    merged = [convert(STEPS, "huggingface"), convert(2, "huggingface")]
    exported = convert(STEPS, "peft")
    assert_close(chosen(loras.peft_logits(smollm, exported, [tokens]), tokens), trained, 1e-3)
    assert_close(chosen(models.reference_logits(merged[0], [tokens]), tokens), trained, 1e-3)

    def served(llm, adapter=None):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (result,) = llm.generate({"prompt_token_ids": tokens}, params, lora_request=adapter)
        return [
            given[t].logprob
            for t, given in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
        ]

    of_the_run = {"lora_alpha": 6, "lora_base_format": "huggingface"}
    settings = {"lora_restore_path": str(tmp_path / "run"), **of_the_run}
    with engine(smollm, additional_config={"maxtext_config": settings}) as llm:
        assert_close(served(llm), trained, 1e-3)
        (merged_tokens,) = tokens_of(generate(llm, [tokens], max_tokens=8))

    last = LoRARequest("last", 1, str(exported))
    early = LoRARequest("early", 2, str(tmp_path / "run" / "2"))
    settings = {"maxtext_config": of_the_run}
    with engine(smollm, enable_lora=True, max_loras=2, additional_config=settings) as llm:
        assert_close(served(llm, last), trained, 1e-3)
        greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        prompts = [{"prompt_token_ids": tokens}] * 3
        first, again = (
            llm.generate(prompts, greedy, lora_request=[last, early, None]) for _ in "12"
        )
    assert [result.num_cached_tokens for result in again] == [16] * 3
    assert tokens_of(first) == tokens_of(again)
    assert tokens_of(first)[0] == merged_tokens != tokens_of(first)[2]
    for folder, completion in zip([*merged, smollm], tokens_of(first), strict=True):
        models.assert_greedy(folder, tokens, completion)
    models.reference_model.cache_clear()
