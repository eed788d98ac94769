"""Scores through vLLM's pooling tasks, against transformers' and Tunix's."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from vllm import PoolingParams

from tests.helpers import models
from tests.helpers.engines import engine
from tests.helpers.models import TOKENS, Fixture, assert_close, slow_unless

PAD = 0
PROMPTS = [row.clip(1).tolist() for row in (TOKENS[0, :40], TOKENS[1, :7], TOKENS[0, :1])]


def pooled(llm, prompts, task, **options):
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    params = PoolingParams(**options)
    return llm.encode(inputs, params, pooling_task=task, use_tqdm=False)


def scores(results):
    return [result.outputs.data.numpy() for result in results]


def hidden_states(folder, prompt):
    return models.reference_model(folder).model(torch.tensor([prompt])).last_hidden_state[0].numpy()


@pytest.mark.parametrize(
    ("family", "labels"),
    [("llama3.1", 1), pytest.param("gemma2", 3, marks=pytest.mark.slow)],
)
def test_classify(family, labels, tmp_path):
    model = models.with_score_head(
        family, tmp_path, "Sequence", num_labels=labels, pad_token_id=PAD
    )
    prompts = [*PROMPTS, PROMPTS[0] + [PAD, PAD]]
    expected = [model(torch.tensor([prompt])).logits[0] for prompt in prompts]
    models.write_tokenizer(tmp_path)
    with engine(tmp_path) as llm:
        raw = pooled(llm, prompts, "classify", use_activation=False)
        llm.sleep(2)
        llm.wake_up()
        assert "no weights" in pooled(llm, prompts[:1], "classify")[0].error.message
        llm.collective_rpc("reload_weights")
        pooled(llm, prompts[:1], "classify")
        activated = pooled(llm, prompts, "classify")
    assert activated[0].num_cached_tokens == 32
    assert_close(scores(raw), np.array(expected))
    logits = torch.stack(expected)
    assert_close(scores(activated), logits.softmax(-1) if labels > 1 else logits.sigmoid())


def test_token_classify(tmp_path):
    model = models.with_score_head("qwen3", tmp_path, "Token", num_labels=2)
    pooler = {"logit_mean": 1, "logit_sigma": 2}
    with engine(tmp_path, skip_tokenizer_init=True, pooler_config=pooler) as llm:
        for _ in range(2):  # A prefix hit would have no scores.
            results = pooled(llm, PROMPTS, "token_classify", use_activation=False)
    for prompt, given in zip(PROMPTS, scores(results), strict=True):
        assert_close(given, (model(torch.tensor([prompt])).logits[0] - 1) / 2)


@pytest.mark.slow
def test_a_process_reward_model_scores_its_steps(tmp_path):
    """Its class is remote code, so the head is computed here."""
    folder = models.copy_of("qwen2.5", tmp_path / "m", architectures=["Qwen2ForProcessRewardModel"])
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    shapes = {"0.weight": (width, width), "0.bias": width, "2.weight": (2, width), "2.bias": 2}
    rng = np.random.default_rng(0)
    head = {f"score.{n}": 0.2 * rng.standard_normal(s, np.float32) for n, s in shapes.items()}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    prompt = [*PROMPTS[0][:9], 255, *PROMPTS[0][9:], 255]
    with engine(folder, skip_tokenizer_init=True, pooler_config={"step_tag_id": 255}) as llm:
        steps, none = scores(pooled(llm, [prompt, [3, 4]], "token_classify"))
    first, bias, second, last_bias = head.values()
    x = hidden_states(Fixture("qwen2.5").hf, prompt)[np.array(prompt) == 255]
    logits = np.maximum(x @ first.T + bias, 0) @ second.T + last_bias
    assert_close(steps, np.exp(models.log_softmax(logits)))
    assert none.shape == (0, 2)


@pytest.mark.parametrize("kind", [slow_unless(False, kind) for kind in ("critic", "score head")])
def test_a_tunix_checkpoint_with_a_head_is_served(kind, tmp_path):
    import orbax.checkpoint as ocp
    from flax import nnx
    from tunix.rl.utils import TransformerWithScoreHead, create_critic_model

    from maxtext_vllm import TunixMaxTextAdapter

    fixture = Fixture("llama3.1")
    if kind == "critic":
        model = create_critic_model(TunixMaxTextAdapter(fixture.load()))
        kernel = model.lm_head.kernel[...]
    else:
        actor = TunixMaxTextAdapter(fixture.load(load_parameters_path=None))
        model = TransformerWithScoreHead(actor, nnx.Rngs(0))
        kernel = model.score.kernel[...]
    ocp.PyTreeCheckpointer().save(tmp_path / "model_params", nnx.state(model))
    settings = {"maxtext_config": {"model_name": fixture.model_name}}
    arguments = {"hf_config_path": str(fixture.hf), "additional_config": settings}
    with engine(tmp_path, skip_tokenizer_init=True, convert="classify", **arguments) as llm:
        (given,) = scores(pooled(llm, PROMPTS[:1], "classify", use_activation=False))
    assert_close(given, hidden_states(fixture.hf, PROMPTS[0])[-1] @ np.asarray(kernel))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"convert": "classify"}, "has no score head"),
        (
            {"convert": "classify", "pooler_config": {"pooling_type": "MEAN"}, "max_model_len": 16},
            "MEAN",
        ),
        ({"convert": "classify", "enable_lora": True}, "--enable-lora"),
    ],
)
def test_refusals(arguments, message):
    folder = Fixture("llama3.1").hf
    with (
        pytest.raises(ValueError, match=message),
        engine(folder, skip_tokenizer_init=True, **arguments),
    ):
        pass
